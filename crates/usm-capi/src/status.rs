//! Turning errors and panics into codes.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use usm::{Error, Result};

/// How a call ended.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It succeeded.
    UsmOk = 0,
    /// It was refused for its arguments, and changed nothing.
    UsmInvalidArgument = 1,
    /// No memory is left, even with every cache drained. The device stays usable.
    UsmOutOfMemory = 2,
    /// No device matches, or its driver is missing.
    UsmNoDevice = 3,
    /// The device cannot do this.
    UsmUnsupported = 4,
    /// A driver call failed.
    UsmDriverError = 5,
    /// The process is a forked child of one that had used usm.
    UsmForked = 6,
    /// A fault in usm, or an overwritten guard under `USM_DEBUG`.
    UsmInternalError = 7,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The reason for this thread's last failure, or "". It is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn usm_last_error() -> *const c_char {
    let text = LAST_ERROR.try_with(|text| text.borrow().as_ptr());
    text.unwrap_or(c"".as_ptr())
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> Status {
    let run = || body().map_or_else(failed, |()| Status::UsmOk);
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(panicked)
}

/// Runs the body of one that has an output, unless there is no place for that.
#[inline(always)]
pub(crate) fn answer<T>(
    out: Option<&mut MaybeUninit<T>>,
    body: impl FnOnce() -> Result<T>,
) -> Status {
    guard(|| {
        given(out, "the output")?.write(body()?);
        Ok(())
    })
}

/// An argument that must not be null.
#[inline(always)]
pub(crate) fn given<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(move || invalid(format_args!("{name} is null")))
}

#[cold]
pub(crate) fn invalid(why: std::fmt::Arguments<'_>) -> Error {
    Error::InvalidArgument(why.to_string())
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

fn remember(text: &str) {
    // A thread that is ending has nowhere to keep it.
    _ = LAST_ERROR.try_with(|last| last.replace(c_string(text)));
}

#[cold]
fn failed(error: Error) -> Status {
    remember(&error.to_string());
    match error {
        Error::InvalidArgument(_) | Error::InvalidFilter(_) => Status::UsmInvalidArgument,
        Error::OutOfMemory(_) => Status::UsmOutOfMemory,
        Error::NoDevice(_) | Error::Unavailable(_) => Status::UsmNoDevice,
        Error::Unsupported(_) => Status::UsmUnsupported,
        Error::Driver(_) => Status::UsmDriverError,
        Error::Forked => Status::UsmForked,
        _ => Status::UsmInternalError,
    }
}

#[cold]
fn panicked(panic: Box<dyn Any + Send>) -> Status {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let text = formatted.or_else(|| panic.downcast_ref().copied());
    remember(text.unwrap_or("usm panicked"));
    Status::UsmInternalError
}
