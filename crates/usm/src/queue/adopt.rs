//! Buffers over memory that another library allocated.

use std::ptr::NonNull;

use bytemuck::Pod;

use super::Queue;
use super::alloc::bytes_of;
use crate::pool::Memory;
use crate::span::check_cast;
use crate::sync::fork;
use crate::{Buffer, Error, Kind, Rejected, Result, UsmKind};

impl Queue {
    /// A buffer over `len` values at `ptr`, which last as long as `owner`. All that has been enqueued
    /// on this queue so far, by anyone, counts as having written them.
    ///
    /// The buffer keeps the memory's alignment, and counts towards no statistic or limit. Dropping
    /// it does not block: `owner` is dropped on another thread, once the buffer's work has ended
    /// and no graph has it. An error gives `owner` back.
    ///
    /// ```
    /// let queue = usm::Device::select("native")?.queue()?;
    /// let mut values = vec![1_u32, 2, 3];
    /// // SAFETY: `native` reaches all memory, and only the buffer uses the vector from now on.
    /// let buffer: usm::DeviceBuffer<u32> = unsafe { queue.adopt(values.as_mut_ptr(), 3, values) }?;
    /// assert_eq!(queue.to_vec(&buffer)?, [1, 2, 3]);
    /// # Ok::<(), usm::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the values are memory of kind `K` in the device's
    /// [context](crate::Device::context), initialised if the CPU may touch that kind. All other work
    /// on them has ended, was enqueued on this queue earlier, or is declared to
    /// [`external`](Self::external).
    pub unsafe fn adopt<T: Pod, K: UsmKind, O: Send + 'static>(
        &self,
        ptr: *mut T,
        len: usize,
        owner: O,
    ) -> Result<Buffer<T, K>, Rejected<O>> {
        let (ptr, bytes) = match self.check_foreign(ptr, len, K::KIND) {
            Ok(range) => range,
            Err(error) => {
                let buffer = owner;
                return Err(Rejected { error, buffer });
            }
        };
        let (device, owner) = (self.line.device, Box::new(owner));
        // SAFETY: the caller vouched for the memory, and its kind needs no mapping.
        let mut buffer =
            Buffer::new(unsafe { Memory::foreign(device, K::KIND, ptr, bytes, owner) });
        buffer.assume_written(self);
        Ok(buffer)
    }

    /// Like [`adopt`](Self::adopt), for memory that stays the caller's.
    ///
    /// # Safety
    ///
    /// As for `adopt`, until the buffer and every graph that touches it have been dropped and their
    /// work has ended. [`Buffer::ready`] tells when that is.
    pub unsafe fn borrow<T: Pod, K: UsmKind>(
        &self,
        ptr: *mut T,
        len: usize,
    ) -> Result<Buffer<T, K>> {
        // SAFETY: the caller answers for the memory for as long as anything uses it.
        Ok(unsafe { self.adopt(ptr, len, ()) }?)
    }

    fn check_foreign<T>(
        &self,
        ptr: *mut T,
        len: usize,
        kind: Kind,
    ) -> Result<(NonNull<u8>, usize)> {
        fork::check()?;
        let (device, bytes) = (self.line.device, bytes_of::<T>(len)?);
        if kind.is_host_accessible() && device.raw.needs_mapping(kind) {
            return Err(Error::Unsupported(format!(
                "{} must map {kind} memory for the CPU, which it can only do with its own: \
                 take it as device memory",
                device.name()
            )));
        }
        check_cast::<T>(ptr.cast(), bytes)?;
        match NonNull::new(ptr) {
            None if len == 0 => Ok((NonNull::<T>::dangling().cast(), 0)),
            Some(ptr) if ptr.addr().checked_add(bytes).is_some() => Ok((ptr.cast(), bytes)),
            _ => Err(Error::InvalidArgument(format!(
                "there cannot be {bytes} bytes at {ptr:?}"
            ))),
        }
    }
}
