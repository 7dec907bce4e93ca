//! Taking turns in a driver that is not thread-safe.
//!
//! NVIDIA's driver 580 crashes in `clEnqueueSVMMemcpy` when several threads enqueue on, allocate and
//! free SVM memory of one context at once. Once that driver is in use, those calls take turns.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

/// The starts of the names of the calls that take turns. None of them waits for a queue.
const CALLS: [&str; 5] = ["clEnqueue", "clSetKernel", "clSVM", "clFlush", "clRelease"];

static IS_NEEDED: AtomicBool = AtomicBool::new(false);

/// Called before such a driver's first context is made.
pub(crate) fn require() {
    IS_NEEDED.store(true, Relaxed);
}

/// The right to make this call, where one is needed.
#[inline]
pub(crate) fn turn(call: &str) -> Option<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    let takes_turns = IS_NEEDED.load(Relaxed) && CALLS.iter().any(|start| call.starts_with(start));
    takes_turns.then(|| TURN.lock())
}
