//! The drivers and devices, and the calls that describe them.

use std::ffi::{CStr, c_char};

use level_zero_sys::*;

use crate::SUCCESS;
use crate::state::{Id, fault, lock, require, require_stype};

/// Each device's memory, and the host's.
pub(crate) const MEMORY: usize = 4 << 30;
pub(crate) const MAX_ALLOCATION: usize = 2 << 30;
/// What a group of work-items can have.
pub(crate) const MAX_GROUP: u32 = 256;
pub(crate) const LOCAL_MEMORY: u32 = 32 << 10;
/// Engines in each queue group.
pub(crate) const ENGINES: u32 = 64;

#[derive(PartialEq)]
pub(crate) struct Driver {
    id: Id,
    /// Has in-order lists, tells free memory and PCI addresses, and its devices are peers.
    pub(crate) is_recent: bool,
    pub(crate) max_pattern: usize,
}

static DRIVERS: [Driver; 2] = [
    Driver {
        id: Id(0x10),
        is_recent: true,
        max_pattern: usize::MAX,
    },
    Driver {
        id: Id(0x20),
        is_recent: false,
        max_pattern: 4,
    },
];

#[derive(Clone, Copy, PartialEq)]
enum Build {
    /// The CPU and the device may use a shared allocation at once.
    Paging,
    Discrete,
    Integrated,
    /// Has no compute engine.
    CopyOnly,
}

#[derive(PartialEq)]
pub(crate) struct Device {
    id: Id,
    pub(crate) driver: &'static Driver,
    name: &'static CStr,
    build: Build,
}

static DEVICES: [Device; 5] = [
    Device::new(0x100, 0, c"Test GPU", Build::Paging),
    Device::new(0x200, 0, c"Test GPU", Build::Paging),
    Device::new(0x300, 1, c"Test copier", Build::CopyOnly),
    Device::new(0x400, 1, c"Old test GPU", Build::Discrete),
    Device::new(0x500, 1, c"Old integrated test GPU", Build::Integrated),
];

impl Driver {
    pub(crate) fn get(id: Id) -> &'static Self {
        let found = DRIVERS.iter().find(|driver| driver.id == id);
        found.unwrap_or_else(|| fault(format_args!("the handle is of no driver")))
    }
}

impl Device {
    const fn new(id: usize, driver: usize, name: &'static CStr, build: Build) -> Self {
        Self {
            id: Id(id),
            driver: &DRIVERS[driver],
            name,
            build,
        }
    }

    pub(crate) fn get(id: Id) -> &'static Self {
        let found = DEVICES.iter().find(|device| device.id == id);
        found.unwrap_or_else(|| fault(format_args!("the handle is of no device")))
    }

    /// The device `id`, which has to belong to `context`.
    pub(crate) fn of(context: Id, id: Id) -> &'static Self {
        let device = Self::get(id);
        let driver = lock().contexts.get(context).driver;
        require!(
            device.driver == driver,
            "the device is of another driver than the context"
        );
        device
    }

    pub(crate) fn reaches(&self, other: &Self) -> bool {
        self == other || (self.driver == other.driver && self.driver.is_recent)
    }

    /// The copy engines come first, so the compute engines have to be found by their flags.
    pub(crate) fn queue_groups(&self) -> &'static [u32] {
        use ze_command_queue_group_property_flag_t as Flag;
        const COPY: u32 = Flag::ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY.0;
        const COMPUTE: u32 = Flag::ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE.0;
        match self.build {
            Build::CopyOnly => &[COPY],
            _ => &[COPY, COPY | COMPUTE],
        }
    }

    /// Copy engines fill only with single bytes.
    pub(crate) fn max_pattern(&self, group: usize) -> usize {
        if group == 0 {
            1
        } else {
            self.driver.max_pattern
        }
    }
}

/// Answers a call that first gives a count and then fills an array.
fn enumerate<T>(
    len: usize,
    count: &mut u32,
    out: *mut T,
    fill: impl Fn(usize, &mut T),
) -> ze_result_t {
    let room = *count as usize;
    if room == 0 || room > len {
        *count = len as u32;
    }
    if !out.is_null() {
        for index in 0..room.min(len) {
            // SAFETY: the API's caller gave room for `count` items.
            fill(index, unsafe { &mut *out.add(index) });
        }
    }
    SUCCESS
}

fn write_text(array: &mut [c_char], text: &CStr) {
    for (to, &from) in array.iter_mut().zip(text.to_bytes_with_nul()) {
        *to = from as c_char;
    }
}

pub(crate) extern "C" fn drivers(count: &mut u32, out: *mut Id) -> ze_result_t {
    enumerate(DRIVERS.len(), count, out, |i, out| *out = DRIVERS[i].id)
}

pub(crate) extern "C" fn api_version(driver: Id, out: &mut u32) -> ze_result_t {
    *out = if Driver::get(driver).is_recent {
        0x1_000e
    } else {
        0x1_0003
    };
    SUCCESS
}

pub(crate) extern "C" fn driver_properties(
    driver: Id,
    out: &mut ze_driver_properties_t,
) -> ze_result_t {
    require_stype!(out, ZE_STRUCTURE_TYPE_DRIVER_PROPERTIES);
    out.uuid.id = (driver.0 as u128).to_be_bytes();
    out.driverVersion = 1 + u32::from(Driver::get(driver).is_recent);
    SUCCESS
}

pub(crate) extern "C" fn extensions(
    driver: Id,
    count: &mut u32,
    out: *mut ze_driver_extension_properties_t,
) -> ze_result_t {
    let len = usize::from(Driver::get(driver).is_recent);
    enumerate(len, count, out, |_, out| {
        write_text(&mut out.name, ZE_DEVICE_USABLEMEM_SIZE_PROPERTIES_EXT_NAME);
        out.version = 0x1_0000;
    })
}

pub(crate) extern "C" fn devices(driver: Id, count: &mut u32, out: *mut Id) -> ze_result_t {
    let driver = Driver::get(driver);
    let own: Vec<_> = DEVICES.iter().filter(|it| it.driver == driver).collect();
    enumerate(own.len(), count, out, |i, out| *out = own[i].id)
}

pub(crate) extern "C" fn properties(device: Id, out: &mut ze_device_properties_t) -> ze_result_t {
    require_stype!(out, ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES);
    let device = Device::get(device);
    out.type_ = ze_device_type_t::ZE_DEVICE_TYPE_GPU;
    out.vendorId = 0xffff;
    out.flags = match device.build {
        Build::Integrated => ze_device_property_flag_t::ZE_DEVICE_PROPERTY_FLAG_INTEGRATED.0,
        _ => 0,
    };
    out.maxMemAllocSize = MAX_ALLOCATION as u64;
    (
        out.numSlices,
        out.numSubslicesPerSlice,
        out.numEUsPerSubslice,
    ) = (2, 3, 4);
    out.uuid.id = (device.id.0 as u128).to_be_bytes();
    write_text(&mut out.name, device.name);

    let next = out
        .pNext
        .cast::<ze_device_usablemem_size_ext_properties_t>();
    // SAFETY: any chained structure starts with its type.
    let stype = unsafe { next.cast::<u32>().as_ref().copied() };
    if stype == Some(ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES) {
        require!(
            device.driver.is_recent,
            "this driver does not tell usable memory"
        );
        let free = MEMORY - lock().used(Some(device));
        // SAFETY: the structure says that it is of this type.
        unsafe { (*next).currUsableMemSize = free as u64 };
    }
    SUCCESS
}

pub(crate) extern "C" fn compute(_: Id, out: &mut ze_device_compute_properties_t) -> ze_result_t {
    require_stype!(out, ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES);
    out.maxTotalGroupSize = MAX_GROUP;
    (out.maxGroupSizeX, out.maxGroupSizeY, out.maxGroupSizeZ) = (256, 128, 64);
    (out.maxGroupCountX, out.maxGroupCountY, out.maxGroupCountZ) = (u32::MAX, 1 << 16, 1 << 16);
    out.maxSharedLocalMemory = LOCAL_MEMORY;
    (out.numSubGroupSizes, out.subGroupSizes[0]) = (1, 1);
    SUCCESS
}

pub(crate) extern "C" fn modules(_: Id, out: &mut ze_device_module_properties_t) -> ze_result_t {
    require_stype!(out, ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES);
    out.spirvVersionSupported = 0x1_0002;
    out.flags = ze_device_module_flag_t::ZE_DEVICE_MODULE_FLAG_FP64.0;
    out.fp32flags = ze_device_fp_flag_t::ZE_DEVICE_FP_FLAG_ROUND_TO_NEAREST.0;
    SUCCESS
}

pub(crate) extern "C" fn queue_groups(
    device: Id,
    count: &mut u32,
    out: *mut ze_command_queue_group_properties_t,
) -> ze_result_t {
    let device = Device::get(device);
    let groups = device.queue_groups();
    enumerate(groups.len(), count, out, |group, out| {
        require_stype!(out, ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES);
        out.flags = groups[group];
        out.maxMemoryFillPatternSize = device.max_pattern(group);
        out.numQueues = ENGINES;
    })
}

pub(crate) extern "C" fn memories(
    _: Id,
    count: &mut u32,
    out: *mut ze_device_memory_properties_t,
) -> ze_result_t {
    enumerate(1, count, out, |_, out| {
        require_stype!(out, ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES);
        out.totalSize = MEMORY as u64;
        write_text(&mut out.name, c"DDR");
    })
}

pub(crate) extern "C" fn memory_access(
    device: Id,
    out: &mut ze_device_memory_access_properties_t,
) -> ze_result_t {
    require_stype!(out, ZE_STRUCTURE_TYPE_DEVICE_MEMORY_ACCESS_PROPERTIES);
    let read_write = ze_memory_access_cap_flag_t::ZE_MEMORY_ACCESS_CAP_FLAG_RW.0;
    let concurrent = ze_memory_access_cap_flag_t::ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT.0;
    out.hostAllocCapabilities = read_write;
    out.deviceAllocCapabilities = read_write;
    out.sharedSingleDeviceAllocCapabilities = match Device::get(device).build {
        Build::Paging => read_write | concurrent,
        _ => read_write,
    };
    SUCCESS
}

pub(crate) extern "C" fn caches(
    _: Id,
    count: &mut u32,
    out: *mut ze_device_cache_properties_t,
) -> ze_result_t {
    enumerate(1, count, out, |_, out| {
        require_stype!(out, ZE_STRUCTURE_TYPE_DEVICE_CACHE_PROPERTIES);
        out.cacheSize = 1 << 20;
    })
}

pub(crate) extern "C" fn can_access_peer(device: Id, peer: Id, out: &mut ze_bool_t) -> ze_result_t {
    let (device, peer) = (Device::get(device), Device::get(peer));
    require!(
        device.driver == peer.driver,
        "the peer is of another driver"
    );
    *out = device.reaches(peer).into();
    SUCCESS
}

pub(crate) extern "C" fn pci(device: Id, out: &mut ze_pci_ext_properties_t) -> ze_result_t {
    require_stype!(out, ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES);
    if !Device::get(device).driver.is_recent {
        return ze_result_t::ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    }
    out.address = ze_pci_address_ext_t {
        bus: 0xa0 + (device.0 >> 8) as u32,
        ..Default::default()
    };
    SUCCESS
}
