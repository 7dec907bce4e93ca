//! Ordinary memory as allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::ErrorKind;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memmap2::{MmapMut, MmapRaw};
use usm_core::{Allocation, Error, Kind, Request, Result};

/// Allocations that are a multiple of this size start on such a boundary, as a GPU driver's do.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// The bytes not yet granted. The system would grant more than it has, and kill the process later.
pub(crate) struct Budget(AtomicU64);

impl Budget {
    pub(crate) fn new(bytes: u64) -> Self {
        Self(AtomicU64::new(bytes))
    }
}

/// A part of a [`Budget`], returned on drop.
pub(crate) struct Grant(Arc<Budget>, u64);

impl Grant {
    pub(crate) fn new(budget: &Arc<Budget>, bytes: u64) -> Option<Self> {
        budget
            .0
            .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes))
            .ok()?;
        Some(Self(budget.clone(), bytes))
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.0.0.fetch_add(self.1, Relaxed);
    }
}

/// Zeroed bytes from the system.
enum Bytes {
    Mapped(MmapRaw),
    /// From the C heap, where valgrind sees each block.
    Heap(NonNull<u8>, Layout),
}

// SAFETY: the pointer is only handed out and freed, which any thread may do.
unsafe impl Send for Bytes {}
// SAFETY: as above.
unsafe impl Sync for Bytes {}

impl Bytes {
    fn mapped(len: usize) -> Result<Option<Self>> {
        match MmapMut::map_anon(len) {
            Ok(map) => Ok(Some(Self::Mapped(map.into()))),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            Err(error) => Err(os_error("mmap", &error)),
        }
    }

    fn heap(len: usize) -> Option<Self> {
        // With a larger alignment the system would write the zeros instead of mapping them.
        let layout = Layout::from_size_align(len, 1).ok()?;
        // SAFETY: the length includes padding, so it is not 0.
        NonNull::new(unsafe { System.alloc_zeroed(layout) }).map(|ptr| Self::Heap(ptr, layout))
    }

    fn start(&self) -> *mut u8 {
        match self {
            Self::Mapped(map) => map.as_mut_ptr(),
            Self::Heap(ptr, _) => ptr.as_ptr(),
        }
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        if let Self::Heap(ptr, layout) = *self {
            // SAFETY: `heap` allocated it with this layout.
            unsafe { System.dealloc(ptr.as_ptr(), layout) };
        }
    }
}

pub(crate) struct Memory {
    bytes: Bytes,
    /// Where the allocation starts in `bytes`.
    offset: usize,
    request: Request,
    _grant: Grant,
}

impl Memory {
    pub(crate) fn new(request: Request, budget: &Arc<Budget>) -> Result<Option<Self>> {
        let Some(grant) = Grant::new(budget, request.bytes as u64) else {
            return Ok(None);
        };
        let is_pages = request.bytes.is_multiple_of(HUGE_PAGE);
        let align = if is_pages { HUGE_PAGE } else { 256 };
        let len = request.bytes.saturating_add(align - 1);
        let bytes = if is_pages {
            Bytes::mapped(len)?
        } else {
            Bytes::heap(len)
        };
        Ok(bytes.map(|bytes| Self {
            offset: bytes.start().align_offset(align),
            bytes,
            request,
            _grant: grant,
        }))
    }
}

pub(crate) fn os_error(call: &'static str, error: &std::io::Error) -> Error {
    let code = error.raw_os_error().unwrap_or(0).into();
    Error::driver(
        crate::NAME,
        call,
        code,
        error.kind().to_string(),
        "check the process's resource limits",
    )
}

// SAFETY: the memory is zeroed, overlaps nothing and lives as long as `bytes`.
unsafe impl Allocation for Memory {
    fn address(&self) -> NonNull<u8> {
        // SAFETY: it is not at address 0, and it was made long enough for the offset.
        unsafe { NonNull::new_unchecked(self.bytes.start().add(self.offset)) }
    }

    fn size(&self) -> usize {
        self.request.bytes
    }

    fn kind(&self) -> Kind {
        self.request.kind
    }
}
