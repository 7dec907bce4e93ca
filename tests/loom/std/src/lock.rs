//! `parking_lot`'s mutex and condition variable.
#![expect(missing_docs, reason = "the methods are those of `parking_lot`")]

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::time::Duration;

use crate::execution::Ticket;

#[derive(Default)]
pub struct Mutex<T>(Ticket, UnsafeCell<T>);

// SAFETY: loom runs one thread at a time, and its mutex guards the value.
unsafe impl<T: Send> Sync for Mutex<T> {}

pub struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    held: Option<loom::sync::MutexGuard<'static, ()>>,
}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self(Ticket::new(), UnsafeCell::new(value))
    }

    fn raw(&self) -> &'static loom::sync::Mutex<()> {
        // SAFETY: the stock keeps the object until the next execution, when no thread of this runs.
        unsafe { &(*Rc::as_ptr(&self.0.object())).mutex }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        let held = self.raw().lock().ok();
        MutexGuard { mutex: self, held }
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        let held = Some(self.raw().try_lock().ok()?);
        Some(MutexGuard { mutex: self, held })
    }

    pub fn is_locked(&self) -> bool {
        self.try_lock().is_none()
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.mutex.1.get() }
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.mutex.1.get() }
    }
}

/// Loom's own would abort the process when it finds a deadlock.
#[derive(Default)]
pub struct Condvar(Mutex<Vec<loom::thread::Thread>>);

impl Condvar {
    /// The waiting threads, which loom need not watch.
    fn waiting<R>(&self, visit: impl FnOnce(&mut Vec<loom::thread::Thread>) -> R) -> R {
        // SAFETY: loom runs one thread at a time, and `visit` gives no other a turn.
        visit(unsafe { &mut *self.0.1.get() })
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        self.waiting(|threads| threads.push(loom::thread::current()));
        guard.held = None;
        loom::thread::park();
        *guard = guard.mutex.lock();
    }

    /// Its time is up at any moment, whether or not it was notified.
    pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, _: Duration) {
        guard.held = None;
        *guard = guard.mutex.lock();
    }

    pub fn notify_one(&self) {
        (self.waiting(Vec::pop)).inspect(loom::thread::Thread::unpark);
    }

    pub fn notify_all(&self) {
        (self.waiting(std::mem::take).iter()).for_each(loom::thread::Thread::unpark);
    }
}
