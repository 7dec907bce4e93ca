//! Driver allocations and addresses in them.

use std::ptr::NonNull;

use crate::{Kind, Result};

/// What [`Device::allocate`](crate::Device::allocate) is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// The kind of memory.
    pub kind: Kind,
    /// A multiple of 256, from 256 up to the device's largest allocation.
    pub bytes: usize,
    /// The coherence wanted, if the user chose. A backend with no such choice ignores it.
    pub grain: Option<Grain>,
}

/// When one agent's writes become visible to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "lowercase")
)]
pub enum Grain {
    /// While kernels run.
    Fine,
    /// Between operations, which lets the device cache more.
    Coarse,
}

/// What the CPU will do with mapped memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MapAccess {
    /// Only read it. Devices may read it meanwhile.
    Read,
    /// Read and write it. No device touches it meanwhile.
    Write,
}

/// One driver allocation, freed on drop. No work uses it by then, and it is unmapped unless that failed.
///
/// # Safety
///
/// The range overlaps no other allocation and stays valid until the drop. Where the CPU may touch
/// it, its bytes are initialised as far as Rust is concerned: they come from a driver or the
/// operating system, never from [`std::alloc::alloc`].
pub unsafe trait Allocation: Send + Sync + 'static {
    /// The first byte, the same for the CPU and the device. It need not be aligned.
    fn address(&self) -> NonNull<u8>;

    /// The size that was requested.
    fn size(&self) -> usize;

    /// The kind that was requested.
    fn kind(&self) -> Kind;

    /// Makes the whole allocation current and accessible for the CPU, at the same address, before
    /// returning. It waits for no queue's work. Called only for kinds that
    /// [need it](crate::Device::needs_mapping).
    ///
    /// # Safety
    ///
    /// The allocation is not mapped, and no work that conflicts with `access` is unfinished.
    unsafe fn map(&self, _access: MapAccess) -> Result<()> {
        Ok(())
    }

    /// Makes the CPU's writes visible to every queue before returning. It waits for no queue's work.
    ///
    /// # Safety
    ///
    /// The allocation is mapped, and the CPU has finished with it.
    unsafe fn unmap(&self) -> Result<()> {
        Ok(())
    }
}

/// A pointer into an [`Allocation`], with what a driver may need to route a copy.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    /// The byte, at any alignment.
    pub ptr: *mut u8,
    /// The allocation's kind. Staging memory is [`Kind::Host`].
    pub kind: Kind,
    /// The ordinal of the device that made the allocation.
    pub owner: u32,
}

// SAFETY: an address is only a number until an unsafe call dereferences it.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

impl Address {
    /// The address `bytes` further on.
    #[must_use]
    pub fn offset(self, bytes: usize) -> Self {
        Self {
            ptr: self.ptr.wrapping_add(bytes),
            ..self
        }
    }
}

/// One of the two places between which shared memory migrates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// System memory.
    Host,
    /// The queue's device.
    Device,
}

/// A hint on how shared memory will be used. It never changes the contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// Seldom written, so each reader may keep a copy.
    ReadMostly,
    /// Best kept in this place.
    Prefer(Location),
    /// Withdraws all earlier advice.
    Reset,
}
