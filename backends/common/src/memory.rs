//! Pinned, device and managed allocations.

use std::ptr::NonNull;

use usm_core::{Allocation, Kind, Request, Result};

use crate::Driver;
use crate::device::Bound;
use crate::error::{OUT_OF_MEMORY, tolerate};

pub(crate) struct Memory<D: Driver> {
    bound: Bound<D>,
    ptr: NonNull<u8>,
    request: Request,
}

// SAFETY: the pointer is only handed out and freed, which any thread may do.
unsafe impl<D: Driver> Send for Memory<D> {}
// SAFETY: as above.
unsafe impl<D: Driver> Sync for Memory<D> {}

impl<D: Driver> Memory<D> {
    pub(crate) fn new(bound: Bound<D>, request: Request) -> Result<Option<Self>> {
        let Request { kind, bytes, grain } = request;
        let ptr = bound.call(|driver| {
            let outcome = match kind {
                Kind::Device => driver.alloc_device(bytes, grain),
                _ if bound.gpu.is_pinned(kind) => driver.alloc_pinned(bytes, grain),
                _ => driver.alloc_managed(bytes),
            };
            tolerate(OUT_OF_MEMORY, outcome)
        })?;
        Ok(ptr.and_then(NonNull::new).map(|ptr| Self {
            bound,
            ptr,
            request,
        }))
    }
}

impl<D: Driver> Drop for Memory<D> {
    /// Blocks: before it frees, the driver waits for every stream of the device.
    fn drop(&mut self) {
        let free = if self.bound.gpu.is_pinned(self.request.kind) {
            D::free_pinned
        } else {
            D::free
        };
        // SAFETY: `new` allocated it with the matching call, and no work uses it any more.
        self.bound
            .release(|driver| unsafe { free(driver, self.ptr.as_ptr()) });
    }
}

// SAFETY: the range is the driver's, at one address for the CPU and all devices, until `drop`.
unsafe impl<D: Driver> Allocation for Memory<D> {
    fn address(&self) -> NonNull<u8> {
        self.ptr
    }

    fn size(&self) -> usize {
        self.request.bytes
    }

    fn kind(&self) -> Kind {
        self.request.kind
    }
}
