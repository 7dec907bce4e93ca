//! Pages that pass between processes.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libloading::Library;
use usm_core::{Error, Page, Result, Sharing};
use usm_cuda_common::{check, output};

use super::{Mapper, PageHandle, Pages, Physical, Properties};
use crate::library::function;

const FILE_DESCRIPTOR: c_int = 1;
const FILE_DESCRIPTOR_SUPPORTED: c_int = 103;

pub(super) struct Calls {
    export: unsafe extern "C" fn(*mut c_int, PageHandle, c_int, u64) -> c_int,
    import: unsafe extern "C" fn(*mut PageHandle, usize, c_int) -> c_int,
}

impl Calls {
    pub(super) fn load(library: &Library) -> Option<Self> {
        // SAFETY: these are the signatures in `cuda.h`, where a descriptor passes as a pointer.
        unsafe {
            Some(Self {
                export: function(library, "cuMemExportToShareableHandle")?,
                import: function(library, "cuMemImportFromShareableHandle")?,
            })
        }
    }
}

impl Mapper {
    pub(super) fn can_share(&self) -> bool {
        self.calls.sharing.is_some() && self.calls.supports(self.device, FILE_DESCRIPTOR_SUPPORTED)
    }

    fn sharing(&self) -> Result<&Calls> {
        let lacks = || Error::Unsupported("cuda: the driver shares no memory: update it".into());
        self.calls.sharing.as_ref().ok_or_else(lacks)
    }
}

// SAFETY: a descriptor stands for one allocation, which the driver frees with its last reference.
unsafe impl Sharing for Pages {
    fn exportable_page(&self, bytes: usize) -> Result<Option<Box<dyn Page>>> {
        let properties = Properties {
            handle_types: FILE_DESCRIPTOR,
            ..self.0.properties()
        };
        self.0.create(bytes, &properties)
    }

    fn export(&self, page: &dyn Page) -> Result<OwnedFd> {
        let foreign = || Error::InvalidArgument("cuda: the page is another backend's".into());
        let page = page.downcast::<Physical>().ok_or_else(foreign)?.handle;
        let export = self.0.sharing()?.export;
        // SAFETY: the call writes one new descriptor, which is ours.
        let file = self.0.call(|_| unsafe {
            let call = |file| export(file, page, FILE_DESCRIPTOR, 0);
            output(|file| check("cuMemExportToShareableHandle", call(file)))
                .map(|file| OwnedFd::from_raw_fd(file))
        })?;
        // The driver does not say that its own is closed on `exec`. A copy is.
        file.try_clone().map_err(|error| {
            let (code, advice) = (error.raw_os_error(), "raise the limit on open files");
            let code = code.unwrap_or(0).into();
            Error::driver(crate::NAME, "fcntl", code, error.kind().to_string(), advice)
        })
    }

    fn import(&self, file: BorrowedFd<'_>, bytes: usize) -> Result<Box<dyn Page>> {
        let (import, file) = (self.0.sharing()?.import, file.as_raw_fd() as usize);
        // SAFETY: the call checks the descriptor, and writes one handle.
        let handle = self.0.call(|_| unsafe {
            let call = |page| import(page, file, FILE_DESCRIPTOR);
            output(|page| check("cuMemImportFromShareableHandle", call(page)))
        })?;
        Ok(self.0.page(handle, bytes))
    }
}
