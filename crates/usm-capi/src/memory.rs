//! Allocating, freeing and looking up.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use usm::{AnyBuffer, Result, UsmKind, kind};

use crate::device::Device;
use crate::queue::{Queue, queue_of};
use crate::status::{Status, answer, guard, invalid};

/// Where memory lives: `USM_HOST`, `USM_DEVICE` or `USM_SHARED`.
pub type Kind = u32;
/// Pinned system memory, for the CPU and every device of the platform.
pub const USM_HOST: Kind = 1;
/// The device's own memory.
pub const USM_DEVICE: Kind = 2;
/// Memory for the CPU and one device, which migrates where the driver can.
pub const USM_SHARED: Kind = 3;

#[inline(always)]
pub(crate) fn kind_of(kind: Kind) -> Result<usm::Kind> {
    match kind {
        USM_HOST => Ok(usm::Kind::Host),
        USM_DEVICE => Ok(usm::Kind::Device),
        USM_SHARED => Ok(usm::Kind::Shared),
        _ => Err(invalid(format_args!("{kind} is not a kind of memory"))),
    }
}

/// The allocation that a pointer points into.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PointerInfo {
    /// Its start.
    pub base: *mut c_void,
    /// Its length.
    pub bytes: usize,
    /// The device that it was allocated on.
    pub device: &'static Device,
    /// Its kind.
    pub kind: Kind,
}

#[inline(always)]
pub(crate) fn allocate<K: UsmKind>(
    queue: &usm::Queue,
    bytes: usize,
    alignment: usize,
) -> Result<*mut c_void> {
    let buffer = queue.alloc_aligned::<u8, K>(bytes, alignment)?;
    if bytes == 0 {
        return Ok(std::ptr::null_mut());
    }
    if K::KIND.is_host_accessible() {
        buffer.ready().wait()?;
    }
    Ok(buffer.into_raw(queue)?.cast())
}

/// Allocates memory that is aligned to 256 bytes. For 0 bytes the pointer is NULL.
///
/// Work on `queue` and all of usm's own calls may use it at once. So may the CPU, if it is host or
/// shared memory: for those the call waits until the memory's last owner has finished with it.
#[unsafe(no_mangle)]
pub extern "C" fn usm_alloc(
    queue: Option<&Queue>,
    kind: Kind,
    bytes: usize,
    ptr: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    match (queue, kind, ptr) {
        (Some(Queue(queue)), USM_DEVICE, ptr @ Some(_)) => {
            answer(ptr, move || allocate::<kind::Device>(queue, bytes, 1))
        }
        (_, _, ptr) => usm_alloc_aligned(queue, kind, bytes, 1, ptr),
    }
}

/// Like `usm_alloc`, aligned to a power of two up to 1 GiB.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn usm_alloc_aligned(
    queue: Option<&Queue>,
    kind: Kind,
    bytes: usize,
    alignment: usize,
    ptr: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    answer(ptr, || {
        let queue = queue_of(queue)?;
        match kind_of(kind)? {
            usm::Kind::Host => allocate::<kind::Host>(queue, bytes, alignment),
            usm::Kind::Device => allocate::<kind::Device>(queue, bytes, alignment),
            usm::Kind::Shared => allocate::<kind::Shared>(queue, bytes, alignment),
        }
    })
}

/// Frees memory in the order of a queue, without waiting. Freeing NULL does nothing. A foreign or
/// interior pointer is an error, as is a second free before the address is reused.
///
/// # Safety
///
/// The only unfinished uses of the memory are work on this queue and usm's own calls on any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_free_on(queue: Option<&Queue>, ptr: *mut c_void) -> Status {
    guard(move || match queue_of(queue)? {
        _ if ptr.is_null() => Ok(()),
        // SAFETY: the caller's promise is passed on.
        queue => unsafe { queue.free_raw(ptr.cast()) },
    })
}

/// Like `usm_free_on`, after the pending work of all the device's queues.
///
/// # Safety
///
/// The only unfinished uses of the memory are work on those queues and usm's own calls on any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_free(ptr: *mut c_void) -> Status {
    if ptr.is_null() {
        return Status::UsmOk;
    }
    // SAFETY: the caller's promise is passed on.
    guard(|| unsafe { AnyBuffer::from_raw(ptr.cast(), None) }.map(drop))
}

/// Describes the live allocation that holds the byte at `ptr`. Any other pointer is an error.
#[unsafe(no_mangle)]
pub extern "C" fn usm_pointer_describe(
    ptr: *const c_void,
    info: Option<&mut MaybeUninit<PointerInfo>>,
) -> Status {
    answer(info, || {
        let info = usm::pointer_info(ptr)
            .ok_or_else(|| invalid(format_args!("{ptr:?} lies in no live allocation of usm")))?;
        Ok(PointerInfo {
            base: ptr.with_addr(info.range.start).cast_mut(),
            bytes: info.range.len(),
            device: Device::handle(info.device),
            kind: match info.kind {
                usm::Kind::Host => USM_HOST,
                usm::Kind::Device => USM_DEVICE,
                usm::Kind::Shared => USM_SHARED,
            },
        })
    })
}
