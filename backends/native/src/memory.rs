//! Anonymous mappings as allocations.

use std::io::ErrorKind;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memmap2::{MmapMut, MmapRaw};
use usm_core::{Allocation, Error, Kind, Request, Result};

/// Allocations of this size or more start on such a boundary, as a GPU driver's do.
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

pub(crate) struct Mapping {
    map: MmapRaw,
    /// Where the allocation starts in `map`.
    offset: usize,
    request: Request,
    _grant: Grant,
}

impl Mapping {
    pub(crate) fn new(request: Request, budget: &Arc<Budget>) -> Result<Option<Self>> {
        let Some(grant) = Grant::new(budget, request.bytes as u64) else {
            return Ok(None);
        };
        let align = if request.bytes >= HUGE_PAGE {
            HUGE_PAGE
        } else {
            1
        };
        let map = match MmapMut::map_anon(request.bytes.saturating_add(align - 1)) {
            Ok(map) => MmapRaw::from(map),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(None),
            Err(error) => return Err(os_error("mmap", &error)),
        };
        let offset = map.as_ptr().align_offset(align);
        Ok(Some(Self {
            map,
            offset,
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

// SAFETY: a private mapping is zeroed by the system, overlaps nothing and lives as long as `map`.
unsafe impl Allocation for Mapping {
    fn address(&self) -> NonNull<u8> {
        // SAFETY: a mapping is not at address 0, and it was made long enough for the offset.
        unsafe { NonNull::new_unchecked(self.map.as_mut_ptr().add(self.offset)) }
    }

    fn size(&self) -> usize {
        self.request.bytes
    }

    fn kind(&self) -> Kind {
        self.request.kind
    }
}
