//! The one error type of every crate in the workspace.

use std::ffi::CStr;
use std::fmt;

use bytesize::ByteSize;

use crate::Kind;

/// A result whose error is [`Error`] unless stated.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No memory is left, even with every cache drained. The device stays usable.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),
    /// A driver call failed.
    #[error(transparent)]
    Driver(Box<DriverError>),
    /// A backend's driver is missing, too old or broken.
    #[error("{0}")]
    Unavailable(String),
    /// The call was refused for its arguments, and changed nothing.
    #[error("{0}")]
    InvalidArgument(String),
    /// The device cannot do this.
    #[error("{0}")]
    Unsupported(String),
    /// A kernel does not compile. The text has the compiler's log.
    #[error("{0}")]
    Compile(String),
    /// A device filter could not be read.
    #[error("{0}")]
    InvalidFilter(String),
    /// No device matches a filter. The text lists those present.
    #[error("{0}")]
    NoDevice(String),
    /// The process is a forked child of one that had used `usm`.
    #[error("usm cannot be used after fork: fork before its first use, or exec in the child")]
    Forked,
}

impl Error {
    /// An [`Error::Compile`] from a compiler's log, which may end in a NUL.
    pub fn compile(compiler: &str, log: &[u8]) -> Self {
        let log = String::from_utf8_lossy(log);
        let log = log.trim_end_matches('\0').trim();
        Error::Compile(format!("{compiler}: the kernels do not compile:\n{log}"))
    }

    /// The error for an argument whose size the driver refuses, though it did not tell the right one.
    #[cold]
    pub fn argument_size(kernel: &CStr, index: u32, size: usize) -> Self {
        Error::InvalidArgument(format!(
            "cannot launch {kernel:?}: argument {index} has a size of {size} bytes, \
             but the kernel takes another"
        ))
    }

    /// An [`Error::Driver`] from the fields of a [`DriverError`].
    #[cold]
    pub fn driver(
        backend: &'static str,
        call: &'static str,
        code: i64,
        status: impl Into<String>,
        advice: &'static str,
    ) -> Self {
        let status = status.into();
        Error::Driver(Box::new(DriverError {
            backend,
            call,
            code,
            status,
            advice,
        }))
    }
}

/// A driver call that failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{backend}: {call} failed with {status} ({code}); {advice}")]
pub struct DriverError {
    /// The backend's name.
    pub backend: &'static str,
    /// The driver's function.
    pub call: &'static str,
    /// The driver's own status code.
    pub code: i64,
    /// The driver's name for that code.
    pub status: String,
    /// What the user can do about it.
    pub advice: &'static str,
}

/// The state of a pool that could not serve a request. All figures are bytes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct OutOfMemory {
    /// The device, as a filter that selects it.
    pub device: String,
    /// The kind asked for.
    pub kind: Kind,
    /// The size asked for.
    pub requested: u64,
    /// Held by buffers of this kind.
    pub live: u64,
    /// Held by the pool between live buffers, in pieces that do not fit the request.
    pub cached: u64,
    /// Free on the device.
    pub free: u64,
    /// Which bound was met, and what to do about it.
    pub cause: String,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            device,
            kind,
            cause,
            ..
        } = self;
        let [requested, live, cached, free] =
            [self.requested, self.live, self.cached, self.free].map(ByteSize);
        write!(
            f,
            "{device} is out of {kind} memory: {requested} requested, {live} live, \
             {cached} cached, {free} free on the device; {cause}"
        )
    }
}
