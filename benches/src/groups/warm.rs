//! A warm allocation reaches no driver, so it should cost on any device what it does on `native`.

use anyhow::Result;
use usm::{Device, Kind, UsmKind, kind};

use crate::Bench;
use crate::allocator::Usm;
use crate::table::Table;
use crate::timing::Load;

/// The load is small enough for pinned memory, and this keeps a fault from exhausting it.
const SHARED_LIMIT: u64 = 192 << 20;
/// The figures are a few nanoseconds, which a busy neighbour on the core raises by half.
const TURNS: usize = 5;

pub(super) fn run(bench: &Bench) -> Result<Vec<Table>> {
    let rows = Kind::ALL.map(|kind| [format!("{kind}, 4 KiB"), format!("{kind}, mixed")]);
    let mut table = Table::new("Warm allocation beside native: ns per pair", rows.concat());
    let native = Device::select("native")?;
    if bench.device == native {
        table.note("Skipped: the device is native itself.");
        return Ok(vec![table]);
    }
    let devices = [&bench.device, &native];
    let limits = devices.map(|device| device.stats(Kind::Shared).limit_bytes);
    (devices.iter()).try_for_each(|device| device.set_limit(Kind::Shared, SHARED_LIMIT))?;
    let kinds = [
        take_turns::<kind::Host>,
        take_turns::<kind::Device>,
        take_turns::<kind::Shared>,
    ];
    let pairs: Result<Vec<_>> = kinds.iter().map(|kind| kind(devices)).collect();
    for (device, limit) in devices.iter().zip(limits) {
        device.set_limit(Kind::Shared, limit.unwrap_or(u64::MAX))?;
    }
    let (ours, natives): (Vec<_>, _) = pairs?.concat().into_iter().map(<(_, _)>::from).unzip();
    table.column(&bench.device.to_string(), ours);
    table.peer("native", Ok(natives));
    table.compare("Device / native", |ours, native| ours / native);
    table.note("Mixed: 1,000 live blocks of 256 B to 256 KiB.");
    table.note(format!(
        "The two take {TURNS} turns, and each figure is the least of its medians."
    ));
    Ok(vec![table])
}

/// For each load, the time on each device.
fn take_turns<K: UsmKind>(devices: [&Device; 2]) -> Result<[[f64; 2]; 2]> {
    let mixed = Load {
        log_sizes: 8..18,
        ..Load::MIXED
    };
    let allocators = devices.map(Usm::<K>::on);
    let mut least = [[f64::INFINITY; 2]; 2];
    for _ in 0..TURNS {
        for (least, load) in least.iter_mut().zip([&Load::PAIR, &mixed]) {
            for (least, allocator) in least.iter_mut().zip(&allocators) {
                *least = least.min(load.time(allocator)?.nanoseconds);
            }
        }
    }
    Ok(least)
}
