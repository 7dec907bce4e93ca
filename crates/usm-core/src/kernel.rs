//! Loaded code, and what a launch is given.

use std::any::Any;
use std::ffi::CStr;

use crate::{Error, Grid, Result};

/// The first bytes of a SPIR-V module.
pub const SPIRV_MAGIC: [u8; 4] = 0x0723_0203_u32.to_ne_bytes();

/// Code that one device has loaded. It is dropped after its kernels, once their launches have ended.
pub trait Module: Send + Sync + 'static {
    /// The kernel of this name, if there is one. Each is asked for once.
    fn kernel(&self, name: &CStr) -> Result<Option<Box<dyn Kernel>>>;

    /// Bytes from which [`Device::load`](crate::Device::load) makes the same module.
    fn binary(&self) -> Result<Vec<u8>>;
}

/// One entry point of a [`Module`]. Several queues may launch it at once.
pub trait Kernel: Any + Send + Sync {
    /// The description, which never changes.
    fn info(&self) -> &KernelInfo;

    /// Passes on a hint for later launches, or does nothing where the device takes none.
    fn prefer(&self, _cache: CachePreference) -> Result<()> {
        Ok(())
    }
}

impl dyn Kernel {
    /// The backend's own kernel type behind this one.
    #[inline]
    pub fn downcast<K: Kernel>(&self) -> Result<&K> {
        (self as &dyn Any).downcast_ref().ok_or_else(|| {
            Error::InvalidArgument("a queue cannot launch another backend's kernel".into())
        })
    }
}

/// What a kernel takes and needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelInfo {
    /// What a launch passes, or `None` if the driver does not tell even how many.
    pub parameters: Option<Vec<Parameter>>,
    /// The most work-items in a group.
    pub max_group_size: usize,
    /// The most groups along each axis.
    pub max_groups: [u32; 3],
    /// The local memory that each group has, whatever the launch asks for.
    pub local_bytes: usize,
    /// The most that [`Grid::with_local_bytes`] can add to that.
    pub max_dynamic_local_bytes: usize,
    /// Each work-item's scratch memory: its stack, and registers that were spilled.
    pub scratch_bytes: usize,
    /// Each work-item's registers, if the driver tells.
    pub registers: Option<u32>,
}

/// What the driver tells of a kernel's parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    /// A pointer.
    Pointer,
    /// No pointer, and of this many bytes if that is known.
    Value(Option<usize>),
    /// A pointer or a value, of this many bytes.
    Sized(usize),
    /// Anything. As the last parameter it may be the dynamic local memory, so a launch that asks
    /// for some may pass nothing for it.
    Unknown,
}

/// How to divide on-chip memory that serves as both local memory and level 1 cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CachePreference {
    /// As the driver sees fit.
    #[default]
    None,
    /// More local memory.
    Local,
    /// More cache.
    Cache,
}

/// One argument of a launch.
#[derive(Clone, Copy, Debug)]
pub enum Arg<'a> {
    /// A buffer or a span, which the kernel gets as a pointer.
    Memory {
        /// The first byte, or null if there is none.
        ptr: *mut u8,
        /// The length.
        bytes: usize,
    },
    /// A plain value. One of a pointer's size may stand for a pointer.
    Value(&'a [u8]),
}

impl Arg<'_> {
    /// The bytes that the kernel gets.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            // SAFETY: a pointer has no padding, and the slice borrows it.
            Arg::Memory { ptr, .. } => unsafe {
                std::slice::from_raw_parts(std::ptr::from_ref(ptr).cast(), size_of_val(ptr))
            },
            Arg::Value(bytes) => bytes,
        }
    }
}

/// What [`Queue::launch`](crate::Queue::launch) is asked for.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// Not empty, and within the limits of the kernel and the device.
    pub grid: &'a Grid,
    /// They fit the kernel's [`parameters`](KernelInfo::parameters).
    pub args: &'a [Arg<'a>],
    /// An address in each further buffer that the kernel reaches through stored pointers.
    pub indirect: &'a [*mut u8],
}
