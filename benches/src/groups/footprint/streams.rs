//! A peer on CUDA streams as a replay's target, given the same work as usm.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;

use anyhow::{Result, ensure};
use cudarc::driver::{result, sys};
use usm_cli::replay::{BALLAST_BYTES, Target};

use crate::allocator::Allocator;
use crate::peers::Handle;
use crate::peers::cuda::Block;

pub(super) struct Streams<'a, A> {
    peer: &'a A,
    /// Pinned memory, by stream.
    ballast: HashMap<usize, *mut c_void>,
}

impl<'a, A> Streams<'a, A> {
    pub(super) fn new(peer: &'a A) -> Self {
        let ballast = HashMap::new();
        Self { peer, ballast }
    }
}

/// # Safety
///
/// The bytes stay allocated until the stream has filled them.
unsafe fn fill(stream: Handle, address: sys::CUdeviceptr, bytes: usize) -> Result<()> {
    if bytes > 0 {
        // SAFETY: the caller vouches for the bytes, and streams are never destroyed.
        unsafe { result::memset_d8_async(address, 0, bytes, stream.stream()) }?;
    }
    Ok(())
}

/// A recorded event.
pub(super) struct Mark(sys::CUevent);

impl Drop for Mark {
    fn drop(&mut self) {
        // SAFETY: it is not used again, and the driver lets a pending event be destroyed.
        _ = unsafe { result::event::destroy(self.0) };
    }
}

impl<A: Allocator<Stream = Handle, Block = Block>> Target for Streams<'_, A> {
    /// With the number of its stream.
    type Block = (Block, usize);
    type Mark = Mark;

    fn allocate(&mut self, number: usize, bytes: usize, touch: usize) -> Result<Self::Block> {
        let stream = self.peer.stream(number)?;
        let block = self.peer.allocate(&stream, bytes)?;
        // SAFETY: it is freed in the order of the same stream.
        unsafe { fill(stream, block.address, touch.min(bytes)) }?;
        Ok((block, number))
    }

    fn free(&mut self, number: usize, (block, owner): Self::Block, touch: usize) -> Result<()> {
        ensure!(
            number == owner,
            "the log frees a block on another stream, which only usm orders"
        );
        let stream = self.peer.stream(number)?;
        // SAFETY: the block is this peer's and this stream's, and is freed in the stream's order.
        unsafe {
            fill(stream, block.address, touch.min(block.bytes))?;
            self.peer.free(&stream, block)
        }
    }

    fn ballast(&mut self, number: usize) -> Result<()> {
        // SAFETY: the memory is that long, is never read, and is freed after all work has ended.
        unsafe {
            let ballast = match self.ballast.entry(number) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(entry) => *entry.insert(result::malloc_host(BALLAST_BYTES, 0)?),
            };
            fill(self.peer.stream(number)?, ballast as _, BALLAST_BYTES)
        }
    }

    fn mark(&mut self, number: usize) -> Result<Mark> {
        let mark = Mark(result::event::create(
            sys::CUevent_flags::CU_EVENT_DISABLE_TIMING,
        )?);
        // SAFETY: both exist.
        unsafe { result::event::record(mark.0, self.peer.stream(number)?.stream()) }?;
        Ok(mark)
    }

    fn is_done(&mut self, mark: &Mark) -> Result<bool> {
        // SAFETY: the event exists.
        match unsafe { sys::cuEventQuery(mark.0) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => Ok(code.result().map(|()| true)?),
        }
    }

    fn wait(&mut self, mark: Mark) -> Result<()> {
        // SAFETY: the event exists.
        Ok(unsafe { result::event::synchronize(mark.0) }?)
    }

    fn finish(&mut self) -> Result<()> {
        Ok(result::ctx::synchronize()?)
    }
}

impl<A> Drop for Streams<'_, A> {
    fn drop(&mut self) {
        if result::ctx::synchronize().is_ok() {
            for &ballast in self.ballast.values() {
                // SAFETY: it is ours, and no work uses it any more.
                _ = unsafe { result::free_host(ballast) };
            }
        }
    }
}
