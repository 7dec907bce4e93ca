//! The pools of oneAPI's Unified Memory Framework, over the system's memory.

use std::ffi::c_int;

use anyhow::{Context, Result, ensure};

use super::{Handle, Peers, functions};
use crate::allocator::Allocator;

functions!(Api {
    fn umfOsMemoryProviderOps() -> Handle;
    fn umfOsMemoryProviderParamsCreate(&mut Handle) -> c_int;
    fn umfMemoryProviderCreate(Handle, Handle, &mut Handle) -> c_int;
    fn umfDisjointPoolOps() -> Handle;
    fn umfDisjointPoolParamsCreate(&mut Handle) -> c_int;
    fn umfDisjointPoolParamsSetMaxPoolableSize(Handle, usize) -> c_int;
    fn umfDisjointPoolParamsSetCapacity(Handle, usize) -> c_int;
    fn umfScalablePoolOps() -> Handle;
    fn umfPoolCreate(Handle, Handle, Handle, u32, &mut Handle) -> c_int;
    fn umfPoolDestroy(Handle) -> c_int;
    fn umfPoolMalloc(Handle, usize) -> Handle;
    fn umfPoolFree(Handle, Handle) -> c_int;
    fn umfPoolByPtr(*const u8, &mut Handle) -> c_int;
});

const OWN_PROVIDER: u32 = 1;

#[derive(Clone, Copy)]
pub(crate) enum Mode {
    /// Tuned to keep blocks of every size that is timed; its defaults are ten times slower.
    Disjoint,
    Scalable,
}

pub(crate) struct Umf {
    api: Api,
    pool: Handle,
}

#[inline]
fn check(code: c_int) -> Result<()> {
    ensure!(code == 0, "UMF failed with code {code}");
    Ok(())
}

impl Umf {
    pub(crate) fn open(peers: &Peers, mode: Mode) -> Result<Self> {
        let api = Api::load(&peers.find("libumf.so.1")?)?;
        let [mut system, mut provider, mut tuning, mut pool] = [Handle::NULL; 4];
        // SAFETY: each handle comes from an earlier call that succeeded. Null tuning is the default.
        unsafe {
            check((api.umfOsMemoryProviderParamsCreate)(&mut system))?;
            let ops = (api.umfOsMemoryProviderOps)();
            check((api.umfMemoryProviderCreate)(ops, system, &mut provider))?;
            let ops = match mode {
                Mode::Scalable => (api.umfScalablePoolOps)(),
                Mode::Disjoint => {
                    check((api.umfDisjointPoolParamsCreate)(&mut tuning))?;
                    check((api.umfDisjointPoolParamsSetMaxPoolableSize)(
                        tuning,
                        16 << 20,
                    ))?;
                    check((api.umfDisjointPoolParamsSetCapacity)(tuning, 1024))?;
                    (api.umfDisjointPoolOps)()
                }
            };
            check((api.umfPoolCreate)(
                ops,
                provider,
                tuning,
                OWN_PROVIDER,
                &mut pool,
            ))?;
        }
        Ok(Self { api, pool })
    }

    /// Whether UMF finds a pool for the pointer.
    #[inline]
    pub(crate) fn finds(&self, pointer: *const u8) -> bool {
        let mut pool = Handle::NULL;
        // SAFETY: any address may be asked about.
        unsafe { (self.api.umfPoolByPtr)(pointer, &mut pool) == 0 }
    }
}

impl Allocator for Umf {
    type Stream = ();
    type Block = Handle;

    fn stream(&self, _: usize) -> Result<()> {
        Ok(())
    }

    #[inline(always)]
    fn allocate(&self, (): &(), bytes: usize) -> Result<Handle> {
        // SAFETY: the pool is open.
        let block = unsafe { (self.api.umfPoolMalloc)(self.pool, bytes) };
        block.non_null().context("UMF is out of memory")
    }

    #[inline(always)]
    unsafe fn free(&self, (): &(), block: Handle) -> Result<()> {
        // SAFETY: the caller vouches that the block is this pool's.
        check(unsafe { (self.api.umfPoolFree)(self.pool, block) })
    }

    fn address(block: &Handle) -> *const u8 {
        block.0.cast()
    }
}

impl Drop for Umf {
    fn drop(&mut self) {
        // SAFETY: the pool is open, and not used again.
        unsafe { (self.api.umfPoolDestroy)(self.pool) };
    }
}
