//! `std` and `parking_lot`, with loom behind their atomics, locks and threads.
//!
//! Loom's own types are large and cannot be made in a constant. Each one here is a word that takes
//! a loom object from the execution's stock when it is first used, so an atomic always starts at 0.

mod atomic;
mod execution;
mod lock;

pub use std::*;

pub use self::execution::{Weakening, check};
pub use self::lock::{Condvar, Mutex, MutexGuard};
pub use loom::cell as watched;

/// The prelude, with our `thread_local!`.
pub mod prelude {
    /// For this edition.
    pub mod rust_2024 {
        pub use std::prelude::rust_2024::*;

        pub use crate::thread_local;
    }
}

/// Atomics are loom's, except those under 64 bits, which nothing checked here races on.
pub mod sync {
    pub use std::sync::*;

    /// A compiler fence is a real one here, as `membarrier` makes it at the moment that matters.
    pub mod atomic {
        pub use std::sync::atomic::*;

        pub use loom::sync::atomic::{fence, fence as compiler_fence};

        pub use crate::atomic::{AtomicBool, AtomicPtr, AtomicU64};
    }
}

/// Time, of which any amount may have passed.
pub mod time {
    pub use std::time::Duration;

    /// A moment long ago.
    pub struct Instant;

    impl Instant {
        /// The moment.
        pub fn now() -> Self {
            Self
        }

        /// More than anything polls for.
        pub fn elapsed(&self) -> Duration {
            Duration::MAX
        }
    }
}

/// Loom's threads.
pub mod thread {
    pub use loom::thread::{Builder, JoinHandle, yield_now};

    pub use crate::execution::{Local, spawn};
}

/// Declares [`thread::Local`]s.
#[macro_export]
macro_rules! thread_local {
    ($($(#[$meta:meta])* static $name:ident: $type:ty = $new:expr;)+) => {
        $($(#[$meta])* static $name: $crate::thread::Local<$type> = $crate::thread::Local(|| $new);)+
    };
}
