//! What the timing loops need of an allocator, and usm as one.

use std::marker::PhantomData;

use anyhow::Result;
use usm::{Buffer, Device, Queue, UsmKind};

pub(crate) trait Allocator: Sync {
    type Stream: Sync;
    type Block;

    /// One of its streams. Different numbers give different ones, if it has any.
    fn stream(&self, number: usize) -> Result<Self::Stream>;

    /// Prepares the calling thread.
    fn enter(&self) -> Result<()> {
        Ok(())
    }

    fn allocate(&self, stream: &Self::Stream, bytes: usize) -> Result<Self::Block>;

    /// # Safety
    ///
    /// The block is from this allocator, and the stream is the one that it was allocated on.
    unsafe fn free(&self, stream: &Self::Stream, block: Self::Block) -> Result<()>;

    fn address(block: &Self::Block) -> *const u8;

    /// Its calls to the driver so far, if it counts them.
    fn driver_calls(&self) -> Option<u64> {
        None
    }
}

/// Memory of kind `K`, through usm's safe interface.
pub(crate) struct Usm<K>(Device, PhantomData<K>);

impl<K> Usm<K> {
    pub(crate) fn on(device: &Device) -> Self {
        Self(device.clone(), PhantomData)
    }
}

impl<K: UsmKind> Allocator for Usm<K> {
    type Stream = Queue;
    type Block = Buffer<u8, K>;

    fn stream(&self, _: usize) -> Result<Queue> {
        Ok(self.0.queue()?)
    }

    #[inline(always)]
    fn allocate(&self, queue: &Queue, bytes: usize) -> Result<Self::Block> {
        Ok(queue.alloc(bytes)?)
    }

    #[inline(always)]
    unsafe fn free(&self, _: &Queue, block: Self::Block) -> Result<()> {
        drop(block);
        Ok(())
    }

    fn address(block: &Self::Block) -> *const u8 {
        block.as_ptr()
    }

    fn driver_calls(&self) -> Option<u64> {
        Some(self.0.stats(K::KIND).driver_calls)
    }
}

impl<K> Drop for Usm<K> {
    /// Leaves the device's memory to whoever is measured next.
    fn drop(&mut self) {
        _ = self.0.trim();
    }
}
