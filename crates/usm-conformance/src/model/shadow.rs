//! What a buffer would hold if every operation ran to its end when it was called.

use std::ops::Range;

use fastrand::Rng;
use rangemap::RangeSet;

/// From 0 to `most`, with every order of magnitude as likely.
pub(super) fn length(rng: &mut Rng, most: usize) -> usize {
    (((most + 2) as f64).powf(rng.f64()) as usize - 1).min(most)
}

/// A range of `len` in `within`. Half of them start a multiple of 16 into it.
pub(super) fn place(rng: &mut Rng, len: usize, within: Range<usize>) -> Range<usize> {
    let start = within.start + (rng.usize(..=within.len() - len) & [!0, !15][rng.usize(..2)]);
    start..start + len
}

/// A part of `within`, which is often all of it.
pub(super) fn part(rng: &mut Rng, within: Range<usize>) -> Range<usize> {
    let len = match rng.u8(..4) {
        0 => within.len(),
        _ => length(rng, within.len()),
    };
    place(rng, len, within)
}

pub(super) struct Shadow {
    bytes: Vec<u8>,
    /// The rest has never been written, or last by a call that failed.
    known: RangeSet<usize>,
}

impl Shadow {
    pub(super) fn unknown(len: usize) -> Self {
        Self {
            bytes: vec![0; len],
            known: RangeSet::new(),
        }
    }

    pub(super) fn set(&mut self, at: usize, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.bytes[at..][..bytes.len()].copy_from_slice(bytes);
            self.known.insert(at..at + bytes.len());
        }
    }

    pub(super) fn forget(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.known.remove(range);
        }
    }

    /// The bytes of a range that is [known](Self::knows).
    pub(super) fn get(&self, range: &Range<usize>) -> &[u8] {
        &self.bytes[range.clone()]
    }

    pub(super) fn knows(&self, range: &Range<usize>) -> bool {
        self.known.gaps(range).next().is_none()
    }

    pub(super) fn known(&self) -> impl Iterator<Item = Range<usize>> {
        self.known.iter().cloned()
    }

    /// Some known bytes, or an empty range.
    pub(super) fn pick(&self, rng: &mut Rng) -> Range<usize> {
        let within = self.known().nth(rng.usize(..self.known.len().max(1)));
        part(rng, within.unwrap_or_default())
    }

    /// The shadow of a buffer that is this part of ours.
    pub(super) fn slice(&self, range: Range<usize>) -> Self {
        let mut slice = Self::unknown(range.len());
        for known in self.known() {
            let both = known.start.max(range.start)..known.end.min(range.end);
            if !both.is_empty() {
                slice.set(both.start - range.start, self.get(&both));
            }
        }
        slice
    }
}
