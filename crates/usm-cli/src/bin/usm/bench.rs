//! `usm bench`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;
use usm::{Device, DeviceBuffer, HostBuffer, Queue, UsmKind, kind};

use crate::{Common, output};

const SIZES: [usize; 5] = [4, 4 << 10, 64 << 10, 1 << 20, 16 << 20];
/// In the order that [`transfers`] times them.
const TRANSFERS: [&str; 7] = [
    "upload",
    "download",
    "to_vec",
    "pinned_up",
    "pinned_down",
    "copy",
    "fill",
];
const PIECES: usize = 10_000;
const PIECE: usize = 1 << 10;
/// A figure is the median of the calls that fit in this time, and of at least three.
const TIME: Duration = Duration::from_millis(30);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The largest transfer, such as 1GiB. It takes twice that of device and of system memory
    #[arg(long, value_name = "BYTES", default_value = "64MiB", value_parser = parse_size)]
    size: usize,
}

fn parse_size(text: &str) -> Result<usize, String> {
    let ByteSize(bytes) = text.parse()?;
    let bytes = usize::try_from(bytes).ok().filter(|&bytes| bytes > 0);
    bytes.ok_or_else(|| "it should be at least 1 byte".into())
}

fn seconds(mut call: impl FnMut() -> usm::Result<()>) -> Result<f64> {
    call()?;
    let (first, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || first.elapsed() < TIME {
        let start = Instant::now();
        call()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64())
}

/// [`seconds`] until the queue has ended the work too.
fn finished(queue: &Queue, mut call: impl FnMut() -> usm::Result<()>) -> Result<f64> {
    seconds(|| call().and_then(|()| queue.finish()))
}

/// Nanoseconds to allocate and free 4 KiB.
fn allocation<K: UsmKind>(queue: &Queue) -> Result<(usm::Kind, f64)> {
    let pair = |_| queue.alloc::<u8, K>(black_box(4096)).map(drop);
    Ok((K::KIND, seconds(|| (0..1000).try_for_each(pair))? * 1e6))
}

fn transfers(queue: &Queue, len: usize) -> Result<[f64; 7]> {
    let (mut a, mut b): (DeviceBuffer<u8>, DeviceBuffer<u8>) =
        (queue.alloc(len)?, queue.alloc_zeroed(len)?);
    let mut pinned: HostBuffer<u8> = queue.alloc_zeroed(len)?;
    let mut values = queue.to_vec(&b)?;
    Ok([
        finished(queue, || queue.upload(&values, &mut a))?,
        seconds(|| queue.download(&a, &mut values))?,
        seconds(|| queue.to_vec(&a).map(drop))?,
        finished(queue, || queue.copy(&pinned, &mut a))?,
        finished(queue, || queue.copy(&a, &mut pinned))?,
        finished(queue, || queue.copy(&a, &mut b))?,
        finished(queue, || queue.fill(&mut a, 1))?,
    ])
}

fn batches(queue: &Queue) -> Result<[(&'static str, f64); 3]> {
    let ranges = || (0..PIECES).map(|piece| 2 * piece * PIECE..(2 * piece + 1) * PIECE);
    let mut a: DeviceBuffer<u8> = queue.alloc_zeroed(2 * PIECES * PIECE)?;
    let mut b: DeviceBuffer<u8> = queue.alloc(a.len())?;
    let mut values = vec![1; PIECES * PIECE];
    let up = finished(queue, || {
        queue.upload_batch(values.chunks(PIECE).zip(a.parts(ranges())?))
    })?;
    let spans = ranges().map(|range| a.span(range));
    let spans = spans.collect::<usm::Result<Vec<_>>>()?;
    let down = seconds(|| queue.download_batch(spans.iter().zip(values.chunks_mut(PIECE))))?;
    let copy = finished(queue, || {
        queue.copy_batch(spans.iter().zip(b.parts(ranges())?))
    })?;
    Ok([("upload", up), ("download", down), ("copy", copy)])
}

pub(crate) fn run(arguments: &Arguments, common: &Common) -> Result<()> {
    let device = common.chosen()?.map_or_else(Device::from_env, Ok)?;
    let queue = &device.queue()?;
    let smaller = SIZES.into_iter().filter(|&len| len < arguments.size);
    let sizes = Vec::from_iter(smaller.chain([arguments.size]));
    let bar = output::progress(Some(sizes.len() as u64 + 1))?;
    let allocations = [
        allocation::<kind::Host>(queue)?,
        allocation::<kind::Device>(queue)?,
        allocation::<kind::Shared>(queue)?,
    ];
    let batches = batches(queue)?;
    let mut rows = Vec::new();
    for len in sizes {
        bar.inc(1);
        device.trim()?;
        rows.push((len, transfers(queue, len)?));
    }
    bar.finish_and_clear();

    let (name, threads) = (&device.raw().info().name, usm::copy_threads());
    if common.json {
        let row = |&(len, times): &(usize, [f64; 7])| json!({ "bytes": len, "seconds": object(TRANSFERS.into_iter().zip(times)) });
        return output::print_json(&json!({
            "device": device.to_string(), "name": name, "copy_threads": threads,
            "allocation_nanoseconds": object(allocations),
            "transfers": Vec::from_iter(rows.iter().map(row)),
            "batch_seconds": object(batches),
        }));
    }
    let row = |(len, times): (usize, [f64; 7])| {
        let cell = |time: f64| match len {
            ..0x10_0000 => format!("{:.1} us", time * 1e6),
            _ => format!("{:.1} GB/s", len as f64 / time / 1e9),
        };
        [
            vec![ByteSize(len as u64).to_string()],
            times.map(cell).into(),
        ]
        .concat()
    };
    let header = [
        vec![String::new()],
        TRANSFERS.map(|it| it.replace("d_", "d ")).into(),
    ]
    .concat();
    output::print(&format!(
        "{device}: {}, {threads} copy threads\n\nAllocate and free 4 KiB\n{}\n\
         One transfer, until it has ended\n{}\n{PIECES} pieces of 1 KiB as one batch\n{}",
        output::plain(name),
        output::table(allocations.map(|(kind, time)| [kind.to_string(), format!("{time:.0} ns")])),
        output::table([header].into_iter().chain(rows.into_iter().map(row))),
        output::table(batches.map(|(name, time)| [name.into(), format!("{:.2} ms", time * 1e3)])),
    ))
}

fn object(fields: impl IntoIterator<Item = (impl ToString, f64)>) -> serde_json::Value {
    fields
        .into_iter()
        .map(|(name, value)| (name.to_string(), value))
        .collect()
}
