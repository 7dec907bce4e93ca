//! Shared memory beside dpctl's, both on Intel's OpenCL runtime for the CPU.

use anyhow::Result;
use usm::{Device, kind};

use super::time;
use crate::Bench;
use crate::allocator::Usm;
use crate::peers::dpctl::Dpctl;
use crate::table::Table;
use crate::timing::Load;

/// It means the same to usm and to SYCL.
const FILTER: &str = "opencl:cpu";

pub(super) fn run(bench: &Bench) -> Result<Vec<Table>> {
    let title = "Shared memory on Intel's CPU runtime: ns per pair";
    let mut table = Table::new(title, ["4 KiB", "Mixed"]);
    let is_intels = |device: &Device| device.raw().info().vendor == "Intel(R) Corporation";
    let Some(device) = Device::select(FILTER).ok().filter(is_intels) else {
        table.note(format!("Skipped: {FILTER} is not Intel's runtime."));
        return Ok(vec![table]);
    };
    let loads = &[Load::PAIR, Load::MIXED];
    table.column("usm", time(loads, &Usm::<kind::Shared>::on(&device))?);
    let dpctl = Dpctl::open(&bench.peers, FILTER);
    table.peer("dpctl", dpctl.and_then(|dpctl| time(loads, &dpctl)));
    Ok(vec![table.with_speedup()])
}
