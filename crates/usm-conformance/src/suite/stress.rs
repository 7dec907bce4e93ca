//! Threads that share queues and buffers work a pool at its limit, from fixed seeds.

use fastrand::Rng;
use parking_lot::Mutex;
use usm::{AnyBuffer, Error, Kind, Options, Queue};

use crate::check::{Checked, case, same};
use crate::proxy::Quirks;
use crate::rig::{MIB, Rig, on_threads, queues};
use crate::stall::Stall;

tests! {
    a_pool_of_pages_keeps_every_value [Bytes, Pages],
    a_pool_of_slabs_keeps_every_value [Bytes],
}

const THREADS: u64 = 4;
const STEPS: u32 = 400;
const LIMIT: u64 = 16 * MIB as u64;

fn a_pool_of_pages_keeps_every_value(rig: &Rig) -> Checked {
    stress(rig, Quirks::NONE, &[Kind::Device])
}

fn a_pool_of_slabs_keeps_every_value(rig: &Rig) -> Checked {
    stress(rig, Quirks::SLABS, &Kind::ALL)
}

fn stress(rig: &Rig, quirks: Quirks, kinds: &[Kind]) -> Checked {
    let device = rig.private(quirks)?;
    let (queues, passed) = (queues::<3>(&device)?, Mutex::default());
    (kinds.iter()).try_for_each(|kind| device.set_limit(*kind, LIMIT))?;
    on_threads(THREADS, |seed| {
        let mut worker = Worker {
            rng: Rng::with_seed(seed),
            queues: &queues,
            kinds,
            passed: &passed,
            own: Vec::new(),
            stall: None,
        };
        for step in 0..STEPS {
            case(format_args!("seed {seed}, step {step}"), || worker.step())?;
        }
        worker.own.iter().try_for_each(|it| it.verify(&queues[0]))
    })?;
    (passed.into_inner().iter()).try_for_each(|it| it.verify(&queues[0]))?;
    for &kind in kinds {
        let stats = device.stats(kind);
        check_eq!(stats.live_bytes, 0);
        check_eq!(stats.reserved_bytes, device.held(kind));
        check!(stats.peak_reserved_bytes <= LIMIT, "{stats:?}");
        // Nothing is left in pieces.
        queues[0].alloc_any::<u8>(kind, LIMIT as usize, Options::new())?;
    }
    Ok(())
}

/// A buffer, and the value of each of its elements.
struct Tagged {
    buffer: AnyBuffer<u32>,
    tag: u32,
}

impl Tagged {
    fn verify(&self, queue: &Queue) -> Checked {
        let expected = self.tag.to_ne_bytes().repeat(self.buffer.len());
        same(
            &queue.to_vec(self.buffer.span(..)?.cast::<u8>()?)?,
            &expected,
        )
    }
}

struct Worker<'a> {
    rng: Rng,
    queues: &'a [Queue],
    kinds: &'a [Kind],
    /// Buffers on their way from one thread to another.
    passed: &'a Mutex<Vec<Tagged>>,
    own: Vec<Tagged>,
    stall: Option<Stall>,
}

impl Worker<'_> {
    fn queue(&mut self) -> Queue {
        self.queues[self.rng.usize(..self.queues.len())].clone()
    }

    /// A new buffer, unless the limit is in the way. Then half of this thread's are dropped.
    fn alloc(&mut self, len: usize) -> Checked<Option<AnyBuffer<u32>>> {
        let kind = self.kinds[self.rng.usize(..self.kinds.len())];
        let options = match self.rng.u8(..16) {
            0 => Options::new().alignment(1 << self.rng.u32(9..22)),
            1 => Options::new().dedicated(),
            _ => Options::new(),
        };
        match self.queue().alloc_any(kind, len, options) {
            Err(Error::OutOfMemory(_)) => {
                self.own.truncate(self.own.len() / 2);
                Ok(None)
            }
            buffer => Ok(Some(buffer?)),
        }
    }

    fn add(&mut self) -> Checked {
        let most = [64, 4 << 10, 256 << 10, 1 << 20][self.rng.usize(..4)];
        let (len, tag) = (self.rng.usize(1..=most), self.rng.u32(..));
        if let Some(mut buffer) = self.alloc(len)? {
            self.queue().fill(&mut buffer, tag)?;
            self.own.push(Tagged { buffer, tag });
        }
        Ok(())
    }

    fn step(&mut self) -> Checked {
        let action = self.rng.u8(..100);
        if action < 35 || self.own.is_empty() {
            return self.add();
        }
        let mut it = self.own.swap_remove(self.rng.usize(..self.own.len()));
        let (queue, len, tag) = (self.queue(), it.buffer.len(), it.tag);
        match action {
            ..55 => drop(it),
            55..65 => it.verify(&queue)?,
            // The source is dropped while it is being read.
            65..80 => {
                if let Some(mut buffer) = self.alloc(len)? {
                    queue.copy(&it.buffer, &mut buffer)?;
                    self.own.push(Tagged { buffer, tag });
                }
            }
            80..86 => {
                it.tag = self.rng.u32(..);
                queue.fill(&mut it.buffer, it.tag)?;
                self.own.push(it);
            }
            86..90 => match it.buffer.split_at(self.rng.usize(..=len)) {
                Err(rejected) if matches!(rejected.error, Error::OutOfMemory(_)) => {}
                halves => {
                    let halves = <[_; 2]>::from(halves?);
                    self.own.extend(halves.map(|buffer| Tagged { buffer, tag }));
                }
            },
            90..97 => {
                let others = std::mem::replace(&mut *self.passed.lock(), vec![it]);
                self.own.extend(others);
            }
            97..99 => self.stall = Some(Stall::brief(&queue)?),
            _ => queue.device().trim()?,
        }
        Ok(())
    }
}
