//! Hints about shared memory.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::Pod;
use parking_lot::Mutex;
use rangemap::RangeSet;
use usm_core::Address;

use super::Queue;
use crate::order::{Mode, Turn, capture};
use crate::pool::Memory;
use crate::span::Bytes;
use crate::sync::fork;
use crate::{Advice, Kind, Location, Result, Span, kind};

/// The pages of a pool that may carry advice. Their next owner withdraws it, so that a drop need not.
#[derive(Default)]
pub(crate) struct Advised {
    is_any: AtomicBool,
    pages: Mutex<RangeSet<usize>>,
}

impl Advised {
    #[inline]
    pub(super) fn is_any(&self) -> bool {
        self.is_any.load(Relaxed)
    }

    fn add(&self, range: Range<usize>) {
        let mut pages = self.pages.lock();
        pages.insert(range);
        self.is_any.store(true, Relaxed);
    }

    /// Tells whether any of the pages was there.
    fn remove(&self, range: Range<usize>) -> bool {
        let mut pages = self.pages.lock();
        let overlaps = pages.overlaps(&range);
        if overlaps {
            pages.remove(range);
            self.is_any.store(!pages.is_empty(), Relaxed);
        }
        overlaps
    }
}

/// The numbers of the pages that some bytes lie in.
fn pages(bytes: Bytes<'_>) -> Range<usize> {
    const PAGE: usize = 4096;
    let start = bytes.ptr().addr();
    start / PAGE..(start + bytes.len).div_ceil(PAGE)
}

impl Queue {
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
    /// advice. It lasts as long as the buffer, and drivers apply it to whole pages.
    pub fn advise<'a, T: Pod>(
        &self,
        span: impl Into<Span<'a, T, kind::Shared>>,
        advice: Advice,
    ) -> Result<()> {
        let span = span.into().bytes;
        self.give(span, advice)?;
        if advice != Advice::Reset && span.len > 0 {
            span.memory.pool().advised.add(pages(span));
        }
        Ok(())
    }

    fn give(&self, span: Bytes<'_>, advice: Advice) -> Result<()> {
        // SAFETY: as in `prefetch`.
        self.hint(span, |queue, at, bytes| unsafe {
            queue.advise(at, bytes, advice)
        })
    }

    /// Rids new memory of advice that was given for an earlier buffer.
    #[cold]
    pub(super) fn withdraw_advice(&self, memory: Memory) -> Result<Memory> {
        let (bytes, advised) = (Bytes::whole(&memory), &memory.pool().advised);
        if bytes.len > 0 && !capture::is_under_way() && advised.remove(pages(bytes)) {
            self.give(bytes, Advice::Reset)
                .inspect_err(|_| advised.add(pages(bytes)))?;
        }
        Ok(memory)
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
