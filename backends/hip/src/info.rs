//! What HIP tells about a device in its own way.

use usm_core::DeviceInfo;
use usm_core::support::{pci_address, text};
use usm_cuda_common::{Attribute, Ordinal, Outcome, output};
use usm_hip_sys::hipDeviceAttribute_t as Hip;

use crate::library::Runtime;

pub(crate) fn attribute(attribute: Attribute) -> Hip {
    match attribute {
        Attribute::Major => Hip::hipDeviceAttributeComputeCapabilityMajor,
        Attribute::Minor => Hip::hipDeviceAttributeComputeCapabilityMinor,
        Attribute::Multiprocessors => Hip::hipDeviceAttributeMultiprocessorCount,
        Attribute::WarpSize => Hip::hipDeviceAttributeWarpSize,
        Attribute::BlockThreads => Hip::hipDeviceAttributeMaxThreadsPerBlock,
        Attribute::BlockX => Hip::hipDeviceAttributeMaxBlockDimX,
        Attribute::BlockY => Hip::hipDeviceAttributeMaxBlockDimY,
        Attribute::BlockZ => Hip::hipDeviceAttributeMaxBlockDimZ,
        Attribute::GridX => Hip::hipDeviceAttributeMaxGridDimX,
        Attribute::GridY => Hip::hipDeviceAttributeMaxGridDimY,
        Attribute::GridZ => Hip::hipDeviceAttributeMaxGridDimZ,
        Attribute::BlockMemory => Hip::hipDeviceAttributeMaxSharedMemoryPerBlock,
        Attribute::ConstantMemory => Hip::hipDeviceAttributeTotalConstantMemory,
        Attribute::L2Cache => Hip::hipDeviceAttributeL2CacheSize,
        Attribute::Integrated => Hip::hipDeviceAttributeIntegrated,
        Attribute::ConcurrentManagedAccess => Hip::hipDeviceAttributeConcurrentManagedAccess,
        Attribute::ComputeMode => Hip::hipDeviceAttributeComputeMode,
    }
}

pub(crate) fn identify(hip: &Runtime, device: Ordinal, info: &mut DeviceInfo) -> Outcome {
    // SAFETY: the call writes one structure of plain data, whose layout its name fixes.
    let properties = unsafe { output(|out| call!(hip.hipGetDevicePropertiesR0600(out, device))) }?;
    // Such as `gfx90a:sramecc+:xnack-`.
    let target = text(&properties.gcnArchName);
    let mut parts = target.split(':').map(String::from);
    let [major, minor, patch] = hip.version;
    // These are 16 hexadecimal digits, unless the GPU has no serial number.
    let uuid = text(&properties.uuid.bytes);
    let has_uuid = uuid.len() == 16 && uuid.bytes().all(|digit| digit.is_ascii_hexdigit());
    let pci = [
        properties.pciDomainID,
        properties.pciBusID,
        properties.pciDeviceID,
        0,
    ];

    info.name = text(&properties.name);
    info.vendor = "AMD".into();
    info.memory_bytes = properties.totalGlobalMem as u64;
    info.isa = parts.next();
    info.driver_version = format!("HIP {major}.{minor}.{patch}");
    info.uuid = has_uuid.then(|| format!("GPU-{uuid}"));
    info.pci_address = Some(pci_address(pci.map(i32::cast_unsigned)));

    let details = &mut info.details;
    details.version = Some(format!("{major}.{minor}"));
    details.features.extend(parts);
    // A dispatch packet counts each axis in 32 bits.
    details.max_grid_dims = details
        .max_grid_dims
        .map(|grid| grid.map(|axis| axis.min(u32::MAX.into())));
    Ok(())
}
