//! Device descriptions. `None` and empty lists mean that the API does not tell.

use std::fmt;

use crate::Grain;

/// What a device is and has.
///
/// A backend fills in what it knows and takes the rest from [`Default`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct DeviceInfo {
    /// The backend's name.
    pub backend: &'static str,
    /// The position among the backend's usable devices.
    pub ordinal: u32,
    /// Devices of one backend with the same number share host memory and fences.
    pub platform: u32,
    /// The product name.
    pub name: String,
    /// The maker.
    pub vendor: String,
    /// The class of hardware.
    #[cfg_attr(feature = "serde", serde(rename = "type"))]
    pub device_type: DeviceType,
    /// Total device memory.
    pub memory_bytes: u64,
    /// Device memory free when the description was asked for. Backends leave it `None`.
    pub free_bytes: Option<u64>,
    /// The largest single allocation.
    pub max_allocation_bytes: u64,
    /// The compute capability, as major and minor.
    pub compute_capability: Option<(u32, u32)>,
    /// The instruction set, such as `sm_90`, `gfx942` or `x86_64`.
    pub isa: Option<String>,
    /// Multiprocessors, compute units or hardware threads.
    pub compute_units: u32,
    /// Work-items that run in lock step.
    pub warp_width: Option<u32>,
    /// The width of a device pointer.
    pub address_bits: u32,
    /// The driver's version.
    pub driver_version: String,
    /// The UUID, as the vendor's tools print it.
    pub uuid: Option<String>,
    /// The PCI address, as `domain:bus:device.function` in lower-case hexadecimal.
    pub pci_address: Option<String>,
    /// The driver facility behind the allocations, such as `coarse-grained SVM`.
    pub mechanism: String,
    /// What shared memory is on this device.
    pub shared_memory: SharedMemory,
    /// The longest pattern that the driver fills with; `usm` builds longer fills from copies.
    pub max_fill_pattern: usize,
    /// Ordinals of the other devices of this platform whose device memory this one can reach.
    pub peers: Vec<u32>,
    /// The memories that the device has or uses.
    pub pools: Vec<MemoryPool>,
    /// Execution limits and features.
    pub details: Details,
}

/// A class of hardware, in order of preference.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "lowercase")
)]
pub enum DeviceType {
    /// A graphics processor.
    #[default]
    Gpu,
    /// Neither a GPU nor a CPU.
    Accelerator,
    /// The host's processors.
    Cpu,
}

impl DeviceType {
    /// Every type, in order of preference.
    pub const ALL: [DeviceType; 3] = [Self::Gpu, Self::Accelerator, Self::Cpu];

    /// The type's word in filters.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Gpu => "gpu",
            Self::Accelerator => "accelerator",
            Self::Cpu => "cpu",
        }
    }
}

impl fmt::Display for DeviceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How a device provides shared memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "lowercase")
)]
pub enum SharedMemory {
    /// The driver moves it to whoever uses it.
    #[default]
    Migrating,
    /// It stays in pinned system memory, and the device reaches it over the bus.
    Pinned,
    /// The device and the CPU have one memory.
    Unified,
}

/// One memory that a device has or uses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct MemoryPool {
    /// The driver's name for it, or a short description.
    pub name: String,
    /// Its address space.
    pub segment: Segment,
    /// Its coherence.
    pub grain: Option<Grain>,
    /// Whether it can hold kernel arguments.
    pub kernarg: Option<bool>,
    /// Its size.
    pub size_bytes: u64,
    /// Whether the host can allocate from it.
    pub allocates: bool,
    /// The unit in which it allocates.
    pub granule_bytes: Option<u64>,
    /// The alignment of its allocations.
    pub alignment_bytes: Option<u64>,
    /// Whether every agent can be given access to it.
    pub accessible_by_all: Option<bool>,
}

/// An address space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "lowercase")
)]
pub enum Segment {
    /// Seen by all work-items.
    #[default]
    Global,
    /// Seen by all work-items, and constant while a kernel runs.
    ReadOnly,
    /// Local to a workgroup.
    Group,
    /// Local to a work-item.
    Private,
}

/// Execution limits and features, in HSA's terms.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Details {
    /// The version of the API that the device implements.
    pub version: Option<String>,
    /// The kinds of work it takes, such as `kernel dispatch`.
    pub features: Vec<String>,
    /// `small` for 32-bit addresses, `large` for 64-bit ones.
    pub machine_model: Option<String>,
    /// The API profile, such as `base` or `full`.
    pub profile: Option<String>,
    /// Floating-point rounding modes.
    pub rounding_modes: Vec<String>,
    /// Whether 16-bit arithmetic is at least as fast as 32-bit.
    pub fast_f16: Option<bool>,
    /// The most work-items in a workgroup.
    pub max_workgroup_size: Option<u64>,
    /// The most work-items in each dimension of a workgroup.
    pub max_workgroup_dims: Option<[u64; 3]>,
    /// The most work-items in a grid.
    pub max_grid_size: Option<u64>,
    /// The most work-items in each dimension of a grid.
    pub max_grid_dims: Option<[u64; 3]>,
    /// The most fine-grained barriers in a workgroup.
    pub max_fbarriers: Option<u32>,
    /// The most hardware queues.
    pub max_queues: Option<u32>,
    /// The fewest packets that a queue can be sized for.
    pub min_queue_size: Option<u32>,
    /// The most packets that a queue can be sized for.
    pub max_queue_size: Option<u32>,
    /// `single` or `multi`, by how many producers a queue takes.
    pub queue_type: Option<String>,
    /// The topology node.
    pub node: Option<u32>,
    /// Data cache sizes by level, from level 1; 0 where a level's size is not known.
    pub cache_bytes: Vec<u64>,
    /// The API's extensions that the device supports.
    pub extensions: Vec<String>,
}
