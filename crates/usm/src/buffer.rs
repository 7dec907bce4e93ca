//! Owned, typed memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;

use crate::order::Mode;
use crate::pool::Memory;
use crate::span::check_cast;
use crate::sync::fork;
use crate::{Device, Error, HostAccessible, Kind, Mark, Result, Span, SpanMut, UsmKind, kind};

/// Memory of kind `K` that holds values of type `T`, made by a [`Queue`](crate::Queue).
///
/// It can be used on any queue that reaches it, and dropped at any time on any thread. Work that
/// touches it is ordered, and its memory is not reused before that work has ended.
pub struct Buffer<T, K> {
    pub(crate) memory: Memory,
    marker: PhantomData<(T, K)>,
}

/// A buffer in pinned system memory.
pub type HostBuffer<T> = Buffer<T, kind::Host>;
/// A buffer in a device's own memory.
pub type DeviceBuffer<T> = Buffer<T, kind::Device>;
/// A buffer that both the CPU and its device can touch.
pub type SharedBuffer<T> = Buffer<T, kind::Shared>;
/// A buffer whose [kind](Buffer::kind) is known only at run time. It converts to and from the others.
pub type AnyBuffer<T> = Buffer<T, AnyKind>;

/// Marks an [`AnyBuffer`].
#[derive(Debug)]
pub enum AnyKind {}

/// An error, together with the buffer that the failed call had taken.
#[derive(Debug)]
pub struct Rejected<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffer, unchanged.
    pub buffer: B,
}

impl<T: Pod, K> Buffer<T, K> {
    /// The memory is of kind `K`, aligned for `T`, and a whole number of them long.
    #[inline]
    pub(crate) fn new(memory: Memory) -> Self {
        const { assert!(size_of::<T>() != 0, "a buffer cannot hold a type of size 0") };
        Self {
            memory,
            marker: PhantomData,
        }
    }

    /// The number of values.
    #[inline]
    pub fn len(&self) -> usize {
        self.memory.len() / size_of::<T>()
    }

    /// Whether it has no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of the first value, the same for the CPU and the device.
    ///
    /// Work that uses it must be declared to [`Queue::external`](crate::Queue::external).
    #[inline]
    pub fn as_ptr(&self) -> *const T {
        self.memory.ptr().cast()
    }

    /// The same address, for writing.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.memory.ptr().cast()
    }

    /// Its kind.
    pub fn kind(&self) -> Kind {
        self.memory.kind()
    }

    /// The device that it was allocated on.
    pub fn device(&self) -> Device {
        Device(self.memory.device())
    }

    /// Its label in [reports](Device::report). The halves of a split buffer have one between them.
    pub fn label(&self) -> Option<Arc<str>> {
        self.memory.label()
    }

    /// Gives it a label, in place of any earlier one.
    pub fn set_label(&mut self, label: impl Into<Arc<str>>) {
        self.memory.set_label(label.into());
    }

    /// A part of it, for reading.
    #[inline]
    pub fn span(&self, range: impl RangeBounds<usize>) -> Result<Span<'_, T, K>> {
        Span::from(self).span(range)
    }

    /// A part of it, for writing.
    #[inline]
    pub fn span_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SpanMut<'_, T, K>> {
        SpanMut::from(self).into_span_mut(range)
    }

    /// Parts of it that do not overlap, for writing: see [`SpanMut::into_parts`].
    pub fn parts(
        &mut self,
        ranges: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Vec<SpanMut<'_, T, AnyKind>>> {
        SpanMut::from(self).into_parts(ranges)
    }

    /// The same bytes as values of another type, if their length and address suit it.
    pub fn cast<U: Pod>(self) -> Result<Buffer<U, K>, Rejected<Self>> {
        match check_cast::<U>(self.memory.ptr(), self.memory.len()) {
            Ok(()) => Ok(Buffer::new(self.memory)),
            Err(error) => Err(Rejected {
                error,
                buffer: self,
            }),
        }
    }

    /// The first `at` values and the rest, as buffers that are ordered separately. The memory is
    /// freed when both have been dropped.
    ///
    /// The values stay where they are, except in host and shared memory on coarse-grained SVM,
    /// which can only be mapped whole: there they are copied.
    ///
    /// ```
    /// # let device = usm::Device::from_env()?;
    /// let (a, b) = (device.queue()?, device.queue()?);
    /// let cache: usm::DeviceBuffer<u32> = a.alloc(6)?;
    /// let (mut keys, mut values) = cache.split_at(2)?;
    /// a.fill(&mut keys, 1)?;
    /// b.fill(&mut values, 2)?; // does not wait for `a`
    /// assert_eq!((b.to_vec(&keys)?, a.to_vec(&values)?), (vec![1; 2], vec![2; 4]));
    /// # Ok::<(), usm::Error>(())
    /// ```
    pub fn split_at(self, at: usize) -> Result<(Self, Self), Rejected<Self>> {
        let copies = fork::check().and_then(|()| {
            let halves = (self.span(..at)?, self.span(at..)?);
            self.memory
                .is_mapped()
                .then(|| Ok((self.copy_of(halves.0)?, self.copy_of(halves.1)?)))
                .transpose()
        });
        match copies {
            Ok(Some(copies)) => Ok(copies),
            Ok(None) => Ok(self.memory.split(at * size_of::<T>()).map(Self::new).into()),
            Err(error) => Err(Rejected {
                error,
                buffer: self,
            }),
        }
    }

    fn copy_of(&self, part: Span<'_, T, K>) -> Result<Self> {
        let queue = self.device().queue()?;
        let mut copy = queue.alloc_in(self.memory.pool(), part.len(), 1)?;
        queue.copy(part, &mut copy)?;
        if let Some(label) = self.label() {
            copy.set_label(label);
        }
        Ok(copy)
    }

    /// The reads and writes of it that have been enqueued so far, on every queue.
    pub fn ready(&self) -> Mark {
        Mark::new(|| self.memory.conflicts(Mode::Write))
    }
}

impl<T: Pod, K: HostAccessible> Buffer<T, K> {
    /// Its values, after waiting for the work that writes them.
    #[inline]
    pub fn host(&self) -> Result<&[T]> {
        Span::from(self).host()
    }

    /// Its values, after waiting for the work that reads or writes them.
    #[inline]
    pub fn host_mut(&mut self) -> Result<&mut [T]> {
        SpanMut::from(self).into_host_mut()
    }
}

impl<T: Pod> AnyBuffer<T> {
    fn check_kind(&self, kind: Kind) -> Result<()> {
        let refuse =
            || Error::InvalidArgument(format!("a {} buffer is not a {kind} buffer", self.kind()));
        (self.kind() == kind).then_some(()).ok_or_else(refuse)
    }

    /// All of it as a span of kind `K`, if that is its kind.
    ///
    /// ```
    /// use usm::{AnyBuffer, Kind, Options, kind};
    ///
    /// # let queue = usm::Device::from_env()?.queue()?;
    /// let mut buffer: AnyBuffer<u8> = queue.alloc_any(Kind::Host, 2, Options::new())?;
    /// buffer.as_kind_mut::<kind::Host>()?.host_mut()?.fill(7);
    /// assert_eq!(buffer.as_kind::<kind::Host>()?.host()?, [7, 7]);
    /// assert!(buffer.as_kind::<kind::Shared>().is_err());
    /// # Ok::<(), usm::Error>(())
    /// ```
    pub fn as_kind<K: UsmKind>(&self) -> Result<Span<'_, T, K>> {
        self.check_kind(K::KIND)
            .map(|()| Span::from(self).with_kind())
    }

    /// The same, for writing.
    pub fn as_kind_mut<K: UsmKind>(&mut self) -> Result<SpanMut<'_, T, K>> {
        self.check_kind(K::KIND)
            .map(|()| SpanMut::from(self).with_kind())
    }
}

impl<T: Pod, K: UsmKind> From<Buffer<T, K>> for AnyBuffer<T> {
    fn from(buffer: Buffer<T, K>) -> Self {
        Self::new(buffer.memory)
    }
}

impl<T: Pod, K: UsmKind> TryFrom<AnyBuffer<T>> for Buffer<T, K> {
    type Error = Rejected<AnyBuffer<T>>;

    fn try_from(buffer: AnyBuffer<T>) -> Result<Self, Self::Error> {
        match buffer.check_kind(K::KIND) {
            Ok(()) => Ok(Self::new(buffer.memory)),
            Err(error) => Err(Rejected { error, buffer }),
        }
    }
}

impl<T: Pod, K> fmt::Debug for Buffer<T, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Buffer").field(&Span::from(self)).finish()
    }
}

impl<B> fmt::Display for Rejected<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B: fmt::Debug> std::error::Error for Rejected<B> {}

impl<B> From<Rejected<B>> for Error {
    fn from(rejected: Rejected<B>) -> Self {
        rejected.error
    }
}
