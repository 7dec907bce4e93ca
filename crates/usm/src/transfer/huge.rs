//! New memory, quickly: huge pages that several threads fault in.

use std::ptr::NonNull;

use memmap2::{MmapMut, MmapRaw};
use usm_core::{Allocation, Request};

use super::crew::{Crew, Work};
use crate::Kind;

const PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;

/// Whole huge pages to write to for the first time.
struct Touch {
    start: *mut u8,
    count: usize,
}

// SAFETY: its parts write different bytes.
unsafe impl Sync for Touch {}

impl Work for Touch {
    fn parts(&self) -> usize {
        self.count
    }

    unsafe fn run(&self, part: usize) {
        // The system may have no huge page to give.
        for at in (part * HUGE_PAGE..(part + 1) * HUGE_PAGE).step_by(PAGE) {
            // SAFETY: the caller of `populate` vouched for the range.
            unsafe { self.start.add(at).write_volatile(0) };
        }
    }
}

/// Has the system back a range that is about to be filled.
///
/// # Safety
///
/// The range is valid for writes, and its contents do not matter.
pub(super) unsafe fn populate(ptr: *mut u8, len: usize) {
    let skip = ptr.align_offset(HUGE_PAGE).min(len);
    let (start, count) = (ptr.wrapping_add(skip), (len - skip) / HUGE_PAGE);
    if count > 0 {
        #[cfg(target_os = "linux")]
        // SAFETY: the advice changes no contents.
        unsafe {
            libc::madvise(start.cast(), count * HUGE_PAGE, libc::MADV_HUGEPAGE)
        };
        Crew::run(len, Touch { start, count });
    }
}

/// A mapping that a device has registered.
struct Pinned {
    // The fields drop in this order.
    _registration: Box<dyn Send + Sync>,
    map: MmapRaw,
    offset: usize,
    bytes: usize,
}

// SAFETY: a private mapping is zeroed by the system, overlaps nothing and lives as long as `map`.
unsafe impl Allocation for Pinned {
    fn address(&self) -> NonNull<u8> {
        // SAFETY: a mapping is not at address 0, and it was made long enough for the offset.
        unsafe { NonNull::new_unchecked(self.map.as_mut_ptr().add(self.offset)) }
    }

    fn size(&self) -> usize {
        self.bytes
    }

    fn kind(&self) -> Kind {
        Kind::Host
    }
}

/// Serves a large request for host memory faster than the driver would. With `None` the driver is
/// to be asked, which also leaves it to the driver to refuse.
pub(crate) fn pin_huge_pages(
    device: &dyn usm_core::Device,
    request: Request,
) -> Option<Box<dyn Allocation>> {
    let Request { kind, bytes, grain } = request;
    let suits =
        cfg!(target_os = "linux") && (kind, grain) == (Kind::Host, None) && bytes >= 2 * HUGE_PAGE;
    // The system grants a mapping that it cannot back, and kills the process that touches it.
    if !suits || !device.prefers_registering() || bytes as u64 > usm_native::system_memory().1 {
        return None;
    }
    let map = MmapRaw::from(MmapMut::map_anon(bytes + HUGE_PAGE).ok()?);
    // After a fork, a write would move the CPU's page away from the device's.
    #[cfg(target_os = "linux")]
    map.advise(memmap2::Advice::DontFork).ok()?;
    let offset = map.as_ptr().align_offset(HUGE_PAGE);
    let start = NonNull::new(map.as_mut_ptr().wrapping_add(offset))?;
    // SAFETY: the range lies in a new mapping, which is dropped after the registration.
    let registered = unsafe {
        populate(start.as_ptr(), bytes);
        device.register(NonNull::slice_from_raw_parts(start, bytes), false)
    };
    let _registration = registered
        .inspect_err(|error| log::debug!("{error}"))
        .ok()?;
    Some(Box::new(Pinned {
        _registration,
        map,
        offset,
        bytes,
    }))
}
