//! The backend of `usm` that is always there: ordinary memory, and queues that run on threads.
//!
//! Work really runs in the background, so a program's ordering mistakes show without a GPU. The
//! device has no context or handle; a queue's handle is for [`enqueue`].

mod device;
mod kernel;
mod memory;
#[cfg(target_os = "linux")]
mod pages;
mod queue;

pub use device::system_memory;
pub use kernel::{Call, kernel};
pub use queue::enqueue;
use usm_core::{Backend, DeviceType, Found, Result};

const NAME: &str = "native";

/// The `native` backend, whose one device is the host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Native;

impl Backend for Native {
    fn name(&self) -> &'static str {
        NAME
    }

    fn may_have(&self, device_type: DeviceType) -> bool {
        device_type == DeviceType::Cpu
    }

    fn open(&self) -> Result<Vec<Found>> {
        Ok(vec![Found::Usable(Box::new(device::NativeDevice::new()))])
    }
}
