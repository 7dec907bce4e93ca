//! Compiling OpenCL C to SPIR-V with Intel's offline compiler, which needs no GPU.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use libloading::Library;
use parking_lot::Mutex;
use usm_core::support::open_library;
use usm_core::{DeviceInfo, Error, Result};

use crate::NAME;

const LIBRARY: &str = if cfg!(windows) {
    "ocloc64.dll"
} else {
    "libocloc.so"
};

/// `oclocInvoke`. Sources, headers and outputs are each a count, then contents, lengths and names.
type Invoke = unsafe extern "C" fn(
    u32,
    *const *const c_char,
    u32,
    *const *const u8,
    *const u64,
    *const *const c_char,
    u32,
    *const *const u8,
    *const u64,
    *const *const c_char,
    *mut u32,
    *mut *mut *mut u8,
    *mut *mut u64,
    *mut *mut *mut c_char,
) -> c_int;
/// `oclocFreeOutput`.
type Free = unsafe extern "C" fn(
    *mut u32,
    *mut *mut *mut u8,
    *mut *mut u64,
    *mut *mut *mut c_char,
) -> c_int;

/// It does not promise that threads may share it.
static OCLOC: LazyLock<Result<Mutex<(Invoke, Free)>>> = LazyLock::new(|| {
    // SAFETY: the library of this name is Intel's, with these signatures, and is never unloaded.
    let open = |path: &Path| unsafe {
        let library = Box::leak(Box::new(Library::new(path)?));
        Ok::<_, libloading::Error>(Mutex::new((
            *library.get("oclocInvoke")?,
            *library.get("oclocFreeOutput")?,
        )))
    };
    open_library(&[LIBRARY], None, open).map_err(|cause| {
        Error::Unavailable(format!(
            "{NAME}: cannot open {LIBRARY} ({cause}); install Intel's ocloc, or `load` SPIR-V"
        ))
    })
});

/// The option that turns on the device's optional types. Told of no device, the compiler has none.
fn extensions(device: &DeviceInfo) -> CString {
    let names = |feature: &String| match &**feature {
        "f16" => ",+cl_khr_fp16",
        "f64" => ",+cl_khr_fp64,+__opencl_c_fp64",
        "64-bit atomics" => ",+cl_khr_int64_base_atomics,+cl_khr_int64_extended_atomics",
        _ => "",
    };
    let names = String::from_iter(device.details.features.iter().map(names));
    CString::new(format!("-cl-ext=+cl_khr_byte_addressable_store{names}")).unwrap_or_default()
}

pub(crate) fn compile(device: &DeviceInfo, source: &CStr) -> Result<Vec<u8>> {
    let ocloc = OCLOC.as_ref().map_err(Error::clone)?.lock();
    let (invoke, free) = *ocloc;
    let (name, extensions) = (c"usm.cl", extensions(device));
    let args = [
        c"ocloc",
        c"compile",
        c"-q",
        c"-spv_only",
        c"-file",
        name,
        c"-internal_options",
        &extensions,
    ]
    .map(CStr::as_ptr);
    let source = source.to_bytes_with_nul();
    let (mut count, mut contents, mut lengths, mut names) = (0, null_mut(), null_mut(), null_mut());
    let (mut spirv, mut log) = (None, Vec::new());
    // SAFETY: there is one source and no header. Each list of outputs has `count` items until it
    // is freed.
    let status = unsafe {
        let status = invoke(
            args.len() as u32,
            args.as_ptr(),
            1,
            &source.as_ptr(),
            &(source.len() as u64),
            &name.as_ptr(),
            0,
            null(),
            null(),
            null(),
            &mut count,
            &mut contents,
            &mut lengths,
            &mut names,
        );
        for i in (0..count as usize).filter(|&i| *lengths.add(i) > 0) {
            let bytes = std::slice::from_raw_parts(*contents.add(i), *lengths.add(i) as usize);
            match CStr::from_ptr(*names.add(i)).to_bytes() {
                name if name.ends_with(b".spv") => spirv = Some(bytes.to_vec()),
                b"stdout.log" => log = bytes.to_vec(),
                _ => {}
            }
        }
        free(&mut count, &mut contents, &mut lengths, &mut names);
        status
    };
    spirv
        .filter(|_| status == 0)
        .ok_or_else(|| Error::compile("ocloc", &log))
}
