//! The pages behind every allocation: ranges of one sparse file in memory.
//!
//! The descriptors of `/dev/kfd` and the render nodes are that file too, so the runtime maps
//! memory and doorbells with the real `mmap`.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{Result, abi};

/// Older runtimes take the low 32 bits of an offset for a place among the doorbells.
const ALIGNMENT: u64 = 1 << 32;
const SIZE: u64 = 1 << 62;

pub(crate) struct Store {
    file: File,
    /// The next offset to hand out. None is used twice, so a stale mapping shows no new data.
    next: AtomicU64,
}

impl Store {
    pub(crate) fn new() -> io::Result<Self> {
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"kfd-sim".as_ptr(), libc::MFD_CLOEXEC) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is open, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len(SIZE)?;
        Ok(Self {
            file,
            next: ALIGNMENT.into(),
        })
    }

    pub(crate) fn descriptor(&self) -> Result<c_int> {
        self.file
            .try_clone()
            .map(File::into_raw_fd)
            .map_err(|_| libc::EMFILE)
    }

    pub(crate) fn is_behind(&self, fd: c_int) -> bool {
        let identity = |fd| {
            // SAFETY: `stat` is plain integers, and `fstat` accepts any descriptor.
            unsafe {
                let mut stat: libc::stat = std::mem::zeroed();
                (libc::fstat(fd, &mut stat) == 0).then_some((stat.st_dev, stat.st_ino))
            }
        };
        identity(fd).is_some_and(|file| Some(file) == identity(self.file.as_raw_fd()))
    }

    /// Zeroed pages, which cost nothing until they are touched.
    pub(crate) fn allocate(&self, len: u64) -> Result<Pages> {
        let (offset, len) = (self.next.load(Relaxed), len as usize);
        let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, self.file.as_raw_fd());
        // SAFETY: a new mapping at an address of the kernel's choice.
        let address = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                len,
                access,
                libc::MAP_SHARED,
                fd,
                offset as i64,
            )
        };
        if address == libc::MAP_FAILED {
            return Err(libc::ENOMEM);
        }
        // Callers hold the driver's lock, so nobody has taken this offset meanwhile.
        self.next
            .store(offset + (len as u64).next_multiple_of(ALIGNMENT), Relaxed);
        // SAFETY: the range was just mapped.
        unsafe { libc::madvise(address, len, libc::MADV_DONTFORK) };
        Ok(Pages {
            address: address as u64,
            len,
            offset,
        })
    }
}

/// A range of the file, and the simulator's own mapping of it.
pub(crate) struct Pages {
    pub(crate) address: u64,
    pub(crate) offset: u64,
    len: usize,
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own. This library's `munmap` would take the
        // driver's lock, which is held.
        unsafe {
            libc::madvise(self.address as *mut _, self.len, libc::MADV_REMOVE);
            libc::syscall(libc::SYS_munmap, self.address, self.len);
        }
    }
}

/// Whether the process has mapped all of a range.
pub(crate) fn are_mapped(address: u64, len: u64) -> bool {
    let lead = address % abi::PAGE;
    // SAFETY: this `msync` changes nothing, and fails on a range with a hole.
    unsafe {
        libc::msync(
            (address - lead) as *mut _,
            (lead + len) as usize,
            libc::MS_ASYNC,
        ) == 0
    }
}
