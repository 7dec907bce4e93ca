//! A warm allocation reaches no driver, so it should cost on any device what it does on `native`.

use anyhow::Result;
use usm::{Device, Kind, kind};

use super::time;
use crate::Bench;
use crate::allocator::Usm;
use crate::table::Table;
use crate::timing::Load;

/// The load is small enough for pinned memory, and this keeps a fault from exhausting it.
const SHARED_LIMIT: u64 = 192 << 20;

pub(super) fn run(bench: &Bench) -> Result<Vec<Table>> {
    let rows = Kind::ALL.map(|kind| [format!("{kind}, 4 KiB"), format!("{kind}, mixed")]);
    let mut table = Table::new("Warm allocation beside native: ns per pair", rows.concat());
    let native = Device::select("native")?;
    if bench.device == native {
        table.note("Skipped: the device is native itself.");
        return Ok(vec![table]);
    }
    table.column(&bench.device.to_string(), kinds(&bench.device)?);
    table.peer("native", Ok(kinds(&native)?));
    table.compare("Device / native", |ours, native| ours / native);
    table.note("Mixed: 1,000 live blocks of 256 B to 256 KiB.");
    Ok(vec![table])
}

fn kinds(device: &Device) -> Result<Vec<f64>> {
    let mixed = Load {
        log_sizes: 8..18,
        ..Load::MIXED
    };
    let loads = &[Load::PAIR, mixed];
    let host = time(loads, &Usm::<kind::Host>::on(device))?;
    let own = time(loads, &Usm::<kind::Device>::on(device))?;
    let limit = device.stats(Kind::Shared).limit_bytes;
    device.set_limit(Kind::Shared, SHARED_LIMIT)?;
    let shared = time(loads, &Usm::<kind::Shared>::on(device));
    device.set_limit(Kind::Shared, limit.unwrap_or(u64::MAX))?;
    Ok([host, own, shared?].concat())
}
