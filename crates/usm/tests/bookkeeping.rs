//! What the pool's records cost on the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use usm::{Device, DeviceBuffer};

struct Counting(AtomicUsize);

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

#[test]
fn a_live_block_costs_under_128_bytes() -> usm::Result<()> {
    const BLOCKS: usize = 200_000;
    let queue = Device::select("native")?.queue()?;
    let mut buffers: Vec<DeviceBuffer<u8>> = Vec::with_capacity(BLOCKS);
    let before = HEAP.0.load(Relaxed);
    for index in 0..BLOCKS {
        buffers.push(queue.alloc(1 + index * 7919 % 8192)?);
    }
    let each = (HEAP.0.load(Relaxed) - before) / BLOCKS;
    assert!((64..128).contains(&each), "{each} bytes");
    Ok(())
}
