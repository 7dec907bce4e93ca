//! Work on buffers: copies and fills.

use bytemuck::Pod;

use super::Queue;
use crate::order::{Mode, Turn, capture};
use crate::span::Bytes;
use crate::sync::fork;
use crate::{Error, Result, Span, SpanMut};

/// From this size on, a fence costs little beside a copy.
pub(crate) const WORTH_A_FENCE: usize = 64 << 10;
/// A fill that the driver cannot do starts with an upload of about this size.
const SEED: usize = 4 << 10;

#[inline]
pub(crate) fn check_lengths(call: &str, src: usize, dst: usize) -> Result<()> {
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
    /// Copies between buffers or spans of the same length, of any kinds and on any devices.
    ///
    /// Memory that this queue's device cannot reach goes through host memory. That blocks only if
    /// the devices are of different backends or platforms.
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

    pub(crate) fn copy_bytes(&self, src: Bytes<'_>, dst: Bytes<'_>) -> Result<()> {
        if dst.len == 0 {
            return fork::check();
        }
        if !(self.can_reach(src) && self.can_reach(dst)) {
            return self.copy_across(src, dst);
        }
        let touches = [src.touch(Mode::Read), dst.touch(Mode::Write)];
        let turn = Turn::begin_as(self.line, &touches, dst.len < WORTH_A_FENCE)?;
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
        let period = period(value);
        let Some(pattern) = period.filter(suits) else {
            return self.repeat(dst, period.unwrap_or(value));
        };
        let touches = [dst.touch(Mode::Write)];
        let turn = Turn::begin_as(self.line, &touches, dst.len < WORTH_A_FENCE)?;
        // SAFETY: the pattern suits the driver, and the turn checks, orders and stamps the range.
        unsafe { turn.queue().fill(dst.address(), pattern, dst.len) }?;
        turn.end(dst.memory.kind().is_host_accessible()).map(drop)
    }

    /// A fill that the driver has no call for: a kernel's, or else an upload of some of the values
    /// and copies that double them.
    fn repeat(&self, dst: Bytes<'_>, pattern: &[u8]) -> Result<()> {
        let touches = [dst.touch(Mode::Write)];
        let is_awaited = dst.memory.kind().is_host_accessible();
        let (at, len) = (dst.address(), dst.len);
        let turn = Turn::begin(self.line, &touches)?;
        // SAFETY: the pattern is a value or divides one, and the turn checks, orders and stamps `dst`.
        let is_filled = unsafe { turn.queue().repeat(at, pattern, len, false) }?;
        if is_filled {
            return turn.end(is_awaited).map(drop);
        }
        turn.cancel();
        let seeded = self.seed(dst, pattern)?;
        if seeded == len {
            return Ok(());
        }
        let turn = Turn::begin(self.line, &touches)?;
        // SAFETY: as above, and the seed comes first.
        let is_filled = unsafe { turn.queue().repeat(at, pattern, len, true) }?;
        let mut filled = if is_filled { len } else { seeded };
        while filled < len {
            let bytes = filled.min(len - filled);
            // SAFETY: the source ends where the destination starts or earlier, and both lie in `dst`.
            unsafe { turn.queue().copy(at, at.offset(filled), bytes) }?;
            filled += bytes;
        }
        turn.end(is_awaited).map(drop)
    }

    /// Writes whole values to the start of `dst`, and tells how many bytes they are.
    fn seed(&self, dst: Bytes<'_>, value: &[u8]) -> Result<usize> {
        if !capture::is_under_way() {
            let seed = value.repeat((SEED.min(dst.len) / value.len()).max(1));
            return self
                .upload_bytes(&seed, dst.part(0, seed.len()))
                .map(|()| seed.len());
        }
        // A graph cannot upload, so it writes one value in pieces that the driver can fill.
        let longest = self.line.device.raw.info().max_fill_pattern;
        let len = 1 << (longest | value.len() | dst.ptr().addr()).trailing_zeros();
        for (index, piece) in value.chunks(len).enumerate() {
            self.fill_bytes(dst.part(index * len, len), piece)?;
        }
        Ok(value.len())
    }
}
