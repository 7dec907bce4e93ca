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

/// A run has this many rounds. The most that the first half uses is what the second is held to.
const ROUNDS: u64 = 20;
/// What each figure may still grow by, since its peak depends on how threads and queues interleave.
const SLACK: [(&str, u64); 3] = [
    ("heap", 256 << 10),
    ("resident", 32 << 20),
    ("reserved", 16 << 20),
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

fn is_flat(device: &Device, mut round: impl FnMut() -> Result<()>) -> Result<String> {
    let mut peaks = [[0; 3]; 2];
    for index in 0..ROUNDS {
        round()?;
        let peak = &mut peaks[usize::from(index >= ROUNDS / 2)];
        for (peak, now) in peak.iter_mut().zip(usage(device)?) {
            *peak = now.max(*peak);
        }
    }
    let mut figures = Vec::new();
    for (index, (name, slack)) in SLACK.into_iter().enumerate() {
        let [early, late] = peaks.map(|peak| peak[index]);
        let figure = format!("{name} {} then {} KiB", early >> 10, late >> 10);
        ensure!(late <= early + slack, "memory use grows: {figure}");
        figures.push(figure);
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
    let figures = is_flat(device, round)?;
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
    let figures = is_flat(device, || on_threads(THREADS, churn))?;
    Ok(format!(
        "{} allocations; {figures}",
        each * ROUNDS * THREADS
    ))
}
