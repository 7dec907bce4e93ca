//! Pooled events as fences.

use parking_lot::Mutex;
use usm_core::{Fence, Handle, Result};

use crate::Driver;
use crate::device::Bound;
use crate::error::{NOT_READY, tolerate};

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

/// An event taken from its device's pool, and returned on drop.
pub(crate) struct Event<D: Driver> {
    bound: Bound<D>,
    pub(crate) handle: Handle,
}

// SAFETY: events may be used from any number of threads.
unsafe impl<D: Driver> Send for Event<D> {}
// SAFETY: as above.
unsafe impl<D: Driver> Sync for Event<D> {}

impl<D: Driver> Event<D> {
    pub(crate) fn take(bound: Bound<D>) -> Result<Self> {
        let pooled = bound.gpu.events.0.lock().pop();
        let handle = pooled.map_or_else(|| bound.call(D::create_event), Ok)?;
        Ok(Self { bound, handle })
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
        // SAFETY: the event is ours until `drop`.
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
        // SAFETY: the event is ours until `drop`.
        self.bound
            .submit(|driver| unsafe { driver.synchronize(self.handle) })
    }
}
