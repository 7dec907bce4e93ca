//! Sharing buffers with other processes, which only Linux can.

use crate::pool::{Flavour, Memory};
use crate::{Error, Queue, Result};

pub(crate) fn allocate(_: &Queue, _: Flavour, _: usize, _: usize) -> Result<Memory> {
    Err(Error::Unsupported(
        "memory can be shared with another process only under Linux".into(),
    ))
}
