//! Moving data at the speed of the bus.

mod register;

pub use register::SourceBuffer;
