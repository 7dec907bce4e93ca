//! The three kinds of memory, as values and as marker types.

use std::fmt;

/// Where memory lives and who may touch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "lowercase")
)]
pub enum Kind {
    /// Pinned system memory, for the CPU and every device of the platform.
    Host,
    /// The device's own memory, for that device and its peers.
    Device,
    /// Memory for the CPU and one device, which migrates between them where the driver can.
    Shared,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Kind; 3] = [Kind::Host, Kind::Device, Kind::Shared];

    /// Whether the CPU may touch memory of this kind.
    pub const fn is_host_accessible(self) -> bool {
        !matches!(self, Kind::Device)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Kind::Host => "host",
            Kind::Device => "device",
            Kind::Shared => "shared",
        })
    }
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Host {}
    impl Sealed for super::Device {}
    impl Sealed for super::Shared {}
}

/// A [`Kind`] as a type: [`Host`], [`Device`] or [`Shared`].
pub trait UsmKind: sealed::Sealed + Send + Sync + 'static {
    /// The kind as a value.
    const KIND: Kind;
}

/// The kinds that the CPU may touch: [`Host`] and [`Shared`].
#[diagnostic::on_unimplemented(
    message = "the CPU may not touch `{Self}` memory",
    note = "read it with `Queue::to_vec` or `Queue::download`, and write it with `Queue::upload`"
)]
pub trait HostAccessible: UsmKind {}

/// Marks [`Kind::Host`] memory.
#[derive(Debug)]
pub enum Host {}

/// Marks [`Kind::Device`] memory.
#[derive(Debug)]
pub enum Device {}

/// Marks [`Kind::Shared`] memory.
#[derive(Debug)]
pub enum Shared {}

impl UsmKind for Host {
    const KIND: Kind = Kind::Host;
}

impl UsmKind for Device {
    const KIND: Kind = Kind::Device;
}

impl UsmKind for Shared {
    const KIND: Kind = Kind::Shared;
}

impl HostAccessible for Host {}
impl HostAccessible for Shared {}
