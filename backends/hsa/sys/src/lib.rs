//! The part of [ROCr](https://rocm.docs.amd.com/projects/ROCR-Runtime/), AMD's HSA runtime, that
//! `usm` calls, and what is needed to write packets to its queues.
//!
//! Nothing is linked: [`Api::open`] finds the functions in the runtime at run time. Names are those
//! of `hsa.h` and `hsa_ext_amd.h`, in the 64-bit machine model. A C enum is an integer newtype, so
//! a value from a newer runtime is harmless.
//!
//! ```
//! use hsa_sys::{Api, LIBRARY, hsa_status_t};
//!
//! // SAFETY: the library of this name is ROCr.
//! if let Ok(Api { hsa_init: Some(init), .. }) = unsafe { Api::open(LIBRARY) } {
//!     // SAFETY: the runtime may be started any number of times.
//!     println!("started: {}", unsafe { init() } == hsa_status_t::HSA_STATUS_SUCCESS);
//! }
//! ```

#[allow(missing_docs, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod generated;

pub use generated::*;

/// The runtime's shared-object name. Opening it by this name finds the copy that the process has
/// already loaded, such as HIP's.
pub const LIBRARY: &str = "libhsa-runtime64.so.1";
