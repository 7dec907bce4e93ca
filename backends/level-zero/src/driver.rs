//! Calling the loader: statuses as errors, and its conventions for lists and text.

use level_zero_sys::ze_result_t;
use usm_core::{Error, Result};

use crate::NAME;

/// Calls a function of an [`Api`](level_zero_sys::Api), for a `Result<()>`. With `unless` and a
/// pattern of statuses, for a `Result<bool>` that is false on those.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*), unless $($benign:ident)|*) => {
        match $api.$function.map(|function| function($($argument),*)) {
            Some(level_zero_sys::ze_result_t::ZE_RESULT_SUCCESS) => Ok(true),
            $(Some(level_zero_sys::ze_result_t::$benign) => Ok(false),)*
            status => Err($crate::driver::failure(stringify!($function), status)),
        }
    };
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::call!($api, $function($($argument),*), unless).map(drop)
    };
}
pub(crate) use call;

/// A descriptor or a set of properties of the given structure type. Other fields are zero.
macro_rules! tagged {
    ($type:ident, $stype:ident $(, $field:ident: $value:expr)* $(,)?) => {
        level_zero_sys::$type {
            stype: level_zero_sys::ze_structure_type_t::$stype,
            $($field: $value,)*
            ..Default::default()
        }
    };
}
pub(crate) use tagged;

/// The error for a call that returned `status`, or that the loader lacks.
#[cold]
pub(crate) fn failure(call: &'static str, status: Option<ze_result_t>) -> Error {
    let Some(status) = status else {
        return Error::Unavailable(format!("{NAME}: the loader has no {call}; update it"));
    };
    let advice = match status {
        ze_result_t::ZE_RESULT_ERROR_UNINITIALIZED => {
            "install the GPU's Level Zero driver, and check that this user may open /dev/dri"
        }
        ze_result_t::ZE_RESULT_ERROR_DEVICE_LOST
        | ze_result_t::ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET => {
            "the device hung or faulted: check the kernels that ran, and restart the process"
        }
        ze_result_t::ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY
        | ze_result_t::ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY => {
            "leave the driver more memory, with Device::trim or Device::set_limit"
        }
        ze_result_t::ZE_RESULT_ERROR_UNSUPPORTED_FEATURE
        | ze_result_t::ZE_RESULT_ERROR_UNSUPPORTED_VERSION => "update the driver",
        ze_result_t::ZE_RESULT_ERROR_INVALID_NATIVE_BINARY => {
            "load SPIR-V, or a binary that this driver made for this device"
        }
        _ => "run with ZE_ENABLE_VALIDATION_LAYER=1 ZE_ENABLE_PARAMETER_VALIDATION=1 to learn more",
    };
    let name = status.name().unwrap_or("an unknown status");
    Error::driver(NAME, call, status.0.into(), name, advice)
}

/// Logs the failure of a call that nobody can act on, such as one in a destructor.
pub(crate) fn warn(result: Result<()>) {
    if let Err(error) = result {
        log::warn!("{error}");
    }
}

/// Asks `get` for a count, and then to fill that many copies of `blank`.
pub(crate) fn list<T: Clone>(
    blank: T,
    get: impl Fn(&mut u32, *mut T) -> Result<()>,
) -> Result<Vec<T>> {
    let mut count = 0;
    get(&mut count, std::ptr::null_mut())?;
    let mut items = vec![blank; count as usize];
    if count > 0 {
        get(&mut count, items.as_mut_ptr())?;
    }
    items.truncate(count as usize);
    Ok(items)
}

/// A driver's handle that threads may pass around. Each holder keeps the API's rules on which
/// calls may run at once.
pub(crate) struct Raw<T>(pub(crate) *mut T);

// SAFETY: no handle of Level Zero is tied to a thread, and only unsafe calls use one.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<T> {}
