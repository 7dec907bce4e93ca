//! Allocating inside kernels, beside CUDA's `malloc` and beside counters that never reuse a block.
//!
//! In a round every work-item allocates a block, two kernels write and check every word, and
//! another frees. The first and last are timed. Any failed, misaligned or overlapping block is an error.

mod contender;

use anyhow::Result;
use usm::HeapMode::{Bump, General};
use usm::{DeviceType, Error};

use self::contender::{Contender, Sizes};
use crate::Bench;
use crate::table::Table;
use crate::timing::median;

const MOST_ITEMS: usize = 1 << 20;
/// The heap's bytes for each work-item.
const SHARE: usize = 8 << 10;
const ROUNDS: u32 = 5;
/// No round follows one that took more microseconds.
const PATIENCE: f64 = 100e3;
const SIZES: [(&str, u32, u32); 6] = [
    ("16 B", 16, 0),
    ("64 B", 64, 0),
    ("256 B", 256, 0),
    ("1 KiB", 1024, 0),
    ("4 KiB", 4096, 0),
    ("Mixed", 16, 4081),
];

pub(super) fn run(bench: &Bench) -> Result<Vec<Table>> {
    let (queue, info) = (&bench.device.queue()?, bench.device.info());
    let is_large = info.device_type == DeviceType::Gpu && info.memory_bytes >= 24 << 30;
    let items = if is_large { MOST_ITEMS } else { 1 << 15 };
    // CUDA's `malloc` is too slow for more than a few.
    let (bytes, few) = (items * SHARE, items / 16);
    let rows = SIZES.map(|(name, ..)| name);
    let title = format!(
        "{items} work-items allocate and free in {} MiB: µs",
        bytes >> 20
    );
    let mut times = Table::new(&title, rows);
    if let Err(Error::Unsupported(why) | Error::Unavailable(why)) = bench.device.compile("") {
        times.note(format!("Skipped: {why}"));
        return Ok(vec![times]);
    }
    let mut full = Table::new("Filling the heap", rows);
    let mut graph = Table::new(
        "Growing adjacency lists: µs",
        [few, items].map(|count| format!("{count} vertices")),
    );

    for (name, mode) in [("General", General), ("Bump", Bump)] {
        let usm = &mut Contender::usm(queue, bytes, mode)?;
        let rounds = each_size(usm, items)?;
        times.column(name, medians(&rounds));
        times.column("its first round", rounds.iter().map(|it| it[0]));
        graph.column(name, [grow(usm, few)?, grow(usm, items)?]);
        let fills = SIZES.map(|(_, least, spread)| fill(usm, items, least, spread));
        let fills = fills.into_iter().collect::<Result<Vec<_>>>()?;
        full.column(&format!("{name}: % used"), fills.iter().map(|it| it.0));
        full.column("µs to fail", fills.iter().map(|it| it.1));
    }
    for (name, count) in [("One counter", 1), ("256 counters", 256)] {
        let counters = &mut Contender::counters(queue, bytes, count)?;
        times.column(name, medians(&each_size(counters, items)?));
    }
    bench.device.trim()?;
    match &mut Contender::malloc(queue, bytes) {
        Ok(malloc) => {
            let name = format!("CUDA malloc, only {few}");
            graph.peer("CUDA malloc", Ok(vec![grow(malloc, few)?, f64::NAN]));
            times.column(&name, medians(&each_size(malloc, few)?));
        }
        Err(error) => times.note(format!("Skipped CUDA malloc: {error:#}")),
    }
    times.note("Mixed is uniform from 16 to 4,096 B, and redrawn each round.");
    times.note("Bump and the counters free nothing, but their freeing kernel is timed too.");
    full.note("Used: bytes asked for before the first null, over the heap and its bookkeeping.");
    full.note("To fail: one kernel of all the work-items, once the heap is full.");
    Ok(vec![times, full, graph.with_speedup()])
}

fn medians(rounds: &[Vec<f64>]) -> impl Iterator<Item = f64> {
    rounds.iter().map(|times| median(times.iter().copied()))
}

/// The time of each round, from an empty heap on. `round` gets a seed.
fn rounds(
    who: &mut Contender,
    round: impl Fn(&mut Contender, u32) -> Result<f64>,
) -> Result<Vec<f64>> {
    who.reset()?;
    let mut times = Vec::new();
    for seed in 0..ROUNDS {
        if times.last().is_none_or(|&last| last < PATIENCE) {
            times.push(round(who, seed)?);
            who.end_round()?;
        }
    }
    Ok(times)
}

/// Has the driver do its work for a kernel's first launch, which is no part of a first round.
fn warm(who: &mut Contender, kernel: &str) -> Result<()> {
    who.reset()?;
    who.launch(kernel, 1, [16, 0, 0])?;
    who.launch("release", 1, [16, 0, 0])
}

fn each_size(who: &mut Contender, items: usize) -> Result<Vec<Vec<f64>>> {
    warm(who, "allocate")?;
    let of_size = |(_, least, spread)| {
        rounds(who, |who, seed| {
            let sizes = [least, spread, seed];
            let allocating = who.time("allocate", items, sizes)?;
            who.launch("paint", items, sizes)?;
            who.launch("check", items, sizes)?;
            Ok(allocating + who.time("release", items, sizes)?)
        })
    };
    SIZES.into_iter().map(of_size).collect()
}

/// The time to build a graph, in which allocating and freeing interleave and lanes diverge.
fn grow(who: &mut Contender, vertices: usize) -> Result<f64> {
    warm(who, "grow")?;
    let times = rounds(who, |who, seed| {
        let seed: Sizes = [0, 0, seed];
        let time = who.time("grow", vertices, seed)?;
        who.launch("walk", vertices, seed)?;
        who.launch("release", vertices, seed).map(|()| time)
    });
    times.map(median)
}

/// The percentage of the footprint that is asked for in launches before the first with a null, and
/// the time of a launch on the full heap.
fn fill(who: &mut Contender, items: usize, least: u32, spread: u32) -> Result<(f64, f64)> {
    who.reset()?;
    // A launch asks for at most a 32nd of the heap.
    let batch = items.min(items * SHARE / 32 / (least + spread).next_power_of_two() as usize);
    let mut asked = 0.0;
    for seed in 0.. {
        who.launch("allocate", batch, [least, spread, seed])?;
        who.launch("tally", batch, [least, spread, seed])?;
        match who.take_counts()? {
            [0, _, bytes] => asked += f64::from(bytes),
            _ => break,
        }
    }
    who.launch("allocate", items, [least, spread, 0])?;
    let failing = who.time("allocate", items, [least, spread, 1])?;
    let footprint = who.heap().map_or(f64::NAN, |heap| heap.footprint() as f64);
    Ok((100.0 * asked / footprint, failing))
}
