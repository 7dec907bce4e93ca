//! What a million live blocks add to an allocation, counted in cache misses.

use std::hint::black_box;

use anyhow::Result;
use usm::kind;

use super::time;
use crate::Bench;
use crate::allocator::Usm;
use crate::table::Table;
use crate::timing::{self, Load, Step};

const MILLION: usize = 1_000_000;

pub(super) fn run(bench: &Bench) -> Result<Vec<Table>> {
    let among = |live| {
        let load = |step| Load {
            live,
            log_sizes: 8..12,
            step,
            ..Load::MIXED
        };
        let usm = Usm::<kind::Device>::on(&bench.device);
        time(&[Step::Pair, Step::Replace].map(load), &usm)
    };
    let (few, many, miss) = (among(1000)?, among(MILLION)?, cache_miss()?);
    let added = few.iter().zip(&many).map(|(few, many)| (many - few) / miss);
    let added: Vec<_> = added.collect();
    let rows = ["4 KiB", "A random block replaced"];
    let mut table = Table::new("Among live blocks of 256 B to 4 KiB: ns per pair", rows);
    table.column("1,000 live", few);
    table.column("1,000,000 live", many);
    table.column("Added, in cache misses", added);
    table.note(format!(
        "A cache miss is a dependent read among a million lines of 128 bytes: {miss:.0} ns."
    ));
    Ok(vec![table])
}

fn cache_miss() -> Result<f64> {
    const READS: usize = 200_000;
    let mut order: Vec<_> = (0..MILLION).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut order);
    let mut lines = vec![[0; 16]; MILLION];
    for (index, &line) in order.iter().enumerate() {
        lines[line][0] = order[(index + 1) % MILLION];
    }
    let mut at = 0;
    timing::typical(READS, || {
        at = black_box((0..READS).fold(at, |at, _| lines[at][0]));
        Ok(())
    })
}
