//! The arguments of the driver's ioctls, laid out as in Linux's `kfd_ioctl.h`.
//!
//! A struct ends at the last field that matters here. Like the kernel, the simulator accepts
//! arguments that are longer or shorter than its own.

use bytemuck::{Pod, Zeroable};

/// The type byte of every request.
pub(crate) const IOCTL_TYPE: u8 = b'K';
/// The last version without virtual memory, event ages and the debugger's calls.
pub(crate) const VERSION: Version = Version {
    major: 1,
    minor: 11,
};
pub(crate) const PAGE: u64 = 4096;

pub(crate) const QUEUE_SDMA: u32 = 1;
pub(crate) const QUEUE_AQL: u32 = 2;
pub(crate) const QUEUE_SDMA_XGMI: u32 = 3;

pub(crate) const EVENT_SIGNAL: u32 = 0;
pub(crate) const WAIT_COMPLETE: u32 = 0;
pub(crate) const WAIT_TIMEOUT: u32 = 1;

pub(crate) const ALLOC_VRAM: u32 = 1 << 0;
pub(crate) const ALLOC_USERPTR: u32 = 1 << 2;
pub(crate) const ALLOC_WRITABLE: u32 = 1 << 31;

pub(crate) const SVM_SET: u32 = 0;
pub(crate) const SVM_GET: u32 = 1;
pub(crate) const SVM_PREFERRED_LOCATION: u32 = 0;
pub(crate) const SVM_PREFETCH_LOCATION: u32 = 1;
pub(crate) const SVM_ACCESS: u32 = 2;
/// Between it and `SVM_ACCESS` lies access in place, which is the same where no page moves.
pub(crate) const SVM_NO_ACCESS: u32 = 4;
pub(crate) const SVM_SET_FLAGS: u32 = 5;
pub(crate) const SVM_CLEAR_FLAGS: u32 = 6;
pub(crate) const SVM_GRANULARITY: u32 = 7;
pub(crate) const SVM_LOCATION_UNDEFINED: u32 = u32::MAX;
pub(crate) const SVM_FLAG_HOST_ACCESS: u32 = 1 << 0;
pub(crate) const SVM_FLAG_COHERENT: u32 = 1 << 1;
pub(crate) const SVM_FLAG_READ_ONLY: u32 = 1 << 3;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Version {
    pub(crate) major: u32,
    pub(crate) minor: u32,
}

/// The fields that follow these describe where waves are saved.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct CreateQueue {
    pub(crate) ring: u64,
    pub(crate) write_pointer: u64,
    pub(crate) read_pointer: u64,
    pub(crate) doorbell_offset: u64,
    pub(crate) ring_size: u32,
    pub(crate) gpu_id: u32,
    pub(crate) queue_type: u32,
    pub(crate) percentage: u32,
    pub(crate) priority: u32,
    pub(crate) queue_id: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct UpdateQueue {
    pub(crate) ring: u64,
    pub(crate) queue_id: u32,
    pub(crate) ring_size: u32,
    pub(crate) percentage: u32,
    pub(crate) priority: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ClockCounters {
    pub(crate) gpu: u64,
    pub(crate) cpu: u64,
    pub(crate) system: u64,
    pub(crate) system_frequency: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GetApertures {
    pub(crate) apertures: u64,
    pub(crate) count: u32,
    pub(crate) pad: u32,
}

/// The first and last address of each range.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Apertures {
    pub(crate) lds: [u64; 2],
    pub(crate) scratch: [u64; 2],
    pub(crate) gpuvm: [u64; 2],
    pub(crate) gpu_id: u32,
    pub(crate) pad: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct TileConfig {
    pub(crate) tiles: u64,
    pub(crate) macro_tiles: u64,
    pub(crate) tile_count: u32,
    pub(crate) macro_tile_count: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct CreateEvent {
    pub(crate) page_offset: u64,
    pub(crate) trigger_data: u32,
    pub(crate) event_type: u32,
    pub(crate) auto_reset: u32,
    pub(crate) node_id: u32,
    pub(crate) event_id: u32,
    pub(crate) slot_index: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct WaitEvents {
    pub(crate) events: u64,
    pub(crate) count: u32,
    pub(crate) wait_for_all: u32,
    pub(crate) timeout_ms: u32,
    pub(crate) result: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct EventData {
    pub(crate) exception: [u64; 4],
    pub(crate) extension: u64,
    pub(crate) event_id: u32,
    pub(crate) pad: u32,
}

/// With `ALLOC_USERPTR`, `mmap_offset` is the address of the pages to pin.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct AllocMemory {
    pub(crate) address: u64,
    pub(crate) size: u64,
    pub(crate) handle: u64,
    pub(crate) mmap_offset: u64,
    pub(crate) gpu_id: u32,
    pub(crate) flags: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct MapMemory {
    pub(crate) handle: u64,
    pub(crate) gpu_ids: u64,
    pub(crate) count: u32,
    pub(crate) done: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct AvailableMemory {
    pub(crate) available: u64,
    pub(crate) gpu_id: u32,
    pub(crate) pad: u32,
}

/// `count` attributes follow it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Svm {
    pub(crate) start: u64,
    pub(crate) size: u64,
    pub(crate) op: u32,
    pub(crate) count: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SvmAttribute {
    pub(crate) kind: u32,
    pub(crate) value: u32,
}
