//! What a raw pointer points into.

use std::ops::Range;

use super::registry;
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
/// It is `None` for any other pointer: one that is foreign, freed, or past a buffer's end.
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
    fork::check().ok()?;
    let (arena, place) = registry::find(address)?;
    let (start, len) = arena.live_range(place, address)?;
    let range = start as usize..(start + len) as usize;
    Some(PointerInfo {
        kind: arena.pool.flavour.kind,
        device: Device(arena.pool.device),
        range,
    })
}

/// The kind of memory at `ptr`, or `None` if it is not `usm`'s.
///
/// It is faster than [`pointer_info`], and never delays a thread that allocates, because it does
/// not ask whether a buffer is live there: it also answers for addresses that the pool has cached.
#[inline]
pub fn pointer_kind<T: ?Sized>(ptr: *const T) -> Option<Kind> {
    fork::check().ok()?;
    registry::find(ptr.addr() as u64).map(|(arena, _)| arena.pool.flavour.kind)
}
