//! The real lock, link and thread records, over a barrier that is a fence.

#[path = "../../../crates/usm/src/sync/biased.rs"]
mod biased;
#[path = "../../../crates/usm/src/sync/link.rs"]
mod link;
#[path = "../../../crates/usm/src/sync/thread.rs"]
mod thread;

pub(crate) use biased::Biased;
pub(crate) use link::Link;

mod barrier {
    use std::sync::atomic::{Ordering::SeqCst, fence};

    pub(super) fn is_available() -> bool {
        true
    }

    pub(super) fn on_all_threads() {
        fence(SeqCst);
    }
}

mod fork {
    pub(super) fn check() -> usm_core::Result<()> {
        Ok(())
    }
}

pub(crate) fn forever<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}
