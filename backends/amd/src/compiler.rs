//! Compiling with hiprtc, which needs neither a GPU nor HIP's runtime.

use std::ffi::CStr;
use std::sync::LazyLock;

use usm_core::support::ROCM_DIR;
use usm_core::{DeviceInfo, Error, Result};
use usm_cuda_common::Compiler;

const LIBRARIES: &[&str] = if cfg!(windows) {
    &[
        "hiprtc0701.dll",
        "hiprtc0700.dll",
        "hiprtc0604.dll",
        "hiprtc0602.dll",
    ]
} else {
    &["libhiprtc.so.7", "libhiprtc.so.6"]
};

static HIPRTC: LazyLock<Result<Compiler, String>> =
    // SAFETY: a library of such a name is hiprtc.
    LazyLock::new(|| unsafe { Compiler::open("hiprtc", LIBRARIES, ROCM_DIR) });

/// A code object for the device's instruction set, whatever its ECC and XNACK modes.
pub fn compile(device: &DeviceInfo, source: &CStr) -> Result<Vec<u8>> {
    let hiprtc = HIPRTC.as_ref().map_err(|causes| {
        Error::Unavailable(format!(
            "{}: cannot open hiprtc ({causes}); install ROCm 6 or 7, or `load` a code object",
            device.backend
        ))
    })?;
    let option = format!("--offload-arch={}", device.isa.as_deref().unwrap_or(""));
    // SAFETY: hiprtc gives this kind of code.
    unsafe { hiprtc.compile(source, &option, "Code") }
}
