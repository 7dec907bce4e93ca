//! What a request does when the pool cannot grow, from the least harmful step to the error.

use usm_alloc::MAX_SIZE;
use usm_core::OutOfMemory;

use super::account::{Bound, Grown};
use super::arena::Arena;
use super::block::Zone;
use super::want::Want;
use super::{Memory, Pool};
use crate::{Error, Kind, Result};

/// How often to release everything and try again while other threads keep freeing.
const ROUNDS: usize = 16;

impl Pool {
    /// Serves a request that found no free range in `arena`.
    #[cold]
    pub(super) fn supply(&'static self, arena: &'static Arena, want: Want) -> Result<Memory> {
        self.insist(want.len, || self.try_everything(arena, want))
    }

    /// Repeats an attempt to get `len` bytes for as long as the application releases something.
    pub(super) fn insist<T>(&self, len: u64, attempt: impl Fn() -> Result<Grown<T>>) -> Result<T> {
        loop {
            let bound = match attempt()? {
                Ok(granted) => return Ok(granted),
                Err(bound) => bound,
            };
            let report = self.report(len, bound)?;
            if !self.device.ask_for_memory(&report) {
                return Err(Error::OutOfMemory(Box::new(report)));
            }
        }
    }

    fn try_everything(&'static self, arena: &'static Arena, want: Want) -> Result<Grown<Memory>> {
        if want.size > MAX_SIZE {
            self.release()?;
            return Ok(Err(Bound::LargestAllocation(
                MAX_SIZE.min(self.device.raw.info().max_allocation_bytes),
            )));
        }
        let mut outcome = self.reuse_or_grow(arena, want)?;
        for _ in 0..ROUNDS {
            for borrows in [false, true] {
                if outcome.is_err() {
                    outcome = self.scrape(arena, want, borrows)?;
                }
            }
            let Err(bound) = outcome else { break };
            let calls = self.device.driver_calls();
            let released = match bound {
                Bound::Limit(_) => self.device.release(self.flavour.kind),
                _ => self.device.release_all(),
            };
            let has_released = self.device.driver_calls() != calls;
            outcome = self.scrape(arena, want, false)?;
            if outcome.is_ok() {
                break;
            }
            // What a fault kept from being released is the cause of the shortage.
            released?;
            if !self.freeze_busy(bound) && !has_released {
                break;
            }
        }
        Ok(outcome)
    }

    /// Sets aside the memory that other threads freed during a release and that is still busy, so
    /// that the next release gets it. Tells whether there was any.
    fn freeze_busy(&self, bound: Bound) -> bool {
        let helps = |kind: &Kind| *kind == self.flavour.kind || !matches!(bound, Bound::Limit(_));
        let pools = (Kind::ALL.into_iter().filter(helps)).flat_map(|kind| self.device.pools(kind));
        let mut found = false;
        for arena in pools.flat_map(Pool::arenas) {
            let mut state = arena.lock();
            state.flush(usize::MAX);
            if !state.awaited(None).is_empty() {
                state.free.freeze();
                found = true;
            }
        }
        found
    }

    /// Looks in every zone of every arena, and grows as little as it can. If it `borrows`, it also
    /// takes memory that other queues are busy with, and the new buffer's work waits for theirs.
    fn scrape(
        &'static self,
        own: &'static Arena,
        want: Want,
        borrows: bool,
    ) -> Result<Grown<Memory>> {
        let (want, mut arenas) = (want.thoroughly(), self.arenas());
        arenas.sort_by_key(|arena| !std::ptr::eq(*arena, own));
        let zones = if Zone::of(want.size) == Zone::Small {
            Zone::BOTH
        } else {
            [Zone::Large, Zone::Small]
        };
        for &arena in &arenas {
            if borrows {
                arena.lock().borrow_all(want.line);
            }
            if let Some(block) = arena.reuse(want, &zones) {
                return Ok(Ok(Memory { block, arena }));
            }
        }
        let mut outcome = Err(Bound::Capacity);
        for arena in arenas {
            outcome = arena.grow(want, true)?.map(|block| Memory { block, arena });
            if outcome.is_ok() {
                break;
            }
        }
        Ok(outcome)
    }

    fn report(&self, requested: u64, bound: Bound) -> Result<OutOfMemory> {
        self.device
            .out_of_memory(self.flavour.kind, requested, bound.to_string())
    }
}
