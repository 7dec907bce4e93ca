//! What CUDA tells about a device in its own way.

use std::ffi::{c_char, c_int};

use cudarc::driver::sys::CUdevice_attribute::{self, *};
use usm_core::DeviceInfo;
use usm_core::support::{self, text};
use usm_cuda_common::{Attribute, Ordinal, Outcome, output};

pub(crate) fn attribute(attribute: Attribute) -> CUdevice_attribute {
    match attribute {
        Attribute::Major => CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        Attribute::Minor => CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        Attribute::Multiprocessors => CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        Attribute::WarpSize => CU_DEVICE_ATTRIBUTE_WARP_SIZE,
        Attribute::BlockThreads => CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        Attribute::BlockX => CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
        Attribute::BlockY => CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
        Attribute::BlockZ => CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
        Attribute::GridX => CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
        Attribute::GridY => CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
        Attribute::GridZ => CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z,
        Attribute::BlockMemory => CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK,
        Attribute::ConstantMemory => CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY,
        Attribute::L2Cache => CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
        Attribute::Integrated => CU_DEVICE_ATTRIBUTE_INTEGRATED,
        Attribute::ConcurrentManagedAccess => CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
        Attribute::ComputeMode => CU_DEVICE_ATTRIBUTE_COMPUTE_MODE,
    }
}

pub(crate) fn identify(device: Ordinal, version: String, info: &mut DeviceInfo) -> Outcome {
    const LENGTH: usize = 256;
    let (mut name, mut pci) = ([0; LENGTH], [0; LENGTH]);
    // SAFETY: each call writes plain data, within the buffer or value that it is given.
    let (memory, uuid, has_pci) = unsafe {
        call!(cuDeviceGetName(name.as_mut_ptr(), LENGTH as c_int, device))?;
        (
            output(|bytes| call!(cuDeviceTotalMem_v2(bytes, device)))?,
            output(|uuid| call!(cuDeviceGetUuid_v2(uuid, device)))?,
            call!(cuDeviceGetPCIBusId(
                pci.as_mut_ptr(),
                LENGTH as c_int,
                device
            ))
            .is_ok(),
        )
    };
    let uuid = support::uuid(uuid.bytes.map(|byte: c_char| byte.to_ne_bytes()[0]));
    info.name = text(&name);
    info.vendor = "NVIDIA".into();
    info.memory_bytes = memory as u64;
    info.isa = info
        .compute_capability
        .map(|(major, minor)| format!("sm_{major}{minor}"));
    info.driver_version = format!("CUDA {version}");
    info.uuid = Some(format!("GPU-{uuid}"));
    info.pci_address = has_pci.then(|| text(&pci).to_lowercase());
    info.details.version = Some(version);
    Ok(())
}
