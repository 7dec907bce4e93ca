//! Device memory whose addresses and physical pages are separate things.

use std::any::Any;
#[cfg(target_os = "linux")]
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use crate::Result;

/// Makes address ranges and pages of device memory. All sizes and offsets are multiples of 2 MiB,
/// and `None` means that the device has run out.
///
/// # Safety
///
/// Mapped pages behave as an [`Allocation`](crate::Allocation) of device memory does. A page may
/// be mapped at several addresses at once: work ordered after a write sees it through any of them.
pub unsafe trait VirtualMemory: Send + Sync {
    /// Reserves addresses, starting at a multiple of 2 MiB, with no memory behind them.
    fn reserve(&self, bytes: usize) -> Result<Option<Box<dyn Reservation>>>;

    /// Makes physical memory with no address.
    fn page(&self, bytes: usize) -> Result<Option<Box<dyn Page>>>;

    /// Its pages that other processes can map, if it has such.
    #[cfg(target_os = "linux")]
    fn sharing(&self) -> Option<&dyn Sharing> {
        None
    }
}

/// Pages of a [`VirtualMemory`] that pass between processes as file descriptors.
///
/// # Safety
///
/// A descriptor leads to its page and to no other memory. The page lasts for as long as any process
/// has it or a descriptor of it.
#[cfg(target_os = "linux")]
pub unsafe trait Sharing: Send + Sync {
    /// Like [`VirtualMemory::page`], for a page that can be exported.
    fn exportable_page(&self, bytes: usize) -> Result<Option<Box<dyn Page>>>;

    /// A new descriptor of an exportable page, closed on `exec`.
    fn export(&self, page: &dyn Page) -> Result<OwnedFd>;

    /// The page behind a descriptor. If that is no page of `bytes`, this fails or mapping it does.
    fn import(&self, file: BorrowedFd<'_>, bytes: usize) -> Result<Box<dyn Page>>;
}

/// Physical memory, freed on drop. It is mapped nowhere by then.
pub trait Page: Any + Send + Sync {}

impl dyn Page {
    /// The backend's own page type behind this one.
    pub fn downcast<P: Page>(&self) -> Option<&P> {
        (self as &dyn Any).downcast_ref()
    }
}

/// A range of addresses, freed on drop. Nothing is mapped in it by then, unless unmapping failed.
///
/// # Safety
///
/// The range overlaps no other, and no allocation. No method waits for a queue's work.
pub unsafe trait Reservation: Send + Sync {
    /// The first address.
    fn address(&self) -> NonNull<u8>;

    /// Maps `pages` side by side from `offset` on. False means out of memory, and like an error it
    /// leaves none of them mapped here.
    ///
    /// # Safety
    ///
    /// The pages are this device's, and they fit in an unmapped part of the range.
    unsafe fn map(&self, offset: usize, pages: &[&dyn Page]) -> Result<bool>;

    /// Unmaps whole pages, which may have been mapped by different calls.
    ///
    /// # Safety
    ///
    /// All of the part is mapped, and no unfinished work uses these addresses.
    unsafe fn unmap(&self, offset: usize, bytes: usize) -> Result<()>;
}
