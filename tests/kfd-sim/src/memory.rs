//! Allocations, the GPUs that each is granted to, and every access that a GPU makes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use bytemuck::Pod;
use usm_kfd_sim_control::Usage;

use crate::pages::{self, Pages, Store};
use crate::settings::{Gpu, MAX_GPUS};
use crate::svm::Svm;
use crate::{Result, abi, stop};

struct Allocation {
    size: u64,
    /// Where the simulator reaches its first byte.
    host: u64,
    /// `None` for pinned pages of the process's own.
    _pages: Option<Pages>,
    /// The GPU whose memory it uses up.
    resident: Option<Gpu>,
    writable: bool,
    granted: [bool; MAX_GPUS],
}

pub(crate) struct Memory {
    store: &'static Store,
    pub(crate) svm: Svm,
    /// By GPU address, which is also the handle. No two overlap.
    allocations: BTreeMap<u64, Allocation>,
    available: [u64; MAX_GPUS],
}

impl Memory {
    pub(crate) fn new(store: &'static Store, vram: u64) -> Self {
        Self {
            store,
            svm: Svm::default(),
            allocations: BTreeMap::new(),
            available: [vram; MAX_GPUS],
        }
    }

    pub(crate) fn allocate(&mut self, gpu: Gpu, args: &mut abi::AllocMemory) -> Result {
        let (address, size) = (args.address, args.size);
        let range = page_range(
            address,
            size.checked_next_multiple_of(abi::PAGE).unwrap_or(0),
        )?;
        let size = range.end - range.start;
        if self.overlaps(&range) {
            return Err(libc::EADDRINUSE);
        }
        let resident = (args.flags & abi::ALLOC_VRAM != 0).then_some(gpu);
        if resident.is_some() && size > self.available(gpu) {
            return Err(libc::ENOMEM);
        }
        let (host, pages) = if args.flags & abi::ALLOC_USERPTR == 0 {
            let pages = self.store.allocate(size)?;
            args.mmap_offset = pages.offset;
            (pages.address, Some(pages))
        } else if pages::are_mapped(args.mmap_offset, size) {
            (args.mmap_offset, None)
        } else {
            return Err(libc::EFAULT);
        };
        if resident.is_some() {
            self.available[gpu.0] -= size;
        }
        let allocation = Allocation {
            size,
            host,
            _pages: pages,
            resident,
            writable: args.flags & abi::ALLOC_WRITABLE != 0,
            granted: [false; MAX_GPUS],
        };
        self.allocations.insert(address, allocation);
        args.handle = address;
        Ok(())
    }

    pub(crate) fn free(&mut self, handle: u64) -> Result {
        let allocation = self.allocations.remove(&handle).ok_or(libc::EINVAL)?;
        if let Some(gpu) = allocation.resident {
            self.available[gpu.0] += allocation.size;
        }
        Ok(())
    }

    pub(crate) fn grant(&mut self, handle: u64, gpu: Gpu, granted: bool) -> Result {
        self.allocations
            .get_mut(&handle)
            .ok_or(libc::EINVAL)?
            .granted[gpu.0] = granted;
        Ok(())
    }

    pub(crate) fn available(&self, gpu: Gpu) -> u64 {
        self.available[gpu.0]
    }

    pub(crate) fn overlaps(&self, range: &Range<u64>) -> bool {
        let last = self.allocations.range(..range.end).next_back();
        last.is_some_and(|(start, allocation)| start + allocation.size > range.start)
    }

    pub(crate) fn usage(&self) -> Usage {
        let bytes = |on_device| {
            let all = self.allocations.values();
            all.filter(|a| a.resident.is_some() == on_device)
                .map(|a| a.size)
                .sum()
        };
        Usage {
            device_bytes: bytes(true),
            host_bytes: bytes(false),
            svm_bytes: self.svm.bytes(),
            queues: 0,
        }
    }

    pub(crate) fn seen_by(&self, gpu: Gpu) -> View<'_> {
        View { memory: self, gpu }
    }

    fn find(&self, address: u64) -> Option<(u64, &Allocation)> {
        let (&start, allocation) = self.allocations.range(..=address).next_back()?;
        (address - start < allocation.size).then_some((start, allocation))
    }
}

/// The range that an ioctl names, which must be one or more whole pages.
pub(crate) fn page_range(start: u64, size: u64) -> Result<Range<u64>> {
    match start.checked_add(size) {
        Some(end) if size != 0 && (start | size).is_multiple_of(abi::PAGE) => Ok(start..end),
        _ => Err(libc::EINVAL),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// An atomic integer, for which any bytes are a value.
pub(crate) trait Atomic {}
impl Atomic for AtomicU16 {}
impl Atomic for AtomicU32 {}
impl Atomic for AtomicU64 {}

/// Memory as one GPU sees it. An access that would fault on hardware stops the process.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    memory: &'a Memory,
    pub(crate) gpu: Gpu,
}

impl<'a> View<'a> {
    /// Where the simulator reaches `len` bytes. They stay there while the memory is borrowed,
    /// because freeing and `munmap` both take the driver's lock.
    fn translate(self, address: u64, len: u64, access: Access) -> *mut u8 {
        let host = match self.memory.find(address) {
            Some((_, found)) if !found.granted[self.gpu.0] => Err("not granted to this GPU"),
            Some((_, found)) if access == Access::Write && !found.writable => Err("read-only"),
            Some((start, found)) if len > found.size - (address - start) => {
                Err("past the end of its allocation")
            }
            Some((start, found)) => Ok(found.host + (address - start)),
            None => {
                let range = address..address.saturating_add(len);
                self.memory
                    .svm
                    .check(self.gpu, range, access)
                    .map(|()| address)
            }
        };
        host.unwrap_or_else(|why| self.fault(address, len, access, why)) as *mut u8
    }

    fn fault(self, address: u64, len: u64, access: Access, why: &str) -> ! {
        let gpu = self.gpu.0;
        stop(format!(
            "page fault on GPU {gpu}: {access:?} of {len} bytes at {address:#x}: {why}"
        ))
    }

    /// The addresses of the allocation that holds `address`.
    pub(crate) fn allocation(self, address: u64) -> Option<Range<u64>> {
        let (start, found) = self.memory.find(address)?;
        Some(start..start + found.size)
    }

    pub(crate) fn read<T: Pod>(self, address: u64) -> T {
        let host = self.translate(address, size_of::<T>() as u64, Access::Read);
        // SAFETY: the bytes are mapped, and any bytes are a `T`.
        unsafe { host.cast::<T>().read_unaligned() }
    }

    pub(crate) fn bytes(self, address: u64, len: u64) -> Vec<u8> {
        if len == 0 {
            return Vec::new();
        }
        let host = self.translate(address, len, Access::Read);
        // SAFETY: the bytes are mapped.
        unsafe { std::slice::from_raw_parts(host, len as usize) }.to_vec()
    }

    pub(crate) fn atomic<T: Atomic>(self, address: u64, access: Access) -> &'a T {
        let len = size_of::<T>() as u64;
        if !address.is_multiple_of(len) {
            self.fault(address, len, access, "misaligned");
        }
        // SAFETY: the bytes are mapped and aligned, and any bytes are a `T`.
        unsafe { &*self.translate(address, len, access).cast() }
    }

    /// Copies the first `part` of `len` bytes. All must be within reach.
    pub(crate) fn copy(self, to: u64, from: u64, len: u64, part: u64) {
        let from = self.translate(from, len, Access::Read);
        let to = self.translate(to, len, Access::Write);
        // SAFETY: both ranges are mapped.
        unsafe { to.copy_from(from, part.min(len) as usize) }
    }

    /// Fills the first `part` of `len` bytes with `pattern`. All must be within reach.
    pub(crate) fn fill(self, to: u64, pattern: &[u8], len: u64, part: u64) {
        let to = self.translate(to, len, Access::Write);
        let part = part.min(len) as usize;
        let filled = pattern.repeat(part.div_ceil(pattern.len()));
        // SAFETY: the range is mapped, and `filled` is at least as long.
        unsafe { to.copy_from(filled.as_ptr(), part) }
    }
}
