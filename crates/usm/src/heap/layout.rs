//! Where a heap keeps what. This mirrors `device/header.h`, `pages.h` and `bump.h`.

use std::ops::Range;

use bytesize::ByteSize;

use super::{HeapMode, HeapUsage};
use crate::{Error, Result};

/// The bytes that sizes are counted in.
const UNIT: usize = 16;
/// The words of a cache line.
const LINE: usize = 32;
/// The words that count failures, low one first.
pub(super) const FAILURES: Range<usize> = LINE..LINE + 2;
const TABLES_AT: usize = 2 * LINE;
/// The words of one shard in one bitmap of the index.
const ROWS: usize = 16;
const BITMAPS: usize = 50;
const TAG_SHIFT: u32 = 24;
const FREE: usize = 0;
const RUN: usize = 255;

const PAGE_BYTES: Range<usize> = 4 << 10..128 << 10;
/// Pages grow once a heap would have more than this many.
const ENOUGH_PAGES: usize = 2048;
const MOST_REGIONS: usize = 32;
const LEAST_REGION_BYTES: usize = 256 << 10;
/// Keeps every figure of the header within 32 bits, and a region within 2^30 units.
const MOST_BYTES: u64 = 512 << 30;

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub(super) mode: HeapMode,
    /// Pages; in bump mode, regions.
    parts: usize,
    part_units: usize,
    shards: usize,
}

impl Layout {
    pub(super) fn new(bytes: usize, mode: HeapMode) -> Result<Self> {
        let most = MOST_BYTES.min(isize::MAX as u64);
        if !(1..=most).contains(&(bytes as u64)) {
            return Err(Error::InvalidArgument(format!(
                "a heap must have from 1 byte to {}, not {bytes} bytes",
                ByteSize(most)
            )));
        }
        let (parts, part_units, shards) = match mode {
            HeapMode::General => {
                let page = (bytes / ENOUGH_PAGES).next_power_of_two();
                let page = page.clamp(PAGE_BYTES.start, PAGE_BYTES.end);
                let pages = bytes.div_ceil(page);
                let shards = pages.div_ceil(32 * ROWS).next_power_of_two();
                (pages, page / UNIT, shards)
            }
            HeapMode::Bump => {
                let regions = 1 << (bytes / LEAST_REGION_BYTES).clamp(1, MOST_REGIONS).ilog2();
                (regions, bytes.div_ceil(regions * UNIT), regions)
            }
        };
        Ok(Self {
            mode,
            parts,
            part_units,
            shards,
        })
    }

    pub(super) fn block_bytes(&self) -> usize {
        self.parts * self.part_units * UNIT
    }

    /// Where a table begins that follows this many words for each row of each shard.
    fn table(&self, words_per_row: usize) -> usize {
        TABLES_AT + words_per_row * ROWS * self.shards
    }

    /// The words before the first block.
    pub(super) fn bookkeeping(&self) -> usize {
        let words = match self.mode {
            HeapMode::General => self.table(BITMAPS + 64) + self.parts * self.part_units / 32,
            HeapMode::Bump => self.states().end,
        };
        words.next_multiple_of(2 * LINE)
    }

    /// The words that say how full each part is.
    pub(super) fn states(&self) -> Range<usize> {
        match self.mode {
            HeapMode::General => self.table(BITMAPS)..self.table(BITMAPS) + self.parts,
            HeapMode::Bump => TABLES_AT..TABLES_AT + self.parts * LINE,
        }
    }

    /// The first words of an empty heap. The rest of its bookkeeping is zero.
    pub(super) fn empty(&self) -> Vec<u32> {
        let pages = match self.mode {
            HeapMode::General => self.parts,
            HeapMode::Bump => 0,
        };
        let blocks_at = self.bookkeeping() * size_of::<u32>() / UNIT;
        let mut words = [pages, self.shards, self.part_units, blocks_at]
            .map(|figure| figure as u32)
            .to_vec();
        // The bitmap of free pages is the first table.
        for (word, first) in (0..pages).step_by(32).enumerate() {
            words.resize(self.table(1), 0);
            let at = TABLES_AT + word % self.shards * ROWS + word / self.shards;
            words[at] = u32::MAX >> 32_usize.saturating_sub(pages - first);
        }
        words
    }

    /// `states` are the words at [`Self::states`].
    pub(super) fn usage(&self, states: &[u32], failures: u64) -> HeapUsage {
        let whole = self.part_units as u64;
        let (mut used, mut free) = (0, 0);
        match self.mode {
            HeapMode::General => {
                for &state in states {
                    let count = u64::from(state % (1 << TAG_SHIFT));
                    match (state >> TAG_SHIFT) as usize {
                        FREE => free += whole,
                        RUN => used += whole,
                        // A kernel's stray write can leave any tag.
                        class => used += count * class_units(class.min(BITMAPS)),
                    }
                }
            }
            HeapMode::Bump => {
                for &counter in states.iter().step_by(LINE) {
                    let taken = whole.min(counter.into());
                    used += taken;
                    free += whole - taken;
                }
            }
        }
        HeapUsage {
            used_bytes: used * UNIT as u64,
            free_bytes: free * UNIT as u64,
            failures,
        }
    }
}

fn class_units(class: usize) -> u64 {
    match class {
        ..=4 => class as u64,
        _ => ((class as u64 - 1) % 4 + 5) << ((class - 1) / 4 - 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_has_a_layout_that_the_kernels_can_index() {
        let powers = (1..=MOST_BYTES.ilog2().min(usize::BITS - 2)).map(|bits| 1_usize << bits);
        for bytes in powers.flat_map(|power| [power / 2 + 1, power - 1, power]) {
            for mode in [HeapMode::General, HeapMode::Bump] {
                let layout = Layout::new(bytes, mode).unwrap();
                assert!((bytes..bytes + PAGE_BYTES.end).contains(&layout.block_bytes()));
                assert!(layout.shards.is_power_of_two() && layout.part_units <= 1 << 30);
                assert!(layout.states().end <= layout.bookkeeping());
                assert!(layout.bookkeeping() * 4 <= (8 << 10) + bytes / 200 * 3);
                let free = layout.empty().into_iter().skip(TABLES_AT);
                let free: u32 = free.map(u32::count_ones).sum();
                assert_eq!(free, layout.empty()[0], "{bytes} bytes");
            }
        }
    }

    #[test]
    fn the_largest_class_has_a_bitmap() {
        assert!(class_units(BITMAPS - 1) >= (PAGE_BYTES.end / UNIT) as u64);
    }
}
