//! Compiling, loading and launching kernels.

mod arguments;
mod launch;
mod loaded;

use std::ffi::CString;
use std::fmt;
use std::sync::Arc;

pub use self::arguments::{Argument, ArgumentList, Arguments, Indirect};
use self::loaded::Entry;
pub(crate) use self::loaded::{Loaded, Retired};
use crate::sync::fork;
use crate::{CachePreference, Device, Error, KernelInfo, Result, native};

/// What [`Device::compile`] hands the compiler: `source` behind usm's headers, with its own line
/// numbers. Give it to a compiler of your own to make a binary for [`Device::load`].
///
/// The [heap's](crate::Heap) header is there if `source` has the word `usm_heap`.
pub fn kernel_source(source: &str) -> String {
    let (dialect, has_heap) = (include_str!("dialect.h"), source.contains("usm_heap"));
    let heap = if has_heap { crate::heap::SOURCE } else { "" };
    [dialect, heap, "#line 1 \"source\"", source, ""].join("\n")
}

impl Device {
    /// Compiles kernels that are written in usm's dialect of C, or in the backend's own language.
    ///
    /// The vendor's compiler is opened now, and its absence is [`Error::Unavailable`]. A mistake in
    /// the source is [`Error::Compile`]. `native` has no compiler: see [`Self::native_kernel`].
    pub fn compile(&self, source: &str) -> Result<Module> {
        fork::check()?;
        let source = CString::new(kernel_source(source))
            .map_err(|_| Error::InvalidArgument("the kernel source has a NUL byte".into()))?;
        Ok(self.adopt(self.0.raw.compile(&source)?))
    }

    /// Loads the backend's own binary, which needs no compiler: PTX, a cubin or a fatbin, an AMD
    /// code object, SPIR-V, or what [`Module::binary`] gave on such a device.
    ///
    /// # Safety
    ///
    /// The bytes are a compiler's whole and unchanged output, for whatever device. Drivers trust
    /// the offsets and sizes inside a binary, and CUDA and HIP are not even told its length.
    pub unsafe fn load(&self, binary: &[u8]) -> Result<Module> {
        fork::check()?;
        if binary.is_empty() {
            return Err(Error::InvalidArgument("the binary is empty".into()));
        }
        // SAFETY: the caller vouched for the bytes.
        Ok(self.adopt(unsafe { self.0.raw.load(binary) }?))
    }

    fn adopt(&self, raw: Box<dyn usm_core::Module>) -> Module {
        Module(Loaded::new(self.0, Some(raw)))
    }

    /// Makes a closure a kernel of the `native` device. Each launch calls it once, on the queue's
    /// thread, for the whole grid. If it panics, that queue fails.
    pub fn native_kernel(
        &self,
        name: &str,
        body: impl Fn(&native::Call) + Send + Sync + 'static,
    ) -> Result<Kernel> {
        fork::check()?;
        if self.backend() != "native" {
            return Err(Error::Unsupported(format!(
                "{self} cannot run a Rust closure: use `compile` or `load`"
            )));
        }
        let module = Loaded::new(self.0, None);
        let entry = module.entry(name, |_| Ok(native::kernel(body)))?;
        Ok(Kernel { entry, module })
    }
}

/// Code that a device has loaded: see [`Device::compile`] and [`Device::load`].
///
/// Clones are the same module. It can be dropped at any time, as can its kernels. Once they all
/// have been and their launches have ended, a later load or trim on the device unloads it.
#[derive(Clone)]
pub struct Module(Arc<Loaded>);

impl Module {
    /// The kernel of this name, which in C++ is the mangled one unless it is `extern "C"`.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        fork::check()?;
        let absent = || Error::InvalidArgument(format!("the module has no kernel named {name:?}"));
        let entry = self.0.entry(name, |module| {
            let (module, name) = module.zip(CString::new(name).ok()).ok_or_else(absent)?;
            module.kernel(&name)?.ok_or_else(absent)
        })?;
        let module = self.0.clone();
        Ok(Kernel { entry, module })
    }

    /// Bytes that [`Device::load`] takes on such a device and driver, to save compiling again.
    pub fn binary(&self) -> Result<Vec<u8>> {
        fork::check()?;
        self.0.raw().map_or(Ok(Vec::new()), |raw| raw.binary())
    }

    /// The device that loaded it.
    pub fn device(&self) -> Device {
        Device(self.0.device)
    }
}

/// What [`Queue::launch`](crate::Queue::launch) runs. It keeps its module loaded.
#[derive(Clone)]
pub struct Kernel {
    /// Dropped before `module`, so that the last reference is never this one.
    entry: Arc<Entry>,
    module: Arc<Loaded>,
}

impl Kernel {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.entry.name
    }

    /// Its parameters, its limits, and the local and scratch memory that it needs.
    pub fn info(&self) -> &KernelInfo {
        self.entry.raw.info()
    }

    /// The device whose queues can launch it.
    pub fn device(&self) -> Device {
        Device(self.module.device)
    }

    /// Hints how later launches of it should divide on-chip memory. Only CUDA and Level Zero listen.
    pub fn prefer(&self, cache: CachePreference) -> Result<()> {
        fork::check()?;
        self.entry.raw.prefer(cache)
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Module({:p} on {})", self.0, self.device())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({} on {})", self.name(), self.device())
    }
}
