//! Pooled signals.

use std::sync::Arc;
use std::time::Duration;

use hsa_sys::{hsa_signal_condition_t, hsa_signal_t, hsa_status_t, hsa_wait_state_t};
use parking_lot::Mutex;
use usm_core::Result;

use crate::runtime::{Runtime, call, function};

/// The longest that [`Signal::pause`] takes. A failed queue never ends its signals, so those who
/// wait have to look up now and then.
const PAUSE: Duration = Duration::from_millis(200);

/// A signal that is 1 until something ends, and 0 from then on.
///
/// It goes back to the pool when it is dropped at 0. So whoever tells the runtime or a GPU to wait
/// for one keeps it until the waiting work has ended. None is ever destroyed: the runtime still
/// touches a signal just after it has stored 0.
pub(crate) struct Signal {
    runtime: &'static Runtime,
    pub(crate) raw: hsa_signal_t,
    /// Held while asleep. Over older kernels the runtime makes every waiter but the first spin.
    sleeper: Mutex<()>,
}

impl Signal {
    pub(crate) fn new(runtime: &'static Runtime) -> Result<Arc<Self>> {
        let idle = runtime.idle_signals.lock().pop();
        let mut raw = idle.unwrap_or_default();
        // SAFETY: nothing refers to an idle signal. No list of consumers means any agent.
        unsafe {
            match idle {
                Some(_) => function!(runtime.hsa_signal_silent_store_screlease)?(raw, 1),
                None => call!(runtime.hsa_signal_create(1, 0, std::ptr::null(), &raw mut raw))?,
            }
        }
        Ok(Arc::new(Self {
            runtime,
            raw,
            sleeper: Mutex::new(()),
        }))
    }

    /// Whether it has ended. If so, the writes before the end are visible.
    pub(crate) fn has_ended(&self) -> Result<bool> {
        let runtime = self.runtime;
        // SAFETY: signals are never destroyed.
        match unsafe { function!(runtime.hsa_signal_load_scacquire)?(self.raw) } {
            // This is how a copy reports that it failed.
            ..0 => runtime
                .check("hsa_amd_memory_async_copy", hsa_status_t::HSA_STATUS_ERROR)
                .map(|()| false),
            value => Ok(value == 0),
        }
    }

    /// Ends a signal that no work will end.
    pub(crate) fn end(&self) -> Result<()> {
        let runtime = self.runtime;
        // SAFETY: signals are never destroyed.
        unsafe { function!(runtime.hsa_signal_store_screlease)?(self.raw, 0) };
        Ok(())
    }

    /// Blocks until it has ended, or for a while.
    pub(crate) fn pause(&self) -> Result<()> {
        let Some(_asleep) = self.sleeper.try_lock_for(PAUSE) else {
            return Ok(());
        };
        let runtime = self.runtime;
        let ticks = (runtime.ticks_per_second as f64 * PAUSE.as_secs_f64()) as u64;
        let below = hsa_signal_condition_t::HSA_SIGNAL_CONDITION_LT;
        let sleep = hsa_wait_state_t::HSA_WAIT_STATE_BLOCKED;
        // SAFETY: signals are never destroyed.
        unsafe { function!(runtime.hsa_signal_wait_scacquire)?(self.raw, below, 1, ticks, sleep) };
        Ok(())
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        if self.has_ended() == Ok(true) {
            self.runtime.idle_signals.lock().push(self.raw);
        }
    }
}
