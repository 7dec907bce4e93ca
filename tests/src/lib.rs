//! What the test programs share.

#[cfg(doctest)]
mod misuse;

use usm::Device;
use usm_conformance::{Need, Runner};

/// Why queues move no bytes, under a driver with no hardware: the value of `USM_TEST_NO_BYTES`.
pub fn no_bytes() -> Option<String> {
    std::env::var("USM_TEST_NO_BYTES").ok()
}

/// Why kernels do not run: the value of `USM_TEST_NO_KERNELS`, else [`no_bytes`].
pub fn no_kernels() -> Option<String> {
    std::env::var("USM_TEST_NO_KERNELS").ok().or_else(no_bytes)
}

/// Runs the conformance suite on `device`, as far as the driver can.
pub fn runner(device: &Device) -> Runner {
    let mut runner = Runner::new(device);
    for (need, reason) in [(Need::Bytes, no_bytes()), (Need::Kernels, no_kernels())] {
        if let Some(reason) = reason {
            runner = runner.without(need, reason);
        }
    }
    runner
}
