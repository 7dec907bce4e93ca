//! The backend of `usm` for oneAPI Level Zero, which drives Intel's GPUs.
//!
//! Each driver is a platform with one context. A queue is an immediate command list, and a fence
//! is a pooled event. The handles are:
//!
//! | Of | Is a |
//! |---|---|
//! | a context | `ze_context_handle_t` |
//! | a device | `ze_device_handle_t` |
//! | a queue | `ze_command_list_handle_t` |

mod compiler;
mod device;
mod driver;
mod event;
mod info;
mod kernel;
mod memory;
mod platform;
mod queue;

use level_zero_sys::{Api, LOADER};
use usm_core::support::open_library;
use usm_core::{Backend, DeviceType, Error, Found, Result};

use crate::driver::{call, list};

const NAME: &str = "level_zero";

/// The `level_zero` backend.
#[derive(Clone, Copy, Debug, Default)]
pub struct LevelZero;

impl Backend for LevelZero {
    fn name(&self) -> &'static str {
        NAME
    }

    fn may_have(&self, device_type: DeviceType) -> bool {
        device_type != DeviceType::Cpu
    }

    fn open(&self) -> Result<Vec<Found>> {
        // SAFETY: the library of this name is Level Zero's loader.
        let api = open_library(&[LOADER], None, |path| unsafe { Api::open(path) });
        let api = api.map_err(|cause| {
            Error::Unavailable(format!(
                "{NAME}: cannot load {LOADER} ({cause}); install the Level Zero loader"
            ))
        })?;
        find_devices(Box::leak(Box::new(api))).map_err(|error| match error {
            Error::Unavailable(_) => error,
            other => Error::Unavailable(other.to_string()),
        })
    }
}

/// The devices of every driver. A broken driver is an error only if no other has a device.
fn find_devices(api: &'static Api) -> Result<Vec<Found>> {
    // SAFETY: no flags means drivers of every type.
    unsafe { call!(api, zeInit(0)) }?;
    // SAFETY: `list` passes a count, and null or room for that many handles.
    let drivers = list(std::ptr::null_mut(), |count, out| unsafe {
        call!(api, zeDriverGet(count, out))
    })?;
    let (mut found, mut failure) = (Vec::new(), None);
    for (number, driver) in (0..).zip(drivers) {
        if let Err(error) = device::find(api, driver, number, &mut found) {
            log::warn!("skipping Level Zero driver {number}: {error}");
            failure = Some(error);
        }
    }
    match failure {
        Some(error) if found.is_empty() => Err(error),
        _ => Ok(found),
    }
}
