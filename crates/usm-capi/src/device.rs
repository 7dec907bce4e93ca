//! Finding and describing devices.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::MaybeUninit;

use parking_lot::Mutex;
use usm::{Error, Result};

use crate::memory::{Kind, kind_of};
use crate::status::{Status, answer, c_string, given, guard};

/// A device. Each has one handle, which lasts as long as the process and is never freed.
pub struct Device {
    pub(crate) inner: usm::Device,
    name: CString,
    filter: CString,
}

impl Device {
    pub(crate) fn handle(inner: usm::Device) -> &'static Self {
        static HANDLES: Mutex<Vec<&'static Device>> = Mutex::new(Vec::new());
        let mut handles = HANDLES.lock();
        let known = handles.iter().copied().find(|known| known.inner == inner);
        known.unwrap_or_else(|| {
            let handle = Box::leak(Box::new(Self {
                name: c_string(&inner.raw().info().name),
                filter: c_string(&inner.to_string()),
                inner,
            }));
            handles.push(handle);
            handle
        })
    }
}

pub(crate) fn device_of(device: Option<&Device>) -> Result<&usm::Device> {
    Ok(&given(device, "the device")?.inner)
}

/// A class of hardware.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub enum DeviceType {
    /// A graphics processor.
    UsmGpu = 0,
    /// Neither a GPU nor a CPU.
    UsmAccelerator = 1,
    /// The host's processors.
    UsmCpu = 2,
}

/// What a device is and has. Its strings last as long as the process.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DeviceInfo {
    /// The product name.
    pub name: *const c_char,
    /// The filter that selects it, such as "cuda:0".
    pub filter: *const c_char,
    /// Total device memory.
    pub memory_bytes: u64,
    /// Device memory free now, or 0 if the driver failed to tell.
    pub free_bytes: u64,
    /// The largest single allocation.
    pub max_allocation_bytes: u64,
    /// The class of hardware.
    pub device_type: DeviceType,
    /// Multiprocessors, compute units or hardware threads.
    pub compute_units: u32,
    /// The compute capability's first part, or 0 if the device has none.
    pub capability_major: u32,
    /// The compute capability's second part.
    pub capability_minor: u32,
}

/// The state of a device's memory of one kind.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Stats {
    /// Asked for and not freed.
    pub live_bytes: u64,
    /// Reserved but not live.
    pub cached_bytes: u64,
    /// All physical memory that the pool holds.
    pub reserved_bytes: u64,
    /// The most that has been live. An upper bound once threads have contended.
    pub peak_live_bytes: u64,
    /// The most that has been reserved.
    pub peak_reserved_bytes: u64,
    /// Calls to the driver that made, mapped or released memory.
    pub driver_calls: u64,
}

impl From<usm::Stats> for Stats {
    fn from(stats: usm::Stats) -> Self {
        Self {
            live_bytes: stats.live_bytes,
            cached_bytes: stats.cached_bytes,
            reserved_bytes: stats.reserved_bytes,
            peak_live_bytes: stats.peak_live_bytes,
            peak_reserved_bytes: stats.peak_reserved_bytes,
            driver_calls: stats.driver_calls,
        }
    }
}

/// The number of usable devices, of all backends.
#[unsafe(no_mangle)]
pub extern "C" fn usm_device_count(count: Option<&mut MaybeUninit<usize>>) -> Status {
    answer(count, || Ok(usm::devices()?.len()))
}

/// The device with an index below the count. They are in order of preference.
#[unsafe(no_mangle)]
pub extern "C" fn usm_device_get(
    index: usize,
    device: Option<&mut MaybeUninit<&'static Device>>,
) -> Status {
    answer(device, || {
        let devices = usm::devices()?;
        let count = devices.len();
        let none = || Error::NoDevice(format!("there is no device {index} among {count}"));
        let found = devices.into_iter().nth(index);
        found.map(Device::handle).ok_or_else(none)
    })
}

/// The first device that a filter such as "cuda:1" or "gpu,native" matches. With NULL, the one that
/// `USM_DEVICE` selects, or else the best.
///
/// # Safety
///
/// `filter` is NULL or a string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_device_select(
    filter: *const c_char,
    device: Option<&mut MaybeUninit<&'static Device>>,
) -> Status {
    answer(device, || {
        if filter.is_null() {
            usm::Device::from_env()
        } else {
            // SAFETY: the caller vouches for the string.
            usm::Device::select(&unsafe { CStr::from_ptr(filter) }.to_string_lossy())
        }
        .map(Device::handle)
    })
}

/// Describes a device. Asking for its free memory may start its driver context.
#[unsafe(no_mangle)]
pub extern "C" fn usm_device_describe(
    device: Option<&Device>,
    info: Option<&mut MaybeUninit<DeviceInfo>>,
) -> Status {
    answer(info, || {
        let device = given(device, "the device")?;
        let info = device.inner.info();
        let (capability_major, capability_minor) = info.compute_capability.unwrap_or_default();
        Ok(DeviceInfo {
            name: device.name.as_ptr(),
            filter: device.filter.as_ptr(),
            memory_bytes: info.memory_bytes,
            free_bytes: info.free_bytes.unwrap_or(0),
            max_allocation_bytes: info.max_allocation_bytes,
            device_type: match info.device_type {
                usm::DeviceType::Gpu => DeviceType::UsmGpu,
                usm::DeviceType::Accelerator => DeviceType::UsmAccelerator,
                usm::DeviceType::Cpu => DeviceType::UsmCpu,
            },
            compute_units: info.compute_units,
            capability_major,
            capability_minor,
        })
    })
}

/// The driver's context, such as a `CUcontext` or a `cl_context`.
#[unsafe(no_mangle)]
pub extern "C" fn usm_device_context(
    device: Option<&Device>,
    context: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    answer(context, || device_of(device)?.context())
}

/// The state of a device's memory of one kind.
#[unsafe(no_mangle)]
pub extern "C" fn usm_device_stats(
    device: Option<&Device>,
    kind: Kind,
    stats: Option<&mut MaybeUninit<Stats>>,
) -> Status {
    answer(stats, || {
        Ok(device_of(device)?.stats(kind_of(kind)?).into())
    })
}

/// Bounds the memory reserved for one kind. `UINT64_MAX` is no bound.
#[unsafe(no_mangle)]
pub extern "C" fn usm_device_set_limit(device: Option<&Device>, kind: Kind, bytes: u64) -> Status {
    guard(|| device_of(device)?.set_limit(kind_of(kind)?, bytes))
}

/// Gives all cached memory back to the driver, after waiting for the work that still uses it.
#[unsafe(no_mangle)]
pub extern "C" fn usm_device_trim(device: Option<&Device>) -> Status {
    guard(|| device_of(device)?.trim())
}
