//! The backend of `usm` for NVIDIA GPUs, on the CUDA driver API.
//!
//! A device's context is its primary `CUcontext`, the one that the CUDA runtime and its libraries
//! use. A device's handle is its `CUdevice`, as the pointer's address, and a queue's is a `CUstream`.

/// Calls a function of `cudarc::driver::sys`, which [`library`] must list as required.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        usm_cuda_common::check(stringify!($function), cudarc::driver::sys::$function($($argument),*) as i32)
    };
}

mod compiler;
mod driver;
mod graph;
mod info;
mod kernel;
mod library;
mod pages;
mod register;

use usm_core::{Backend, DeviceType, Found, Result};

/// The `cuda` backend.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cuda;

const NAME: &str = "cuda";

impl Backend for Cuda {
    fn name(&self) -> &'static str {
        NAME
    }

    fn may_have(&self, device_type: DeviceType) -> bool {
        device_type == DeviceType::Gpu
    }

    fn open(&self) -> Result<Vec<Found>> {
        usm_cuda_common::devices(library::Libcuda::open()?)
    }
}
