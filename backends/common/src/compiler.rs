//! NVRTC and hiprtc, whose calls differ only in their prefix.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use libloading::Library;
use usm_core::support::open_library;
use usm_core::{Error, Result};

type Program = *mut c_void;
type Texts = *const *const c_char;

/// A run-time compiler. It is never unloaded, as LLVM does not survive that.
pub struct Compiler {
    library: &'static Library,
    prefix: &'static str,
}

impl Compiler {
    /// Opens the first of `names` that the dynamic linker finds, or that is in `install_dir`.
    /// The error lists why none could be.
    ///
    /// # Safety
    ///
    /// A library of such a name is NVRTC or hiprtc, and `prefix` starts its functions' names.
    pub unsafe fn open(
        prefix: &'static str,
        names: &[&str],
        install_dir: &str,
    ) -> Result<Self, String> {
        // SAFETY: the caller vouched for the library, whose initialisers have no preconditions.
        let library = open_library(names, Some(install_dir), |path| unsafe {
            Library::new(path)
        })?;
        let library = Box::leak(Box::new(library));
        Ok(Self { library, prefix })
    }

    /// The function whose name is the prefix and then `name`.
    ///
    /// # Safety
    ///
    /// If it exists, it is of type `F`.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        let name = [self.prefix, name].concat();
        // SAFETY: the caller vouched for the type.
        let found = unsafe { self.library.get::<F>(&name) }.map(|symbol| *symbol);
        found.map_err(|_| Error::Unavailable(format!("the compiler has no {name}: update it")))
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        Err(Error::Unavailable(format!(
            "{}{call} failed with status {status}: check that the compiler is wholly installed",
            self.prefix
        )))
    }

    /// What the functions `Get{what}Size` and `Get{what}` give.
    ///
    /// # Safety
    ///
    /// The program is live, and `what` is a log or a kind of code.
    unsafe fn fetch(&self, program: Program, what: &str) -> Result<Vec<u8>> {
        type Get<T> = unsafe extern "C" fn(Program, *mut T) -> c_int;
        let (measure, get, mut size) = (format!("Get{what}Size"), format!("Get{what}"), 0);
        // SAFETY: all such pairs have these signatures, and the second writes `size` bytes.
        unsafe {
            let status = self.function::<Get<usize>>(&measure)?(program, &mut size);
            self.check(&measure, status)?;
            let mut bytes = vec![0; size + 1];
            let status = self.function::<Get<u8>>(&get)?(program, bytes.as_mut_ptr());
            bytes.truncate(size);
            self.check(&get, status).map(|()| bytes)
        }
    }

    /// Compiles `source` for the target that `option` names.
    ///
    /// # Safety
    ///
    /// `output` is a kind of code that the compiler gives: `CUBIN`, `PTX` or `Code`.
    pub unsafe fn compile(&self, source: &CStr, option: &str, output: &str) -> Result<Vec<u8>> {
        type Create = unsafe extern "C" fn(
            *mut Program,
            *const c_char,
            *const c_char,
            c_int,
            Texts,
            Texts,
        ) -> c_int;
        type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;
        type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

        let option = CString::new(option).unwrap_or_default();
        let (source, name, mut program) = (source.as_ptr(), c"usm".as_ptr(), null_mut());
        // SAFETY: these are the signatures in both headers, every string is terminated, and the
        // program is live until it is destroyed.
        unsafe {
            let create: Create = self.function("CreateProgram")?;
            let compile: Compile = self.function("CompileProgram")?;
            let destroy: Destroy = self.function("DestroyProgram")?;
            let status = create(&mut program, source, name, 0, null(), null());
            self.check("CreateProgram", status)?;
            let code = match compile(program, 1, &option.as_ptr()) {
                0 => self.fetch(program, output),
                _ => self
                    .fetch(program, "ProgramLog")
                    .and_then(|log| Err(Error::compile(self.prefix, &log))),
            };
            destroy(&mut program);
            code
        }
    }
}
