//! Pooled events, which are the fences.
//!
//! An event may be reset only when no list will signal it or wait on it any more. So a dropped
//! [`Event`] is retired, and reused only once it has been signalled. And a list that waits on an
//! event signals a second one as it passes, which owns a reference to the first.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use level_zero_sys::*;
use parking_lot::Mutex;
use usm_core::{Fence, Result};

use crate::driver::{Raw, call, tagged, warn};
use crate::platform::Platform;

/// Events in each of the driver's pools.
const POOL_SIZE: u32 = 64;

/// A driver's pool, destroyed after the last of its events.
struct Pool {
    api: &'static Api,
    handle: Raw<_ze_event_pool_handle_t>,
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: every slot held the pool, so all its events are destroyed.
        warn(unsafe { call!(self.api, zeEventPoolDestroy(self.handle.0)) });
    }
}

/// A driver's event. It is dropped only while no list refers to it.
struct Slot {
    handle: Raw<_ze_event_handle_t>,
    pool: Arc<Pool>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the event.
        warn(unsafe { call!(self.pool.api, zeEventDestroy(self.handle.0)) });
    }
}

/// Numbers events that are signalled in order, so that one seen done settles all before it.
#[derive(Default)]
pub(crate) struct Timeline {
    issued: u64,
    /// The last event known to be done.
    reached: Arc<AtomicU64>,
}

impl Timeline {
    /// Declares every event done.
    ///
    /// # Safety
    ///
    /// The work that signals them has ended.
    pub(crate) unsafe fn finish(&self) {
        self.reached.fetch_max(self.issued, Ordering::Release);
    }
}

/// One use of a slot, from its reset to its signal.
struct Signal {
    slot: Slot,
    number: u64,
    reached: Arc<AtomicU64>,
    /// What the command that signals this waits on.
    awaited: Option<Arc<dyn Fence>>,
}

impl Signal {
    /// Whether the event is known to be done, or else what `ask` says.
    fn is_done_by(
        &self,
        ask: impl FnOnce(&Api, ze_event_handle_t) -> Result<bool>,
    ) -> Result<bool> {
        if self.reached.load(Ordering::Acquire) >= self.number {
            return Ok(true);
        }
        let done = ask(self.slot.pool.api, self.slot.handle.0)?;
        if done {
            self.reached.fetch_max(self.number, Ordering::Release);
        }
        Ok(done)
    }

    fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is live and visible to the host.
        self.is_done_by(|api, event| unsafe {
            call!(api, zeEventQueryStatus(event), unless ZE_RESULT_NOT_READY)
        })
    }
}

/// The events of one platform that nobody holds.
#[derive(Default)]
pub(crate) struct Events {
    /// Reset, and ready for use.
    free: Mutex<Vec<Slot>>,
    /// Dropped, and perhaps not yet signalled.
    retired: Mutex<Vec<Signal>>,
    /// Held while retired events are out of their list, so that a trim misses none.
    sweeping: Mutex<()>,
}

impl Events {
    /// Frees the retired events that are done, and tells how many are left.
    fn sweep(&self) -> usize {
        let _sweeping = self.sweeping.lock();
        let mut left = Vec::new();
        // Freeing an event can retire the one that it awaited, which the next round frees.
        loop {
            let round = std::mem::take(&mut *self.retired.lock());
            let mut awaited_any = false;
            for signal in round {
                if signal.is_done() != Ok(true) {
                    left.push(signal);
                    continue;
                }
                awaited_any |= signal.awaited.is_some();
                let slot = signal.slot;
                // SAFETY: the event is done, and a list that waits on it would keep it from retiring.
                match unsafe { call!(slot.pool.api, zeEventHostReset(slot.handle.0)) } {
                    Ok(()) => self.free.lock().push(slot),
                    failure => warn(failure),
                }
            }
            if !awaited_any {
                let count = left.len();
                self.retired.lock().append(&mut left);
                return count;
            }
        }
    }

    /// Adds a pool's worth of free events.
    fn grow(&self, platform: &Platform) -> Result<()> {
        let (api, context) = (platform.api, platform.context()?);
        let desc = tagged!(
            ze_event_pool_desc_t,
            ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
            flags: ze_event_pool_flag_t::ZE_EVENT_POOL_FLAG_HOST_VISIBLE.0,
            count: POOL_SIZE,
        );
        let mut handle = null_mut();
        // SAFETY: the context is live. Naming no device makes the pool visible to all.
        unsafe {
            call!(
                api,
                zeEventPoolCreate(context, &desc, 0, null_mut(), &mut handle)
            )
        }?;
        let pool = Arc::new(Pool {
            api,
            handle: Raw(handle),
        });
        // The widest scope: it makes writes visible to peers as well.
        let scope = ze_event_scope_flag_t::ZE_EVENT_SCOPE_FLAG_HOST.0;
        for index in 0..POOL_SIZE {
            let desc = tagged!(
                ze_event_desc_t,
                ZE_STRUCTURE_TYPE_EVENT_DESC,
                index: index,
                signal: scope,
                wait: scope,
            );
            let mut event = null_mut();
            // SAFETY: the index is unused, and only this thread creates events in the pool.
            unsafe { call!(api, zeEventCreate(handle, &desc, &mut event)) }?;
            let slot = Slot {
                handle: Raw(event),
                pool: pool.clone(),
            };
            self.free.lock().push(slot);
        }
        Ok(())
    }

    fn take(&self, platform: &Platform) -> Result<Slot> {
        loop {
            if let Some(slot) = self.free.lock().pop() {
                return Ok(slot);
            }
            // A reserve in proportion to the events still pending keeps sweeps rare.
            let pending = self.sweep();
            while self.free.lock().len() <= pending / 2 {
                self.grow(platform)?;
            }
        }
    }

    /// Destroys every event that is not held or pending, and the pools that this empties.
    pub(crate) fn trim(&self) {
        self.sweep();
        let free = std::mem::take(&mut *self.free.lock());
        drop(free);
    }
}

/// An event that is signalled once, by a list or by the host.
pub(crate) struct Event {
    signal: ManuallyDrop<Signal>,
    home: &'static Events,
}

impl Event {
    /// The next event on `timeline`, from one of the platform's stocks. It keeps `awaited` from
    /// being reused until it is done.
    pub(crate) fn new(
        platform: &Platform,
        home: &'static Events,
        timeline: &mut Timeline,
        awaited: Option<Arc<dyn Fence>>,
    ) -> Result<Self> {
        let slot = home.take(platform)?;
        timeline.issued += 1;
        let signal = Signal {
            slot,
            number: timeline.issued,
            reached: timeline.reached.clone(),
            awaited,
        };
        Ok(Self {
            signal: ManuallyDrop::new(signal),
            home,
        })
    }

    pub(crate) fn handle(&self) -> ze_event_handle_t {
        self.signal.slot.handle.0
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let signal = unsafe { ManuallyDrop::take(&mut self.signal) };
        self.home.retired.lock().push(signal);
    }
}

// SAFETY: a recorded event is signalled by a barrier behind all earlier work, with the host's scope.
unsafe impl Fence for Event {
    fn is_done(&self) -> Result<bool> {
        self.signal.is_done()
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the event is live and visible to the host.
        let block = |api: &Api, event| unsafe {
            call!(api, zeEventHostSynchronize(event, u64::MAX), unless ZE_RESULT_NOT_READY)
        };
        while !self.signal.is_done_by(block)? {}
        Ok(())
    }
}

/// Signals an event from the host when dropped.
pub(crate) struct HostSignal(pub(crate) Arc<Event>);

impl HostSignal {
    pub(crate) fn new(platform: &'static Platform) -> Result<Self> {
        let event = Event::new(platform, &platform.gates, &mut Timeline::default(), None)?;
        Ok(Self(Arc::new(event)))
    }
}

impl Drop for HostSignal {
    fn drop(&mut self) {
        let api = self.0.signal.slot.pool.api;
        // SAFETY: the event is live and visible to the host.
        warn(unsafe { call!(api, zeEventHostSignal(self.0.handle())) });
    }
}
