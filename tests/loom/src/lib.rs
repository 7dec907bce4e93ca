//! Models of usm's hand-written synchronisation.
//!
//! The files under test are the product's own, built against a `std` that has loom behind it.
//! What they need of the rest of their crates has small stand-ins here.

// The files come with unit tests, which are not for loom.
#![cfg(not(test))]
#![allow(
    dead_code,
    unreachable_pub,
    reason = "the files are parts of other crates"
)]

extern crate std as parking_lot;

#[path = "../../../crates/usm/src/pool/block.rs"]
mod block;
#[path = "../../../backends/native/src/kernel.rs"]
mod kernel;
pub mod models;
mod order;
#[path = "../../../backends/native/src/queue.rs"]
mod queue;
mod sync;

const NAME: &str = "native";

mod memory {
    pub(crate) fn os_error(call: &str, error: &std::io::Error) -> usm_core::Error {
        panic!("{call}: {error}")
    }
}
