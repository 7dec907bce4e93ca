//! Unified shared memory on any GPU: typed host, device and shared buffers from one fast pool, and
//! queues that order themselves.
//!
//! ```
//! use usm::{Device, DeviceBuffer, SharedBuffer};
//!
//! let device = Device::from_env()?;                  // USM_DEVICE, else the best one present
//! let queue = device.queue()?;
//! let x: DeviceBuffer<f32> = queue.alloc_from(&[1.0, 2.0, 3.0])?;
//! let mut y: SharedBuffer<f32> = queue.alloc_zeroed(3)?;
//! queue.copy(&x, &mut y)?;                           // returns at once
//! assert_eq!(y.host()?, [1.0, 2.0, 3.0]);            // waits for that copy
//! # Ok::<(), usm::Error>(())
//! ```
//!
//! A [`Device`] makes [`Queue`]s, and a queue makes [`Buffer`]s and runs work on them. On every
//! backend:
//!
//! - Safe code cannot race a device, free memory in use or read past a buffer.
//! - Work on one queue runs in order. Work on several, and the CPU, is ordered wherever it touches
//!   one buffer and one side writes. There are no events to record.
//! - Dropping a buffer never blocks, and allocating waits only to avoid running out.
//! - Running out of memory is an [`Error`], returned only after every cache has been drained.
//!
//! Each vendor's backend is a cargo feature, on by default; `native`, which uses ordinary memory,
//! is always there. A library turns the default features off and leaves the choice to the
//! application. Drivers are opened at run time, so building needs no SDK.

mod buffer;
mod device;
#[cfg(feature = "dlpack")]
pub mod dlpack;
mod heap;
mod insight;
mod kernel;
mod order;
mod pool;
mod queue;
#[cfg(test)]
mod seeded;
mod select;
mod settings;
#[cfg_attr(not(target_os = "linux"), path = "share/absent.rs")]
mod share;
mod span;
mod sync;
mod transfer;

pub use buffer::{AnyBuffer, AnyKind, Buffer, DeviceBuffer, HostBuffer, Rejected, SharedBuffer};
pub use bytemuck::{Pod, Zeroable};
pub use device::{Device, Stats};
pub use heap::{Heap, HeapMode, HeapUsage};
pub use insight::{Report, Usage};
pub use kernel::{Argument, ArgumentList, Arguments, Indirect, Kernel, Module, kernel_source};
pub use order::Mark;
pub use pool::{PointerInfo, pointer_info, pointer_kind};
pub use queue::{Access, External, Graph, Options, Queue, Stall};
pub use select::{BackendInfo, backends, devices, register};
#[cfg(target_os = "linux")]
pub use share::Export;
pub use span::{Span, SpanMut};
pub use transfer::{SourceBuffer, copy_threads, set_copy_threads};
/// The traits that a backend implements.
pub use usm_core as backend;
pub use usm_core::{
    Advice, CachePreference, DeviceInfo, DeviceType, DriverError, Error, Extent, Grain, Grid,
    Handle, HostAccessible, KernelInfo, Kind, Location, OutOfMemory, Parameter, Result,
    SharedMemory, UsmKind, kind,
};
/// The built-in backend.
pub use usm_native as native;
