//! Non-blocking streams as queues.

use std::ffi::c_void;
use std::sync::Arc;

use usm_core::{Address, Advice, Error, Fence, Gate, Handle, Kind, Location, Queue, Result};

use crate::device::Bound;
use crate::fence::Event;
use crate::{Driver, Ordinal};

/// The CPU, where a call takes a device.
const CPU: Ordinal = -1;

const SET_READ_MOSTLY: u32 = 1;
const UNSET_READ_MOSTLY: u32 = 2;
const SET_PREFERRED_LOCATION: u32 = 3;
const UNSET_PREFERRED_LOCATION: u32 = 4;

pub(crate) struct Stream<D: Driver> {
    bound: Bound<D>,
    handle: Handle,
}

// SAFETY: a stream may be used from any thread.
unsafe impl<D: Driver> Send for Stream<D> {}

/// A copy for the CPU to make.
struct HostCopy {
    src: *const u8,
    dst: *mut u8,
    bytes: usize,
}

impl HostCopy {
    /// # Safety
    ///
    /// `copy` is a leaked `Box<HostCopy>` whose ranges are as [`Queue::copy`] needs them.
    unsafe extern "C" fn run(copy: *mut c_void) {
        // SAFETY: the caller vouched for the box and its ranges.
        unsafe {
            let Self { src, dst, bytes } = *Box::from_raw(copy.cast());
            dst.copy_from_nonoverlapping(src, bytes);
        }
    }
}

impl<D: Driver> Stream<D> {
    pub(crate) fn new(bound: Bound<D>) -> Result<Self> {
        let handle = bound.call(D::create_stream)?;
        Ok(Self { bound, handle })
    }

    /// Copies between pinned ranges in a host function. Every copy call of the driver would first
    /// wait for the stream, and then copy on the calling thread.
    ///
    /// # Safety
    ///
    /// As for [`Queue::copy`], and the CPU can reach both ranges.
    unsafe fn copy_on_host(&self, copy: HostCopy) -> Result<()> {
        // The box leaks if the call or the context fails: the function may or may not run then.
        let copy = Box::into_raw(Box::new(copy)).cast();
        // SAFETY: the stream is ours, and `run` gets the box that it needs.
        self.bound
            .call(|driver| unsafe { driver.launch_host(self.handle, HostCopy::run, copy) })
    }

    fn place(&self, location: Location) -> Ordinal {
        match location {
            Location::Host => CPU,
            Location::Device => self.bound.context.device,
        }
    }
}

impl<D: Driver> Drop for Stream<D> {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and this is its last use.
        self.bound
            .release(|driver| unsafe { driver.destroy_stream(self.handle) });
    }
}

// SAFETY: everything is enqueued on one stream, which runs its work in order.
unsafe impl<D: Driver> Queue for Stream<D> {
    fn handle(&mut self) -> Result<Handle> {
        Ok(self.handle)
    }

    unsafe fn copy(&mut self, src: Address, dst: Address, bytes: usize) -> Result<()> {
        let on_host = self.bound.gpu.is_pinned(src.kind) && self.bound.gpu.is_pinned(dst.kind);
        let (src, dst) = (src.ptr, dst.ptr);
        if on_host {
            // SAFETY: the caller vouched for the ranges, and both are pinned.
            return unsafe { self.copy_on_host(HostCopy { src, dst, bytes }) };
        }
        // SAFETY: the stream is ours, and the caller vouched for the ranges.
        self.bound
            .submit(|driver| unsafe { driver.copy(self.handle, src, dst, bytes) })
    }

    unsafe fn fill(&mut self, dst: Address, pattern: &[u8], bytes: usize) -> Result<()> {
        // SAFETY: the stream is ours, and the caller vouched for the rest.
        self.bound
            .submit(|driver| unsafe { driver.fill(self.handle, dst.ptr, pattern, bytes) })
    }

    unsafe fn prefetch(&mut self, at: Address, bytes: usize, to: Location) -> Result<()> {
        if self.bound.gpu.is_pinned(Kind::Shared) {
            return Ok(());
        }
        let to = self.place(to);
        // SAFETY: the stream is ours, and this device's shared memory is managed.
        self.bound
            .call(|driver| unsafe { driver.prefetch(self.handle, at.ptr, bytes, to) })
    }

    unsafe fn advise(&mut self, at: Address, bytes: usize, advice: Advice) -> Result<()> {
        if self.bound.gpu.is_pinned(Kind::Shared) {
            return Ok(());
        }
        let (steps, location): (&[u32], _) = match advice {
            Advice::ReadMostly => (&[SET_READ_MOSTLY], Location::Device),
            Advice::Prefer(location) => (&[SET_PREFERRED_LOCATION], location),
            Advice::Reset => (
                &[UNSET_READ_MOSTLY, UNSET_PREFERRED_LOCATION],
                Location::Device,
            ),
        };
        let place = self.place(location);
        self.bound.call(|driver| {
            // SAFETY: this device's shared memory is managed.
            let advise = |&step| unsafe { driver.advise(at.ptr, bytes, step, place) };
            steps.iter().try_for_each(advise)
        })
    }

    fn record(&mut self) -> Result<Arc<dyn Fence>> {
        let event = Event::take(self.bound)?;
        // SAFETY: both are ours, and of one context.
        let record = |driver: &D| unsafe { driver.record(self.handle, event.handle) };
        self.bound.submit(record)?;
        Ok(Arc::new(event))
    }

    fn wait(&mut self, fence: &Arc<dyn Fence>) -> Result<()> {
        let event = fence.downcast::<Event<D>>().ok_or_else(|| {
            Error::InvalidArgument(format!(
                "a {} queue cannot wait for another backend's fence",
                D::NAME
            ))
        })?;
        // SAFETY: the stream is ours, and the fence keeps the event for the call.
        self.bound
            .submit(|driver| unsafe { driver.wait_event(self.handle, event.handle) })
    }

    fn stall(&mut self) -> Result<Gate> {
        // SAFETY: the stream is ours, and was made in this context.
        unsafe { crate::stall::stall(self.bound, self.handle) }
    }
}
