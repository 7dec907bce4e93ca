//! A record for each thread that allocates. An ended thread's record goes to the next new one.

use std::cell::Cell;
use std::sync::atomic::AtomicPtr;

use parking_lot::Mutex;

/// Threads are spread over this many lanes.
pub(crate) const LANES: usize = 64;

#[repr(align(128))]
pub(crate) struct Thread {
    /// The biased lock that the thread holds or is trying, else null. Only it writes this.
    pub(super) inside: AtomicPtr<()>,
    number: usize,
}

impl Thread {
    #[inline]
    pub(crate) fn lane(&self) -> usize {
        self.number % LANES
    }
}

/// How many records there are, and those that no thread has.
static RECORDS: Mutex<(usize, Vec<&'static Thread>)> = Mutex::new((0, Vec::new()));

struct Lease(&'static Thread);

impl Lease {
    fn new() -> Self {
        let (count, spare) = &mut *RECORDS.lock();
        Self(spare.pop().unwrap_or_else(|| {
            *count += 1;
            super::forever(Thread {
                inside: AtomicPtr::default(),
                number: *count - 1,
            })
        }))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        disown();
        if super::fork::check().is_ok() {
            RECORDS.lock().1.push(self.0);
        }
    }
}

thread_local! {
    /// A copy of `LEASE` that has no destructor, and so costs one load.
    static CURRENT: Cell<Option<&'static Thread>> = const { Cell::new(None) };
    static LEASE: Lease = Lease::new();
}

/// This thread's record, if it has been enrolled and is not ending.
#[inline]
pub(crate) fn current() -> Option<&'static Thread> {
    CURRENT.get()
}

/// This thread's record, made if need be. `None` while the thread ends or captures.
pub(crate) fn enrol() -> Option<&'static Thread> {
    if current().is_none() && !crate::order::capture::is_under_way() {
        CURRENT.set(LEASE.try_with(|lease| lease.0).ok());
    }
    current()
}

/// Keeps this thread off the pool's fast paths until it is enrolled again.
pub(crate) fn disown() {
    CURRENT.set(None);
}
