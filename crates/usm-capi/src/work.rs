//! Copies, fills and hints.

use std::ffi::c_void;
use std::ptr::NonNull;

use usm::{AnyKind, Pod, Result, SpanMut};

use crate::queue::{Queue, queue_of};
use crate::status::{Status, given, guard, invalid};

/// Where shared memory goes: `USM_TO_HOST` or `USM_TO_DEVICE`.
pub type Location = u32;
/// System memory.
pub const USM_TO_HOST: Location = 1;
/// The queue's device.
pub const USM_TO_DEVICE: Location = 2;

/// How shared memory will be used.
pub type Advice = u32;
/// Undoes all other advice.
pub const USM_ADVISE_RESET: Advice = 0;
/// It is seldom written, so each side may keep a copy.
pub const USM_ADVISE_READ_MOSTLY: Advice = 1;
/// It should stay in system memory.
pub const USM_ADVISE_PREFER_HOST: Advice = 2;
/// It should stay on the device.
pub const USM_ADVISE_PREFER_DEVICE: Advice = 3;

type Bytes<'a> = SpanMut<'a, u8, AnyKind>;

/// Runs the body of a function that works on a range of ours, unless the range is empty.
///
/// # Safety
///
/// As for [`usm::Queue::with_raw`].
unsafe fn on_range(
    queue: Option<&Queue>,
    ptr: *const c_void,
    bytes: usize,
    work: impl FnOnce(&usm::Queue, Bytes<'_>) -> Result<()>,
) -> Status {
    guard(|| match (queue_of(queue)?, bytes) {
        (_, 0) => Ok(()),
        // SAFETY: the caller's promise is passed on.
        (queue, _) => unsafe { queue.with_raw(ptr.cast(), bytes, |range| work(queue, range)) },
    })
}

/// The caller's own bytes, if the CPU may touch them as far as we can tell.
fn ordinary(ptr: *const c_void, bytes: usize, name: &str) -> Result<NonNull<[u8]>> {
    if usm::pointer_kind(ptr).is_some() {
        return Err(invalid(format_args!(
            "{name} is memory from usm_alloc: use usm_copy"
        )));
    }
    let start = given(NonNull::new(ptr.cast_mut().cast()), name)?;
    Ok(NonNull::slice_from_raw_parts(start, bytes))
}

/// Enqueues a copy between ranges of any kinds. Each lies in one allocation, and they do not overlap.
///
/// This and the calls below are ordered with each other across queues, wherever two touch one
/// allocation and one of them writes.
///
/// # Safety
///
/// Neither the CPU nor your own work on another queue races it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_copy(
    queue: Option<&Queue>,
    dst: *mut c_void,
    src: *const c_void,
    bytes: usize,
) -> Status {
    let copy = |queue: &usm::Queue, to: Bytes<'_>| {
        if dst.addr().abs_diff(src.addr()) < bytes {
            return Err(invalid(format_args!("the ranges of a copy overlap")));
        }
        // SAFETY: the ranges are apart, and the caller vouches for the rest.
        unsafe { queue.with_raw(src.cast(), bytes, |from| queue.copy(&from, to)) }
    };
    // SAFETY: the caller's promise is passed on.
    unsafe { on_range(queue, dst, bytes, copy) }
}

/// Enqueues a copy from ordinary memory, which it has finished with when it returns.
///
/// # Safety
///
/// `src` has so many bytes. Neither the CPU nor your own work on another queue races it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_upload(
    queue: Option<&Queue>,
    dst: *mut c_void,
    src: *const c_void,
    bytes: usize,
) -> Status {
    // SAFETY: the caller vouches for both sides.
    unsafe {
        on_range(queue, dst, bytes, |queue, dst| {
            queue.upload(ordinary(src, bytes, "the source")?.as_ref(), dst)
        })
    }
}

/// Copies to ordinary memory, and waits for that.
///
/// # Safety
///
/// `dst` has so many bytes. Neither the CPU nor your own work on another queue races it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_download(
    queue: Option<&Queue>,
    dst: *mut c_void,
    src: *const c_void,
    bytes: usize,
) -> Status {
    // SAFETY: the caller vouches for both sides, and the destination is only written.
    unsafe {
        on_range(queue, src, bytes, |queue, src| {
            queue.download(&src, ordinary(dst, bytes, "the destination")?.as_mut())
        })
    }
}

/// Enqueues a fill of `bytes` with a pattern of 1, 2, 4, 8 or 16 bytes, whose length divides that.
///
/// # Safety
///
/// `pattern` has its length. Neither the CPU nor your own work on another queue races the fill.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_fill(
    queue: Option<&Queue>,
    dst: *mut c_void,
    pattern: *const c_void,
    pattern_bytes: usize,
    bytes: usize,
) -> Status {
    /// # Safety
    ///
    /// `pattern` points to a `T`.
    unsafe fn fill<T: Pod>(queue: &usm::Queue, dst: Bytes<'_>, pattern: NonNull<u8>) -> Result<()> {
        // SAFETY: the caller vouches for the pattern.
        queue.fill(dst.cast()?, unsafe { pattern.cast::<T>().read_unaligned() })
    }
    // SAFETY: the caller vouches for the range and the pattern.
    unsafe {
        on_range(queue, dst, bytes, |queue, dst| {
            let pattern = ordinary(pattern, pattern_bytes, "the pattern")?.cast();
            match pattern_bytes {
                1 => fill::<u8>(queue, dst, pattern),
                2 => fill::<[u8; 2]>(queue, dst, pattern),
                4 => fill::<[u8; 4]>(queue, dst, pattern),
                8 => fill::<[u8; 8]>(queue, dst, pattern),
                16 => fill::<[u8; 16]>(queue, dst, pattern),
                _ => Err(invalid(format_args!(
                    "a pattern has 1, 2, 4, 8 or 16 bytes, not {pattern_bytes}"
                ))),
            }
        })
    }
}

/// Moves shared memory ahead of its use. It does nothing on a device that cannot.
///
/// # Safety
///
/// No other thread frees the memory during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_prefetch(
    queue: Option<&Queue>,
    ptr: *const c_void,
    bytes: usize,
    to: Location,
) -> Status {
    let prefetch = |queue: &usm::Queue, range: Bytes<'_>| {
        let to = match to {
            USM_TO_HOST => usm::Location::Host,
            USM_TO_DEVICE => usm::Location::Device,
            _ => return Err(invalid(format_args!("{to} is not a location"))),
        };
        queue.prefetch(range.span(..)?.of_kind()?, to)
    };
    // SAFETY: the caller keeps the memory, and a hint races nothing.
    unsafe { on_range(queue, ptr, bytes, prefetch) }
}

/// Tells the driver how shared memory will be used. It lasts until the memory is freed.
///
/// # Safety
///
/// No other thread frees the memory during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_advise(
    queue: Option<&Queue>,
    ptr: *const c_void,
    bytes: usize,
    advice: Advice,
) -> Status {
    let advise = |queue: &usm::Queue, range: Bytes<'_>| {
        let advice = match advice {
            USM_ADVISE_RESET => usm::Advice::Reset,
            USM_ADVISE_READ_MOSTLY => usm::Advice::ReadMostly,
            USM_ADVISE_PREFER_HOST => usm::Advice::Prefer(usm::Location::Host),
            USM_ADVISE_PREFER_DEVICE => usm::Advice::Prefer(usm::Location::Device),
            _ => return Err(invalid(format_args!("{advice} is not a piece of advice"))),
        };
        queue.advise(range.span(..)?.of_kind()?, advice)
    };
    // SAFETY: the caller keeps the memory, and a hint races nothing.
    unsafe { on_range(queue, ptr, bytes, advise) }
}
