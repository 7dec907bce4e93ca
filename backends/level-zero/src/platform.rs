//! What the devices of one driver share.

use std::ptr::null_mut;

use level_zero_sys::*;
use parking_lot::Mutex;
use usm_core::Result;
use usm_core::support::text;

use crate::driver::{Raw, call, list, tagged};
use crate::event::Events;

/// One driver. It lives until the process ends, as its context does.
pub(crate) struct Platform {
    pub(crate) api: &'static Api,
    /// The position among the loader's drivers.
    pub(crate) number: u32,
    /// The version of the API, with the major number in the upper half.
    pub(crate) api_version: u32,
    pub(crate) driver_version: u32,
    pub(crate) extensions: Vec<String>,
    /// Those that lists signal.
    pub(crate) events: Events,
    /// Those that the host signals. Once an in-order list has signalled an event, Intel's driver
    /// ties it to a counter for good: the host cannot signal it, and no list waits for that.
    pub(crate) gates: Events,
    driver: Raw<_ze_driver_handle_t>,
    /// Null until it is first needed.
    context: Mutex<Raw<_ze_context_handle_t>>,
}

impl Platform {
    /// Describes `driver`, which came from `zeDriverGet`.
    pub(crate) fn new(api: &'static Api, driver: ze_driver_handle_t, number: u32) -> Result<Self> {
        let mut version = ze_api_version_t(0);
        let mut properties = tagged!(ze_driver_properties_t, ZE_STRUCTURE_TYPE_DRIVER_PROPERTIES);
        // SAFETY: the driver is live, and each call gets room for what it writes.
        let extensions = unsafe {
            call!(api, zeDriverGetApiVersion(driver, &mut version))?;
            call!(api, zeDriverGetProperties(driver, &mut properties))?;
            list(Default::default(), |count, out| {
                call!(api, zeDriverGetExtensionProperties(driver, count, out))
            })?
        };
        Ok(Self {
            api,
            number,
            api_version: version.0,
            driver_version: properties.driverVersion,
            extensions: extensions.iter().map(|it| text(&it.name)).collect(),
            events: Events::default(),
            gates: Events::default(),
            driver: Raw(driver),
            context: Mutex::new(Raw(null_mut())),
        })
    }

    /// The context, which spans all of the driver's devices.
    pub(crate) fn context(&self) -> Result<ze_context_handle_t> {
        let mut context = self.context.lock();
        if context.0.is_null() {
            let desc = tagged!(ze_context_desc_t, ZE_STRUCTURE_TYPE_CONTEXT_DESC);
            let mut made = null_mut();
            // SAFETY: the driver is live.
            unsafe { call!(self.api, zeContextCreate(self.driver.0, &desc, &mut made)) }?;
            context.0 = made;
        }
        Ok(context.0)
    }
}
