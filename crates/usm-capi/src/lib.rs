//! The C library of `usm`, and its allocator for PyTorch. `include/usm.h` is generated from it.
//!
//! Handles and outputs are optional references, which C sees as pointers that may be null. So only
//! the functions that take memory or a stream are `unsafe`.

mod device;
mod memory;
mod queue;
mod status;
/// cbindgen:ignore
mod torch;
mod work;

pub use device::*;
pub use memory::*;
pub use queue::*;
pub use status::{Status, usm_last_error};
pub use torch::*;
pub use work::*;
