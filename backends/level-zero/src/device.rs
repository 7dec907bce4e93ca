//! Finding devices, and what they make.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use level_zero_sys::*;
use usm_core::{
    Allocation, Device, DeviceInfo, Error, Found, Handle, Module, Queue, Request, Result,
};

use crate::driver::{Raw, call, list, tagged};
use crate::info;
use crate::kernel::ZeModule;
use crate::memory::Memory;
use crate::platform::Platform;
use crate::queue::List;

pub(crate) struct ZeDevice {
    pub(crate) platform: &'static Platform,
    pub(crate) handle: Raw<_ze_device_handle_t>,
    pub(crate) info: DeviceInfo,
    /// Those of the queue group that copies and runs kernels. There is at least one.
    engines: Vec<Arc<Engine>>,
}

/// One of a device's command streamers. The device and each list that runs on it hold a reference.
pub(crate) struct Engine {
    pub(crate) group: u32,
    pub(crate) index: u32,
}

/// Appends the root devices of `driver`, which came from `zeDriverGet`, to `found`.
pub(crate) fn find(
    api: &'static Api,
    driver: ze_driver_handle_t,
    number: u32,
    found: &mut Vec<Found>,
) -> Result<()> {
    let platform = &*Box::leak(Box::new(Platform::new(api, driver, number)?));
    // SAFETY: the driver is live, and `list` passes room for the count that it gives.
    let handles = list(null_mut(), |count, out| unsafe {
        call!(api, zeDeviceGet(driver, count, out))
    })?;
    let earlier = found.iter().filter(|it| matches!(it, Found::Usable(_)));
    let first = earlier.count() as u32;
    let (mut usable, mut unusable) = (Vec::new(), Vec::new());
    for handle in handles {
        let mut info = DeviceInfo::default();
        match describe(platform, handle, &mut info) {
            Ok(engines) => usable.push((handle, info, engines)),
            Err(error) => unusable.push(Found::Unusable {
                info: Box::new(info),
                reason: error.to_string(),
            }),
        }
    }
    let ordinals: Vec<_> = (first..).zip(usable.iter().map(|it| it.0)).collect();
    for (ordinal, (handle, mut info, engines)) in (first..).zip(usable) {
        info.ordinal = ordinal;
        info.peers = (ordinals.iter())
            .filter(|&&(_, other)| other != handle && can_access(api, handle, other))
            .map(|&(ordinal, _)| ordinal)
            .collect();
        found.push(Found::Usable(Box::new(ZeDevice {
            platform,
            handle: Raw(handle),
            info,
            engines,
        })));
    }
    found.append(&mut unusable);
    Ok(())
}

/// Fills in `info`, or as much of it as is known when the device proves unusable.
fn describe(
    platform: &Platform,
    device: ze_device_handle_t,
    info: &mut DeviceInfo,
) -> Result<Vec<Arc<Engine>>> {
    use ze_command_queue_group_property_flag_t as Flag;

    let api = platform.api;
    let core = info::identify(platform, device, info)?;
    if !info::describe_memory(api, device, &core, info)? {
        let reason = "it cannot reach both host and device allocations";
        return Err(Error::Unsupported(reason.into()));
    }
    let blank = tagged!(
        ze_command_queue_group_properties_t,
        ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES
    );
    // SAFETY: the device is live, and `list` passes room for the count that it gives.
    let groups = list(blank, |count, out| unsafe {
        call!(
            api,
            zeDeviceGetCommandQueueGroupProperties(device, count, out)
        )
    })?;
    let wanted = Flag::ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE.0
        | Flag::ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY.0;
    let (ordinal, group) = (0..)
        .zip(&groups)
        .find(|(_, it)| {
            it.flags & wanted == wanted && it.numQueues > 0 && it.maxMemoryFillPatternSize > 0
        })
        .ok_or_else(|| {
            Error::Unsupported("none of its engines copies, fills and runs kernels".into())
        })?;
    // For most fills with a longer one, Intel's driver makes an allocation that it keeps until the
    // list is destroyed.
    info.max_fill_pattern = 1;
    info.details.max_queues = Some(group.numQueues);
    info::describe_execution(api, device, info)?;
    let engine = |index| {
        Arc::new(Engine {
            group: ordinal,
            index,
        })
    };
    Ok((0..group.numQueues).map(engine).collect())
}

fn can_access(api: &Api, device: ze_device_handle_t, peer: ze_device_handle_t) -> bool {
    let mut answer = 0;
    // SAFETY: both devices are live, and of one driver.
    unsafe { call!(api, zeDeviceCanAccessPeer(device, peer, &mut answer)) }.is_ok() && answer != 0
}

// SAFETY: a platform's devices have one context, in which host memory and events serve them all.
// The peers are the driver's own answer, and peer access needs no enabling.
unsafe impl Device for ZeDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        let extension = ZE_DEVICE_USABLEMEM_SIZE_PROPERTIES_EXT_NAME.to_bytes();
        if !(self.platform.extensions.iter()).any(|name| name.as_bytes() == extension) {
            return Ok(None);
        }
        let mut usable = ze_device_usablemem_size_ext_properties_t {
            stype: ze_structure_type_t(ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES),
            ..Default::default()
        };
        let mut core = tagged!(
            ze_device_properties_t,
            ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES,
            pNext: (&raw mut usable).cast(),
        );
        let api = self.platform.api;
        // SAFETY: the device is live, and its driver knows the chained structure.
        unsafe { call!(api, zeDeviceGetProperties(self.handle.0, &mut core)) }?;
        Ok(Some(usable.currUsableMemSize))
    }

    fn context(&self) -> Result<Handle> {
        Ok(self.platform.context()?.cast())
    }

    fn handle(&self) -> Handle {
        self.handle.0.cast()
    }

    fn allocate(&self, request: Request) -> Result<Option<Box<dyn Allocation>>> {
        Ok(Memory::new(self, request)?.map(|memory| Box::new(memory) as _))
    }

    fn compile(&self, source: &CStr) -> Result<Box<dyn Module>> {
        let binary = crate::compiler::compile(&self.info, source)?;
        // SAFETY: the compiler has just made it.
        unsafe { self.load(&binary) }
    }

    unsafe fn load(&self, binary: &[u8]) -> Result<Box<dyn Module>> {
        // SAFETY: the caller vouched for the bytes.
        Ok(Box::new(unsafe { ZeModule::load(self, binary) }?))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        let least_used = self.engines.iter().min_by_key(|it| Arc::strong_count(it));
        let engine = least_used.unwrap_or(&self.engines[0]);
        Ok(Box::new(List::new(self, engine.clone())?))
    }

    fn trim(&self) {
        // In this order, since an event keeps the gate that it awaited.
        self.platform.events.trim();
        self.platform.gates.trim();
    }
}
