//! Refusing use in a forked child, where drivers are broken and locks may be held for good.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{Error, Result};

static IS_CHILD: AtomicBool = AtomicBool::new(false);

#[inline]
pub(crate) fn check() -> Result<()> {
    if IS_CHILD.load(Relaxed) {
        Err(Error::Forked)
    } else {
        Ok(())
    }
}

pub(super) fn watch() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            IS_CHILD.store(true, Relaxed);
            // The child's one thread loses its fast paths, so they need no check of their own.
            super::thread::disown();
        }
        // SAFETY: the handler only stores to a static and to a thread-local with no destructor.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
}
