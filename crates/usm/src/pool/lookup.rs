//! What a raw pointer points into.

use std::mem::ManuallyDrop;
use std::ops::Range;

use super::arena::Arena;
use super::block::{Block, Origin};
use super::registry::{self, Place};
use super::state::State;
use super::{Memory, Pool, foreign};
use crate::order::{Line, Mode};
use crate::sync::fork;
use crate::{Device, Kind};

/// The live buffer that a pointer points into: see [`pointer_info`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PointerInfo {
    /// The buffer's kind.
    pub kind: Kind,
    /// The device that it was allocated on.
    pub device: Device,
    /// Its addresses. Both halves of a split buffer report the range that was allocated.
    pub range: Range<usize>,
}

/// Describes the live buffer that holds the byte at `ptr`.
///
/// It is `None` for any other pointer: one that is unknown, freed, or past a buffer's end.
///
/// ```
/// # let queue = usm::Device::from_env()?.queue()?;
/// let buffer: usm::DeviceBuffer<u32> = queue.alloc(100)?;
/// let info = usm::pointer_info(buffer.as_ptr().wrapping_add(42)).unwrap();
/// assert_eq!((info.kind, info.range.len()), (usm::Kind::Device, 400));
/// assert_eq!(usm::pointer_info(&info), None);
/// # Ok::<(), usm::Error>(())
/// ```
#[inline]
pub fn pointer_info<T: ?Sized>(ptr: *const T) -> Option<PointerInfo> {
    describe(ptr.addr() as u64)
}

fn describe(address: u64) -> Option<PointerInfo> {
    let info = |(pool, start, len): (&Pool, u64, u64)| PointerInfo {
        kind: pool.flavour.kind,
        device: Device(pool.device),
        range: start as usize..(start + len) as usize,
    };
    let pooled = with_live_block(address, |arena, block| {
        Some((arena.pool, block.address(), block.len()))
    });
    let foreign = || fork::check().ok().and_then(|()| foreign::find(address));
    pooled.or_else(foreign).map(info)
}

/// Calls `visit` on the live block that holds `address`, under its arena's lock.
#[inline(always)]
fn with_live_block<R>(
    address: u64,
    visit: impl FnOnce(&'static Arena, &'static Block) -> Option<R>,
) -> Option<R> {
    fork::check().ok()?;
    let (arena, place) = registry::find(address)?;
    let state = arena.lock();
    let block = block_near(&state, place, address)?;
    if address.wrapping_sub(block.address()) < block.len() {
        visit(arena, block)
    } else {
        None
    }
}

/// The only block that can hold `address`.
#[inline(always)]
fn block_near(state: &State, place: Place, address: u64) -> Option<&'static Block> {
    match place {
        // SAFETY: it is the owner of a range, or 0.
        Place::Region(zone, region) => unsafe {
            Block::from_owner(state.free[zone].owner_at(region, address))
        },
        Place::View => state.stitch_near(address),
    }
}

impl Memory {
    /// Whether its address leads back to it.
    #[inline]
    pub(crate) fn can_be_found(&self) -> bool {
        matches!(self.block.origin(), Origin::Range(..) | Origin::Stitched)
    }

    /// Leaves it to [`from_raw`](Self::from_raw) to take it back. It can be found.
    #[inline]
    pub(crate) fn into_raw(self) -> *mut u8 {
        let memory = ManuallyDrop::new(self);
        memory.block.set_raw(true);
        memory.ptr()
    }

    /// The memory that was given away as `ptr`. Of several threads, only one gets it.
    pub(crate) fn from_raw(ptr: *const u8) -> Option<Self> {
        let address = ptr.addr() as u64;
        with_live_block(address, |arena, block| {
            (block.is_raw() && block.address() == address).then(|| {
                block.set_raw(false);
                Self { block, arena }
            })
        })
    }

    /// The fast path of [`from_raw`](Self::from_raw) and a drop, with `line`'s work as the last use.
    /// It tells whether it applied: this thread must own the arena.
    #[inline(always)]
    pub(crate) fn free_raw(ptr: *const u8, line: &'static Line) -> bool {
        let address = ptr.addr() as u64;
        if let Some((arena, place)) = registry::find_in_table(address)
            && let Some(mut state) = arena.state.lock_as_owner()
            && let Some(block) = block_near(&state, place, address)
            && block.is_raw()
            && block.address() == address
        {
            block.set_raw(false);
            block.uses.note(Mode::Write, line.unseen());
            state.free(block);
            return true;
        }
        false
    }

    /// The memory that was given away and holds the byte at `ptr`, which stays given away.
    pub(crate) fn borrow_raw(ptr: *const u8) -> Option<ManuallyDrop<Self>> {
        with_live_block(ptr.addr() as u64, |arena, block| {
            (block.is_raw()).then(|| ManuallyDrop::new(Self { block, arena }))
        })
    }
}

/// The kind of memory at `ptr`, or `None` if it is not `usm`'s.
///
/// It is faster than [`pointer_info`], and never delays a thread that allocates, because it does
/// not ask whether a buffer is live there: it also answers for addresses that the pool has cached.
#[inline]
pub fn pointer_kind<T: ?Sized>(ptr: *const T) -> Option<Kind> {
    fork::check().ok()?;
    let address = ptr.addr() as u64;
    let pooled = registry::find(address).map(|(arena, _)| arena.pool);
    let pool = pooled.or_else(|| Some(foreign::find(address)?.0))?;
    Some(pool.flavour.kind)
}
