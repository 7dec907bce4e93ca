//! AMD code objects, for the HIP and HSA backends: making one with hiprtc, and reading what it
//! says of its kernels.

mod compiler;
mod metadata;

pub use compiler::compile;
pub use metadata::{ArgMetadata, KernelMetadata, kernels};
