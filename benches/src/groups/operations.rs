//! The public operations that no other group times, at a tiny and a huge size, on any device.

use std::hint::black_box;
use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use usm::{Access, Device, DeviceBuffer, Location, Options, Queue, SharedBuffer};

use crate::Bench;
use crate::peers::shim;
use crate::table::Table;
use crate::timing::{median, typical};

/// Set in a child process that only starts up.
pub(crate) const START_UP: &str = "USM_BENCH_START_UP";

/// Sizes in bytes, and how many calls are timed together.
const SIZES: [(&str, usize, usize); 2] = [("12 B", 12, 200), ("50 MB", 50_000_004, 2)];

/// Prints the microseconds from selecting a device to the first buffer.
pub(crate) fn start_up() -> Result<()> {
    let start = Instant::now();
    let _first: DeviceBuffer<u8> = Device::from_env()?.queue()?.alloc(1)?;
    println!("{}", start.elapsed().as_micros());
    Ok(())
}

pub(super) fn run(bench: &Bench) -> Result<Vec<Table>> {
    let columns = SIZES.map(|(_, bytes, count)| time_all(&bench.device, bytes / 4, count));
    let columns = columns.into_iter().collect::<Result<Vec<_>>>()?;
    let rows = columns[0].iter().map(|(name, _)| *name);
    let mut table = Table::new("Operations, until their work has ended: us each", rows);
    for ((size, ..), column) in SIZES.iter().zip(&columns) {
        table.column(
            size,
            column.iter().map(|(_, nanoseconds)| nanoseconds / 1e3),
        );
    }
    table.decimals(3);
    let start_up = |_| {
        let mut child = Command::new(std::env::current_exe()?);
        child
            .env(START_UP, "1")
            .env("USM_DEVICE", bench.device.to_string());
        Ok(shim::output(&mut child)?.trim().parse::<f64>()? / 1e3)
    };
    let start_up = median((0..3).map(start_up).collect::<Result<Vec<_>>>()?);
    table.note(format!(
        "Start-up to the first allocation: {start_up:.1} ms."
    ));
    Ok(vec![table])
}

type Operation<'a> = &'a mut dyn FnMut(&Queue, &mut Buffers) -> usm::Result<()>;

struct Buffers {
    a: DeviceBuffer<u32>,
    b: DeviceBuffer<u32>,
    shared: SharedBuffer<u32>,
    values: Vec<u32>,
}

fn time_all(device: &Device, len: usize, count: usize) -> Result<Vec<(&'static str, f64)>> {
    let (queue, other) = (device.queue()?, device.queue()?);
    let mut buffers = Buffers {
        a: queue.alloc_zeroed(len)?,
        b: queue.alloc_zeroed(len)?,
        shared: queue.alloc_zeroed(len)?,
        values: vec![1; len],
    };
    let gone = |buffer: DeviceBuffer<u32>| drop(black_box(buffer));
    let operations: [(_, Operation<'_>); _] = [
        ("alloc_zeroed", &mut |q, _| q.alloc_zeroed(len).map(gone)),
        ("alloc_from", &mut |q, it| {
            q.alloc_from(&it.values).map(gone)
        }),
        ("alloc_aligned to 64 KiB", &mut |q, _| {
            q.alloc_aligned(len, 64 << 10).map(gone)
        }),
        ("alloc_with a label", &mut |q, _| {
            q.alloc_with(len, Options::new().label("label")).map(gone)
        }),
        ("alloc_with, dedicated", &mut |q, _| {
            q.alloc_with(len, Options::new().dedicated()).map(gone)
        }),
        ("alloc and split_at", &mut |q, _| {
            let (first, second) = q.alloc(len)?.split_at(1)?;
            [first, second].into_iter().for_each(gone);
            Ok(())
        }),
        ("fill", &mut |q, it| q.fill(&mut it.a, 7)),
        ("fill with 12 bytes", &mut |q, it| {
            q.fill(it.a.span_mut(..)?.cast()?, [1u32, 2, 3])
        }),
        ("copy", &mut |q, it| q.copy(&it.a, &mut it.b)),
        ("copy there and back on two queues", &mut |q, it| {
            other.copy(&it.a, &mut it.b)?;
            q.copy(&it.b, &mut it.a)
        }),
        ("copy_within, overlapping", &mut |q, it| {
            q.copy_within(&mut it.a, 1.., 0)
        }),
        ("upload", &mut |q, it| q.upload(&it.values, &mut it.a)),
        ("download", &mut |q, it| q.download(&it.a, &mut it.values)),
        ("to_vec", &mut |q, it| q.to_vec(&it.a).map(drop)),
        ("copy to shared, and host", &mut |q, it| {
            q.copy(&it.a, &mut it.shared)?;
            it.shared.host().map(drop)
        }),
        ("host_mut, idle", &mut |_, it| {
            it.shared.host_mut().map(drop)
        }),
        ("prefetch", &mut |q, it| {
            q.prefetch(&it.shared, Location::Device)
        }),
        // SAFETY: nothing is enqueued.
        ("external", &mut |q, it| unsafe {
            q.external(&[Access::read(&it.a)], |_| ())
        }),
        ("mark and is_done, idle", &mut |q, _| {
            black_box(q.mark().is_done());
            Ok(())
        }),
        ("a new queue", &mut |_, _| device.queue().map(drop)),
        ("stats", &mut |_, _| {
            black_box(device.stats(usm::Kind::Device));
            Ok(())
        }),
        ("info", &mut |_, _| {
            black_box(device.info());
            Ok(())
        }),
    ];
    let time = |(name, operation): (_, Operation<'_>)| {
        let batch = || {
            (0..count).try_for_each(|_| operation(&queue, &mut buffers))?;
            Ok(queue.finish()?)
        };
        Ok((name, typical(count, batch)?))
    };
    operations.into_iter().map(time).collect()
}
