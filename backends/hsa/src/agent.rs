//! Agents and memory pools, as the runtime lists and describes them.

use std::ffi::c_void;

use bytemuck::Pod;
use hsa_sys::{
    hsa_agent_info_t, hsa_agent_t, hsa_amd_agent_info_t,
    hsa_amd_agent_memory_pool_info_t as Relation, hsa_amd_memory_pool_access_t as Access,
    hsa_amd_memory_pool_global_flag_t as Flag, hsa_amd_memory_pool_info_t as PoolInfo,
    hsa_amd_memory_pool_link_info_t, hsa_amd_memory_pool_t, hsa_amd_segment_t, hsa_device_type_t,
    hsa_status_t,
};
use usm_core::{DeviceType, Grain, MemoryPool, Result, Segment};

use crate::runtime::{Runtime, call};

/// The value that `query` stores. It is given zeroed room for twice the largest attribute, so a
/// wrong `T` is only a wrong answer.
pub(crate) fn attribute<T: Pod>(query: impl FnOnce(*mut c_void) -> Result<()>) -> Result<T> {
    let mut room = [0u64; 32];
    query(room.as_mut_ptr().cast())?;
    let bytes = &bytemuck::bytes_of(&room)[..size_of::<T>()];
    Ok(bytemuck::pod_read_unaligned(bytes))
}

/// The callback of the runtime's iterators.
///
/// # Safety
///
/// `list` points to a `Vec<T>` that nothing else uses.
unsafe extern "C" fn collect<T>(item: T, list: *mut c_void) -> hsa_status_t {
    // SAFETY: the caller vouched for the pointer.
    unsafe { &mut *list.cast::<Vec<T>>() }.push(item);
    hsa_status_t::HSA_STATUS_SUCCESS
}

/// A CPU socket, a GPU or another processor.
pub(crate) struct Agent {
    pub(crate) runtime: &'static Runtime,
    pub(crate) raw: hsa_agent_t,
    pub(crate) device_type: DeviceType,
    pub(crate) pools: Vec<Pool>,
}

impl Agent {
    pub(crate) fn all(runtime: &'static Runtime) -> Result<Vec<Self>> {
        let mut agents = Vec::<hsa_agent_t>::new();
        // SAFETY: the list is of the callback's item type.
        unsafe { call!(runtime.hsa_iterate_agents(Some(collect), (&raw mut agents).cast())) }?;
        Ok(agents.iter().map(|&raw| Self::new(runtime, raw)).collect())
    }

    /// An agent that answers nothing is an accelerator with no memory, and hides no other.
    fn new(runtime: &'static Runtime, raw: hsa_agent_t) -> Self {
        let mut pools = Vec::<hsa_amd_memory_pool_t>::new();
        let list = (&raw mut pools).cast();
        // SAFETY: the list is of the callback's item type.
        unsafe { call!(runtime.hsa_amd_agent_iterate_memory_pools(raw, Some(collect), list)) }
            .unwrap_or_else(|error| log::warn!("{error}"));
        let mut agent = Self {
            runtime,
            raw,
            device_type: DeviceType::Accelerator,
            pools: pools.iter().map(|&raw| Pool::new(runtime, raw)).collect(),
        };
        let device_type = agent.info(hsa_agent_info_t::HSA_AGENT_INFO_DEVICE);
        match device_type.map(hsa_device_type_t) {
            Ok(hsa_device_type_t::HSA_DEVICE_TYPE_CPU) => agent.device_type = DeviceType::Cpu,
            Ok(hsa_device_type_t::HSA_DEVICE_TYPE_GPU) => agent.device_type = DeviceType::Gpu,
            _ => {}
        }
        agent
    }

    pub(crate) fn info<T: Pod>(&self, which: hsa_agent_info_t) -> Result<T> {
        let runtime = self.runtime;
        // SAFETY: `attribute` gives room for any value.
        attribute(|value| unsafe { call!(runtime.hsa_agent_get_info(self.raw, which, value)) })
    }

    pub(crate) fn amd_info<T: Pod>(&self, which: hsa_amd_agent_info_t) -> Result<T> {
        self.info(hsa_agent_info_t(which.0))
    }

    /// The agent's best pool of this grain.
    pub(crate) fn pool(&self, grain: Grain) -> Option<&Pool> {
        let fits = |pool: &&Pool| {
            let info = &pool.info;
            info.allocates && info.size_bytes > 0 && info.grain == Some(grain)
        };
        // GPUs do not cache kernel-argument pools, and extended scope makes atomics slower.
        let slowness = |pool: &&Pool| (pool.info.kernarg, pool.extended_scope);
        self.pools.iter().filter(fits).min_by_key(slowness)
    }

    fn relation(&self, pool: &Pool, which: Relation) -> Option<u32> {
        let runtime = self.runtime;
        // SAFETY: `attribute` gives room for any value but the links, which are not asked for here.
        attribute(|value| unsafe {
            call!(runtime.hsa_amd_agent_memory_pool_get_info(self.raw, pool.raw, which, value))
        })
        .ok()
    }

    /// Whether the agent can be granted memory from `pool`.
    pub(crate) fn reaches(&self, pool: &Pool) -> bool {
        self.relation(pool, Relation::HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS)
            .is_some_and(|access| access != Access::HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED.0)
    }

    /// The NUMA distance to a pool of another agent, or `None` if there is no way to it.
    pub(crate) fn distance(&self, pool: &Pool) -> Option<u64> {
        let hops = self
            .relation(pool, Relation::HSA_AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS)
            .filter(|&hops| hops > 0)?;
        let mut links = vec![hsa_amd_memory_pool_link_info_t::default(); hops as usize];
        let (runtime, value) = (self.runtime, links.as_mut_ptr().cast());
        let which = Relation::HSA_AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO;
        // SAFETY: there is room for one link per hop.
        unsafe {
            call!(runtime.hsa_amd_agent_memory_pool_get_info(self.raw, pool.raw, which, value))
        }
        .ok()?;
        Some(links.iter().map(|link| u64::from(link.numa_distance)).sum())
    }
}

/// One of an agent's memories.
pub(crate) struct Pool {
    pub(crate) raw: hsa_amd_memory_pool_t,
    pub(crate) info: MemoryPool,
    pub(crate) max_allocation_bytes: u64,
    /// Fine-grained, and every atomic on it is visible to the whole system.
    extended_scope: bool,
}

impl Pool {
    fn new(runtime: &Runtime, raw: hsa_amd_memory_pool_t) -> Self {
        // Every attribute is an integer or a `bool`, and the host is little-endian.
        let get = |which| {
            // SAFETY: `attribute` gives room for any value.
            attribute::<u64>(|value| unsafe {
                call!(runtime.hsa_amd_memory_pool_get_info(raw, which, value))
            })
            .ok()
        };
        let size = |which| get(which).filter(|&bytes| bytes > 0);
        let yes = |which| get(which).map(|value| value != 0);

        let segment = get(PoolInfo::HSA_AMD_MEMORY_POOL_INFO_SEGMENT);
        let (segment, name) = match segment.map(|segment| hsa_amd_segment_t(segment as u32)) {
            Some(hsa_amd_segment_t::HSA_AMD_SEGMENT_GLOBAL) => (Segment::Global, "global"),
            Some(hsa_amd_segment_t::HSA_AMD_SEGMENT_READONLY) => (Segment::ReadOnly, "read-only"),
            Some(hsa_amd_segment_t::HSA_AMD_SEGMENT_GROUP) => (Segment::Group, "group"),
            _ => (Segment::Private, "private"),
        };
        let flags = get(PoolInfo::HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS)
            .filter(|_| segment == Segment::Global);
        let flag = |flag: Flag| flags.map(|flags| flags & u64::from(flag.0) != 0);
        let has = |which| flag(which) == Some(true);
        let extended_scope = has(Flag::HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_EXTENDED_SCOPE_FINE_GRAINED);
        let grain = if extended_scope || has(Flag::HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED) {
            Some(Grain::Fine)
        } else {
            has(Flag::HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED).then_some(Grain::Coarse)
        };
        let scope = if extended_scope {
            ", extended scope"
        } else {
            ""
        };
        let size_bytes = size(PoolInfo::HSA_AMD_MEMORY_POOL_INFO_SIZE).unwrap_or(0);
        let max_allocation_bytes = size(PoolInfo::HSA_AMD_MEMORY_POOL_INFO_ALLOC_MAX_SIZE);
        Self {
            raw,
            info: MemoryPool {
                name: format!("{name} memory{scope}"),
                segment,
                grain,
                kernarg: flag(Flag::HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT),
                size_bytes,
                allocates: yes(PoolInfo::HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED)
                    == Some(true),
                granule_bytes: size(PoolInfo::HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE),
                alignment_bytes: size(PoolInfo::HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT),
                accessible_by_all: yes(PoolInfo::HSA_AMD_MEMORY_POOL_INFO_ACCESSIBLE_BY_ALL),
            },
            max_allocation_bytes: max_allocation_bytes.unwrap_or(size_bytes),
            extended_scope,
        }
    }
}
