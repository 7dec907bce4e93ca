//! Allocations, from an OpenCL runtime for the CPU.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::LazyLock;

use level_zero_sys::*;
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_CPU, get_all_devices};
use opencl3::memory::{CL_MEM_READ_WRITE, CL_MEM_SVM_FINE_GRAIN_BUFFER, svm_alloc, svm_free};

use crate::SUCCESS;
use crate::machine::{Device, MAX_ALLOCATION, MEMORY};
use crate::state::{Id, State, fault, lock, require, require_stype};

/// How much of a new allocation is made non-zero. Touching all of it would be slow.
const POISONED: usize = 1 << 20;

pub(crate) static OPENCL: LazyLock<Option<Context>> = LazyLock::new(|| {
    let cpu = *get_all_devices(CL_DEVICE_TYPE_CPU).ok()?.first()?;
    Context::from_device(&cpu.into()).ok()
});

#[derive(Clone, Copy)]
pub(crate) enum Home {
    Host,
    Device(&'static Device),
    Shared(&'static Device),
}

impl Home {
    /// The device whose memory it takes up.
    fn device(self) -> Option<&'static Device> {
        match self {
            Home::Host => None,
            Home::Device(device) | Home::Shared(device) => Some(device),
        }
    }
}

pub(crate) struct Allocation {
    pub(crate) context: Id,
    pub(crate) home: Home,
    /// Ranges of unfinished commands that lie in it.
    pub(crate) uses: usize,
    bytes: usize,
    /// What OpenCL gave, before aligning.
    svm: usize,
}

impl State {
    /// Bytes allocated on a device, or with `None` on the host.
    pub(crate) fn used(&self, device: Option<&Device>) -> usize {
        let there = self
            .allocations
            .values()
            .filter(|it| it.home.device() == device);
        there.map(|it| it.bytes).sum()
    }

    /// The allocation that holds all of `range`.
    pub(crate) fn allocation(&mut self, range: &Range<usize>) -> &mut Allocation {
        match self.allocations.range_mut(..=range.start).next_back() {
            Some((start, it)) if range.end <= start + it.bytes => it,
            _ => fault(format_args!(
                "{range:#x?} is not within one live allocation"
            )),
        }
    }

    /// Like [`allocation`](Self::allocation), which `device` has to reach from `context`.
    pub(crate) fn reach(
        &mut self,
        range: &Range<usize>,
        context: Id,
        device: &Device,
    ) -> &mut Allocation {
        let allocation = self.allocation(range);
        require!(
            allocation.context == context,
            "the memory is of another context"
        );
        let reaches = match allocation.home {
            Home::Host => true,
            Home::Device(owner) => device.reaches(owner),
            Home::Shared(owner) => device == owner,
        };
        require!(reaches, "the device cannot reach that memory");
        allocation
    }
}

pub(crate) fn span(start: *const c_void, bytes: usize) -> Range<usize> {
    require!(bytes > 0, "the range is empty");
    start as usize..(start as usize).saturating_add(bytes)
}

pub(crate) extern "C" fn init(_flags: ze_init_flags_t) -> ze_result_t {
    match *OPENCL {
        Some(_) => SUCCESS,
        None => ze_result_t::ZE_RESULT_ERROR_UNINITIALIZED,
    }
}

fn allocate(context: Id, home: Home, bytes: usize, align: usize, out: &mut usize) -> ze_result_t {
    let align = align.max(8);
    require!(align.is_power_of_two(), "the alignment is no power of two");
    if !(1..=MAX_ALLOCATION).contains(&bytes) {
        return ze_result_t::ZE_RESULT_ERROR_UNSUPPORTED_SIZE;
    }
    let state = &mut *lock();
    state.contexts.get(context);
    if state.used(home.device()) + bytes > MEMORY {
        return match home {
            Home::Host => ze_result_t::ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY,
            _ => ze_result_t::ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY,
        };
    }
    let flags = CL_MEM_READ_WRITE | CL_MEM_SVM_FINE_GRAIN_BUFFER;
    // SAFETY: the OpenCL context is never released.
    let svm =
        |opencl: &Context| unsafe { svm_alloc(opencl.get(), flags, bytes + 3 * align, 0) }.ok();
    let Some(svm) = OPENCL.as_ref().and_then(svm) else {
        return ze_result_t::ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    };
    // Aligned as asked, and no better.
    *out = (svm as usize).next_multiple_of(2 * align) + align;
    // SAFETY: the range lies within what was just allocated.
    unsafe { (*out as *mut u8).write_bytes(0xa5, bytes.min(POISONED)) };
    let allocation = Allocation {
        context,
        home,
        uses: 0,
        bytes,
        svm: svm as usize,
    };
    state.allocations.insert(*out, allocation);
    SUCCESS
}

pub(crate) extern "C" fn alloc_host(
    context: Id,
    desc: &ze_host_mem_alloc_desc_t,
    bytes: usize,
    align: usize,
    out: &mut usize,
) -> ze_result_t {
    require_stype!(desc, ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC);
    allocate(context, Home::Host, bytes, align, out)
}

pub(crate) extern "C" fn alloc_device(
    context: Id,
    desc: &ze_device_mem_alloc_desc_t,
    bytes: usize,
    align: usize,
    device: Id,
    out: &mut usize,
) -> ze_result_t {
    require_stype!(desc, ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC);
    allocate(
        context,
        Home::Device(Device::of(context, device)),
        bytes,
        align,
        out,
    )
}

pub(crate) extern "C" fn alloc_shared(
    context: Id,
    on_device: &ze_device_mem_alloc_desc_t,
    on_host: &ze_host_mem_alloc_desc_t,
    bytes: usize,
    align: usize,
    device: Id,
    out: &mut usize,
) -> ze_result_t {
    require_stype!(on_device, ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC);
    require_stype!(on_host, ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC);
    allocate(
        context,
        Home::Shared(Device::of(context, device)),
        bytes,
        align,
        out,
    )
}

pub(crate) extern "C" fn make_resident(
    context: Id,
    device: Id,
    start: *const c_void,
    bytes: usize,
) -> ze_result_t {
    let device = Device::of(context, device);
    lock().reach(&span(start, bytes), context, device);
    SUCCESS
}

pub(crate) extern "C" fn free(context: Id, start: usize) -> ze_result_t {
    let Some(allocation) = lock().allocations.remove(&start) else {
        fault(format_args!(
            "{start:#x} is freed, but starts no live allocation"
        ))
    };
    require!(
        allocation.context == context,
        "the memory is of another context"
    );
    require!(
        allocation.uses == 0,
        "memory is freed while a command uses it"
    );
    if let Some(opencl) = &*OPENCL {
        // SAFETY: `allocate` got the pointer from this context, and no command uses it.
        _ = unsafe { svm_free(opencl.get(), allocation.svm as *mut c_void) };
    }
    SUCCESS
}
