//! A device's properties as a [`DeviceInfo`].

use level_zero_sys::*;
use usm_core::support::{flag_names, pci_address, text, uuid};
use usm_core::{Details, DeviceInfo, DeviceType, MemoryPool, Result, Segment, SharedMemory};

use crate::driver::{call, list, tagged};
use crate::platform::Platform;

/// What the driver says first about a device.
pub(crate) fn identify(
    platform: &Platform,
    device: ze_device_handle_t,
    info: &mut DeviceInfo,
) -> Result<ze_device_properties_t> {
    let api = platform.api;
    let version = platform.driver_version;
    info.backend = crate::NAME;
    info.platform = platform.number;
    info.address_bits = usize::BITS;
    info.driver_version = version.to_string();
    info.details.version = Some(format!(
        "{}.{}",
        platform.api_version >> 16,
        platform.api_version & 0xffff
    ));
    info.details.extensions = platform.extensions.clone();

    let mut core = tagged!(ze_device_properties_t, ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES);
    // SAFETY: the device is live, and the structure has the type that it claims.
    unsafe { call!(api, zeDeviceGetProperties(device, &mut core)) }?;
    info.name = text(&core.name);
    info.vendor = format!("{:#06x}", core.vendorId);
    if core.vendorId == 0x8086 {
        info.vendor = "Intel".into();
        let (major, minor, build) = (version >> 24, (version >> 16) & 0xff, version & 0xffff);
        info.driver_version = format!("{major}.{minor}.{build}");
    }
    if core.type_ != ze_device_type_t::ZE_DEVICE_TYPE_GPU {
        info.device_type = DeviceType::Accelerator;
    }
    info.max_allocation_bytes = core.maxMemAllocSize;
    info.compute_units = [core.numSubslicesPerSlice, core.numEUsPerSubslice]
        .into_iter()
        .fold(core.numSlices, u32::saturating_mul);
    info.uuid = Some(uuid(core.uuid.id));

    let mut pci = tagged!(
        ze_pci_ext_properties_t,
        ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES
    );
    // SAFETY: as above. Older loaders and drivers lack the call, and say so.
    if unsafe { call!(api, zeDevicePciGetPropertiesExt(device, &mut pci)) }.is_ok() {
        let at = pci.address;
        info.pci_address = Some(pci_address([at.domain, at.bus, at.device, at.function]));
    }
    Ok(core)
}

/// Adds the device's memories, and what its shared memory is. False if it cannot reach both host
/// and device allocations.
pub(crate) fn describe_memory(
    api: &Api,
    device: ze_device_handle_t,
    core: &ze_device_properties_t,
    info: &mut DeviceInfo,
) -> Result<bool> {
    let mut access = tagged!(
        ze_device_memory_access_properties_t,
        ZE_STRUCTURE_TYPE_DEVICE_MEMORY_ACCESS_PROPERTIES
    );
    let memory = tagged!(
        ze_device_memory_properties_t,
        ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES
    );
    let cache = tagged!(
        ze_device_cache_properties_t,
        ZE_STRUCTURE_TYPE_DEVICE_CACHE_PROPERTIES
    );
    // SAFETY: the device is live, and each call gets room for what it writes.
    let (memories, caches) = unsafe {
        call!(api, zeDeviceGetMemoryAccessProperties(device, &mut access))?;
        (
            list(memory, |count, out| {
                call!(api, zeDeviceGetMemoryProperties(device, count, out))
            })?,
            list(cache, |count, out| {
                call!(api, zeDeviceGetCacheProperties(device, count, out))
            })?,
        )
    };
    info.details.cache_bytes = caches.iter().map(|it| it.cacheSize as u64).collect();
    info.pools.extend(memories.iter().map(|memory| MemoryPool {
        name: text(&memory.name),
        size_bytes: memory.totalSize,
        allocates: true,
        ..MemoryPool::default()
    }));
    let sizes = memories.iter().map(|memory| memory.totalSize);
    info.memory_bytes = sizes.fold(0, u64::saturating_add);

    let read_write = ze_memory_access_cap_flag_t::ZE_MEMORY_ACCESS_CAP_FLAG_RW.0;
    let concurrent = ze_memory_access_cap_flag_t::ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT.0;
    let integrated = ze_device_property_flag_t::ZE_DEVICE_PROPERTY_FLAG_INTEGRATED.0;
    let shared = access.sharedSingleDeviceAllocCapabilities;
    // Without concurrent access, the CPU's touch of one buffer moves its whole allocation away
    // from the device, which may be writing to the buffer beside it.
    info.shared_memory = if shared & read_write == 0 {
        SharedMemory::Pinned
    } else if core.flags & integrated != 0 {
        SharedMemory::Unified
    } else if shared & concurrent != 0 {
        SharedMemory::Migrating
    } else {
        SharedMemory::Pinned
    };
    info.mechanism = "Level Zero USM".into();
    Ok(access.hostAllocCapabilities & access.deviceAllocCapabilities & read_write != 0)
}

/// Adds the limits and features that concern kernels.
pub(crate) fn describe_execution(
    api: &Api,
    device: ze_device_handle_t,
    info: &mut DeviceInfo,
) -> Result<()> {
    use {ze_device_fp_flag_t as Fp, ze_device_module_flag_t as Module};

    let mut compute = tagged!(
        ze_device_compute_properties_t,
        ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES
    );
    let mut module = tagged!(
        ze_device_module_properties_t,
        ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES
    );
    // SAFETY: the device is live, and each structure has the type that it claims.
    unsafe {
        call!(api, zeDeviceGetComputeProperties(device, &mut compute))?;
        call!(api, zeDeviceGetModuleProperties(device, &mut module))?;
    }
    let widths = compute.subGroupSizes.into_iter();
    info.warp_width = widths.take(compute.numSubGroupSizes as usize).max();
    let spirv = module.spirvVersionSupported;
    info.isa = (spirv != 0).then(|| format!("SPIR-V {}.{}", spirv >> 16, spirv & 0xffff));
    info.pools.push(MemoryPool {
        name: "shared local memory".into(),
        segment: Segment::Group,
        size_bytes: compute.maxSharedLocalMemory.into(),
        ..MemoryPool::default()
    });

    let group = [
        compute.maxGroupSizeX,
        compute.maxGroupSizeY,
        compute.maxGroupSizeZ,
    ]
    .map(u64::from);
    let groups = [
        compute.maxGroupCountX,
        compute.maxGroupCountY,
        compute.maxGroupCountZ,
    ];
    let features = [
        (Module::ZE_DEVICE_MODULE_FLAG_FP16.0, "f16"),
        (Module::ZE_DEVICE_MODULE_FLAG_FP64.0, "f64"),
        (
            Module::ZE_DEVICE_MODULE_FLAG_INT64_ATOMICS.0,
            "64-bit atomics",
        ),
        (Module::ZE_DEVICE_MODULE_FLAG_DP4A.0, "dp4a"),
    ];
    let roundings = [
        (Fp::ZE_DEVICE_FP_FLAG_ROUND_TO_NEAREST.0, "near"),
        (Fp::ZE_DEVICE_FP_FLAG_ROUND_TO_ZERO.0, "zero"),
        (Fp::ZE_DEVICE_FP_FLAG_ROUND_TO_INF.0, "infinity"),
    ];
    info.details = Details {
        features: flag_names(module.flags, &features),
        machine_model: Some(if usize::BITS == 64 { "large" } else { "small" }.into()),
        rounding_modes: flag_names(module.fp32flags, &roundings),
        max_workgroup_size: Some(compute.maxTotalGroupSize.into()),
        max_workgroup_dims: Some(group),
        max_grid_dims: Some(std::array::from_fn(|i| group[i] * u64::from(groups[i]))),
        ..std::mem::take(&mut info.details)
    };
    Ok(())
}
