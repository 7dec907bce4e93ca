//! Work on buffers: copies, fills and hints.

use bytemuck::Pod;
use usm_core::Address;

use super::Queue;
use crate::order::{Mode, Turn, capture};
use crate::span::Bytes;
use crate::sync::fork;
use crate::{Advice, Error, Kind, Location, Result, Span, SpanMut, kind};

/// From this size on, a fence costs little beside a copy.
pub(super) const WORTH_A_FENCE: usize = 64 << 10;
/// A fill that the driver cannot do starts with an upload of about this size.
const SEED: usize = 64 << 10;

#[inline]
pub(super) fn check_lengths(call: &str, src: usize, dst: usize) -> Result<()> {
    #[cold]
    fn mismatch(call: &str, src: usize, dst: usize) -> Error {
        Error::InvalidArgument(format!(
            "cannot {call} {src} values into {dst}: take a span of the longer side"
        ))
    }
    if src == dst {
        Ok(())
    } else {
        Err(mismatch(call, src, dst))
    }
}

/// The shortest prefix of `value`, a power of two long, that it is a repetition of.
fn period(value: &[u8]) -> Option<&[u8]> {
    let mut lengths = (0..=value.len().trailing_zeros()).map(|bits| 1 << bits);
    // Byte by byte, since a call to `memcmp` costs more than most values do.
    lengths
        .find(|&len| value[len..].iter().eq(&value[..value.len() - len]))
        .map(|len| &value[..len])
}

impl Queue {
    /// Copies between buffers or spans of the same length and of any kinds.
    #[inline]
    pub fn copy<'a, T: Pod, S: 'a, D: 'a>(
        &self,
        src: impl Into<Span<'a, T, S>>,
        dst: impl Into<SpanMut<'a, T, D>>,
    ) -> Result<()> {
        let (src, dst) = (src.into(), dst.into());
        check_lengths("copy", src.len(), dst.len())?;
        self.copy_bytes(src.bytes, dst.bytes())
    }

    fn copy_bytes(&self, src: Bytes<'_>, dst: Bytes<'_>) -> Result<()> {
        if dst.len == 0 {
            return fork::check();
        }
        let touches = [src.touch(Mode::Read), dst.touch(Mode::Write)];
        let turn = Turn::begin(self.line, &touches)?;
        // SAFETY: the borrows keep the ranges apart, and the turn checks, orders and stamps them.
        unsafe { turn.queue().copy(src.address(), dst.address(), dst.len) }?;
        // The CPU will want to read the result, or to refill the source, before later work ends.
        let is_awaited = |bytes: Bytes<'_>| bytes.memory.kind().is_host_accessible();
        turn.end(is_awaited(dst) || is_awaited(src) && src.len >= WORTH_A_FENCE)
            .map(drop)
    }

    /// Sets every value of a buffer or span.
    #[inline]
    pub fn fill<'a, T: Pod, K: 'a>(
        &self,
        dst: impl Into<SpanMut<'a, T, K>>,
        value: T,
    ) -> Result<()> {
        self.fill_bytes(dst.into().bytes(), bytemuck::bytes_of(&value))
    }

    pub(crate) fn fill_bytes(&self, dst: Bytes<'_>, value: &[u8]) -> Result<()> {
        if dst.len == 0 {
            return fork::check();
        }
        let longest = self.line.device.raw.info().max_fill_pattern;
        let suits = |pattern: &&[u8]| {
            pattern.len() <= longest && dst.ptr().addr().is_multiple_of(pattern.len())
        };
        let Some(pattern) = period(value).filter(suits) else {
            return self.fill_by_copies(dst, value);
        };
        let touches = [dst.touch(Mode::Write)];
        let turn = Turn::begin(self.line, &touches)?;
        // SAFETY: the pattern suits the driver, and the turn checks, orders and stamps the range.
        unsafe { turn.queue().fill(dst.address(), pattern, dst.len) }?;
        turn.end(dst.memory.kind().is_host_accessible()).map(drop)
    }

    /// Writes some of the values, and doubles them until the range is full.
    fn fill_by_copies(&self, dst: Bytes<'_>, value: &[u8]) -> Result<()> {
        let mut filled = self.seed(dst, value)?;
        if filled == dst.len {
            return Ok(());
        }
        let touches = [dst.touch(Mode::Write)];
        let turn = Turn::begin(self.line, &touches)?;
        while filled < dst.len {
            let bytes = filled.min(dst.len - filled);
            // SAFETY: the source ends where the destination starts or earlier, both lie in `dst`,
            // and the turn checks, orders and stamps that.
            unsafe {
                turn.queue()
                    .copy(dst.address(), dst.address().offset(filled), bytes)
            }?;
            filled += bytes;
        }
        turn.end(dst.memory.kind().is_host_accessible()).map(drop)
    }

    /// Writes whole values to the start of `dst`, and tells how many bytes they are.
    fn seed(&self, dst: Bytes<'_>, value: &[u8]) -> Result<usize> {
        if !capture::is_under_way() {
            let seed = value.repeat((SEED.min(dst.len) / value.len()).max(1));
            return self.upload_bytes(&seed, dst).map(|()| seed.len());
        }
        // A graph cannot upload, so it writes one value in pieces that the driver can fill.
        let longest = self.line.device.raw.info().max_fill_pattern;
        let len = 1 << (longest | value.len() | dst.ptr().addr()).trailing_zeros();
        for (offset, piece) in (dst.offset..).step_by(len).zip(value.chunks(len)) {
            self.fill_bytes(Bytes { offset, len, ..dst }, piece)?;
        }
        Ok(value.len())
    }

    /// Moves shared memory ahead of its use. It does nothing on a device that cannot.
    pub fn prefetch<'a, T: Pod>(
        &self,
        span: impl Into<Span<'a, T, kind::Shared>>,
        to: Location,
    ) -> Result<()> {
        // SAFETY: `hint` passes a range of this device's shared memory, ordered as a read.
        self.hint(span.into().bytes, |queue, at, bytes| unsafe {
            queue.prefetch(at, bytes, to)
        })
    }

    /// Tells the driver how shared memory will be used. It does nothing on a device that takes no
    /// advice. Advice stays with the memory: [reset](Advice::Reset) it before dropping the buffer.
    pub fn advise<'a, T: Pod>(
        &self,
        span: impl Into<Span<'a, T, kind::Shared>>,
        advice: Advice,
    ) -> Result<()> {
        // SAFETY: as in `prefetch`.
        self.hint(span.into().bytes, |queue, at, bytes| unsafe {
            queue.advise(at, bytes, advice)
        })
    }

    fn hint(
        &self,
        span: Bytes<'_>,
        call: impl FnOnce(&mut dyn usm_core::Queue, Address, usize) -> Result<()>,
    ) -> Result<()> {
        debug_assert_eq!(span.memory.kind(), Kind::Shared);
        if span.len == 0 || capture::is_under_way() {
            return fork::check();
        }
        let touches = [span.touch(Mode::Read)];
        let turn = Turn::begin(self.line, &touches)?;
        call(&mut *turn.queue(), span.address(), span.len)?;
        turn.end(false).map(drop)
    }
}
