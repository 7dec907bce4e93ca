//! The part of AMD's [HIP runtime](https://rocm.docs.amd.com/projects/HIP/) that `usm` calls, as
//! HIP 6 and 7 have it.
//!
//! Nothing is linked: [`Api::open`] finds the functions at run time. Names are those of
//! `hip_runtime_api.h`. A C enum is an integer newtype, so a value from a newer runtime is harmless.
//!
//! ```
//! use usm_hip_sys::{Api, LIBRARIES};
//!
//! // SAFETY: a library of this name is HIP.
//! if let Ok(Api { hipGetDeviceCount: Some(get), .. }) = unsafe { Api::open(LIBRARIES[0]) } {
//!     let mut count = 0;
//!     // SAFETY: the call writes one integer.
//!     let status = unsafe { get(&mut count) };
//!     println!("{:?}: {count} devices", status.name());
//! }
//! ```

#[allow(missing_docs, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod generated;

pub use generated::*;

/// The file names of the runtimes that these bindings fit, newest first.
pub const LIBRARIES: [&str; 2] = if cfg!(windows) {
    ["amdhip64_7.dll", "amdhip64_6.dll"]
} else {
    ["libamdhip64.so.7", "libamdhip64.so.6"]
};
