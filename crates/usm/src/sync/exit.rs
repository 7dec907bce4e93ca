//! Keeping our own threads out of a driver while its exit handlers tear it down.

use parking_lot::{RwLock, RwLockReadGuard};

/// Locked for writing, for good, when the process starts to exit.
static RUNNING: RwLock<()> = RwLock::new(());

/// Holds the process's exit back for one driver call that does not block. Once the exit has begun
/// it never returns, so it is only for threads that nobody joins.
pub(crate) fn postpone() -> RwLockReadGuard<'static, ()> {
    RUNNING.read()
}

/// Call it after a device's first use. Exit handlers run last to first, so ours is then ahead of
/// that driver's.
pub(crate) fn watch() {
    #[cfg(unix)]
    {
        extern "C" fn at_exit() {
            if super::fork::check().is_ok() && !RUNNING.is_locked_exclusive() {
                std::mem::forget(RUNNING.write());
            }
        }
        // SAFETY: the handler neither unwinds nor exits.
        unsafe { libc::atexit(at_exit) };
    }
}
