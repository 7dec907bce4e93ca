//! Pooled events as fences.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use usm_core::{Fence, Handle, Result};

use crate::Driver;
use crate::device::Bound;
use crate::error::{NOT_READY, tolerate};

/// How long a waiting thread polls before it sleeps in between.
const SPIN: Duration = Duration::from_millis(1);
/// The longest sleep. Shorter waits sleep for a sixteenth of their length so far.
const NAP: Duration = Duration::from_millis(1);

/// A device's unused events. One may still be pending: recording it again replaces that state, and
/// does not change what streams already wait for.
#[derive(Default)]
pub(crate) struct Events(Mutex<Vec<Handle>>);

// SAFETY: events may be used from any thread.
unsafe impl Send for Events {}
// SAFETY: as above.
unsafe impl Sync for Events {}

impl Events {
    pub(crate) fn trim<D: Driver>(&self, bound: Bound<D>) {
        let events = std::mem::take(&mut *self.0.lock());
        for event in events {
            // SAFETY: the pool was the event's only owner.
            bound.release(|driver| unsafe { driver.destroy_event(event) });
        }
    }
}

/// What a stream leaves to its fences, where [events consult it](Driver::EVENTS_CONSULT_STREAM).
#[derive(Default)]
pub(crate) struct Origin {
    /// The stream may have been destroyed, so `has_ended` answers in place of the driver.
    is_gone: RwLock<bool>,
    has_ended: AtomicBool,
}

impl Origin {
    /// Lets go of a stream that is idle.
    pub(crate) fn leave_idle(&self) {
        self.has_ended.store(true, Ordering::Release);
        *self.is_gone.write() = true;
    }

    /// Lets go of a stream that may have work, and has it tell when that has ended.
    ///
    /// # Safety
    ///
    /// The stream is live, of this context, and not capturing.
    pub(crate) unsafe fn leave_busy<D: Driver>(self: Arc<Self>, bound: Bound<D>, stream: Handle) {
        /// # Safety
        ///
        /// `origin` is a leaked `Arc<Origin>`.
        unsafe extern "C" fn end(origin: *mut c_void) {
            // SAFETY: the caller vouched for the pointer.
            let origin = unsafe { Arc::from_raw(origin.cast::<Origin>()) };
            origin.has_ended.store(true, Ordering::Release);
        }

        let origin = Arc::into_raw(self.clone()).cast_mut().cast();
        bound.release(|driver| {
            // SAFETY: the caller vouched for the stream, which calls `end` once.
            unsafe { driver.launch_host(stream, end, origin) }?;
            *self.is_gone.write() = true;
            Ok(())
        });
    }
}

/// An event taken from its device's pool, and returned on drop.
pub(crate) struct Event<D: Driver> {
    bound: Bound<D>,
    pub(crate) handle: Handle,
    origin: Option<Arc<Origin>>,
}

// SAFETY: events may be used from any number of threads.
unsafe impl<D: Driver> Send for Event<D> {}
// SAFETY: as above.
unsafe impl<D: Driver> Sync for Event<D> {}

impl<D: Driver> Event<D> {
    pub(crate) fn take(bound: Bound<D>, origin: Option<Arc<Origin>>) -> Result<Self> {
        let pooled = bound.gpu.events.0.lock().pop();
        let handle = pooled.map_or_else(|| bound.call(D::create_event), Ok)?;
        Ok(Self {
            bound,
            handle,
            origin,
        })
    }
}

impl<D: Driver> Drop for Event<D> {
    fn drop(&mut self) {
        self.bound.gpu.events.0.lock().push(self.handle);
    }
}

// SAFETY: an event completes after the work before it, with that work's writes visible to the whole
// system. It is recorded once before it is shared, and not again until it is dropped.
unsafe impl<D: Driver> Fence for Event<D> {
    fn is_done(&self) -> Result<bool> {
        let origin = self.origin.as_ref().map(|it| (it, it.is_gone.read()));
        if let Some((origin, is_gone)) = &origin
            && **is_gone
        {
            return Ok(origin.has_ended.load(Ordering::Acquire));
        }
        // SAFETY: the event is ours until `drop`, and the lock keeps a stream that it consults.
        let outcome = self
            .bound
            .call_lazily(|driver| unsafe { driver.query(self.handle) });
        Ok(self
            .bound
            .gpu
            .explain(tolerate(NOT_READY, outcome))?
            .is_some())
    }

    fn wait(&self) -> Result<()> {
        if self.origin.is_none() {
            // SAFETY: the event is ours until `drop`.
            return self
                .bound
                .submit(|driver| unsafe { driver.synchronize(self.handle) });
        }
        // `hipEventSynchronize` would keep the event locked, against queries and streams' waits too.
        let start = Instant::now();
        while !self.is_done()? {
            match start.elapsed() {
                waited if waited < SPIN => std::thread::yield_now(),
                waited => std::thread::sleep(NAP.min(waited / 16)),
            }
        }
        Ok(())
    }
}
