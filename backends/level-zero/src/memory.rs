//! USM allocations.

use std::ptr::{NonNull, null_mut};

use level_zero_sys::*;
use usm_core::{Allocation, Kind, Request, Result, SharedMemory};

use crate::device::ZeDevice;
use crate::driver::{Raw, call, tagged, warn};

/// What `usm` aligns every buffer to. Drivers silently ignore large alignments.
const ALIGNMENT: usize = 256;

/// Like [`call`], for a `Result<bool>` that is false when memory has run out.
macro_rules! obtain {
    ($api:expr, $function:ident $arguments:tt) => {
        call!(
            $api,
            $function $arguments,
            unless ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY
                | ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY
                | ZE_RESULT_ERROR_UNSUPPORTED_SIZE
        )
    };
}

pub(crate) struct Memory {
    api: &'static Api,
    context: Raw<_ze_context_handle_t>,
    address: NonNull<u8>,
    request: Request,
}

// SAFETY: the address is only passed on, and any thread may free it.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// `None` means out of memory.
    pub(crate) fn new(owner: &ZeDevice, request: Request) -> Result<Option<Self>> {
        let (api, device) = (owner.platform.api, owner.handle.0);
        let context = owner.platform.context()?;
        let on_host = tagged!(
            ze_host_mem_alloc_desc_t,
            ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC
        );
        let on_device = tagged!(
            ze_device_mem_alloc_desc_t,
            ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC
        );
        let (bytes, mut ptr) = (request.bytes, null_mut());
        // SAFETY: the device belongs to the context, and the descriptors outlive the calls.
        let granted = unsafe {
            match request.kind {
                Kind::Device => obtain!(
                    api,
                    zeMemAllocDevice(context, &on_device, bytes, ALIGNMENT, device, &mut ptr)
                ),
                Kind::Shared if owner.info.shared_memory != SharedMemory::Pinned => obtain!(
                    api,
                    zeMemAllocShared(
                        context, &on_device, &on_host, bytes, ALIGNMENT, device, &mut ptr
                    )
                ),
                Kind::Shared | Kind::Host => obtain!(
                    api,
                    zeMemAllocHost(context, &on_host, bytes, ALIGNMENT, &mut ptr)
                ),
            }
        }?;
        let Some(address) = NonNull::new(ptr.cast()).filter(|_| granted) else {
            return Ok(None);
        };
        let memory = Self {
            api,
            context: Raw(context),
            address,
            request,
        };
        // A driver may back device memory at its first use, where running out would fail a queue.
        // One that refuses this call for another reason still does so then.
        let exhausted = request.kind == Kind::Device
            // SAFETY: the range has just been allocated on this device.
            && unsafe { obtain!(api, zeContextMakeMemoryResident(context, device, ptr, bytes)) } == Ok(false);
        Ok((!exhausted).then_some(memory))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let ptr = self.address.as_ptr().cast();
        // SAFETY: the allocation is of this context, and no work uses it by now.
        warn(unsafe { call!(self.api, zeMemFree(self.context.0, ptr)) });
    }
}

// SAFETY: the driver gave the range, and keeps it until `zeMemFree`.
unsafe impl Allocation for Memory {
    fn address(&self) -> NonNull<u8> {
        self.address
    }

    fn size(&self) -> usize {
        self.request.bytes
    }

    fn kind(&self) -> Kind {
        self.request.kind
    }
}
