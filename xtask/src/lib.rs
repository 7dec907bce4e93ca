//! What `xtask` shares with the bindings generator.

pub mod fetch;
