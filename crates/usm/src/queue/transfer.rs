//! Moving the user's own memory to and from buffers.

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use bytemuck::Pod;

use super::Queue;
use super::ops::{WORTH_A_FENCE, check_lengths};
use super::staging::Piece;
use crate::order::{Mode, Turn, capture};
use crate::span::Bytes;
use crate::{Error, Kind, Result, Span, SpanMut};

/// Whether the CPU can do the transfer itself, now, at no extra cost.
fn is_at_hand(bytes: Bytes<'_>, mode: Mode) -> bool {
    let memory = bytes.memory;
    memory.kind() == Kind::Host && !memory.is_mapped() && memory.conflicts(mode).is_empty()
}

impl Queue {
    /// Copies a slice into a buffer or span of the same length.
    ///
    /// It has finished with the slice when it returns. It waits for the queue's earlier work only
    /// when the queue's 8 MiB of staging memory are full.
    pub fn upload<'a, T: Pod, K: 'a>(
        &self,
        src: &[T],
        dst: impl Into<SpanMut<'a, T, K>>,
    ) -> Result<()> {
        let dst = dst.into();
        check_lengths("upload", src.len(), dst.len())?;
        self.upload_bytes(bytemuck::cast_slice(src), dst.bytes())
    }

    /// Writes `src` to the start of `dst`, which is at least as long and is borrowed exclusively.
    pub(super) fn upload_bytes(&self, src: &[u8], dst: Bytes<'_>) -> Result<()> {
        capture::refuse("upload")?;
        if is_at_hand(dst, Mode::Write) {
            // SAFETY: the CPU may touch the range, no work does, and it cannot overlap a shared borrow.
            unsafe { dst.ptr().copy_from_nonoverlapping(src.as_ptr(), src.len()) };
            return Ok(());
        }
        let touches = [dst.touch(Mode::Write)];
        let mut offset = 0;
        while offset < src.len() {
            let piece = Piece::new(self.line, src.len() - offset)?;
            // SAFETY: the piece is ours alone, and no longer than the rest of `src`.
            unsafe {
                piece
                    .address
                    .ptr
                    .copy_from_nonoverlapping(src[offset..].as_ptr(), piece.len)
            };
            let turn = Turn::begin(self.line, &touches)?;
            // SAFETY: the turn checks, orders and stamps `dst`. The piece is dropped after the turn
            // is numbered, and is not reused until that number is done.
            unsafe {
                turn.queue()
                    .copy(piece.address, dst.address().offset(offset), piece.len)
            }?;
            turn.end(piece.len >= WORTH_A_FENCE || dst.memory.kind().is_host_accessible())?;
            offset += piece.len;
        }
        Ok(())
    }

    /// Copies a buffer or span into a slice of the same length, and waits for that.
    pub fn download<'a, T: Pod, K: 'a>(
        &self,
        src: impl Into<Span<'a, T, K>>,
        dst: &mut [T],
    ) -> Result<()> {
        let src = src.into();
        check_lengths("download", src.len(), dst.len())?;
        // SAFETY: the slice is exactly as long, and any bytes are a `T`.
        unsafe { self.download_bytes(src.bytes, dst.as_mut_ptr().cast()) }
    }

    /// Copies a buffer or span into a new vector, and waits for that.
    pub fn to_vec<'a, T: Pod, K: 'a>(&self, src: impl Into<Span<'a, T, K>>) -> Result<Vec<T>> {
        let src = src.into();
        let mut values = Vec::new();
        if values.try_reserve_exact(src.len()).is_err() {
            let cause =
                "the system has no room for a vector of that size: download it in parts".into();
            let report = self
                .line
                .device
                .out_of_memory(Kind::Host, src.bytes.len as u64, cause)?;
            return Err(Error::OutOfMemory(Box::new(report)));
        }
        let room: &mut [MaybeUninit<T>] = values.spare_capacity_mut();
        // SAFETY: there is room for the values, and once they are written any bytes are a `T`.
        unsafe {
            self.download_bytes(src.bytes, room.as_mut_ptr().cast())?;
            values.set_len(src.len());
        }
        Ok(values)
    }

    /// # Safety
    ///
    /// `dst` is valid for writing as many bytes as `src` has, and does not overlap it.
    pub(crate) unsafe fn download_bytes(&self, src: Bytes<'_>, dst: *mut u8) -> Result<()> {
        capture::refuse("download")?;
        if is_at_hand(src, Mode::Read) {
            // SAFETY: the CPU may touch the source, no work writes it, and the caller vouches for `dst`.
            unsafe { dst.copy_from_nonoverlapping(src.ptr(), src.len) };
            return Ok(());
        }
        let touches = [src.touch(Mode::Read)];
        let mut in_flight = VecDeque::new();
        let mut requested = 0;
        loop {
            // The device fills one piece while the CPU empties the one before.
            while requested < src.len && in_flight.len() < 2 {
                let piece = Piece::new(self.line, src.len - requested)?;
                let turn = Turn::begin(self.line, &touches)?;
                // SAFETY: as in `upload_bytes`.
                unsafe {
                    turn.queue()
                        .copy(src.address().offset(requested), piece.address, piece.len)
                }?;
                let offset = requested;
                requested += piece.len;
                in_flight.push_back((turn.end(true)?, piece, offset));
            }
            let Some((copied, piece, offset)) = in_flight.pop_front() else {
                return Ok(());
            };
            copied.wait()?;
            // SAFETY: the piece has been filled, and the caller vouches for `dst`.
            unsafe {
                dst.add(offset)
                    .copy_from_nonoverlapping(piece.address.ptr, piece.len)
            };
        }
    }
}
