//! A mutex that costs its regular user no atomic instruction.
//!
//! A thread that takes the lock many times in a row becomes its owner. The owner enters by
//! announcing itself with a plain store and then checking that it is still the owner. Any other
//! thread takes the inner mutex, clears the owner, has every thread pass a fence, and waits for
//! the announcement to be withdrawn. The fence is what makes one of the two see the other's store.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::thread::{self, Thread};
use super::{Link, barrier};

/// Enough turns in a row to pay for the microseconds that taking ownership away costs.
const TURNS_TO_OWN: u32 = 256;

pub(crate) struct Biased<T> {
    /// Set only by that thread itself, and changed only under `streak`.
    owner: Link<Thread>,
    /// The last thread to take the inner mutex. Changed only under `streak`.
    last: Link<Thread>,
    /// The inner mutex, holding how many turns in a row `last` has had.
    streak: Mutex<u32>,
    may_be_owned: bool,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives one thread at a time access to the value.
unsafe impl<T: Send> Sync for Biased<T> {}

impl<T> Biased<T> {
    pub(crate) fn new(value: T, may_be_owned: bool) -> Self {
        Self {
            owner: Link::none(),
            last: Link::none(),
            streak: Mutex::new(0),
            may_be_owned,
            value: value.into(),
        }
    }

    fn id(&self) -> *mut () {
        ptr::from_ref(self).cast_mut().cast()
    }

    /// Takes the lock if this thread owns it and holds no other lock as an owner.
    #[inline(always)]
    pub(crate) fn lock_as_owner(&self) -> Option<Guard<'_, T>> {
        let me = thread::current()?;
        if !me.inside.load(Relaxed).is_null() {
            return None;
        }
        me.inside.store(self.id(), Release);
        // Pairs with the barrier in `disown`.
        compiler_fence(SeqCst);
        if !self.owner.is(me) {
            me.inside.store(ptr::null_mut(), Release);
            return None;
        }
        Some(Guard {
            lock: self,
            hold: Hold::Owner(me),
            _not_send: PhantomData,
        })
    }

    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.lock_timed().0
    }

    /// Takes the lock, and tells how long another thread was in the way, if one was.
    pub(crate) fn lock_timed(&self) -> (Guard<'_, T>, Option<Duration>) {
        if let Some(guard) = self.lock_as_owner() {
            return (guard, None);
        }
        let me = thread::enrol();
        let mut since = None;
        let mut streak = self.streak.try_lock().unwrap_or_else(|| {
            since = Some(Instant::now());
            self.streak.lock()
        });
        if let Some(owner) = self.owner.get() {
            since.get_or_insert_with(Instant::now);
            self.disown(owner);
        }
        *streak = if me.is_some_and(|me| self.last.is(me)) {
            streak.saturating_add(1)
        } else {
            0
        };
        self.last.set(me);
        let earned = *streak >= TURNS_TO_OWN && self.may_be_owned && barrier::is_available();
        let hold = match me.filter(|me| earned && me.inside.load(Relaxed).is_null()) {
            Some(me) => {
                // Unlocking the inner mutex publishes both stores to whoever comes to disown us.
                me.inside.store(self.id(), Release);
                self.owner.set(Some(me));
                Hold::Owner(me)
            }
            None => Hold::Mutex { _guard: streak },
        };
        (
            Guard {
                lock: self,
                hold,
                _not_send: PhantomData,
            },
            since.map(|since| since.elapsed()),
        )
    }

    #[cold]
    fn disown(&self, owner: &Thread) {
        self.owner.set(None);
        barrier::on_all_threads();
        while owner.inside.load(Acquire) == self.id() {
            std::thread::yield_now();
        }
    }

    /// Whether another thread seems to be taking the lock all the time. It watches for a moment,
    /// and disturbs no owner.
    pub(crate) fn is_in_demand(&self) -> bool {
        if thread::current().is_some_and(|me| self.last.is(me)) {
            return false;
        }
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(5) {
            if self.streak.is_locked()
                || self
                    .owner
                    .get()
                    .is_some_and(|owner| owner.inside.load(Relaxed) == self.id())
            {
                return true;
            }
        }
        false
    }
}

enum Hold<'a> {
    Owner(&'static Thread),
    Mutex { _guard: MutexGuard<'a, u32> },
}

pub(crate) struct Guard<'a, T> {
    lock: &'a Biased<T>,
    hold: Hold<'a>,
    _not_send: PhantomData<*mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Hold::Owner(me) = self.hold {
            me.inside.store(ptr::null_mut(), Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn a_visitor_never_meets_the_owner() {
        crate::sync::init().unwrap();
        let lock = Biased::new((0u64, 0u64), true);
        let bump = |mut pair: Guard<'_, (u64, u64)>| {
            assert_eq!(pair.0, pair.1);
            pair.0 += 1;
            std::hint::black_box(&mut *pair).1 += 1;
        };
        let stop = AtomicBool::new(false);
        let deadline = Instant::now() + Duration::from_secs(60);
        let (turns, visits) = std::thread::scope(|scope| {
            let owner = scope.spawn(|| {
                (0..)
                    .take_while(|_| !stop.load(Relaxed))
                    .map(|_| bump(lock.lock()))
                    .count()
            });
            let mut visits = 0;
            while visits < 200 && Instant::now() < deadline {
                if lock.owner.get().is_some() {
                    bump(lock.lock());
                    visits += 1;
                }
                std::thread::yield_now();
            }
            stop.store(true, Relaxed);
            (owner.join().unwrap(), visits)
        });
        assert_eq!(visits, 200, "the lock seldom had an owner");
        assert_eq!(lock.lock().1, (turns + visits) as u64);
    }
}
