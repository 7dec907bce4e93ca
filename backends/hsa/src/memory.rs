//! Memory from pools, and memory that the driver migrates (SVM).

use std::collections::HashSet;
use std::io::ErrorKind;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use hsa_sys::{
    hsa_agent_t, hsa_amd_svm_attribute_pair_t, hsa_amd_svm_attribute_t as Svm,
    hsa_amd_svm_model_t as Model, hsa_status_t as Status,
};
use memmap2::{MmapMut, MmapRaw};
use parking_lot::Mutex;
use usm_core::{Allocation, Error, Grain, Kind, Request, Result};

use crate::NAME;
use crate::agent::Pool;
use crate::device::Gpu;
use crate::runtime::{Runtime, call, is_status, os_error};

pub(crate) fn allocate(gpu: &Arc<Gpu>, request: Request) -> Result<Option<Box<dyn Allocation>>> {
    let grain = request.grain.unwrap_or(match request.kind {
        Kind::Device => Grain::Coarse,
        Kind::Host | Kind::Shared => Grain::Fine,
    });
    if gpu.is_svm(request.kind) {
        return Ok(Migrating::new(gpu, request.bytes, grain)?.map(|svm| Box::new(svm) as _));
    }
    match Pooled::new(gpu, request, grain) {
        Ok(memory) => Ok(Some(Box::new(memory))),
        // The second is the answer to a size beyond the pool's.
        Err(error)
            if is_status(&error, Status::HSA_STATUS_ERROR_OUT_OF_RESOURCES)
                || is_status(&error, Status::HSA_STATUS_ERROR_INVALID_ALLOCATION) =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Lets `agents`, and none but them and the owner, reach an allocation.
///
/// # Safety
///
/// `address` starts a live allocation from a pool, and no other agent uses it.
unsafe fn allow(runtime: &Runtime, agents: &[hsa_agent_t], address: usize) -> Result<()> {
    let (count, address) = (agents.len() as u32, ptr::with_exposed_provenance(address));
    // SAFETY: the caller vouched for the address. The flags are reserved, and null.
    unsafe {
        call!(runtime.hsa_amd_agents_allow_access(count, agents.as_ptr(), ptr::null(), address))
    }
}

/// Who may reach one GPU's memory. HSA grants access allocation by allocation, so a new peer has
/// to be given each one that is live.
pub(crate) struct Grants {
    pub(crate) owner: hsa_agent_t,
    state: Mutex<GrantState>,
}

/// Every one of `agents`, the owner first, reaches every address in `live`.
struct GrantState {
    agents: Vec<hsa_agent_t>,
    live: HashSet<usize>,
}

impl Grants {
    pub(crate) fn new(owner: hsa_agent_t) -> Self {
        let (agents, live) = (vec![owner], HashSet::new());
        let state = Mutex::new(GrantState { agents, live });
        Self { owner, state }
    }

    pub(crate) fn add_peer(&self, runtime: &Runtime, peer: hsa_agent_t) -> Result<()> {
        let mut state = self.state.lock();
        if state.agents.iter().any(|known| known.handle == peer.handle) {
            return Ok(());
        }
        let agents = [&state.agents[..], &[peer]].concat();
        for &address in &state.live {
            // SAFETY: an address leaves `live` before it is freed, and no agent loses access.
            unsafe { allow(runtime, &agents, address) }?;
        }
        state.agents = agents;
        Ok(())
    }

    /// # Safety
    ///
    /// `address` starts a new allocation of the owner's, which is removed before it is freed.
    unsafe fn insert(&self, runtime: &Runtime, address: usize) -> Result<()> {
        let mut state = self.state.lock();
        if state.agents.len() > 1 {
            // SAFETY: the caller vouched for the address.
            unsafe { allow(runtime, &state.agents, address) }?;
        }
        state.live.insert(address);
        Ok(())
    }

    fn remove(&self, address: usize) {
        self.state.lock().live.remove(&address);
    }
}

/// An allocation from a pool.
pub(crate) struct Pooled {
    gpu: Arc<Gpu>,
    address: NonNull<u8>,
    request: Request,
}

// SAFETY: the runtime frees from any thread, and nothing here reads or writes the memory.
unsafe impl Send for Pooled {}
// SAFETY: as above.
unsafe impl Sync for Pooled {}

impl Pooled {
    pub(crate) fn new(gpu: &Arc<Gpu>, request: Request, grain: Grain) -> Result<Self> {
        let home = gpu.home(request.kind);
        // Fine-grained memory keeps every promise that coarse-grained memory makes.
        let Some(pool) = home.pool(grain).or(home.pool(Grain::Fine)) else {
            return Err(Error::Unsupported(format!(
                "{NAME}:{} has no fine-grained device memory; use host or shared memory, or set \
                 HSA_FORCE_FINE_GRAIN_PCIE=1",
                gpu.info.ordinal
            )));
        };
        Self::in_pool(gpu, request, pool)
    }

    /// `pool` is one of the request's [home](Gpu::home).
    pub(crate) fn in_pool(gpu: &Arc<Gpu>, request: Request, pool: &Pool) -> Result<Self> {
        let runtime = gpu.runtime;
        let mut address = ptr::null_mut();
        // SAFETY: the pool is one that allocates.
        unsafe {
            call!(runtime.hsa_amd_memory_pool_allocate(
                pool.raw,
                request.bytes,
                0,
                &raw mut address
            ))
        }?;
        let memory = Self {
            gpu: gpu.clone(),
            address: NonNull::new(address.cast()).ok_or_else(|| {
                let advice = "it returned null: reinstall ROCm";
                runtime.error(
                    "hsa_amd_memory_pool_allocate",
                    Status::HSA_STATUS_ERROR,
                    advice,
                )
            })?,
            request,
        };
        let address = address.expose_provenance();
        // SAFETY: the allocation is new, and dropping `memory` removes it before freeing it.
        unsafe {
            match request.kind {
                Kind::Host => allow(runtime, &Vec::from_iter(gpu.platform()), address),
                Kind::Shared => allow(runtime, &[gpu.agent.raw], address),
                Kind::Device => memory.grants().insert(runtime, address),
            }
        }?;
        Ok(memory)
    }

    fn grants(&self) -> &Grants {
        &self.gpu.grants[self.gpu.info.ordinal as usize]
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        if self.request.kind == Kind::Device {
            self.grants().remove(self.address.addr().get());
        }
        let runtime = self.gpu.runtime;
        // SAFETY: the address came from a pool, and no work uses it.
        unsafe { call!(runtime.hsa_amd_memory_pool_free(self.address.as_ptr().cast())) }
            .unwrap_or_else(|error| log::warn!("{error}"));
    }
}

// SAFETY: the runtime's memory is the allocation's alone until the drop.
unsafe impl Allocation for Pooled {
    fn address(&self) -> NonNull<u8> {
        self.address
    }

    fn size(&self) -> usize {
        self.request.bytes
    }

    fn kind(&self) -> Kind {
        self.request.kind
    }
}

/// Sets attributes on the pages that a range touches.
///
/// # Safety
///
/// The range is mapped, and the attributes take away no access to it.
pub(crate) unsafe fn set_attributes(
    runtime: &Runtime,
    at: *mut u8,
    bytes: usize,
    attributes: &[(Svm, u64)],
) -> Result<()> {
    let pair = |&(attribute, value): &(Svm, u64)| hsa_amd_svm_attribute_pair_t {
        attribute: attribute.0.into(),
        value,
    };
    let mut pairs = Vec::from_iter(attributes.iter().map(pair));
    let count = pairs.len();
    // SAFETY: the caller vouched for the range and the attributes.
    unsafe {
        call!(runtime.hsa_amd_svm_attributes_set(at.cast(), bytes, pairs.as_mut_ptr(), count))
    }
}

/// An anonymous mapping that one GPU may reach. The driver forgets it when it is unmapped.
struct Migrating(MmapRaw);

impl Migrating {
    fn new(gpu: &Gpu, bytes: usize, grain: Grain) -> Result<Option<Self>> {
        let map = match MmapMut::map_anon(bytes) {
            Ok(map) => MmapRaw::from(map),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(None),
            Err(error) => return Err(os_error("mmap", &error)),
        };
        let model = match grain {
            Grain::Fine => Model::HSA_AMD_SVM_GLOBAL_FLAG_FINE_GRAINED,
            Grain::Coarse => Model::HSA_AMD_SVM_GLOBAL_FLAG_COARSE_GRAINED,
        };
        let attributes = [
            (
                Svm::HSA_AMD_SVM_ATTRIB_AGENT_ACCESSIBLE,
                gpu.agent.raw.handle,
            ),
            (Svm::HSA_AMD_SVM_ATTRIB_GLOBAL_FLAG, model.0.into()),
        ];
        // SAFETY: the range was just mapped.
        unsafe { set_attributes(gpu.runtime, map.as_mut_ptr(), bytes, &attributes) }?;
        Ok(Some(Self(map)))
    }
}

// SAFETY: a private mapping is zeroed by the system, overlaps nothing and lives until the drop.
unsafe impl Allocation for Migrating {
    fn address(&self) -> NonNull<u8> {
        // SAFETY: a mapping is not at address 0.
        unsafe { NonNull::new_unchecked(self.0.as_mut_ptr()) }
    }

    fn size(&self) -> usize {
        self.0.len()
    }

    fn kind(&self) -> Kind {
        Kind::Shared
    }
}
