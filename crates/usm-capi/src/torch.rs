//! The entry points of PyTorch's pluggable allocator, which `python/usm_torch.py` installs.
//!
//! PyTorch names a device by its driver's ordinal, and never tells when a stream is destroyed.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use parking_lot::Mutex;
use usm::{AnyBuffer, Device, Error, Handle, Kind, Queue, Result, kind};

use crate::device::Stats;
use crate::memory::allocate;
use crate::status::{Status, answer, c_string, guard, usm_last_error};

/// `c10::detail::torchCheckFail`, which throws its message. It takes a function, a file and a line too.
pub type Raise = unsafe extern "C-unwind" fn(*const c_char, *const c_char, c_uint, *const c_char);

static RAISE: OnceLock<Raise> = OnceLock::new();

struct Torch {
    devices: BTreeMap<c_int, Device>,
    /// By device and stream.
    queues: BTreeMap<(c_int, usize), Queue>,
    /// By address, the other streams that `record_stream` has named.
    recorded: BTreeMap<usize, Vec<usize>>,
}

static TORCH: Mutex<Torch> = Mutex::new(Torch {
    devices: BTreeMap::new(),
    queues: BTreeMap::new(),
    recorded: BTreeMap::new(),
});

impl Torch {
    fn device(&mut self, ordinal: c_int) -> Result<&Device> {
        if !self.devices.contains_key(&ordinal) {
            let device = find(ordinal)?;
            // PyTorch enables peer access by itself, but that does not reach virtual memory.
            for other in self.devices.values() {
                for (user, owner) in [(&device, other), (other, &device)] {
                    if user.peers().contains(owner) {
                        user.raw().enable_peer(owner.raw().info().ordinal)?;
                    }
                }
            }
            self.devices.insert(ordinal, device);
        }
        Ok(&self.devices[&ordinal])
    }

    /// # Safety
    ///
    /// The stream is alive until the next [`usm_torch_empty_cache`].
    unsafe fn queue(&mut self, device: c_int, stream: usize) -> Result<Queue> {
        if let Some(queue) = self.queues.get(&(device, stream)) {
            return Ok(queue.clone());
        }
        let handle = std::ptr::with_exposed_provenance_mut(stream);
        // SAFETY: the caller vouches for the stream, and capture is refused before it begins.
        let queue = unsafe { self.device(device)?.wrap_queue(handle) }?;
        self.queues.insert((device, stream), queue.clone());
        Ok(queue)
    }

    /// The queue of a recorded stream, which is most likely of `device`.
    ///
    /// # Safety
    ///
    /// As for [`queue`](Self::queue).
    unsafe fn queue_near(&mut self, device: c_int, stream: usize) -> Result<Queue> {
        let known = Vec::from_iter(self.devices.keys().copied());
        // SAFETY: the caller's promise is passed on.
        let mut on = |device| unsafe { self.queue(device, stream) };
        on(device).or_else(|error| known.into_iter().find_map(|it| on(it).ok()).ok_or(error))
    }
}

/// The device with the driver's ordinal, which unlike ours counts unusable ones too.
fn find(ordinal: c_int) -> Result<Device> {
    let backend = Device::select("cuda,hip")?.backend();
    (0..=ordinal)
        .filter_map(|index| Device::select(&format!("{backend}:{index}")).ok())
        .find(|device| device.raw().handle().addr() == ordinal as usize)
        .ok_or_else(|| Error::NoDevice(format!("{backend} has no usable device {ordinal}")))
}

/// Throws the last error into PyTorch. Without a way to, it is logged.
fn raise_if_failed(status: Status) {
    if status == Status::UsmOk {
        return;
    }
    // SAFETY: it is a string, and this thread's next failure comes later.
    let reason = unsafe { CStr::from_ptr(usm_last_error()) }.to_string_lossy();
    let message = match status {
        // Libraries that retry with a smaller batch look for these words.
        Status::UsmOutOfMemory => format!("CUDA out of memory. {reason}"),
        _ => format!("usm: {reason}"),
    };
    let (text, place) = (c_string(&message), c"usm".as_ptr());
    match RAISE.get() {
        // SAFETY: they are strings, and every caller may unwind.
        Some(raise) => unsafe { raise(place, place, 0, text.as_ptr()) },
        None => log::error!("{message}"),
    }
}

/// Has failures thrown by `raise`. PyTorch itself takes a null pointer for an allocation.
///
/// # Safety
///
/// `raise` is what [`Raise`] says, and stays loaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_torch_set_raise(raise: Option<Raise>) {
    _ = raise.map(|raise| RAISE.set(raise));
}

/// Allocates device memory for use on `stream`.
///
/// # Safety
///
/// Every stream that these functions are given is alive until the next [`usm_torch_empty_cache`].
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn usm_torch_alloc(
    bytes: usize,
    device: c_int,
    stream: Handle,
) -> *mut c_void {
    let mut ptr = std::ptr::null_mut();
    raise_if_failed(guard(|| {
        // SAFETY: the caller vouches for the stream.
        let queue = unsafe { TORCH.lock().queue(device, stream.expose_provenance()) }?;
        ptr = allocate::<kind::Device>(&queue, bytes, 1)?;
        Ok(())
    }));
    ptr
}

/// Frees memory after the work so far on `stream`, and on those recorded for it. A destructor calls
/// this, so a failure only leaks the memory.
///
/// # Safety
///
/// As for [`usm_torch_alloc`], and no other work uses the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_torch_free(ptr: *mut c_void, _: usize, device: c_int, stream: Handle) {
    // Null ends here, and so does a forked child, which must not take the lock.
    if usm::pointer_kind(ptr).is_none() {
        return;
    }
    // SAFETY: the caller vouches for the streams, and for the work on the memory.
    guard(|| unsafe {
        let mut torch = TORCH.lock();
        let recorded = torch.recorded.remove(&ptr.addr()).unwrap_or_default();
        let queue = torch.queue(device, stream.expose_provenance())?;
        let others = recorded.iter().map(|&it| torch.queue_near(device, it));
        let others = others.collect::<Result<Vec<_>>>()?;
        drop(torch);
        let mut buffer = AnyBuffer::from_raw(ptr.cast(), Some(&queue))?;
        others.iter().for_each(|other| buffer.assume_written(other));
        Ok(())
    });
}

/// Keeps memory from being reused until the work that `stream` has when it is freed has ended.
/// Memory that is not ours is ignored.
///
/// # Safety
///
/// As for [`usm_torch_alloc`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usm_torch_record_stream(ptr: *mut c_void, stream: Handle) {
    guard(|| {
        if let Some(info) = usm::pointer_info(ptr) {
            let mut torch = TORCH.lock();
            let streams = torch.recorded.entry(info.range.start).or_default();
            if !streams.contains(&stream.addr()) {
                streams.push(stream.expose_provenance());
            }
        }
        Ok(())
    });
}

/// Lets go of every stream, and gives all cached memory back to the driver.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn usm_torch_empty_cache() {
    raise_if_failed(guard(|| {
        let mut torch = TORCH.lock();
        torch.queues.clear();
        let devices = torch.devices.clone();
        drop(torch);
        devices.values().try_for_each(Device::trim)
    }));
}

/// Bounds the pool to a share of the device's memory.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn usm_torch_set_memory_fraction(fraction: f64, device: c_int) {
    raise_if_failed(guard(|| {
        let device = TORCH.lock().device(device)?.clone();
        let bytes = device.raw().info().memory_bytes as f64 * fraction;
        device.set_limit(Kind::Device, bytes as u64)
    }));
}

/// Refuses a private pool, as a graph needs one: its replays would write memory that is reused.
/// PyTorch passes arguments, which this need not name.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn usm_torch_begin_pool() {
    let why = "CUDA graphs and memory pools need PyTorch's own allocator";
    raise_if_failed(guard(|| Err(Error::Unsupported(why.into()))));
}

/// The state of a device's pool.
#[unsafe(no_mangle)]
pub extern "C" fn usm_torch_stats(device: c_int, stats: Option<&mut MaybeUninit<Stats>>) -> Status {
    answer(stats, || {
        Ok(TORCH.lock().device(device)?.stats(Kind::Device).into())
    })
}
