//! A device's description, which needs no context.

use usm_core::{Details, DeviceInfo, Grain, MemoryPool, Segment, SharedMemory};

use crate::{Attribute, Driver, Ordinal, Outcome};

/// All of the description but the ordinal and the peers, which depend on the other devices.
pub(crate) fn describe<D: Driver>(driver: &D, device: Ordinal) -> Outcome<DeviceInfo> {
    use Attribute::*;

    let get = |attribute| driver.attribute(device, attribute).map(i32::cast_unsigned);
    let size = |attribute| get(attribute).map(u64::from);
    let (managed, integrated) = (get(ConcurrentManagedAccess)? != 0, get(Integrated)? != 0);
    let block = [size(BlockX)?, size(BlockY)?, size(BlockZ)?];
    let grid = [size(GridX)?, size(GridY)?, size(GridZ)?];
    let mut info = DeviceInfo {
        backend: D::NAME,
        compute_capability: Some((get(Major)?, get(Minor)?)),
        compute_units: get(Multiprocessors)?,
        warp_width: Some(get(WarpSize)?),
        address_bits: usize::BITS,
        mechanism: if managed {
            "pinned, device and managed memory"
        } else {
            "pinned and device memory"
        }
        .into(),
        shared_memory: match (managed, integrated) {
            (false, _) => SharedMemory::Pinned,
            (true, false) => SharedMemory::Migrating,
            (true, true) => SharedMemory::Unified,
        },
        max_fill_pattern: size_of::<u32>(),
        details: Details {
            features: vec!["kernel dispatch".into()],
            machine_model: Some("large".into()),
            max_workgroup_size: Some(size(BlockThreads)?),
            max_workgroup_dims: Some(block),
            max_grid_dims: Some(std::array::from_fn(|axis| grid[axis] * block[axis])),
            cache_bytes: vec![0, size(L2Cache)?],
            ..Details::default()
        },
        ..DeviceInfo::default()
    };
    driver.identify(device, &mut info)?;
    info.max_allocation_bytes = info.memory_bytes;

    let pool = |name: &str, segment, size_bytes| MemoryPool {
        name: name.into(),
        segment,
        size_bytes,
        ..MemoryPool::default()
    };
    info.pools = vec![
        MemoryPool {
            grain: Some(Grain::Coarse),
            allocates: true,
            alignment_bytes: Some(256),
            ..pool("device memory", Segment::Global, info.memory_bytes)
        },
        pool("constant memory", Segment::ReadOnly, size(ConstantMemory)?),
        pool("block memory", Segment::Group, size(BlockMemory)?),
    ];
    Ok(info)
}
