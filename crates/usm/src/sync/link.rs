//! An atomic `Option<&'static T>`.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

/// Holds null or a `&'static T`. Stores release and loads acquire.
pub(crate) struct Link<T>(AtomicPtr<T>);

fn pointer<T>(value: Option<&'static T>) -> *mut T {
    value.map_or(ptr::null_mut(), |value| ptr::from_ref(value).cast_mut())
}

impl<T: Sync> Link<T> {
    pub(crate) const fn none() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&'static T> {
        // SAFETY: only `pointer` makes the values stored.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// Whether it holds exactly this value.
    #[inline]
    pub(crate) fn is(&self, value: &T) -> bool {
        ptr::eq(self.0.load(Acquire), value)
    }

    #[inline]
    pub(crate) fn set(&self, value: Option<&'static T>) {
        self.0.store(pointer(value), Release);
    }

    pub(crate) fn take(&self) -> Option<&'static T> {
        // SAFETY: only `pointer` makes the values stored.
        unsafe { self.0.swap(ptr::null_mut(), AcqRel).as_ref() }
    }

    /// Stores `new` if it holds `old`, and tells whether it did.
    pub(crate) fn replace(&self, old: Option<&'static T>, new: &'static T) -> bool {
        self.0
            .compare_exchange(pointer(old), pointer(Some(new)), AcqRel, Acquire)
            .is_ok()
    }
}

impl<T: Sync> Default for Link<T> {
    fn default() -> Self {
        Self::none()
    }
}
