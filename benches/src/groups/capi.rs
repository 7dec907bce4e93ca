//! Device memory through the shared C library, beside the same peers as from Rust.

use anyhow::Result;

use super::{alloc, time};
use crate::Bench;
use crate::peers::capi::CLibrary;
use crate::peers::cuda::Gpu;
use crate::table::Table;

pub(super) fn run(bench: &Bench) -> Result<Vec<Table>> {
    let mut table = alloc::table("Allocate and free from C: ns per pair, on each thread");
    let gpu = Gpu::of(&bench.device).ok();
    let figures = |streams| time(&alloc::loads(), &CLibrary::open(&bench.device, streams)?);
    if gpu.is_some() {
        table.column("usm, wrapped streams", figures(gpu.as_ref())?);
    }
    table.column("usm, its own queues", figures(None)?);
    Ok(vec![alloc::with_peers(bench, table)])
}
