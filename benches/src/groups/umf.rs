//! `native` beside UMF's pools.

use std::hint::black_box;

use anyhow::Result;
use usm::{Device, kind};

use super::time;
use crate::Bench;
use crate::allocator::Usm;
use crate::peers::umf::{Mode, Umf};
use crate::table::Table;
use crate::timing::Load;

const LOADS: &[Load] = &[Load::PAIR, Load::MIXED];

pub(super) fn run(bench: &Bench) -> Result<Vec<Table>> {
    let rows = [
        "4 KiB",
        "Mixed",
        "Lookup: pointer_kind",
        "Lookup: pointer_info",
    ];
    let mut table = Table::new("native beside UMF: ns per pair or lookup", rows);
    table.note(
        "Both lookups stand beside umfPoolByPtr, which like pointer_kind finds only the pool.",
    );
    table.column("usm", ours()?);
    let pools = [
        ("UMF disjoint, tuned", Mode::Disjoint),
        ("UMF scalable", Mode::Scalable),
    ];
    for (name, mode) in pools {
        table.peer(
            name,
            Umf::open(&bench.peers, mode).and_then(|umf| theirs(&umf)),
        );
    }
    Ok(vec![table.with_speedup()])
}

fn ours() -> Result<Vec<f64>> {
    let usm = &Usm::<kind::Device>::on(&Device::select("native")?);
    let pairs = time(LOADS, usm)?;
    let kind = Load::MIXED.time_lookup(usm, |at| black_box(usm::pointer_kind(at)).is_some())?;
    let info = Load::MIXED.time_lookup(usm, |at| black_box(usm::pointer_info(at)).is_some())?;
    Ok([pairs, vec![kind, info]].concat())
}

fn theirs(umf: &Umf) -> Result<Vec<f64>> {
    let pairs = time(LOADS, umf)?;
    let lookup = Load::MIXED.time_lookup(umf, |at| umf.finds(at))?;
    Ok([pairs, vec![lookup; 2]].concat())
}
