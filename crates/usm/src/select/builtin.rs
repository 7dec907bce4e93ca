//! The backends that can be compiled in.

use enum_dispatch::enum_dispatch;
use usm_core::{Backend, DeviceType, Found, Result};

/// [`Backend`] again, since `enum_dispatch` cannot see a trait of another crate.
#[enum_dispatch]
pub(super) trait Dispatch {
    fn name(&self) -> &'static str;
    fn may_have(&self, device_type: DeviceType) -> bool;
    fn open(&self) -> Result<Vec<Found>>;
}

impl<B: Backend> Dispatch for B {
    fn name(&self) -> &'static str {
        Backend::name(self)
    }

    fn may_have(&self, device_type: DeviceType) -> bool {
        Backend::may_have(self, device_type)
    }

    fn open(&self) -> Result<Vec<Found>> {
        Backend::open(self)
    }
}

#[enum_dispatch(Dispatch)]
pub(super) enum AnyBackend {
    #[cfg(feature = "cuda")]
    Cuda(usm_cuda::Cuda),
    #[cfg(feature = "hip")]
    Hip(usm_hip::Hip),
    #[cfg(feature = "level-zero")]
    LevelZero(usm_level_zero::LevelZero),
    #[cfg(feature = "hsa")]
    Hsa(usm_hsa::Hsa),
    #[cfg(feature = "opencl")]
    OpenCl(usm_opencl::OpenCl),
    Registered(Box<dyn Backend>),
    Native(usm_native::Native),
}

/// The vendors' backends in order of preference, compiled in or not.
pub(super) const VENDORS: [&str; 5] = ["cuda", "hip", "level_zero", "hsa", "opencl"];

/// The backends that are compiled in, in order of preference.
pub(super) fn compiled_in() -> Vec<AnyBackend> {
    vec![
        #[cfg(feature = "cuda")]
        usm_cuda::Cuda.into(),
        #[cfg(feature = "hip")]
        usm_hip::Hip.into(),
        #[cfg(feature = "level-zero")]
        usm_level_zero::LevelZero.into(),
        #[cfg(feature = "hsa")]
        usm_hsa::Hsa.into(),
        #[cfg(feature = "opencl")]
        usm_opencl::OpenCl.into(),
        usm_native::Native.into(),
    ]
}
