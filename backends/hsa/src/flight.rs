//! Operations, and the rules for when the runtime may be given one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use usm_core::{Address, Fence, Location, Result};

use crate::device::Gpu;
use crate::dispatch::{BLOCKS, Dispatch};
use crate::engines::{self, Source};
use crate::ring::{Ring, Slot};
use crate::runtime::call;
use crate::signal::Signal;
use crate::stream::HsaFence;

/// The most copies that one queue has with the engines: enough to keep them busy, while leaving
/// room for other queues.
const COPIES_AHEAD: usize = 8;

pub(crate) enum Op {
    Copy {
        src: Source,
        dst: Address,
        bytes: usize,
    },
    Prefetch {
        at: Address,
        bytes: usize,
        to: Location,
    },
    /// Waits for another queue.
    Wait(HsaFence),
    /// Waits for a gate.
    Hold(Arc<Signal>),
    /// Writes a barrier packet, which ends after all earlier operations and packets.
    Barrier(Slot),
    /// Writes a dispatch packet.
    Dispatch(Slot, Dispatch),
    /// Ends `go`, for a barrier packet that was written ahead of its turn and will end `done`.
    Release { go: Arc<Signal>, done: Arc<Signal> },
}

/// Why an operation cannot start yet.
pub(crate) enum Obstacle {
    Signal(Arc<Signal>),
    Fence(HsaFence),
    /// The borrower's packets fill the ring, and need have no signal.
    FullRing,
}

impl Obstacle {
    /// Blocks until trying again is worthwhile.
    pub(crate) fn pause(self) -> Result<()> {
        match self {
            Self::Signal(signal) => return signal.pause(),
            Self::Fence(fence) => return fence.wait(),
            Self::FullRing => std::thread::sleep(Duration::from_micros(200)),
        }
        Ok(())
    }
}

/// An operation that the runtime or a GPU has, and that we have not seen end.
struct Flight {
    number: u64,
    done: Arc<Signal>,
    /// What it was told to wait for, which must stay 0 until it has looked.
    after: Option<Arc<Signal>>,
    /// A copy waits only for copies, so it ends whatever the application does.
    is_copy: bool,
    /// It is a packet, which later packets follow by themselves.
    is_packet: bool,
}

impl Drop for Flight {
    fn drop(&mut self) {
        if self.done.has_ended() != Ok(true) {
            // The queue has failed, and the work may still look at the signal.
            std::mem::forget(self.after.take());
        }
    }
}

/// A queue's operations that have started. They are numbered from 1, and end in that order.
#[derive(Default)]
pub(crate) struct Flights {
    /// How many have started.
    pub(crate) started: u64,
    /// Those of them that take time and may not have ended.
    flying: VecDeque<Flight>,
}

impl Flights {
    /// How many operations have ended.
    pub(crate) fn ended(&mut self) -> Result<u64> {
        while let Some(oldest) = self.flying.front() {
            if !oldest.done.has_ended()? {
                return Ok(oldest.number - 1);
            }
            self.flying.pop_front();
        }
        Ok(self.started)
    }

    /// The signal that ends once the started operations up to `number` have.
    pub(crate) fn signal(&self, number: u64) -> Option<Arc<Signal>> {
        let count = self.flying.partition_point(|f| f.number <= number);
        Some(self.flying[count.checked_sub(1)?].done.clone())
    }

    /// Whether the last operation to start may still be running, on an engine other than the ring.
    pub(crate) fn end_off_ring(&mut self) -> Result<bool> {
        self.ended()?;
        Ok(self.flying.back().is_some_and(|last| !last.is_packet))
    }

    /// Starts the next operation, unless that could block the caller or hold up another queue.
    ///
    /// # Safety
    ///
    /// The memory of `op` is as [`usm_core::Queue`] asks. Its slot is `ring`'s and unwritten.
    pub(crate) unsafe fn start(
        &mut self,
        op: &Op,
        gpu: &Gpu,
        ring: Option<&Ring>,
    ) -> Result<Option<Obstacle>> {
        let ended = self.ended()?;
        let (runtime, last) = (gpu.runtime, self.flying.back());
        let blocked_by = |signal: &Arc<Signal>| Ok(Some(Obstacle::Signal(signal.clone())));
        let after = last.map(|last| last.done.clone());
        let flight = match (op, last) {
            (Op::Wait(fence), _) if !fence.was_done() => {
                return Ok(Some(Obstacle::Fence(fence.clone())));
            }
            (Op::Hold(gate), _) if !gate.has_ended()? => return blocked_by(gate),
            (Op::Wait(_) | Op::Hold(_), _) => None,

            (Op::Copy { .. }, Some(last)) if !last.is_copy => return blocked_by(&last.done),
            (Op::Copy { .. }, _) if self.flying.len() >= COPIES_AHEAD => {
                return blocked_by(&self.flying[0].done);
            }
            (&Op::Copy { src, dst, bytes }, _) => {
                let done = Signal::new(runtime)?;
                let place = match gpu.engines.enter(&done) {
                    Ok(place) => place,
                    Err(busy) => return done.end().and(blocked_by(&busy)),
                };
                // SAFETY: the caller vouched for the memory, and the flight keeps `after`.
                unsafe { engines::copy(gpu, place, src, dst, bytes, after.as_deref(), &done) }
                    .inspect_err(|_| _ = done.end())?;
                Some((done, after))
            }

            (Op::Prefetch { .. } | Op::Release { .. }, Some(last)) => {
                return blocked_by(&last.done);
            }
            (&Op::Prefetch { at, bytes, to }, None) => {
                let (done, to) = (Signal::new(runtime)?, gpu.agent_at(to));
                let (at, none) = (at.ptr.cast(), std::ptr::null());
                // SAFETY: the caller vouched for the memory.
                unsafe {
                    call!(runtime.hsa_amd_svm_prefetch_async(at, bytes, to, 0, none, done.raw))
                }
                .inspect_err(|_| _ = done.end())?;
                Some((done, None))
            }
            (Op::Release { go, done }, None) => {
                go.end()?;
                Some((done.clone(), Some(go.clone())))
            }

            (Op::Dispatch(..), Some(last)) if !last.is_packet => return blocked_by(&last.done),
            (Op::Dispatch(..), _) if self.started - ended >= BLOCKS => {
                // Waiting for half of them lets the worker start many for each time that it wakes.
                return blocked_by(&self.flying[self.flying.len() / 2].done);
            }
            (Op::Dispatch(slot, dispatch), _) => match ring
                .and_then(|it| Some((it, it.kernargs.as_ref()?)))
            {
                Some((ring, kernargs)) if ring.has_room(*slot)? => {
                    let (done, mut packet) = (Signal::new(runtime)?, dispatch.packet);
                    packet.completion_signal = done.raw;
                    // SAFETY: fewer than `BLOCKS` operations are unfinished, and the caller vouched
                    // for the slot and the launch.
                    unsafe {
                        packet.kernarg_address = kernargs.store(self.started + 1, dispatch).cast();
                        ring.write_dispatch(*slot, &packet)?;
                    }
                    Some((done, None))
                }
                _ => return Ok(Some(Obstacle::FullRing)),
            },

            (&Op::Barrier(slot), _) => match ring {
                Some(ring) if ring.has_room(slot)? => {
                    let done = Signal::new(runtime)?;
                    // SAFETY: the caller vouched for the slot, and the flight keeps `after`.
                    unsafe { ring.write_barrier(slot, after.as_deref(), &done) }?;
                    Some((done, after))
                }
                _ => return Ok(Some(Obstacle::FullRing)),
            },
        };
        self.started += 1;
        self.flying.extend(flight.map(|(done, after)| Flight {
            number: self.started,
            done,
            after,
            is_copy: matches!(op, Op::Copy { .. }),
            is_packet: matches!(op, Op::Barrier(_) | Op::Release { .. } | Op::Dispatch(..)),
        }));
        Ok(None)
    }
}
