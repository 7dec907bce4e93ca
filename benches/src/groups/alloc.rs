//! Device memory beside PyTorch's caching allocator, RMM's pools and the driver's.

use anyhow::Result;
use usm::kind;

use super::time;
use crate::Bench;
use crate::allocator::Usm;
use crate::peers::cuda::{CudaPool, Gpu};
use crate::peers::shared;
use crate::peers::shim::Shim;
use crate::table::Table;
use crate::timing::Load;

pub(super) fn loads() -> [Load; 4] {
    let eight = |streams| Load {
        threads: 8,
        streams,
        ..Load::MIXED
    };
    [Load::PAIR, Load::MIXED, eight(8), eight(1)]
}

/// An empty table with a row for each of the [`loads`].
pub(super) fn table(title: &str) -> Table {
    let rows = [
        "4 KiB",
        "Mixed",
        "Mixed, 8 threads, a queue each",
        "Mixed, 8 threads, one queue",
    ];
    let mut table = Table::new(title, rows);
    table.note("Mixed: 1,000 live blocks a thread, log-uniform from 256 B to 16 MiB, a random one replaced.");
    table
}

pub(super) fn run(bench: &Bench) -> Result<Vec<Table>> {
    let loads = &loads();
    let mut table = table("Allocate and free: ns per pair, on each thread");
    let ours = {
        let usm = Usm::<kind::Device>::on(&bench.device);
        let timed = loads.iter().map(|load| load.time(&usm));
        timed.collect::<Result<Vec<_>>>()?
    };
    table.column("usm", ours.iter().map(|it| it.nanoseconds));
    let calls: Vec<_> = ours
        .iter()
        .flat_map(|it| it.driver_calls)
        .map(|n| n.to_string())
        .collect();
    table.note(format!(
        "usm's driver calls in the timed rounds, by row: {}.",
        calls.join(", ")
    ));

    Ok(vec![with_peers(bench, table)])
}

/// Adds the peers' figures for the [`loads`], and the ratio to the best.
pub(super) fn with_peers(bench: &Bench, mut table: Table) -> Table {
    let loads = &loads();
    let gpu = Gpu::of(&bench.device);
    let torch = |gpu| Shim::open(gpu, shared(&bench.peers.shims()?.torch)?, c"");
    let rmm = |gpu, mode| Shim::open(gpu, shared(&bench.peers.shims()?.rmm)?, mode);
    let gpu = || shared(&gpu);
    table.peer("PyTorch", gpu().and_then(|gpu| time(loads, &torch(gpu)?)));
    for (name, mode) in [("RMM pool", c"pool"), ("RMM arena", c"arena")] {
        table.peer(name, gpu().and_then(|gpu| time(loads, &rmm(gpu, mode)?)));
    }
    let driver = gpu().and_then(|gpu| time(loads, &CudaPool::open(gpu)?));
    table.peer("cuMemAllocAsync", driver);
    table.with_speedup()
}
