//! Atomics. Loom takes `SeqCst` on them for `AcqRel`, so such an operation gets a fence as well.
#![expect(missing_docs, reason = "the methods are those of `std`")]

use std::marker::PhantomData;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::atomic::Ordering;

use crate::execution::{Ticket, weakened};

#[derive(Default)]
pub struct AtomicU64(Ticket);

impl AtomicU64 {
    #[track_caller]
    fn run<R>(
        &self,
        name: &str,
        ordering: Ordering,
        operation: impl FnOnce(&loom::sync::atomic::AtomicU64, Ordering) -> R,
    ) -> R {
        let ordering = weakened(name, ordering);
        let result = operation(&self.0.object().atomic, ordering);
        if ordering == Ordering::SeqCst && name != "load" {
            loom::sync::atomic::fence(ordering);
        }
        result
    }

    #[track_caller]
    pub fn load(&self, ordering: Ordering) -> u64 {
        self.run("load", ordering, |atomic, ordering| atomic.load(ordering))
    }

    #[track_caller]
    pub fn store(&self, value: u64, ordering: Ordering) {
        self.run("store", ordering, |it, ordering| it.store(value, ordering));
    }

    #[track_caller]
    pub fn fetch_add(&self, value: u64, ordering: Ordering) -> u64 {
        self.run("fetch_add", ordering, |it, how| it.fetch_add(value, how))
    }
}

#[derive(Default)]
pub struct AtomicBool(AtomicU64);

impl AtomicBool {
    #[track_caller]
    pub fn load(&self, ordering: Ordering) -> bool {
        self.0.load(ordering) != 0
    }

    #[track_caller]
    pub fn store(&self, value: bool, ordering: Ordering) {
        self.0.store(value.into(), ordering);
    }
}

pub struct AtomicPtr<T>(AtomicU64, PhantomData<fn(T) -> T>);

impl<T> Default for AtomicPtr<T> {
    fn default() -> Self {
        Self::new(std::ptr::null_mut())
    }
}

fn number<T>(ptr: *mut T) -> u64 {
    ptr.expose_provenance() as u64
}

impl<T> AtomicPtr<T> {
    pub const fn new(ptr: *mut T) -> Self {
        assert!(ptr.is_null());
        Self(AtomicU64(Ticket::new()), PhantomData)
    }

    #[track_caller]
    pub fn load(&self, ordering: Ordering) -> *mut T {
        pointer(self.0.load(ordering) as usize)
    }

    #[track_caller]
    pub fn store(&self, ptr: *mut T, ordering: Ordering) {
        self.0.store(number(ptr), ordering);
    }

    #[track_caller]
    pub fn swap(&self, ptr: *mut T, ordering: Ordering) -> *mut T {
        pointer((self.0).run("swap", ordering, |it, how| it.swap(number(ptr), how)) as usize)
    }

    #[track_caller]
    pub fn compare_exchange(
        &self,
        old: *mut T,
        new: *mut T,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        self.0.run("compare_exchange", success, |atomic, success| {
            atomic.compare_exchange(number(old), number(new), success, failure)
        })
    }
}
