//! A memory barrier that one thread runs on behalf of all, so that the others need none.

use std::sync::atomic::{AtomicBool, Ordering};

static AVAILABLE: AtomicBool = AtomicBool::new(false);

#[cfg(target_os = "linux")]
fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes integers and touches no memory of ours.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Makes the barrier available soon, where the system has one.
pub(super) fn init() {
    // Registering takes milliseconds in a process that has threads, so nobody waits for it.
    #[cfg(target_os = "linux")]
    let _detached = std::thread::Builder::new()
        .name("usm-init".into())
        .spawn(|| {
            let works = membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
                && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
            AVAILABLE.store(works, Ordering::Release);
        });
}

pub(super) fn is_available() -> bool {
    AVAILABLE.load(Ordering::Acquire)
}

/// Has every thread of the process pass a full fence. Called only once [`is_available`].
pub(super) fn on_all_threads() {
    #[cfg(target_os = "linux")]
    if membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        return;
    }
    log::error!("the membarrier system call was forbidden after usm began to rely on it");
    std::process::abort();
}
