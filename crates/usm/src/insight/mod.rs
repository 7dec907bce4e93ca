//! Showing users where their memory is, and what misuses it.

pub(crate) mod debug;
mod report;
pub(crate) mod trace;

pub use report::{Report, Usage};
