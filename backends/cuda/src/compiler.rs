//! Compiling with NVRTC.

use std::ffi::{CStr, c_int};

use usm_core::{DeviceInfo, Error, Result};
use usm_cuda_common::Compiler;

/// Where the toolkit puts NVRTC. It does not always tell the dynamic linker.
const INSTALL_DIR: &str = "/usr/local/cuda/lib64";
/// NVRTC's names for CUDA 13, 12 and 11.
const LIBRARIES: [&str; 3] = if cfg!(windows) {
    [
        "nvrtc64_130_0.dll",
        "nvrtc64_120_0.dll",
        "nvrtc64_112_0.dll",
    ]
} else {
    ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"]
};

/// The newest NVRTC whose output a driver for this major version of CUDA loads.
pub(crate) fn open(major: c_int) -> Result<Compiler> {
    let names = &LIBRARIES[(13 - major).clamp(0, 2) as usize..];
    // SAFETY: a library of such a name is NVRTC.
    unsafe { Compiler::open("nvrtc", names, INSTALL_DIR) }.map_err(|causes| {
        Error::Unavailable(format!(
            "cuda: cannot open NVRTC ({causes}); install it, or `load` PTX or a cubin"
        ))
    })
}

/// The architectures that it compiles for, such as 90.
fn architectures(nvrtc: &Compiler) -> Result<Vec<c_int>> {
    type Get = unsafe extern "C" fn(*mut c_int) -> c_int;
    let mut count = 0;
    // SAFETY: these are the signatures in `nvrtc.h`, and the second writes `count` integers.
    unsafe {
        nvrtc.function::<Get>("GetNumSupportedArchs")?(&mut count);
        let mut all = vec![0; count.max(0) as usize];
        if count > 0 {
            nvrtc.function::<Get>("GetSupportedArchs")?(all.as_mut_ptr());
        }
        Ok(all)
    }
}

/// A cubin or, for a GPU that is newer than NVRTC, PTX for the driver to finish.
pub(crate) fn compile(nvrtc: &Compiler, device: &DeviceInfo, source: &CStr) -> Result<Vec<u8>> {
    let (major, minor) = device.compute_capability.unwrap_or_default();
    let own = (10 * major + minor).cast_signed();
    let known = architectures(nvrtc)?.into_iter().filter(|&it| it <= own);
    let (option, output) = match known.max() {
        Some(nearest) if nearest == own => (format!("-arch=sm_{own}"), "CUBIN"),
        Some(nearest) => (format!("-arch=compute_{nearest}"), "PTX"),
        None => {
            return Err(Error::Unavailable(format!(
                "cuda: this NVRTC no longer compiles for sm_{own}; install an older one"
            )));
        }
    };
    // SAFETY: NVRTC gives both kinds of code.
    unsafe { nvrtc.compile(source, &option, output) }
}
