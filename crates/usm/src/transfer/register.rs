//! The user's own memory as host memory.

use std::fmt;
use std::ptr::NonNull;

use bytemuck::Pod;

use crate::pool::Memory;
use crate::sync::fork;
use crate::{Buffer, Device, HostBuffer, Kind, Rejected, Result, Span, kind};

/// A [`HostBuffer`] that can only be read: see [`Device::register_source`].
///
/// ```compile_fail,E0277
/// # let device = usm::Device::select("native").unwrap();
/// let mut source = device.register_source(b"read only").unwrap();
/// device.queue().unwrap().fill(&mut source, 0_u8);
/// ```
pub struct SourceBuffer<T>(HostBuffer<T>);

impl<T> std::ops::Deref for SourceBuffer<T> {
    type Target = HostBuffer<T>;

    fn deref(&self) -> &HostBuffer<T> {
        &self.0
    }
}

impl<'a, T: Pod> From<&'a SourceBuffer<T>> for Span<'a, T, kind::Host> {
    fn from(source: &'a SourceBuffer<T>) -> Self {
        Self::from(&source.0)
    }
}

impl<T: Pod> fmt::Debug for SourceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SourceBuffer")
            .field(&Span::from(self))
            .finish()
    }
}

/// A box that may be moved while its contents are borrowed.
struct Parked<O>(*mut O);

// SAFETY: it owns the value, as a box would.
unsafe impl<O: Send> Send for Parked<O> {}

impl<O> Parked<O> {
    fn into_inner(self) -> O {
        // SAFETY: the pointer came from a box, and `drop` does not run.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0) }
    }
}

impl<O> Drop for Parked<O> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

impl Device {
    /// Turns memory such as a `Vec` or a writable mapping into a host buffer, without a copy.
    ///
    /// The buffer keeps the memory's address and alignment, and counts towards no limit. Dropping
    /// it does not block: `owner` is dropped on another thread once its work has ended. If the
    /// device cannot register the memory, the error gives `owner` back.
    ///
    /// ```
    /// # let device = usm::Device::select("native")?;
    /// let values = vec![1_u32, 2, 3];
    /// let address = values.as_ptr();
    /// let mut buffer = device.register(values)?;
    /// device.queue()?.fill(buffer.span_mut(1..)?, 7)?;
    /// assert_eq!((buffer.as_ptr(), buffer.host()?), (address, &[1, 7, 7][..]));
    /// # Ok::<(), usm::Error>(())
    /// ```
    pub fn register<T: Pod, O>(&self, owner: O) -> Result<HostBuffer<T>, Rejected<O>>
    where
        O: AsMut<[T]> + Send + 'static,
    {
        self.register_with(owner, false, |owner| owner.as_mut().into())
    }

    /// Like [`register`](Self::register), for memory that can only be read, such as a mapped file.
    pub fn register_source<T: Pod, O>(&self, owner: O) -> Result<SourceBuffer<T>, Rejected<O>>
    where
        O: AsRef<[T]> + Send + 'static,
    {
        self.register_with(owner, true, |owner| O::as_ref(owner).into())
            .map(SourceBuffer)
    }

    /// `borrow` gives a slice that it has borrowed from the owner, exclusively unless `read_only`.
    fn register_with<T: Pod, O: Send + 'static>(
        &self,
        owner: O,
        read_only: bool,
        borrow: impl FnOnce(&mut O) -> NonNull<[T]>,
    ) -> Result<HostBuffer<T>, Rejected<O>> {
        let owner = Parked(Box::into_raw(Box::new(owner)));
        // SAFETY: the value is not touched again until it is dropped or given back.
        let values = borrow(unsafe { &mut *owner.0 });
        let (ptr, len) = (values.cast(), values.len() * size_of::<T>());
        let range = NonNull::slice_from_raw_parts(ptr, len);
        // SAFETY: the borrow lasts as long as the owner, which is dropped after the registration.
        let register = || unsafe { self.0.raw.register(range, read_only) };
        match fork::check().and_then(|()| (len > 0).then(register).transpose()) {
            Ok(registration) => {
                let owner = Box::new((registration, owner));
                // SAFETY: the bytes are registered values, which only the buffer can change.
                let memory = unsafe { Memory::foreign(self.0, Kind::Host, ptr, len, owner) };
                Ok(Buffer::new(memory))
            }
            Err(error) => Err(Rejected {
                error,
                buffer: owner.into_inner(),
            }),
        }
    }
}
