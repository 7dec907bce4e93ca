//! A proxy's modules.

use std::ffi::CStr;

use usm::{Result, backend};

use super::Log;

pub(super) struct Module {
    raw: Box<dyn backend::Module>,
    log: Log,
}

impl Module {
    pub(super) fn boxed(raw: Box<dyn backend::Module>, log: &Log) -> Box<dyn backend::Module> {
        log.call().objects += 1;
        let log = log.clone();
        Box::new(Self { raw, log })
    }
}

impl backend::Module for Module {
    fn kernel(&self, name: &CStr) -> Result<Option<Box<dyn backend::Kernel>>> {
        self.log.attempt("kernel")?;
        self.raw.kernel(name)
    }

    fn binary(&self) -> Result<Vec<u8>> {
        self.raw.binary()
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        self.log.call().objects -= 1;
    }
}
