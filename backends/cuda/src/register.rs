//! Registering host memory.

use std::ffi::{c_int, c_uint};
use std::ptr::NonNull;

use libloading::Library;
use usm_cuda_common::{Outcome, check, tolerate};

use crate::library::function;

const PORTABLE_AND_MAPPED: c_uint = 1 | 2;
const READ_ONLY: c_uint = 8;
const NOT_SUPPORTED: c_int = 801;

pub(crate) struct Calls {
    register: unsafe extern "C" fn(*mut u8, usize, c_uint) -> c_int,
    unregister: unsafe extern "C" fn(*mut u8) -> c_int,
    device_pointer: unsafe extern "C" fn(*mut usize, *mut u8, c_uint) -> c_int,
}

impl Calls {
    pub(crate) fn load(library: &Library) -> Option<Self> {
        // SAFETY: these are the signatures in `cuda.h`.
        unsafe {
            Some(Self {
                register: function(library, "cuMemHostRegister_v2")?,
                unregister: function(library, "cuMemHostUnregister")?,
                device_pointer: function(library, "cuMemHostGetDevicePointer_v2")?,
            })
        }
    }

    /// # Safety
    ///
    /// As for [`usm_cuda_common::Driver::register`].
    pub(crate) unsafe fn register(&self, range: NonNull<[u8]>, read_only: bool) -> Outcome<bool> {
        let ptr = range.cast().as_ptr();
        // SAFETY: the caller vouched for the range.
        let code =
            |flags| unsafe { (self.register)(ptr, range.len(), PORTABLE_AND_MAPPED | flags) };
        let code = match code(if read_only { READ_ONLY } else { 0 }) {
            // Memory whose pages happen to be writable needs no such flag.
            NOT_SUPPORTED if read_only && code(0) == 0 => 0,
            code => code,
        };
        if tolerate(NOT_SUPPORTED, check("cuMemHostRegister_v2", code))?.is_none() {
            return Ok(false);
        }
        let mut seen_at = 0;
        // SAFETY: the range is registered and unused, and the first call writes one address.
        unsafe {
            if (self.device_pointer)(&mut seen_at, ptr, 0) == 0 && seen_at == ptr.addr() {
                return Ok(true);
            }
            self.unregister(ptr).map(|()| false)
        }
    }

    /// # Safety
    ///
    /// As for [`usm_cuda_common::Driver::unregister`].
    pub(crate) unsafe fn unregister(&self, ptr: *mut u8) -> Outcome {
        // SAFETY: the caller gives the registration up.
        check("cuMemHostUnregister", unsafe { (self.unregister)(ptr) })
    }
}
