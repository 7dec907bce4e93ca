//! Prefetching without waiting for a stream.
//!
//! Despite its name, `hipMemPrefetchAsync` returns only once the stream's earlier work and the move
//! have ended. So on a busy stream, memory goes to the device at once, by way of an idle stream:
//! moving never changes the contents, and the work in between gains by it. A move to the host would
//! slow that work down, and is left to the CPU's first touch.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use usm_core::Handle;
use usm_cuda_common::{CPU, NOT_READY, Ordinal, Outcome, output};
use usm_hip_sys::hipStreamNonBlocking;

use crate::library::Runtime;

/// For each device that has needed one, a stream that is only for prefetching.
#[derive(Default)]
pub(crate) struct SideStreams(Mutex<BTreeMap<Ordinal, Handle>>);

// SAFETY: a stream may be used from any number of threads.
unsafe impl Send for SideStreams {}
// SAFETY: as above.
unsafe impl Sync for SideStreams {}

/// Each priority has its own hardware queues, so this stream takes none from the application's.
fn create(hip: &Runtime) -> Outcome<Handle> {
    const LOW: i32 = 1;
    let flags = hipStreamNonBlocking;
    // SAFETY: the call writes one pointer.
    Ok(unsafe { output(|out| call!(hip.hipStreamCreateWithPriority(out, flags, LOW))) }?.cast())
}

/// The stream on which to prefetch for `stream`, if any.
///
/// # Safety
///
/// The stream is live, its device is current, and `to` is that device or the CPU.
pub(crate) unsafe fn stream_for(
    hip: &Runtime,
    stream: Handle,
    to: Ordinal,
) -> Outcome<Option<Handle>> {
    // SAFETY: the caller vouched for the stream.
    match unsafe { call!(hip.hipStreamQuery(stream.cast())) } {
        Err(failure) if failure.code == NOT_READY => {}
        idle => return idle.map(|()| Some(stream)),
    }
    if to == CPU {
        return Ok(None);
    }
    let mut streams = hip.side_streams.0.lock();
    let side = streams.get(&to).copied().map_or_else(|| create(hip), Ok)?;
    streams.insert(to, side);
    Ok(Some(side))
}
