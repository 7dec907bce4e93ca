//! Modules and their kernels.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use level_zero_sys::*;
use parking_lot::Mutex;
use usm_core::{
    CachePreference, Error, Kernel, KernelInfo, Launch, Module, Parameter, Result, SPIRV_MAGIC,
};

use crate::NAME;
use crate::device::ZeDevice;
use crate::driver::{Raw, call, tagged, warn};

pub(crate) struct ZeModule {
    api: &'static Api,
    handle: Raw<_ze_module_handle_t>,
    limits: ze_device_compute_properties_t,
}

// SAFETY: the one pointer in `limits` is null.
unsafe impl Send for ZeModule {}
// SAFETY: as above.
unsafe impl Sync for ZeModule {}

/// Asks `get` for a size, and then for that many bytes.
fn bytes(get: impl Fn(&mut usize, *mut u8) -> Result<()>) -> Result<Vec<u8>> {
    let mut size = 0;
    get(&mut size, null_mut())?;
    let mut bytes = vec![0; size];
    if size > 0 {
        get(&mut size, bytes.as_mut_ptr())?;
    }
    Ok(bytes)
}

impl ZeModule {
    /// # Safety
    ///
    /// As for [`usm_core::Device::load`].
    pub(crate) unsafe fn load(owner: &ZeDevice, binary: &[u8]) -> Result<Self> {
        let (api, device) = (owner.platform.api, owner.handle.0);
        let context = owner.platform.context()?;
        let mut limits = tagged!(
            ze_device_compute_properties_t,
            ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES
        );
        let format = match binary.starts_with(&SPIRV_MAGIC) {
            true => ze_module_format_t::ZE_MODULE_FORMAT_IL_SPIRV,
            false => ze_module_format_t::ZE_MODULE_FORMAT_NATIVE,
        };
        let desc = tagged!(
            ze_module_desc_t,
            ZE_STRUCTURE_TYPE_MODULE_DESC,
            format: format,
            inputSize: binary.len(),
            pInputModule: binary.as_ptr(),
            // Without it, addresses within one allocation wrap at 4 GiB, and a pool's may be larger.
            pBuildFlags: c"-ze-opt-greater-than-4GB-buffer-required".as_ptr(),
        );
        let (mut handle, mut log, mut text) = (null_mut(), null_mut(), Vec::new());
        // SAFETY: the caller vouched for the bytes, and a log that the driver makes is ours.
        let made = unsafe {
            call!(api, zeDeviceGetComputeProperties(device, &mut limits))?;
            let made = call!(
                api,
                zeModuleCreate(context, device, &desc, &mut handle, &mut log)
            );
            if !log.is_null() {
                let read =
                    bytes(|size, out| call!(api, zeModuleBuildLogGetString(log, size, out.cast())));
                text = read.unwrap_or_default();
                warn(call!(api, zeModuleBuildLogDestroy(log)));
            }
            made
        };
        match made {
            Ok(()) => Ok(Self {
                api,
                handle: Raw(handle),
                limits,
            }),
            Err(_) if text.len() > 1 => Err(Error::compile(NAME, &text)),
            Err(error) => Err(error),
        }
    }

    fn describe(&self, kernel: &ze_kernel_properties_t) -> KernelInfo {
        let limits = &self.limits;
        let own = kernel
            .maxNumSubgroups
            .saturating_mul(kernel.maxSubgroupSize);
        let most = if own == 0 { u32::MAX } else { own };
        let left = limits
            .maxSharedLocalMemory
            .saturating_sub(kernel.localMemSize);
        KernelInfo {
            parameters: Some(vec![Parameter::Unknown; kernel.numKernelArgs as usize]),
            max_group_size: most.min(limits.maxTotalGroupSize) as usize,
            max_groups: [
                limits.maxGroupCountX,
                limits.maxGroupCountY,
                limits.maxGroupCountZ,
            ],
            local_bytes: kernel.localMemSize as usize,
            // Intel's driver rounds it up to whole KiB before it adds the fixed part.
            max_dynamic_local_bytes: left as usize & !1023,
            scratch_bytes: kernel.privateMemSize as usize + kernel.spillMemSize as usize,
            registers: None,
        }
    }
}

impl Drop for ZeModule {
    fn drop(&mut self) {
        // SAFETY: a module is dropped after its kernels and their launches.
        warn(unsafe { call!(self.api, zeModuleDestroy(self.handle.0)) });
    }
}

impl Module for ZeModule {
    fn kernel(&self, name: &CStr) -> Result<Option<Box<dyn Kernel>>> {
        let (api, mut raw) = (self.api, null_mut());
        let desc =
            tagged!(ze_kernel_desc_t, ZE_STRUCTURE_TYPE_KERNEL_DESC, pKernelName: name.as_ptr());
        // SAFETY: the module is live, and the name is terminated.
        let exists = unsafe {
            call!(api, zeKernelCreate(self.handle.0, &desc, &mut raw), unless ZE_RESULT_ERROR_INVALID_KERNEL_NAME)
        }?;
        if !exists {
            return Ok(None);
        }
        let object = Mutex::new(Object { api, raw: Raw(raw) });
        let mut properties = tagged!(ze_kernel_properties_t, ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES);
        // SAFETY: the kernel is live.
        unsafe { call!(api, zeKernelGetProperties(raw, &mut properties)) }?;
        let (name, info) = (name.into(), self.describe(&properties));
        Ok(Some(Box::new(ZeKernel { object, name, info })))
    }

    fn binary(&self) -> Result<Vec<u8>> {
        // SAFETY: the module is live, and `bytes` passes room for the size that it gives.
        bytes(|size, out| unsafe {
            call!(self.api, zeModuleGetNativeBinary(self.handle.0, size, out))
        })
    }
}

struct Object {
    api: &'static Api,
    raw: Raw<_ze_kernel_handle_t>,
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: a kernel is dropped after its launches have ended.
        warn(unsafe { call!(self.api, zeKernelDestroy(self.raw.0)) });
    }
}

pub(crate) struct ZeKernel {
    /// It holds the arguments of the launch that is being appended.
    object: Mutex<Object>,
    name: Box<CStr>,
    info: KernelInfo,
}

impl ZeKernel {
    /// # Safety
    ///
    /// As for [`usm_core::Queue::launch`], on a list of this device that no other thread uses.
    pub(crate) unsafe fn append(
        &self,
        list: ze_command_list_handle_t,
        launch: Launch<'_>,
    ) -> Result<()> {
        use ze_kernel_indirect_access_flag_t as Reach;
        const EVERY_KIND: u32 = Reach::ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST.0
            | Reach::ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE.0
            | Reach::ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED.0;

        let (grid, passed) = (launch.grid, launch.args.len());
        let [x, y, z] = grid.group_size().map(|n| n as u32);
        let groups = grid.groups().map(|n| n as u32);
        let groups = ze_group_count_t {
            groupCountX: groups[0],
            groupCountY: groups[1],
            groupCountZ: groups[2],
        };
        let reach = if launch.indirect.is_empty() {
            0
        } else {
            EVERY_KIND
        };
        let object = self.object.lock();
        let (api, kernel) = (object.api, object.raw.0);
        // SAFETY: the lock gives us the kernel, and the caller vouched for the rest. The driver
        // copies each value, and takes a size with none as null or as local memory.
        unsafe {
            for (index, arg) in (0..).zip(launch.args) {
                // Intel's driver may refuse a null pointer as a value, and takes no value as zeros.
                let (size, is_null) = (arg.bytes().len(), arg.bytes() == [0; size_of::<usize>()]);
                let value = if is_null {
                    null()
                } else {
                    arg.bytes().as_ptr().cast()
                };
                if !call!(api, zeKernelSetArgumentValue(kernel, index, size, value), unless ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_SIZE)?
                {
                    return Err(Error::argument_size(&self.name, index, size));
                }
            }
            if self
                .info
                .parameters
                .as_ref()
                .is_some_and(|all| passed < all.len())
            {
                call!(
                    api,
                    zeKernelSetArgumentValue(kernel, passed as u32, grid.local_bytes(), null())
                )?;
            }
            call!(api, zeKernelSetGroupSize(kernel, x, y, z))?;
            call!(api, zeKernelSetIndirectAccess(kernel, reach))?;
            call!(
                api,
                zeCommandListAppendLaunchKernel(list, kernel, &groups, null_mut(), 0, null_mut())
            )
        }
    }
}

impl Kernel for ZeKernel {
    fn info(&self) -> &KernelInfo {
        &self.info
    }

    fn prefer(&self, cache: CachePreference) -> Result<()> {
        let flags = match cache {
            CachePreference::None => 0,
            CachePreference::Local => ze_cache_config_flag_t::ZE_CACHE_CONFIG_FLAG_LARGE_SLM.0,
            CachePreference::Cache => ze_cache_config_flag_t::ZE_CACHE_CONFIG_FLAG_LARGE_DATA.0,
        };
        let object = self.object.lock();
        // SAFETY: the lock gives us the kernel.
        unsafe {
            call!(object.api, zeKernelSetCacheConfig(object.raw.0, flags), unless ZE_RESULT_ERROR_UNSUPPORTED_FEATURE)
        }
        .map(drop)
    }
}
