//! The backend of `usm` for AMD GPUs through ROCr, the HSA runtime, from ROCm 5.2 on.
//!
//! HSA has no streams. It has copies that run on engines which the whole process shares, rings of
//! AQL packets, and signals to chain them with. A copy that waits for a signal stops its engine
//! for every queue, and the runtime spins when an engine is full. So a queue here hands a copy over
//! only when nothing but other copies precedes it and there is room. Until then it stays in the
//! queue's backlog, which a thread works off.
//!
//! A device has no context, and its handle is the value of its `hsa_agent_t`. A queue's handle is
//! a `*mut hsa_queue_t`, made when it is first asked for or a kernel is launched.

mod agent;
mod device;
mod dispatch;
mod engines;
mod flight;
mod info;
mod kernel;
mod memory;
mod queue;
mod ring;
mod runtime;
mod signal;
mod stream;

use usm_core::{Backend, DeviceType, Found, Result};

const NAME: &str = "hsa";

/// The `hsa` backend, whose devices are ROCr's GPU agents.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hsa;

impl Backend for Hsa {
    fn name(&self) -> &'static str {
        NAME
    }

    fn may_have(&self, device_type: DeviceType) -> bool {
        device_type == DeviceType::Gpu
    }

    fn open(&self) -> Result<Vec<Found>> {
        device::find(runtime::Runtime::get()?)
    }
}
