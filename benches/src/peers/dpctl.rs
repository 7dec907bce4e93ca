//! SYCL's shared memory, through dpctl's C library.

use std::ffi::{CString, c_char, c_int};

use anyhow::{Context, Result};

use super::{Handle, Peers, functions};
use crate::allocator::Allocator;

functions!(Api {
    fn DPCTLFilterSelector_Create(*const c_char) -> Handle;
    fn DPCTLDevice_CreateFromSelector(Handle) -> Handle;
    fn DPCTLQueue_CreateForDevice(Handle, Handle, c_int) -> Handle;
    fn DPCTLmalloc_shared(usize, Handle) -> Handle;
    fn DPCTLfree_with_queue(Handle, Handle);
});

pub(crate) struct Dpctl {
    api: Api,
    device: Handle,
}

impl Dpctl {
    pub(crate) fn open(peers: &Peers, filter: &str) -> Result<Self> {
        let api = Api::load(&peers.find("dpctl/libDPCTLSyclInterface.so")?)?;
        let text = CString::new(filter)?;
        // SAFETY: the filter is a C string, and the selector is used only if it was made.
        let device = unsafe {
            let selector = (api.DPCTLFilterSelector_Create)(text.as_ptr()).non_null();
            selector.and_then(|it| (api.DPCTLDevice_CreateFromSelector)(it).non_null())
        };
        let device = device.with_context(|| format!("SYCL has no device {filter}"))?;
        Ok(Self { api, device })
    }
}

impl Allocator for Dpctl {
    type Stream = Handle;
    type Block = Handle;

    fn stream(&self, _: usize) -> Result<Handle> {
        // SAFETY: the device is never deleted, and a queue needs no error handler.
        let queue = unsafe { (self.api.DPCTLQueue_CreateForDevice)(self.device, Handle::NULL, 0) };
        queue.non_null().context("dpctl made no queue")
    }

    #[inline(always)]
    fn allocate(&self, queue: &Handle, bytes: usize) -> Result<Handle> {
        // SAFETY: queues are never deleted.
        let block = unsafe { (self.api.DPCTLmalloc_shared)(bytes, *queue) };
        block.non_null().context("dpctl is out of memory")
    }

    #[inline(always)]
    unsafe fn free(&self, queue: &Handle, block: Handle) -> Result<()> {
        // SAFETY: the caller vouches that the block is this queue's.
        unsafe { (self.api.DPCTLfree_with_queue)(block, *queue) };
        Ok(())
    }

    fn address(block: &Handle) -> *const u8 {
        block.0.cast()
    }
}
