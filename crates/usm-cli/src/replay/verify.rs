//! Marks that show whether a block was left alone while it lived.
//!
//! They are written by fills and read back in batches, so the CPU waits once in thousands of marks
//! and a block is freed with its reads still pending, which tests the pool's ordering too.

use std::ops::Range;

use anyhow::{Result, ensure};
use usm::{DeviceBuffer, HostBuffer, Queue};

/// The smallest page, so that every page of a block has a mark.
const STRIDE: usize = 2 << 20;
/// The longest pattern that every driver fills with.
const WORD: usize = size_of::<u32>();
const BATCH: usize = 4096;

/// Where a block has marks: a word every [`STRIDE`], the last whole word, and each byte after that.
fn places(bytes: usize) -> impl Iterator<Item = Range<usize>> {
    let whole = bytes / WORD * WORD;
    let last = whole.checked_sub(WORD).filter(|last| last % STRIDE != 0);
    let words = (0..whole).step_by(STRIDE).chain(last);
    (words.map(|at| at..at + WORD)).chain((whole..bytes).map(|at| at..at + 1))
}

/// The marks of one block.
#[derive(Clone, Copy, Debug, Default)]
pub struct Marks {
    /// How many blocks, and how many marks, came before.
    block: u64,
    first: u32,
}

impl Marks {
    /// Returns these marks for a block of this size, and moves on to the next block's.
    pub(super) fn take(&mut self, bytes: usize) -> Self {
        let next = Self {
            block: self.block + 1,
            first: self.first.wrapping_add((bytes / STRIDE + 2 + WORD) as u32),
        };
        std::mem::replace(self, next)
    }

    /// Each place with its value. An odd factor keeps 2^32 consecutive words distinct.
    fn values(self, bytes: usize) -> impl Iterator<Item = (Range<usize>, [u8; WORD])> {
        let value = move |index| self.first.wrapping_add(index).wrapping_mul(0x9e37_79b1);
        places(bytes).zip((1..).map(move |index| value(index).to_ne_bytes()))
    }

    pub(super) fn write(self, queue: &Queue, buffer: &mut DeviceBuffer<u8>) -> usm::Result<()> {
        self.values(buffer.len()).try_for_each(|(place, value)| {
            let span = buffer.span_mut(place)?;
            match span.len() {
                WORD => queue.fill(span.cast()?, value),
                _ => queue.fill(span, value[0]),
            }
        })
    }
}

struct Expected {
    block: u64,
    place: Range<usize>,
    value: [u8; WORD],
}

/// The marks that are on their way back on one queue.
#[derive(Default)]
pub(super) struct Readback {
    found: Option<HostBuffer<u8>>,
    expected: Vec<Expected>,
    pub(super) verified: u64,
}

impl Readback {
    pub(super) fn request(
        &mut self,
        queue: &Queue,
        buffer: &DeviceBuffer<u8>,
        marks: Marks,
    ) -> Result<()> {
        for (place, value) in marks.values(buffer.len()) {
            if self.expected.len() == BATCH {
                self.compare()?;
            }
            let found = match &mut self.found {
                Some(found) => found,
                None => self.found.insert(queue.alloc_zeroed(BATCH * WORD)?),
            };
            let at = self.expected.len() * WORD;
            let room = found.span_mut(at..at + place.len())?;
            queue.copy(buffer.span(place.clone())?, room)?;
            self.expected.push(Expected {
                block: marks.block,
                place,
                value,
            });
        }
        Ok(())
    }

    /// Waits for the marks requested so far, and fails if one has changed.
    pub(super) fn compare(&mut self) -> Result<()> {
        let Some(found) = &self.found else {
            return Ok(());
        };
        for (expected, found) in self.expected.drain(..).zip(found.host()?.chunks(WORD)) {
            let len = expected.place.len();
            let (written, found) = (&expected.value[..len], &found[..len]);
            ensure!(
                found == written,
                "allocation {} of the log was overwritten while it was live: \
                 offset {} holds {found:02x?}, not {written:02x?}",
                expected.block + 1,
                expected.place.start,
            );
            self.verified += 1;
        }
        Ok(())
    }
}
