//! The user's memory, pinned.

use std::ptr::NonNull;

use usm_core::{Error, Result};

use crate::Driver;
use crate::device::Bound;
use crate::error::tolerate;

const ALREADY_REGISTERED: i32 = 712;

pub(crate) struct Registration<D: Driver> {
    bound: Bound<D>,
    address: usize,
}

impl<D: Driver> Registration<D> {
    /// # Safety
    ///
    /// As for [`usm_core::Device::register`].
    pub(crate) unsafe fn new(
        bound: Bound<D>,
        range: NonNull<[u8]>,
        read_only: bool,
    ) -> Result<Self> {
        // SAFETY: the caller vouched for the range until the drop.
        let register = |driver: &D| unsafe { driver.register(range, read_only) };
        let (name, address) = (D::NAME, range.addr().get());
        match bound.call(|driver| tolerate(ALREADY_REGISTERED, register(driver)))? {
            Some(true) => Ok(Self { bound, address }),
            Some(false) => Err(Error::Unsupported(format!(
                "{name} cannot register this memory: upload from it, or allocate a host buffer"
            ))),
            None => Err(Error::InvalidArgument(format!(
                "{name} has registered some of this memory already: if its buffer has been dropped, trim the device first"
            ))),
        }
    }
}

impl<D: Driver> Drop for Registration<D> {
    fn drop(&mut self) {
        let ptr = std::ptr::without_provenance_mut(self.address);
        // SAFETY: `new` registered it, and no work uses it any more.
        self.bound
            .release(|driver| unsafe { driver.unregister(ptr) });
    }
}
