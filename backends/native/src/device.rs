//! The host as a device.

use std::ffi::CStr;
use std::ptr::NonNull;
use std::sync::Arc;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, System};
use usm_core::{
    Allocation, Device, DeviceInfo, DeviceType, Error, Grain, Handle, MemoryPool, Module, Queue,
    Request, Result, SharedMemory, VirtualMemory,
};

use crate::memory::{Budget, HUGE_PAGE, Memory};
use crate::queue::{MAX_PATTERN, NativeQueue};

pub(crate) struct NativeDevice {
    info: DeviceInfo,
    budget: Arc<Budget>,
    pages: Option<Box<dyn VirtualMemory>>,
}

/// The total and the available bytes of system memory, within the process's control group if it has one.
pub fn system_memory() -> (u64, u64) {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let (total, available) = (system.total_memory(), system.available_memory());
    // `cgroup_limits` panics where the total could not be read.
    match (total > 0).then(|| system.cgroup_limits()).flatten() {
        // The group's own "free" figure counts reclaimable page cache as used.
        Some(group) if group.total_memory < total => (
            group.total_memory,
            available.min(group.total_memory.saturating_sub(group.rss)),
        ),
        _ => (total, available),
    }
}

fn only_closures() -> Error {
    Error::Unsupported(
        "native runs only Rust closures: use `Device::native_kernel`, or select another device"
            .into(),
    )
}

impl NativeDevice {
    pub(crate) fn new() -> Self {
        let mut system = System::new();
        system.refresh_cpu_list(CpuRefreshKind::nothing());
        let cpu = system.cpus().first();
        let (total, _) = system_memory();
        let info = DeviceInfo {
            backend: crate::NAME,
            name: cpu
                .map(|cpu| cpu.brand().trim())
                .filter(|name| !name.is_empty())
                .unwrap_or("CPU")
                .into(),
            vendor: cpu.map_or("", |cpu| cpu.vendor_id()).into(),
            device_type: DeviceType::Cpu,
            memory_bytes: total,
            max_allocation_bytes: total,
            isa: Some(std::env::consts::ARCH.into()),
            compute_units: std::thread::available_parallelism().map_or(1, |n| n.get() as u32),
            warp_width: Some(1),
            address_bits: usize::BITS,
            driver_version: env!("CARGO_PKG_VERSION").into(),
            mechanism: "ordinary memory".into(),
            shared_memory: SharedMemory::Unified,
            max_fill_pattern: MAX_PATTERN,
            pools: vec![MemoryPool {
                name: "system memory".into(),
                grain: Some(Grain::Fine),
                size_bytes: total,
                allocates: true,
                alignment_bytes: Some(HUGE_PAGE as u64),
                accessible_by_all: Some(true),
                ..MemoryPool::default()
            }],
            ..DeviceInfo::default()
        };
        let budget = Arc::new(Budget::new(total));
        #[cfg(target_os = "linux")]
        let pages = crate::pages::Pages::new(&budget).map(|pages| Box::new(pages) as _);
        #[cfg(not(target_os = "linux"))]
        let pages = None;
        Self {
            info,
            budget,
            pages,
        }
    }
}

// SAFETY: all memory is the process's own, so every queue and the CPU reach all of it.
unsafe impl Device for NativeDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        Ok(Some(system_memory().1))
    }

    fn context(&self) -> Result<Handle> {
        Ok(std::ptr::null_mut())
    }

    fn handle(&self) -> Handle {
        std::ptr::null_mut()
    }

    fn allocate(&self, request: Request) -> Result<Option<Box<dyn Allocation>>> {
        Ok(Memory::new(request, &self.budget)?.map(|memory| Box::new(memory) as _))
    }

    unsafe fn register(&self, _: NonNull<[u8]>, _: bool) -> Result<Box<dyn Send + Sync>> {
        Ok(Box::new(()))
    }

    fn is_system_memory(&self) -> bool {
        true
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.pages.as_deref()
    }

    fn compile(&self, _: &CStr) -> Result<Box<dyn Module>> {
        Err(only_closures())
    }

    unsafe fn load(&self, _: &[u8]) -> Result<Box<dyn Module>> {
        Err(only_closures())
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(NativeQueue::default()))
    }

    unsafe fn wrap_queue(&self, queue: Handle) -> Result<Box<dyn Queue>> {
        // SAFETY: the caller vouches that the handle is null or points to a live queue.
        let queue = unsafe { queue.cast::<NativeQueue>().as_ref() }
            .ok_or_else(|| Error::InvalidArgument("native has no null queue to wrap".into()))?;
        Ok(Box::new(queue.share()))
    }
}
