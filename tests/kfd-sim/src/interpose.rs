//! The functions of libc that this library stands in for.
//!
//! Each passes on whatever is not meant for the driver, taking no lock and allocating nothing.
//! `open` and `ioctl` are variadic in C; Linux passes their third argument as it does a fixed one.

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::os::fd::IntoRawFd;
use std::ptr::null_mut;

use crate::driver::Driver;
use crate::{Result, abi, topology};

/// The definition of `$name` that this library hides.
macro_rules! next {
    ($name:literal as $type:ty) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        static NEXT: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
        if NEXT.load(Relaxed).is_null() {
            NEXT.store(libc::dlsym(libc::RTLD_NEXT, $name.as_ptr()), Relaxed);
        }
        std::mem::transmute::<*mut c_void, $type>(NEXT.load(Relaxed))
    }};
}

/// Returns as C does: the value, or `failed` with `errno` set.
pub(crate) fn or_errno<T>(result: Result<T>, failed: T) -> T {
    result.unwrap_or_else(|errno| {
        // SAFETY: libc returns the address of this thread's `errno`.
        unsafe { *libc::__errno_location() = errno };
        failed
    })
}

/// # Safety
/// `path` is null or a C string that outlives the result.
unsafe fn text<'a>(path: *const c_char) -> &'a str {
    if path.is_null() {
        return "";
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(path) }.to_str().unwrap_or_default()
}

/// The open driver, and the part of `path` below its topology directory.
fn in_topology(path: &str) -> Option<(&'static Driver, &str)> {
    let below = path.strip_prefix(topology::ROOT)?;
    Some((Driver::current()?, below.trim_matches('/')))
}

/// # Safety
/// As for libc's `open`.
#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    type Open = unsafe extern "C" fn(*const c_char, c_int, ...) -> c_int;
    // SAFETY: the caller passes a C string.
    let name = unsafe { text(path) };
    if name == "/dev/kfd" {
        or_errno(Driver::open().and_then(Driver::descriptor), -1)
    } else if name.starts_with("/dev/dri/renderD")
        && let Some(driver) = Driver::current()
    {
        or_errno(driver.descriptor(), -1)
    } else {
        // SAFETY: the caller's own call, with libc's signature.
        unsafe { next!(c"open" as Open)(path, flags, mode) }
    }
}

/// # Safety
/// As for libc's `fopen`.
#[unsafe(no_mangle)]
unsafe extern "C" fn fopen(path: *const c_char, mode: *const c_char) -> *mut libc::FILE {
    type Fopen = unsafe extern "C" fn(*const c_char, *const c_char) -> *mut libc::FILE;
    // SAFETY: the caller passes a C string.
    let Some((driver, name)) = in_topology(unsafe { text(path) }) else {
        // SAFETY: the caller's own call, with libc's signature.
        return unsafe { next!(c"fopen" as Fopen)(path, mode) };
    };
    let stream = driver.topology.file(name).map(|text| {
        // SAFETY: the text lasts as long as the process, and a stream for reading never writes it.
        unsafe { libc::fmemopen(text.as_ptr().cast_mut().cast(), text.len(), c"r".as_ptr()) }
    });
    or_errno(stream, null_mut())
}

/// # Safety
/// As for libc's `opendir`.
#[unsafe(no_mangle)]
unsafe extern "C" fn opendir(path: *const c_char) -> *mut libc::DIR {
    type Opendir = unsafe extern "C" fn(*const c_char) -> *mut libc::DIR;
    // SAFETY: the caller passes a C string.
    let Some((driver, name)) = in_topology(unsafe { text(path) }) else {
        // SAFETY: the caller's own call, with libc's signature.
        return unsafe { next!(c"opendir" as Opendir)(path) };
    };
    let directory = driver.topology.directory(name).map(|directory| {
        // SAFETY: the stream takes over an open directory.
        unsafe { libc::fdopendir(directory.into_raw_fd()) }
    });
    or_errno(directory, null_mut())
}

/// # Safety
/// As for libc's `ioctl`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    type Ioctl = unsafe extern "C" fn(c_int, c_ulong, ...) -> c_int;
    if (request >> 8) as u8 == abi::IOCTL_TYPE
        && let Some(driver) = Driver::behind(fd)
    {
        // SAFETY: the caller passes the argument that the request asks for.
        let call = |driver| unsafe { crate::ioctl::call(driver, request as u32, argument.cast()) };
        return or_errno(driver.and_then(call).map(|()| 0), -1);
    }
    // SAFETY: the caller's own call, with libc's signature.
    unsafe { next!(c"ioctl" as Ioctl)(fd, request, argument) }
}

/// The kernel forgets shared virtual memory when its pages go, so that whatever is mapped there
/// next starts with no grant.
///
/// # Safety
/// As for libc's `munmap`.
#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(address: *mut c_void, len: usize) -> c_int {
    let mut state = Driver::current().map(|driver| driver.state.lock());
    // Allocators call this, and `dlsym` allocates, so it goes straight to the kernel.
    // SAFETY: the caller's own call.
    let status = unsafe { libc::syscall(libc::SYS_munmap, address, len) };
    if let (0, Some(state)) = (status, &mut state) {
        let (start, len) = (address as u64, (len as u64).next_multiple_of(abi::PAGE));
        state.memory.svm.forget(start..start + len);
    }
    status as c_int
}
