//! Sharing buffers with other processes.

mod export;

use std::os::fd::AsFd;

use bytemuck::Pod;
use usm_core::{Sharing, VirtualMemory};

pub use self::export::Export;
use crate::device::DeviceState;
use crate::order::{Mode, capture};
use crate::pool::exportable::page_size;
use crate::pool::{ALIGN, Flavour, Memory};
use crate::span::{Bytes, check_cast};
use crate::sync::fork;
use crate::{Buffer, Device, DeviceBuffer, Error, Kind, Queue, Result};

fn sharing(device: &DeviceState) -> Result<(&dyn VirtualMemory, &dyn Sharing)> {
    let memory = device.raw.virtual_memory();
    (memory.and_then(|memory| Some((memory, memory.sharing()?)))).ok_or_else(|| {
        Error::Unsupported(format!(
            "{} cannot share memory with another process: download it, and send the bytes",
            device.name()
        ))
    })
}

/// Memory for [`Options::exportable`](crate::Options::exportable).
pub(crate) fn allocate(
    queue: &Queue,
    flavour: Flavour,
    len: usize,
    align: usize,
) -> Result<Memory> {
    capture::refuse("allocate an exportable buffer")?;
    let device = queue.line.device;
    let (pages, sharing) = sharing(device)?;
    if flavour.kind != Kind::Device || flavour.dedicated {
        return Err(Error::InvalidArgument(
            "only device memory that is not dedicated can be exportable".into(),
        ));
    }
    let (pool, align) = (device.pool(Kind::Device.into()), align.max(ALIGN));
    if len == 0 {
        return pool.allocate_aligned(queue.line, 0, align);
    }
    let memory =
        pool.allocate_exportable(pages, |size| sharing.exportable_page(size), len, align)?;
    // A driver may hand a process its own old pages, and the importer can map all of this one.
    let page = Bytes {
        memory: &memory,
        offset: 0,
        len: page_size(len),
    };
    queue.fill_bytes(page, &[0])?;
    Ok(memory)
}

impl<T: Pod, K> Buffer<T, K> {
    /// A handle with which another process can [import](Device::import) this buffer, which was
    /// allocated as [exportable](crate::Options::exportable). It waits for the buffer's work.
    ///
    /// The memory lasts while any process has the buffer or a handle, so it outlives this one.
    ///
    /// ```
    /// use std::os::unix::net::UnixStream;
    /// use usm::{DeviceBuffer, Export, Options};
    ///
    /// let device = usm::Device::select("cuda,native")?;
    /// let queue = device.queue()?;
    /// let (here, there) = UnixStream::pair()?;
    ///
    /// let mut weights: DeviceBuffer<f32> = queue.alloc_with(3, Options::new().exportable())?;
    /// queue.fill(&mut weights, 0.5)?;
    /// // SAFETY: this side does not touch the buffer again.
    /// unsafe { weights.export() }?.send(&here)?;
    ///
    /// // In the other process:
    /// // SAFETY: as above.
    /// let seen: DeviceBuffer<f32> = unsafe { device.import(&Export::receive(&there)?) }?;
    /// assert_eq!(queue.to_vec(&seen)?, [0.5; 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    ///
    /// Nothing orders work on the buffer with work on its imports. Before one of them writes, the
    /// others' work has ended, and they start none until that write has.
    pub unsafe fn export(&self) -> Result<Export> {
        capture::refuse("export a buffer")?;
        let (memory, device) = (&self.memory, self.memory.device());
        let (_, sharing) = sharing(device)?;
        let mapping = memory.mapping().ok_or_else(|| {
            Error::InvalidArgument(
                "only a whole buffer that was allocated with Options::exportable, and is not \
                 empty, can be exported"
                    .into(),
            )
        })?;
        memory.conflicts(Mode::Write).wait()?;
        let file = sharing.export(&*mapping.page)?;
        Ok(Export::new(file, memory.len(), identity(device)))
    }
}

impl Device {
    /// The buffer that a process has [exported](Buffer::export) from this same device. It counts
    /// towards no statistic or limit here.
    ///
    /// # Safety
    ///
    /// As for [`Buffer::export`].
    pub unsafe fn import<T: Pod>(&self, export: &Export) -> Result<DeviceBuffer<T>> {
        fork::check()?;
        let (pages, sharing) = sharing(self.0)?;
        let (theirs, ours, len) = (export.device(), identity(self.0), export.len_bytes());
        if theirs != ours {
            return Err(Error::InvalidArgument(format!(
                "the buffer was exported from {theirs:?}, but {self} is {ours:?}"
            )));
        }
        let page = sharing.import(export.as_fd(), page_size(len))?;
        let memory = Memory::import(self.0, pages, page, len)?;
        check_cast::<T>(memory.ptr(), len)?;
        Ok(Buffer::new(memory))
    }
}

/// What names a device in every process, as its ordinal does not.
fn identity(device: &DeviceState) -> String {
    let info = device.raw.info();
    let words = [Some(info.backend), info.uuid.as_deref()];
    let mut identity = Vec::from_iter(words.into_iter().flatten()).join(" ");
    identity.truncate(identity.floor_char_boundary(export::DEVICE_BYTES));
    identity
}
