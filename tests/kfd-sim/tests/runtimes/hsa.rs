//! As much of ROCr as the tests need.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU16, Ordering::Release};
use std::time::Duration;

use libloading::Library;

use crate::{call, invoke, load, ok};

pub(crate) const LIBRARY: &str = "libhsa-runtime64.so.1";
pub(crate) const OUT_OF_RESOURCES: u32 = 0x1008;

const AGENT_NAME: u32 = 0;
const POOL_SEGMENT: u32 = 0;
const POOL_FLAGS: u32 = 1;
const SEGMENT_GLOBAL: u32 = 0;
const FINE_GRAINED: u32 = 2;
const COARSE_GRAINED: u32 = 4;
const CONDITION_LESS: usize = 2;

pub(crate) struct Hsa {
    pub(crate) library: &'static Library,
    pub(crate) cpu: u64,
    pub(crate) gpus: Vec<u64>,
}

extern "C" fn collect(handle: u64, list: &mut Vec<u64>) -> u32 {
    list.push(handle);
    0
}

impl Hsa {
    pub(crate) fn open() -> Self {
        let library = load(LIBRARY);
        ok!(library, hsa_init());
        let mut gpus = Vec::<u64>::new();
        ok!(
            library,
            hsa_iterate_agents(collect as *const (), &raw mut gpus)
        );
        Self {
            library,
            cpu: gpus.remove(0),
            gpus,
        }
    }

    pub(crate) fn name(&self, agent: u64) -> String {
        let mut name = [0_u8; 64];
        ok!(
            self.library,
            hsa_agent_get_info(agent, AGENT_NAME, name.as_mut_ptr())
        );
        let name = CStr::from_bytes_until_nul(&name).expect("the name ends");
        name.to_string_lossy().into()
    }

    /// Fine-grained host memory for the CPU, and device memory for a GPU.
    pub(crate) fn try_alloc(&self, agent: u64, len: usize) -> Result<u64, u32> {
        let mut pools = Vec::<u64>::new();
        ok!(
            self.library,
            hsa_amd_agent_iterate_memory_pools(agent, collect as *const (), &raw mut pools)
        );
        let info = |pool: u64, attribute: u32| {
            let mut value = 0_u32;
            ok!(
                self.library,
                hsa_amd_memory_pool_get_info(pool, attribute, &raw mut value)
            );
            value
        };
        let grain = if agent == self.cpu {
            FINE_GRAINED
        } else {
            COARSE_GRAINED
        };
        let fits = |&pool: &u64| {
            info(pool, POOL_SEGMENT) == SEGMENT_GLOBAL && info(pool, POOL_FLAGS) == grain
        };
        let (pool, mut address) = (pools.into_iter().find(fits).expect("a pool fits"), 0);
        match call!(
            self.library,
            hsa_amd_memory_pool_allocate(pool, len, 0, &raw mut address)
        ) {
            0 => Ok(address),
            status => Err(status),
        }
    }

    pub(crate) fn alloc(&self, agent: u64, len: usize) -> u64 {
        self.try_alloc(agent, len).expect("there is memory")
    }

    /// Memory of `agent` that every GPU may use.
    pub(crate) fn granted(&self, agent: u64, len: usize) -> u64 {
        let address = self.alloc(agent, len);
        ok!(
            self.library,
            hsa_amd_agents_allow_access(self.gpus.len(), self.gpus.as_ptr(), 0, address)
        );
        address
    }

    pub(crate) fn free(&self, address: u64) {
        ok!(self.library, hsa_amd_memory_pool_free(address));
    }

    /// Pages of the process's own, with one SVM attribute set for `agent`.
    pub(crate) fn svm(&self, len: usize, attribute: u64, agent: u64) -> u64 {
        let address = map(0, len);
        let pair = [attribute, agent];
        ok!(
            self.library,
            hsa_amd_svm_attributes_set(address, len, pair.as_ptr(), 1)
        );
        address
    }

    pub(crate) fn signal(&self, value: i64) -> u64 {
        let mut signal = 0;
        ok!(
            self.library,
            hsa_signal_create(value, 0, 0, &raw mut signal)
        );
        signal
    }

    pub(crate) fn store(&self, signal: u64, value: i64) {
        call!(self.library, hsa_signal_store_screlease(signal, value));
    }

    /// Sleeps until the signal is 0.
    pub(crate) fn wait(&self, signal: u64) {
        while call!(
            self.library,
            hsa_signal_wait_scacquire(signal, CONDITION_LESS, 1, u64::MAX, 0)
        ) != 0
        {}
    }

    /// Whether the signal is still not 0 after far longer than any work here takes.
    pub(crate) fn stays_pending(&self, signal: u64) -> bool {
        std::thread::sleep(Duration::from_millis(50));
        call!(self.library, hsa_signal_load_scacquire(signal)) != 0
    }

    /// Starts a copy between addresses and their agents, and returns its signal.
    pub(crate) fn start_copy(
        &self,
        to: (u64, u64),
        from: (u64, u64),
        len: usize,
        after: &[u64],
    ) -> u64 {
        let done = self.signal(1);
        let list = if after.is_empty() {
            std::ptr::null()
        } else {
            after.as_ptr()
        };
        ok!(
            self.library,
            hsa_amd_memory_async_copy(to.0, to.1, from.0, from.1, len, after.len(), list, done)
        );
        done
    }

    pub(crate) fn copy(&self, to: (u64, u64), from: (u64, u64), len: usize) {
        self.wait(self.start_copy(to, from, len, &[]));
    }

    pub(crate) fn try_queue(&self) -> Result<Queue<'_>, u32> {
        let mut raw = std::ptr::null::<RawQueue>();
        match call!(
            self.library,
            hsa_queue_create(self.gpus[0], 64, 0, 0, 0, u32::MAX, u32::MAX, &raw mut raw)
        ) {
            0 => Ok(Queue {
                hsa: self,
                // SAFETY: the runtime made this queue, and no test destroys one.
                raw: unsafe { &*raw },
            }),
            status => Err(status),
        }
    }

    pub(crate) fn queue(&self) -> Queue<'_> {
        self.try_queue().expect("there is a queue")
    }
}

/// Maps pages, at `address` if that is not 0.
pub(crate) fn map(address: u64, len: usize) -> u64 {
    let fixed = if address == 0 {
        0
    } else {
        libc::MAP_FIXED_NOREPLACE
    };
    let (access, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | fixed,
    );
    // SAFETY: the mapping replaces none.
    let mapped = unsafe { libc::mmap(address as *mut _, len, access, flags, -1, 0) };
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped as u64
}

#[repr(C)]
struct RawQueue {
    type_and_features: u64,
    ring: *mut [u64; 8],
    doorbell: u64,
    size: u32,
}

pub(crate) struct Queue<'a> {
    hsa: &'a Hsa,
    raw: &'a RawQueue,
}

impl Queue<'_> {
    /// Writes a packet that starts with `words`. Returns its index and its completion signal.
    pub(crate) fn write(&self, words: &[u64]) -> (u64, u64) {
        let (raw, mut packet) = (std::ptr::from_ref(self.raw), [0; 8]);
        packet[..words.len()].copy_from_slice(words);
        packet[7] = self.hsa.signal(1);
        // SAFETY: the function takes a queue and a count. No test fills a ring, so the slot is free.
        unsafe {
            let index = invoke(
                self.hsa.library,
                "hsa_queue_add_write_index_relaxed",
                &[raw as usize, 1],
            );
            let slot = self
                .raw
                .ring
                .add(index % self.raw.size as usize)
                .cast::<u16>();
            slot.add(1)
                .copy_from(packet.as_ptr().cast::<u16>().add(1), 31);
            AtomicU16::from_ptr(slot).store(packet[0] as u16, Release);
            (index as u64, packet[7])
        }
    }

    pub(crate) fn ring(&self, index: u64) {
        self.hsa.store(self.raw.doorbell, index as i64);
    }

    pub(crate) fn submit(&self, words: &[u64]) -> u64 {
        let (index, done) = self.write(words);
        self.ring(index);
        done
    }
}
