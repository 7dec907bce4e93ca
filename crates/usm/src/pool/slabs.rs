//! Growing an arena by plain driver allocations.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use usm_alloc::pages::MIN_BYTES as PAGE;
use usm_alloc::{MAX_SIZE, UNIT};
use usm_core::{Allocation, MapAccess, Request};

use super::account::{Bound, Charge, Grown};
use super::arena::Arena;
use super::block::{Block, Zone};
use super::free::COMMON;
use super::registry::{Place, Registration};
use super::state::{State, Want};
use crate::{Kind, Result};

/// One driver allocation, as one region.
pub(super) struct Slab {
    // The fields drop in this order: the address is forgotten before the driver can reuse it.
    _registration: Registration,
    allocation: Box<dyn Allocation>,
    charge: Charge,
    /// How the CPU has it mapped, on a device that needs that. Such a slab is one block.
    mapped: Mutex<Option<MapAccess>>,
}

impl Slab {
    /// Maps the slab for `access`, or with `None` unmaps it.
    ///
    /// # Safety
    ///
    /// No unfinished work conflicts with `access`, and if that differs from the present mapping,
    /// the CPU has finished with the present one.
    pub(super) unsafe fn remap(
        &self,
        access: impl FnOnce(Option<MapAccess>) -> Option<MapAccess>,
    ) -> Result<()> {
        let mut mapped = self.mapped.lock();
        let access = access(*mapped);
        if mapped.is_some() && *mapped != access {
            // SAFETY: it is mapped, and the caller vouches for the CPU.
            unsafe { self.allocation.unmap() }?;
            *mapped = None;
        }
        if let (None, Some(access)) = (*mapped, access) {
            // SAFETY: it is not mapped, and the caller vouches for the work.
            unsafe { self.allocation.map(access) }?;
            *mapped = Some(access);
        }
        Ok(())
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // SAFETY: a slab is dropped only when no buffer has any of it.
        if let Err(error) = unsafe { self.remap(|_| None) } {
            log::warn!("{error}");
        }
        self.charge.account.count_call();
    }
}

/// An arena's slabs, by their first aligned address.
#[derive(Default)]
pub(super) struct Slabs {
    by_address: BTreeMap<u64, Arc<Slab>>,
    bytes: [u64; 2],
}

impl Slabs {
    pub(super) fn bytes(&self, zone: Zone) -> u64 {
        self.bytes[zone as usize]
    }

    pub(super) fn holding(&self, address: u64) -> Option<Arc<Slab>> {
        self.by_address
            .range(..=address)
            .next_back()
            .map(|(_, slab)| slab.clone())
    }

    /// The size to grow by when nothing is short: in proportion to the arena, so that growth is
    /// rare and the unused end of the last slab is a small part of the whole.
    fn generous_size(&self, arena: &Arena, want: Want) -> u64 {
        let zone = Zone::of(want.size);
        let least = want.size + want.align.saturating_sub(PAGE);
        if arena.pool.is_mapped {
            // A few sizes to each doubling, so that a whole slab can serve the next request.
            return want.size.next_multiple_of(1 << (want.size.ilog2() - 3));
        }
        let step = match zone {
            _ if arena.pool.is_whole() => return want.size,
            Zone::Small => (self.bytes(zone) / 8).min(32 << 20),
            // Pinning is slow, and the system cannot use what is pinned.
            Zone::Large if arena.pool.flavour.kind == Kind::Device => {
                (self.bytes(zone) / 8).min(256 << 20)
            }
            Zone::Large if want.size < 16 << 20 => (self.bytes(zone) / 8).min(64 << 20),
            Zone::Large => 0,
        };
        least.max(step).next_multiple_of(PAGE)
    }

    /// Adds a slab and takes a block from it.
    pub(super) fn grow(
        &mut self,
        arena: &'static Arena,
        want: Want,
    ) -> Result<Grown<&'static Block>> {
        let pool = arena.pool;
        let zone = Zone::of(want.size);
        let largest = pool.device.raw.info().max_allocation_bytes.min(MAX_SIZE) / UNIT * UNIT;
        let mut is_short = false;
        loop {
            let padding = want.align
                - if pool.misaligns.load(Relaxed) {
                    0
                } else {
                    UNIT
                };
            let least = want.size + padding;
            if least > largest {
                return Ok(Err(Bound::LargestAllocation(largest)));
            }
            let most = if is_short {
                least
            } else {
                self.generous_size(arena, want) + padding * u64::from(pool.is_whole())
            };
            let charge = match pool.admit(least, most.min(largest), UNIT)? {
                Ok(charge) => charge,
                Err(bound) => return Ok(Err(bound)),
            };
            let request = Request {
                kind: pool.flavour.kind,
                bytes: charge.bytes as usize,
                grain: pool.flavour.grain,
            };
            charge.account.count_call();
            let Some(allocation) = pool.device.raw.allocate(request)? else {
                if charge.bytes == least {
                    return Ok(Err(Bound::Capacity));
                }
                is_short = true;
                continue;
            };
            let base = allocation.address().as_ptr().expose_provenance() as u64;
            let (start, end) = (
                base.next_multiple_of(want.align),
                (base + charge.bytes) / UNIT * UNIT,
            );
            if start + want.size > end {
                // Only a driver that does not align to 256 bytes gets here, and only once.
                pool.misaligns.store(true, Relaxed);
                charge.account.count_call();
                continue;
            }
            charge.confirm();
            let first = if pool.is_whole() {
                start
            } else {
                base.next_multiple_of(UNIT)
            };
            let size = if pool.is_whole() {
                end - start
            } else {
                want.size
            };
            let (region, block) = {
                let mut state = arena.lock();
                state.free.serve(want.line);
                let range = state.free[zone].add_region(first, end - first, COMMON);
                (
                    range.region,
                    state.take_at(want.with_size(size), zone, range.id, start),
                )
            };
            let _registration = Registration::new(first..end, arena, Place::Region(zone, region));
            self.bytes[zone as usize] += charge.bytes;
            let slab = Slab {
                _registration,
                allocation,
                charge,
                mapped: Mutex::new(None),
            };
            self.by_address.insert(first, Arc::new(slab));
            return Ok(Ok(block));
        }
    }

    /// Removes the slabs that are wholly free and idle. Dropping them can wait for the device.
    pub(super) fn remove_idle(&mut self, state: &mut State) -> Vec<Arc<Slab>> {
        let mut removed = Vec::new();
        for zone in Zone::BOTH {
            for range in state.free.idle(zone, 0) {
                if state.free[zone].fills_region(range.id)
                    && let Some(slab) = self.by_address.remove(&range.start)
                {
                    state.free[zone].remove_region(range.id);
                    self.bytes[zone as usize] -= slab.charge.bytes;
                    removed.push(slab);
                }
            }
        }
        removed
    }
}
