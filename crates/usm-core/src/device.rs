//! Backends and their devices.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use crate::{
    Allocation, DeviceInfo, DeviceType, Error, Kind, Module, Queue, Request, Result, VirtualMemory,
};

/// A driver's own object, such as a context or a stream. Each backend says what it points to.
pub type Handle = *mut c_void;

/// One vendor API.
pub trait Backend: Send + Sync + 'static {
    /// The name in filters: lower-case ASCII letters, digits and `_`, starting with a letter.
    fn name(&self) -> &'static str;

    /// Whether the API can have devices of this type. A selection that wants only other types
    /// leaves the driver closed.
    fn may_have(&self, _device_type: DeviceType) -> bool {
        true
    }

    /// Opens the driver and lists its devices, doing as little per device as describing it needs.
    ///
    /// A missing or old driver is [`Error::Unavailable`](crate::Error::Unavailable).
    fn open(&self) -> Result<Vec<Found>>;
}

/// A device that a driver reported.
pub enum Found {
    /// One that works. Its [`DeviceInfo::ordinal`] counts the usable devices listed before it.
    Usable(Box<dyn Device>),
    /// One that is only shown to the user.
    Unusable {
        /// As much of its description as is known.
        info: Box<DeviceInfo>,
        /// Why it cannot be used.
        reason: String,
    },
}

/// One device of one backend.
///
/// Every method of a device, and of what it makes, may be called from any thread, and leaves that
/// thread's current driver context as it was.
///
/// # Safety
///
/// Safe code relies on every statement in these methods' documentation, and on
/// [`DeviceInfo::platform`], [`DeviceInfo::peers`] and [`DeviceInfo::max_fill_pattern`].
pub unsafe trait Device: Send + Sync + 'static {
    /// The description, which never changes.
    fn info(&self) -> &DeviceInfo;

    /// The bytes of device memory free now, or `None` if the driver does not tell.
    fn free_memory(&self) -> Result<Option<u64>>;

    /// The driver's context: one per device, or per platform where the API has platforms.
    fn context(&self) -> Result<Handle>;

    /// The driver's own handle of the device.
    fn handle(&self) -> Handle;

    /// Makes one driver allocation, without waiting for any queue. `None` means out of memory.
    fn allocate(&self, request: Request) -> Result<Option<Box<dyn Allocation>>>;

    /// Like [`allocate`](Self::allocate) for host memory, but never in need of mapping. It is only
    /// ever one side of a copy on this device, or a list of copies. Override this if host memory
    /// [needs mapping](Self::needs_mapping).
    fn allocate_staging(&self, bytes: usize) -> Result<Option<Box<dyn Allocation>>> {
        self.allocate(Request {
            kind: Kind::Host,
            bytes,
            grain: None,
        })
    }

    /// Makes the caller's memory [`Kind::Host`] memory that needs no mapping, at the same address,
    /// without waiting for any queue. That lasts until the result is dropped, which may wait.
    ///
    /// # Safety
    ///
    /// The range is not empty, and outlives the result, which outlives all work that uses it. It
    /// is writable unless `read_only`, in which case no work writes it.
    unsafe fn register(
        &self,
        _range: NonNull<[u8]>,
        _read_only: bool,
    ) -> Result<Box<dyn Send + Sync>> {
        let backend = self.info().backend;
        Err(Error::Unsupported(format!(
            "{backend} cannot register memory: upload from it, or allocate a host buffer"
        )))
    }

    /// Whether [registering](Self::register) huge pages is a faster way to large host memory than
    /// [allocating](Self::allocate) it, and as good.
    fn prefers_registering(&self) -> bool {
        false
    }

    /// Whether memory of every kind is system memory that the CPU may touch, with no mapping.
    fn is_system_memory(&self) -> bool {
        false
    }

    /// Whether the CPU may touch memory of this host-accessible kind only between
    /// [`Allocation::map`] and [`Allocation::unmap`].
    fn needs_mapping(&self, _kind: Kind) -> bool {
        false
    }

    /// The device's virtual memory, if `usm` should build its pool of device memory from pages.
    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        None
    }

    /// Makes a queue whose work is independent of every other queue's.
    fn queue(&self) -> Result<Box<dyn Queue>>;

    /// Makes a queue over a driver queue that someone else owns, and enqueues on at any time.
    ///
    /// The result may be dropped while it has work. That neither waits nor destroys the driver queue.
    ///
    /// # Safety
    ///
    /// `queue` is what [`Queue::handle`] gives on this backend, and outlives the result.
    unsafe fn wrap_queue(&self, _queue: Handle) -> Result<Box<dyn Queue>> {
        Err(crate::Error::Unsupported(format!(
            "{} cannot wrap another library's queue: lend it one of ours with `Queue::external`",
            self.info().backend
        )))
    }

    /// Compiles and loads source that starts with `usm`'s dialect: CUDA, HIP or OpenCL C.
    fn compile(&self, _source: &CStr) -> Result<Box<dyn Module>> {
        let backend = self.info().backend;
        Err(Error::Unsupported(format!("{backend} has no compiler")))
    }

    /// Loads the driver's own form of code, which is not empty.
    ///
    /// # Safety
    ///
    /// The bytes are a compiler's whole and unchanged output.
    unsafe fn load(&self, _binary: &[u8]) -> Result<Box<dyn Module>> {
        let backend = self.info().backend;
        Err(Error::Unsupported(format!("{backend} loads no binaries")))
    }

    /// Lets this device reach all device memory, present and future, of one of its
    /// [`DeviceInfo::peers`]. Repeating it is harmless.
    fn enable_peer(&self, _ordinal: u32) -> Result<()> {
        Ok(())
    }

    /// Releases what the backend caches for this device, such as unused events.
    fn trim(&self) {}
}

impl Backend for Box<dyn Backend> {
    fn name(&self) -> &'static str {
        (**self).name()
    }

    fn may_have(&self, device_type: DeviceType) -> bool {
        (**self).may_have(device_type)
    }

    fn open(&self) -> Result<Vec<Found>> {
        (**self).open()
    }
}
