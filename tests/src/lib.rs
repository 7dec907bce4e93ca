//! What the test programs share.

#[cfg(doctest)]
mod misuse;

use usm::Device;
use usm_conformance::{Need, Runner};

/// Why queues move no bytes, under a driver with no hardware: the value of `USM_TEST_NO_BYTES`.
pub fn no_bytes() -> Option<String> {
    std::env::var("USM_TEST_NO_BYTES").ok()
}

/// Runs the conformance suite on `device`, as far as the driver can.
pub fn runner(device: &Device) -> Runner {
    match no_bytes() {
        Some(reason) => Runner::new(device).without(Need::Bytes, reason),
        None => Runner::new(device),
    }
}
