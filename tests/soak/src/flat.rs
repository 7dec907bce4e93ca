//! Memory use that does not grow with the length of a run.

use std::alloc::System;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use cap::Cap;
use fastrand::Rng;
use sysinfo::{Pid, ProcessesToUpdate};
use usm::{AnyBuffer, Device, Kind, Options};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

/// A run has this many rounds, and the first half of them warms the pools up.
const ROUNDS: u64 = 20;
/// What the peak of each figure may still grow by in the median round, and in all. A leak shows in
/// every round. A step comes whenever threads first contend, and one of them gets its own arena.
const SLACK: [(&str, u64, u64); 3] = [
    ("heap", 4 << 10, 2 << 20),
    ("resident", 4 << 20, 128 << 20),
    ("reserved", 2 << 20, 128 << 20),
];

fn usage(device: &Device) -> Result<[u64; 3]> {
    let (mut system, pid) = (sysinfo::System::new(), Pid::from_u32(std::process::id()));
    system.refresh_processes(ProcessesToUpdate::Some(&[pid]), false);
    let resident = system
        .process(pid)
        .context("the system does not tell what is resident")?
        .memory();
    let stats = Kind::ALL.map(|kind| device.stats(kind));
    let reserved = stats
        .iter()
        .map(|it| it.reserved_bytes + it.staging_bytes)
        .sum();
    Ok([HEAP.allocated() as u64, resident, reserved])
}

/// `scale` multiplies the slack of a round.
fn is_flat(device: &Device, scale: u64, mut round: impl FnMut() -> Result<()>) -> Result<String> {
    let mut peaks = vec![[0; 3]];
    for _ in 0..ROUNDS {
        round()?;
        let (before, now) = (peaks[peaks.len() - 1], usage(device)?);
        peaks.push(std::array::from_fn(|index| before[index].max(now[index])));
    }
    let mut figures = Vec::new();
    for (index, (name, usually, in_all)) in SLACK.into_iter().enumerate() {
        let warm = Vec::from_iter(peaks[peaks.len() / 2..].iter().map(|peak| peak[index]));
        let mut steps = Vec::from_iter(warm.array_windows().map(|[before, after]| after - before));
        steps.sort_unstable();
        let (early, late) = (warm[0], warm[warm.len() - 1]);
        let is_flat = steps[(steps.len() - 1) / 2] <= scale * usually && late - early <= in_all;
        ensure!(is_flat, "{name} memory grows by the round: {warm:?} bytes");
        figures.push(format!("{name} {} then {} KiB", early >> 10, late >> 10));
    }
    Ok(figures.join(", "))
}

fn on_threads(count: u64, body: impl Fn() -> usm::Result<()> + Sync) -> Result<()> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|_| scope.spawn(&body)));
        (threads.into_iter())
            .try_for_each(|it| Ok(it.join().ok().context("a thread panicked")??))
    })
}

/// Each thread makes a queue, reads a buffer that another has left, and ends with work under way.
pub(crate) fn threads(device: &Device, count: u64) -> Result<String> {
    const AT_ONCE: u64 = 4;
    let left = Mutex::new(None::<AnyBuffer<u8>>);
    let live = || {
        let queue = device.queue()?;
        for kind in Kind::ALL {
            let mut buffer = queue.alloc_any(kind, 4096, Options::new())?;
            queue.upload(&[1; 4096], &mut buffer)?;
            let theirs = left.lock().expect("poisoned").take();
            if let Some(theirs) = theirs {
                queue.copy(&theirs, &mut buffer)?;
            }
            *left.lock().expect("poisoned") = Some(buffer);
        }
        Ok(())
    };
    let waves = count.div_ceil(ROUNDS * AT_ONCE);
    let round = || {
        (0..waves).try_for_each(|_| {
            on_threads(AT_ONCE, live)?;
            // Without this the device could fall ever further behind, which takes memory by right.
            let last = left
                .lock()
                .expect("poisoned")
                .as_ref()
                .map(AnyBuffer::ready);
            Ok(last.map_or(Ok(()), |mark| mark.wait())?)
        })
    };
    let figures = is_flat(device, 1, round)?;
    Ok(format!(
        "{} threads and queues; {figures}",
        waves * ROUNDS * AT_ONCE
    ))
}

/// Two threads replace buffers of every kind and of up to 1 MiB at random. Some have work on
/// another queue, and some are dropped by the other thread.
pub(crate) fn allocations(device: &Device, count: u64) -> Result<String> {
    const THREADS: u64 = 2;
    const LIVE: usize = 64;
    let (each, queues) = (
        count.div_ceil(ROUNDS * THREADS),
        [device.queue()?, device.queue()?],
    );
    let (passed, seeds) = (Mutex::new(None), Mutex::new(Rng::with_seed(0)));
    let churn = || {
        let mut rng = seeds.lock().expect("poisoned").fork();
        let mut live: [Option<AnyBuffer<u8>>; LIVE] = [const { None }; LIVE];
        for step in 0..each {
            let (kind, bits) = (Kind::ALL[rng.usize(..3)], rng.u32(..=20));
            let (len, queue) = (rng.usize(1..=1 << bits), (step >> 14) as usize % 2);
            let mut buffer = queues[queue].alloc_any(kind, len, Options::new())?;
            if step % 1024 == 0 {
                queues[1 - queue].fill(buffer.span_mut(..1)?, 1)?;
                *passed.lock().expect("poisoned") = Some(buffer);
            } else {
                live[rng.usize(..LIVE)] = Some(buffer);
            }
        }
        queues.iter().try_for_each(usm::Queue::finish)
    };
    // With this many sizes, a new arena takes several rounds to warm up.
    let figures = is_flat(device, 16, || on_threads(THREADS, churn))?;
    Ok(format!(
        "{} allocations; {figures}",
        each * ROUNDS * THREADS
    ))
}
