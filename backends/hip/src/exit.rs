//! Letting streams drain before HIP tears itself down at exit.
//!
//! HIP waits for its streams then. But version 6.3 first destroys a static that its completion
//! handler needs, so a host function that is still waiting hangs or crashes the process.

use std::ffi::c_void;
use std::sync::OnceLock;

use parking_lot::Mutex;
use usm_cuda_common::{Context, Driver, Outcome};
use usm_hip_sys::Api;

use crate::library::Runtime;

/// The runtime, and the process that opened it.
static OPENED: OnceLock<(Api, u32)> = OnceLock::new();
static USED: Mutex<Vec<Context>> = Mutex::new(Vec::new());

/// Has the exit wait for this device's streams.
pub(crate) fn watch(hip: &Runtime, context: Context) -> Outcome {
    let mut used = USED.lock();
    if used.is_empty() {
        // Exit handlers run last to first, and that static registers its own on first use.
        hip.bind(context, || run_a_host_function(hip))?;
        OPENED.get_or_init(|| (hip.api, std::process::id()));
        // SAFETY: the handler neither unwinds nor exits.
        unsafe { libc::atexit(drain) };
    }
    used.push(context);
    Ok(())
}

fn run_a_host_function(hip: &Runtime) -> Outcome {
    extern "C" fn nothing(_: *mut c_void) {}
    let stream = hip.create_stream()?;
    // SAFETY: the stream is ours. Destroying it waits for the function.
    unsafe {
        let launched = hip.launch_host(stream, nothing, std::ptr::null_mut());
        launched.and(hip.destroy_stream(stream))
    }
}

extern "C" fn drain() {
    // A forked child has none of the runtime's threads.
    let Some(&(api, _)) = OPENED.get().filter(|(_, id)| *id == std::process::id()) else {
        return;
    };
    let hip = Runtime {
        api,
        ..Runtime::default()
    };
    for &context in USED.lock().iter() {
        // SAFETY: the call has no preconditions. Nobody is left to tell of a failure.
        _ = hip.bind(context, || unsafe { call!(hip.hipDeviceSynchronize()) });
    }
}
