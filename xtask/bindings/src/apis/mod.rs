//! What to generate: one file per API.

mod hip;
mod hsa;
mod level_zero;

use std::path::PathBuf;

use anyhow::Result;

/// Every generated module.
pub(crate) const ALL: &[Api] = &[
    hip::API,
    hsa::API,
    level_zero::API,
    level_zero::DRIVER_TABLES,
];

/// One generated module.
pub(crate) struct Api {
    /// The file to write, from the workspace's root.
    pub(crate) output: &'static str,
    /// Fetches the pinned headers, and returns the folder to include from.
    pub(crate) headers: fn() -> Result<PathBuf>,
    /// The C text to translate: its `#define`s and `#include`s.
    pub(crate) source: &'static str,
    /// The functions, by exact name. The types that they mention come with them.
    pub(crate) functions: &'static [&'static str],
    /// Patterns for further types and constants.
    pub(crate) items: &'static [&'static str],
    /// Patterns for types of which only size and alignment are kept.
    pub(crate) opaque: &'static [&'static str],
    /// The enums that get a `name()` method, by their names in the output.
    pub(crate) statuses: &'static [&'static str],
}
