//! Virtual memory from a file in memory, whose parts can be mapped at several addresses.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{
    FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, fcntl_get_seals, fstat,
    ftruncate, memfd_create,
};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use usm_core::{Error, Page, Reservation, Result, Sharing, VirtualMemory};

use crate::memory::{Budget, Grant, HUGE_PAGE, os_error};

/// The file is sparse, and so long that no part of it need ever be used twice.
const FILE_BYTES: u64 = 1 << 62;

fn error(call: &'static str, errno: Errno) -> Error {
    os_error(call, &io::Error::from(errno))
}

pub(crate) struct Pages {
    file: Arc<OwnedFd>,
    used: AtomicU64,
    budget: Arc<Budget>,
}

impl Pages {
    /// `None` where the process may not have such a file.
    pub(crate) fn new(budget: &Arc<Budget>) -> Option<Self> {
        // Growing a file past this limit would raise a signal.
        if rustix::process::getrlimit(rustix::process::Resource::Fsize)
            .current
            .is_some()
        {
            return None;
        }
        let file = memfd_create("usm", MemfdFlags::CLOEXEC).ok()?;
        ftruncate(&file, FILE_BYTES).ok()?;
        Some(Self {
            file: Arc::new(file),
            used: AtomicU64::new(0),
            budget: budget.clone(),
        })
    }
}

// SAFETY: shared mappings of one part of a file are the same memory, zeroed by the system.
unsafe impl VirtualMemory for Pages {
    fn reserve(&self, bytes: usize) -> Result<Option<Box<dyn Reservation>>> {
        let len = bytes.saturating_add(HUGE_PAGE);
        // SAFETY: the system picks an unused address.
        match unsafe { mmap_anonymous(std::ptr::null_mut(), len, ProtFlags::empty(), UNBACKED) } {
            Ok(start) => Ok(Some(Box::new(Addresses {
                start: start.cast(),
                len,
            }))),
            Err(Errno::NOMEM) => Ok(None),
            Err(errno) => Err(error("mmap", errno)),
        }
    }

    fn page(&self, bytes: usize) -> Result<Option<Box<dyn Page>>> {
        Ok(Grant::new(&self.budget, bytes as u64).map(|grant| {
            let offset = self.used.fetch_add(bytes as u64, Relaxed);
            Box::new(FilePart {
                file: self.file.clone(),
                offset,
                bytes,
                is_shared: false,
                _grant: Some(grant),
            }) as _
        }))
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        Some(self)
    }
}

/// No process can change the size of a shared file, which would make the others fault.
const FIXED: SealFlags = (SealFlags::SHRINK.union(SealFlags::GROW)).union(SealFlags::SEAL);

// SAFETY: each such page is a file of its own, which the system keeps while it is open or mapped.
unsafe impl Sharing for Pages {
    fn exportable_page(&self, bytes: usize) -> Result<Option<Box<dyn Page>>> {
        let Some(grant) = Grant::new(&self.budget, bytes as u64) else {
            return Ok(None);
        };
        let file = memfd_create("usm", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map_err(|errno| error("memfd_create", errno))?;
        ftruncate(&file, bytes as u64).map_err(|errno| error("ftruncate", errno))?;
        fcntl_add_seals(&file, FIXED).map_err(|errno| error("fcntl", errno))?;
        Ok(Some(FilePart::shared(file, bytes, Some(grant))))
    }

    fn export(&self, page: &dyn Page) -> Result<OwnedFd> {
        let part = page.downcast::<FilePart>().filter(|part| part.is_shared);
        let part = part.ok_or_else(|| Error::InvalidArgument("the page is private".into()))?;
        fcntl_dupfd_cloexec(&part.file, 0).map_err(|errno| error("fcntl", errno))
    }

    fn import(&self, file: BorrowedFd<'_>, bytes: usize) -> Result<Box<dyn Page>> {
        let is_page = fcntl_get_seals(file).is_ok_and(|seals| seals.contains(FIXED))
            && fstat(file).is_ok_and(|stat| usize::try_from(stat.st_size) == Ok(bytes));
        if !is_page {
            return Err(Error::InvalidArgument(format!(
                "native: the descriptor is not of {bytes} bytes that usm exported"
            )));
        }
        let file = fcntl_dupfd_cloexec(file, 0).map_err(|errno| error("fcntl", errno))?;
        Ok(FilePart::shared(file, bytes, None))
    }
}

struct FilePart {
    file: Arc<OwnedFd>,
    offset: u64,
    bytes: usize,
    /// Whether it is a whole file, which other processes may have too.
    is_shared: bool,
    _grant: Option<Grant>,
}

impl FilePart {
    fn shared(file: OwnedFd, bytes: usize, grant: Option<Grant>) -> Box<dyn Page> {
        Box::new(Self {
            file: Arc::new(file),
            offset: 0,
            bytes,
            is_shared: true,
            _grant: grant,
        })
    }
}

impl Page for FilePart {}

impl Drop for FilePart {
    fn drop(&mut self) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if !self.is_shared
            && let Err(errno) = fallocate(&self.file, punch, self.offset, self.bytes as u64)
        {
            log::warn!("{}", error("fallocate", errno));
        }
    }
}

const UNBACKED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Inaccessible addresses, with room to start on a huge page.
struct Addresses {
    start: *mut u8,
    len: usize,
}

// SAFETY: the pointer only names a mapping, which belongs to the whole process.
unsafe impl Send for Addresses {}
// SAFETY: as above.
unsafe impl Sync for Addresses {}

// SAFETY: the whole range stays mapped, to pages or to nothing, so the system never hands it out.
unsafe impl Reservation for Addresses {
    fn address(&self) -> NonNull<u8> {
        // SAFETY: a mapping is not at address 0, and it was made long enough for the offset.
        unsafe { NonNull::new_unchecked(self.start.add(self.start.align_offset(HUGE_PAGE))) }
    }

    unsafe fn map(&self, offset: usize, pages: &[&dyn Page]) -> Result<bool> {
        let parts: Vec<&FilePart> = pages.iter().filter_map(|page| page.downcast()).collect();
        let mut mapped = 0;
        for adjacent in parts.chunk_by(|a, b| a.offset + a.bytes as u64 == b.offset) {
            let bytes = adjacent.iter().map(|part| part.bytes).sum();
            let at = self.address().as_ptr().wrapping_add(offset + mapped).cast();
            let (access, flags) = (
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED | MapFlags::FIXED,
            );
            // SAFETY: the caller vouches that this replaces only unused addresses of ours.
            if let Err(errno) = unsafe {
                mmap(
                    at,
                    bytes,
                    access,
                    flags,
                    &adjacent[0].file,
                    adjacent[0].offset,
                )
            } {
                // SAFETY: this call mapped that part, and nothing has used it.
                _ = unsafe { self.unmap(offset, mapped) };
                return if errno == Errno::NOMEM {
                    Ok(false)
                } else {
                    Err(error("mmap", errno))
                };
            }
            mapped += bytes;
        }
        Ok(true)
    }

    unsafe fn unmap(&self, offset: usize, bytes: usize) -> Result<()> {
        let at = self.address().as_ptr().wrapping_add(offset).cast();
        // SAFETY: the caller vouches that these addresses are ours and no longer in use.
        let result =
            unsafe { mmap_anonymous(at, bytes, ProtFlags::empty(), UNBACKED | MapFlags::FIXED) };
        result.map(drop).map_err(|errno| error("mmap", errno))
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `reserve` made, and nothing is in it.
        if let Err(errno) = unsafe { munmap(self.start.cast(), self.len) } {
            log::warn!("{}", error("munmap", errno));
        }
    }
}
