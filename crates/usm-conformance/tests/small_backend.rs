//! A complete backend: heap memory, and a thread for each queue. `docs/writing-a-backend.md` goes
//! through it.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock, mpsc};

use usm::backend::{Address, Allocation, Backend, Device, Fence, Found, Gate, Queue, Request};
use usm::{DeviceInfo, DeviceType, Error, Handle, Kind, Result, SharedMemory};
use usm_conformance::{Outcome, Runner};

const NAME: &str = "small";
const MEMORY: u64 = 4 << 30;

struct Small;

impl Backend for Small {
    fn name(&self) -> &'static str {
        NAME
    }

    fn open(&self) -> Result<Vec<Found>> {
        Ok(vec![Found::Usable(Box::new(Host(DeviceInfo {
            backend: NAME,
            name: "the heap".into(),
            driver_version: "1".into(),
            device_type: DeviceType::Cpu,
            memory_bytes: MEMORY,
            max_allocation_bytes: MEMORY,
            compute_units: 1,
            address_bits: usize::BITS,
            mechanism: "the global allocator".into(),
            shared_memory: SharedMemory::Unified,
            max_fill_pattern: 1,
            ..DeviceInfo::default()
        })))])
    }
}

struct Host(DeviceInfo);

// SAFETY: all memory is the process's own, so every queue and the CPU reach all of it.
unsafe impl Device for Host {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    fn context(&self) -> Result<Handle> {
        Ok(std::ptr::null_mut())
    }

    fn handle(&self) -> Handle {
        std::ptr::null_mut()
    }

    fn allocate(&self, request: Request) -> Result<Option<Box<dyn Allocation>>> {
        let Ok(layout) = Layout::array::<u8>(request.bytes) else {
            return Ok(None);
        };
        // SAFETY: a request is never empty.
        let ptr = NonNull::new(unsafe { alloc_zeroed(layout) });
        Ok(ptr.map(|ptr| Box::new(Memory(ptr, layout, request.kind)) as _))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        let (jobs, inbox) = mpsc::channel::<Job>();
        std::thread::Builder::new()
            .spawn(move || inbox.into_iter().for_each(|job| job()))
            .map_err(|error| Error::Unavailable(format!("{NAME}: no thread: {error}")))?;
        Ok(Box::new(Worker(jobs)))
    }
}

struct Memory(NonNull<u8>, Layout, Kind);

// SAFETY: the pointer is only handed out and freed, which any thread may do.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

// SAFETY: the bytes are zeroed, and are ours until `drop`.
unsafe impl Allocation for Memory {
    fn address(&self) -> NonNull<u8> {
        self.0
    }

    fn size(&self) -> usize {
        self.1.size()
    }

    fn kind(&self) -> Kind {
        self.2
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `allocate` made it with this layout.
        unsafe { dealloc(self.0.as_ptr(), self.1) }
    }
}

type Job = Box<dyn FnOnce() + Send>;

struct Worker(mpsc::Sender<Job>);

impl Worker {
    fn submit(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let failed = |_| Error::driver(NAME, "submit", 0, "a dead thread", "use a new queue");
        self.0.send(Box::new(job)).map_err(failed)
    }
}

// SAFETY: one thread runs the jobs, in the order they were sent.
unsafe impl Queue for Worker {
    fn handle(&mut self) -> Result<Handle> {
        Ok(std::ptr::from_mut(self).cast())
    }

    unsafe fn copy(&mut self, src: Address, dst: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges until a later fence is done.
        self.submit(move || unsafe { { dst }.ptr.copy_from_nonoverlapping({ src }.ptr, bytes) })
    }

    unsafe fn fill(&mut self, dst: Address, pattern: &[u8], bytes: usize) -> Result<()> {
        let byte = pattern[0];
        // SAFETY: as in `copy`.
        self.submit(move || unsafe { { dst }.ptr.write_bytes(byte, bytes) })
    }

    fn record(&mut self) -> Result<Arc<dyn Fence>> {
        let fence = Arc::new(Flag(OnceLock::new()));
        let raised = fence.clone();
        self.submit(move || _ = raised.0.set(()))?;
        Ok(fence)
    }

    fn wait(&mut self, fence: &Arc<dyn Fence>) -> Result<()> {
        let fence = fence.clone();
        self.submit(move || _ = fence.wait())
    }

    fn stall(&mut self) -> Result<Gate> {
        let (gate, opened) = mpsc::channel::<()>();
        self.submit(move || _ = opened.recv())?;
        Ok(Box::new(gate))
    }
}

struct Flag(OnceLock<()>);

// SAFETY: it is set after the jobs before it, and setting it publishes their writes.
unsafe impl Fence for Flag {
    fn is_done(&self) -> Result<bool> {
        Ok(self.0.get().is_some())
    }

    fn wait(&self) -> Result<()> {
        self.0.wait();
        Ok(())
    }
}

#[test]
fn it_conforms() -> Result<()> {
    usm::register(Small)?;
    let runner = Runner::new(&usm::Device::select(NAME)?);
    let mut faults = Vec::new();
    for test in usm_conformance::tests() {
        // These groups need nothing that is optional.
        let groups = ["marks::", "ordering::", "cpu::", "external::"];
        let is_required = groups.iter().any(|group| test.name().starts_with(group));
        match runner.run(test) {
            Outcome::Passed => {}
            Outcome::Skipped(why) if !is_required => println!("skipped {}: {why}", test.name()),
            outcome => faults.push((test.name(), outcome)),
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
    Ok(())
}
