//! The loops that time every allocator.
//!
//! A load is a seeded sequence of steps, the same for all. Each of [`WARM_UPS`] passes runs as much of
//! it as fits in [`PASS`], so that slow allocators do not take minutes. The figure is the median of
//! [`ROUNDS`] more passes as long as the last, each from its first thread's start to its last one's end.

use std::hint::black_box;
use std::ops::Range;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use fastrand::Rng;
use parking_lot::Mutex;

use crate::allocator::Allocator;

const WARM_UPS: usize = 3;
const ROUNDS: usize = 5;
const PASS: Duration = Duration::from_millis(80);
/// A pass is a multiple of this many steps.
const CHUNK: usize = 2000;
/// The most steps in a pass, unless there are more live blocks than that.
const STEPS: usize = 200_000;

/// What each thread does.
#[derive(Clone)]
pub(crate) struct Load {
    /// The blocks that it holds.
    pub(crate) live: usize,
    /// Their sizes are log-uniform between these powers of two.
    pub(crate) log_sizes: Range<u32>,
    pub(crate) step: Step,
    pub(crate) threads: usize,
    pub(crate) streams: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Step {
    /// Allocates 4 KiB and frees them.
    Pair,
    /// Frees a random block, and allocates one of a random size in its place.
    Replace,
}

/// What the timed rounds of a load took.
pub(crate) struct Timed {
    /// For each step of each thread.
    pub(crate) nanoseconds: f64,
    pub(crate) driver_calls: Option<u64>,
}

impl Load {
    pub(crate) const PAIR: Self = Self {
        live: 0,
        step: Step::Pair,
        ..Self::MIXED
    };
    pub(crate) const MIXED: Self = Self {
        live: 1000,
        log_sizes: 8..24,
        step: Step::Replace,
        threads: 1,
        streams: 1,
    };

    fn size(&self, random: &mut Rng) -> u32 {
        let [low, high] = [self.log_sizes.start, self.log_sizes.end].map(f64::from);
        (low + (high - low) * random.f64()).exp2() as u32
    }

    pub(crate) fn time<A: Allocator>(&self, allocator: &A) -> Result<Timed> {
        let streams = (0..self.streams).map(|number| allocator.stream(number));
        let streams = streams.collect::<Result<Vec<_>>>()?;
        let (barrier, common) = (Barrier::new(self.threads), AtomicUsize::new(usize::MAX));
        let calls = Mutex::new(Vec::new());
        let run = |thread: usize| {
            let mut worker = Worker::new(self, allocator, &streams[thread % self.streams], thread);
            // A thread that has failed keeps meeting the others at the barrier.
            let mut together = |work: &mut dyn FnMut(&mut Worker<'_, A>) -> Result<()>| {
                barrier.wait();
                if let Err(error) = worker.as_mut().map_or(Ok(()), work) {
                    worker = Err(error);
                }
            };
            (1..WARM_UPS).for_each(|_| together(&mut |worker| worker.fit().map(drop)));
            together(&mut |worker| {
                worker
                    .fit()
                    .map(|steps| _ = common.fetch_min(steps, Relaxed))
            });
            let count_calls = || {
                if barrier.wait().is_leader() {
                    calls.lock().push(allocator.driver_calls());
                }
                barrier.wait();
            };
            count_calls();
            let mut rounds = Vec::new();
            for _ in 0..ROUNDS {
                together(&mut |worker| {
                    let start = Instant::now();
                    worker.run(0..common.load(Relaxed))?;
                    rounds.push(start..Instant::now());
                    Ok(())
                });
            }
            count_calls();
            worker.map(|_| rounds)
        };
        let threads = std::thread::scope(|scope| {
            let spawn = |thread| scope.spawn(move || run(thread));
            let threads: Vec<_> = (0..self.threads).map(spawn).collect();
            let ended = threads.into_iter().map(|thread| thread.join());
            let rounds = ended.map(|ended| ended.map_err(|_| anyhow!("a thread panicked"))?);
            rounds.collect::<Result<Vec<_>>>()
        })?;
        let whole = |round: usize| {
            let spans = threads.iter().map(|rounds| rounds[round].clone());
            let span = spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?;
            Some((span.end - span.start).as_secs_f64() * 1e9)
        };
        let calls = calls.into_inner();
        Ok(Timed {
            nanoseconds: median((0..ROUNDS).filter_map(whole)) / common.into_inner() as f64,
            driver_calls: calls[1].zip(calls[0]).map(|(after, before)| after - before),
        })
    }

    /// Nanoseconds to look up a random byte of a random live block. `finds` must find it.
    pub(crate) fn time_lookup<A: Allocator>(
        &self,
        allocator: &A,
        finds: impl Fn(*const u8) -> bool,
    ) -> Result<f64> {
        let stream = allocator.stream(0)?;
        let worker = Worker::new(self, allocator, &stream, 0)?;
        let blocks: Vec<_> = worker.blocks.iter().flatten().map(A::address).collect();
        let inside = |&(slot, bytes): &(u32, u32)| {
            blocks[slot as usize].wrapping_add((bytes % worker.sizes[slot as usize]) as usize)
        };
        let pointers: Vec<_> = worker.steps.iter().map(inside).collect();
        typical(pointers.len(), || {
            let found = pointers.iter().filter(|&&pointer| finds(pointer)).count();
            ensure!(found == pointers.len(), "a live pointer was not found");
            Ok(())
        })
    }
}

/// One thread's blocks and steps.
struct Worker<'a, A: Allocator> {
    allocator: &'a A,
    stream: &'a A::Stream,
    step: Step,
    blocks: Vec<Option<A::Block>>,
    /// Those of the first blocks.
    sizes: Vec<u32>,
    /// A slot of `blocks`, and its next size.
    steps: Vec<(u32, u32)>,
}

impl<'a, A: Allocator> Worker<'a, A> {
    fn new(load: &Load, allocator: &'a A, stream: &'a A::Stream, thread: usize) -> Result<Self> {
        allocator.enter()?;
        let random = &mut Rng::with_seed(thread as u64);
        let sizes = (0..load.live).map(|_| load.size(random)).collect();
        let step = |_| (random.u32(..load.live.max(1) as u32), load.size(random));
        let mut worker = Self {
            allocator,
            stream,
            step: load.step,
            blocks: Vec::new(),
            sizes,
            steps: (0..STEPS.max(load.live)).map(step).collect(),
        };
        for &bytes in &worker.sizes {
            let block = allocator.allocate(stream, bytes as usize)?;
            worker.blocks.push(Some(block));
        }
        Ok(worker)
    }

    /// Runs as many steps as fit in a pass, and returns how many that is.
    fn fit(&mut self) -> Result<usize> {
        let (start, mut done) = (Instant::now(), 0);
        while done == 0 || start.elapsed() < PASS && done + CHUNK <= self.steps.len() {
            self.run(done..done + CHUNK)?;
            done += CHUNK;
        }
        Ok(done)
    }

    #[inline(never)]
    fn run(&mut self, steps: Range<usize>) -> Result<()> {
        let (allocator, stream) = (self.allocator, self.stream);
        match self.step {
            Step::Pair => {
                for _ in steps {
                    let block = allocator.allocate(stream, black_box(4096))?;
                    // SAFETY: it has just been allocated there.
                    unsafe { allocator.free(stream, black_box(block)) }?;
                }
            }
            Step::Replace => {
                for &(slot, bytes) in &self.steps[steps] {
                    let slot = &mut self.blocks[slot as usize];
                    if let Some(block) = slot.take() {
                        // SAFETY: all of the worker's blocks were allocated there.
                        unsafe { allocator.free(stream, block) }?;
                    }
                    *slot = Some(allocator.allocate(stream, bytes as usize)?);
                }
            }
        }
        Ok(())
    }
}

impl<A: Allocator> Drop for Worker<'_, A> {
    fn drop(&mut self) {
        for block in self.blocks.drain(..).flatten() {
            // SAFETY: all of the worker's blocks were allocated there.
            _ = unsafe { self.allocator.free(self.stream, block) };
        }
    }
}

/// Nanoseconds for each of the `count` things that `work` does.
pub(crate) fn each(count: usize, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() * 1e9 / count as f64)
}

/// The median of [`each`], after a warm-up.
pub(crate) fn typical(count: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let rounds = (0..ROUNDS).map(|_| each(count, &mut work));
    Ok(median(rounds.collect::<Result<Vec<_>>>()?))
}

/// The middle one of some values, or NaN if there are none.
pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts its live blocks, and has room for so many.
    struct Counted(AtomicUsize, usize);

    impl Allocator for Counted {
        type Stream = ();
        type Block = ();

        fn stream(&self, _: usize) -> Result<()> {
            Ok(())
        }

        fn allocate(&self, (): &(), bytes: usize) -> Result<()> {
            ensure!((256..16 << 20).contains(&bytes));
            let more = |live| (live < self.1).then_some(live + 1);
            ensure!(self.0.fetch_update(Relaxed, Relaxed, more).is_ok(), "full");
            Ok(())
        }

        unsafe fn free(&self, (): &(), (): ()) -> Result<()> {
            self.0.fetch_sub(1, Relaxed);
            Ok(())
        }

        fn address((): &()) -> *const u8 {
            std::ptr::null()
        }
    }

    #[test]
    fn a_load_holds_exactly_its_blocks_and_a_failure_ends_every_thread() {
        let load = Load {
            threads: 2,
            ..Load::MIXED
        };
        for (room, fits) in [(2000, true), (1999, false)] {
            let allocator = Counted(AtomicUsize::new(0), room);
            assert_eq!(load.time(&allocator).is_ok(), fits);
            assert_eq!(allocator.0.into_inner(), 0);
        }
    }
}
