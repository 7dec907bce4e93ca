//! An allocator for kernels, with the kernels that use it.

use std::time::Instant;

use anyhow::{Result, ensure};
use cudarc::driver::result::event;
use cudarc::driver::sys;
use usm::{Argument, DeviceBuffer, Grid, Heap, HeapMode, Module, Queue};

use crate::peers::cuda::Gpu;

const GROUP: usize = 256;

/// Sizes uniform over `spread` values from `least`, or just `least`, and a seed: see `kernels.c`.
pub(super) type Sizes = [u32; 3];

enum Memory {
    Usm(Heap),
    /// The words of the counters, and a buffer that begins with them.
    Counters(usize, DeviceBuffer<u32>),
    /// CUDA's own heap.
    Malloc,
}

pub(super) struct Contender {
    queue: Queue,
    module: Module,
    memory: Memory,
    blocks: DeviceBuffer<u64>,
    counts: DeviceBuffer<u32>,
}

impl Contender {
    pub(super) fn usm(queue: &Queue, bytes: usize, mode: HeapMode) -> Result<Self> {
        Self::new(queue, "#define USM", Memory::Usm(queue.heap(bytes, mode)?))
    }

    pub(super) fn counters(queue: &Queue, bytes: usize, count: usize) -> Result<Self> {
        let memory = Memory::Counters(32 * count, queue.alloc(32 * count + bytes / 4)?);
        let choice = format!("#define COUNTERS {count}\n#define SIZE {bytes}");
        Self::new(queue, &choice, memory)
    }

    /// The driver keeps this heap until the process ends.
    pub(super) fn malloc(queue: &Queue, bytes: usize) -> Result<Self> {
        Gpu::of(&queue.device())?;
        // SAFETY: the device's context is current.
        unsafe { sys::cuCtxSetLimit(sys::CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE, bytes) }.result()?;
        Self::new(queue, "#define MALLOC", Memory::Malloc)
    }

    fn new(queue: &Queue, choice: &str, memory: Memory) -> Result<Self> {
        let source = format!("{choice}\n{}", include_str!("kernels.c"));
        Ok(Self {
            queue: queue.clone(),
            module: queue.device().compile(&source)?,
            memory,
            blocks: queue.alloc_zeroed(super::MOST_ITEMS)?,
            counts: queue.alloc_zeroed(3)?,
        })
    }

    pub(super) fn heap(&self) -> Option<&Heap> {
        match &self.memory {
            Memory::Usm(heap) => Some(heap),
            _ => None,
        }
    }

    /// Makes it as new, as far as it can be.
    pub(super) fn reset(&mut self) -> Result<()> {
        match &mut self.memory {
            Memory::Usm(heap) => heap.reset(&self.queue)?,
            Memory::Counters(words, buffer) => self.queue.fill(buffer.span_mut(..*words)?, 0)?,
            Memory::Malloc => {}
        }
        Ok(())
    }

    /// Readies it for another round, once `release` has run.
    pub(super) fn end_round(&mut self) -> Result<()> {
        let [failed, wrong, _] = self.take_counts()?;
        ensure!(failed == 0, "allocations failed");
        ensure!(wrong == 0, "blocks are misaligned or overlap");
        match self.heap().filter(|heap| heap.mode() == HeapMode::General) {
            Some(heap) => ensure!(heap.usage(&self.queue)?.used_bytes == 0, "blocks leaked"),
            None => self.reset()?,
        }
        Ok(())
    }

    /// What the kernels have counted since the last call: failures, faults and bytes.
    pub(super) fn take_counts(&mut self) -> Result<[u32; 3]> {
        let mut counts = [0; 3];
        self.queue.download(&self.counts, &mut counts)?;
        self.queue.fill(&mut self.counts, 0)?;
        Ok(counts)
    }

    pub(super) fn launch(&mut self, name: &str, items: usize, sizes: Sizes) -> Result<()> {
        let (kernel, grid) = (self.module.kernel(name)?, Grid::covering(items, GROUP));
        let (queue, blocks, counts) = (&self.queue, &mut self.blocks, &mut self.counts);
        let mut launch = |heap: &dyn Argument| {
            let arguments = [heap, &&mut *blocks, &sizes, &&mut *counts];
            // SAFETY: these are every kernel's parameters, `blocks` has a value for each work-item,
            // and a round reads or frees only the blocks that it has allocated.
            unsafe { queue.launch(&kernel, grid, &arguments[..]) }
        };
        Ok(match &mut self.memory {
            Memory::Usm(heap) => launch(&heap),
            Memory::Counters(_, buffer) => launch(&buffer),
            Memory::Malloc => launch(&0_u64),
        }?)
    }

    /// Microseconds for a kernel: between two events on CUDA, else by the CPU's clock.
    pub(super) fn time(&mut self, name: &str, items: usize, sizes: Sizes) -> Result<f64> {
        let queue = self.queue.clone();
        queue.finish()?;
        if Gpu::of(&queue.device()).is_err() {
            let start = Instant::now();
            self.launch(name, items, sizes)?;
            queue.finish()?;
            return Ok(start.elapsed().as_secs_f64() * 1e6);
        }
        let create = || event::create(sys::CUevent_flags::CU_EVENT_DEFAULT);
        let (start, end) = (create()?, create()?);
        // SAFETY: an event touches no buffer, and both live until the queue has finished.
        unsafe {
            let record = |it| queue.external(&[], |lent| event::record(it, lent.queue().cast()));
            self.launch("pause", 1, sizes)?;
            record(start)??;
            self.launch(name, items, sizes)?;
            record(end)??;
            event::synchronize(end)?;
            let milliseconds = event::elapsed(start, end)?;
            event::destroy(start).and(event::destroy(end))?;
            Ok(f64::from(milliseconds) * 1e3)
        }
    }
}
