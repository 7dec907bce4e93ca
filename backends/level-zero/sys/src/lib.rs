//! The part of [oneAPI Level Zero](https://oneapi-src.github.io/level-zero-spec/) that `usm` calls.
//!
//! Nothing is linked: [`Api::open`] finds the functions in the loader at run time. Names are those
//! of `ze_api.h`. A C enum is an integer newtype, so a value from a newer driver is harmless.
//!
//! ```
//! use level_zero_sys::{Api, LOADER, ze_result_t};
//!
//! // SAFETY: the library of this name is Level Zero's loader.
//! if let Ok(Api { zeInit: Some(init), .. }) = unsafe { Api::open(LOADER) } {
//!     // SAFETY: 0 asks for every driver.
//!     let status: ze_result_t = unsafe { init(0) };
//!     println!("{:?}", status.name());
//! }
//! ```

#[allow(missing_docs, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod generated;

pub use generated::*;

/// The file name of the loader.
pub const LOADER: &str = if cfg!(windows) {
    "ze_loader.dll"
} else {
    "libze_loader.so.1"
};
