//! The functions of libdrm that the runtimes call. They reach the real library unless the driver
//! is open.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::driver::Driver;
use crate::interpose::or_errno;
use crate::stop;

/// `amdgpu_gpu_info`, as far as the runtime reads it.
#[repr(C)]
struct GpuInfo {
    chip: [u32; 3],
    family_id: u32,
    flags_and_clocks: [u64; 3],
    shaders_and_pipes: [u32; 8],
    counter_khz: u32,
    tiling_and_memory: [u32; 85],
}

/// Finds `name` in `library`, which `RTLD_NEXT` misses when it was opened with `RTLD_LOCAL`.
fn real(library: &CStr, name: &str) -> *mut c_void {
    // SAFETY: both are C strings, and libdrm is safe to load.
    let found = unsafe {
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY);
        (!library.is_null()).then(|| libc::dlsym(library, name.as_ptr().cast()))
    };
    found
        .filter(|function| !function.is_null())
        .unwrap_or_else(|| stop(format!("{library:?} has no {name:?}")))
}

macro_rules! stand_in {
    ($($library:ident: fn $name:ident($($arg:ident: $type:ty),*) -> $out:ty = $answer:expr;)*) => {$(
        /// # Safety
        /// As for libdrm's function.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $type),*) -> $out {
            if let Some(driver) = Driver::current() {
                let answer: &dyn Fn(&'static Driver) -> $out = &$answer;
                return answer(driver);
            }
            let real = real($library, concat!(stringify!($name), "\0"));
            // SAFETY: the caller's own call, with libdrm's signature.
            unsafe {
                std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> $out>(real)($($arg),*)
            }
        }
    )*};
}

const DRM: &CStr = c"libdrm.so.2";
const AMDGPU: &CStr = c"libdrm_amdgpu.so.1";
type Device = *const c_void;

stand_in! {
    DRM: fn drmOpenRender(minor: c_int) -> c_int = |driver| or_errno(driver.descriptor(), -1);
    AMDGPU: fn amdgpu_device_get_fd(device: Device) -> c_int =
        |driver| or_errno(driver.descriptor(), -1);
    AMDGPU: fn amdgpu_device_deinitialize(device: Device) -> c_int = |_| 0;
    AMDGPU: fn amdgpu_get_marketing_name(device: Device) -> *const c_char =
        |_| c"Simulated AMD GPU".as_ptr();
    AMDGPU: fn amdgpu_device_initialize(
        fd: c_int, major: *mut u32, minor: *mut u32, device: *mut Device
    ) -> c_int = |driver| {
        // SAFETY: the caller passes three places to write.
        unsafe { (*major, *minor, *device) = (3, 57, std::ptr::from_ref(driver).cast()) };
        0
    };
    AMDGPU: fn amdgpu_query_gpu_info(device: Device, info: *mut GpuInfo) -> c_int = |driver| {
        // SAFETY: the caller passes a place to write.
        unsafe {
            info.write_bytes(0, 1);
            (*info).family_id = driver.settings.target.family_id;
            (*info).counter_khz = (crate::work::CLOCK_HZ / 1000) as u32;
        }
        0
    };
}
