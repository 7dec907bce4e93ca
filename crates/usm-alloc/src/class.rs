//! Size classes for small blocks: steps of [`UNIT`] up to 8 KiB, then sixteen to each doubling.

use crate::UNIT;

const STEPS: usize = 16;

/// The size of the largest class.
pub const MAX_BYTES: u64 = 256 << 10;

/// The number of classes.
pub const COUNT: usize = of(MAX_BYTES) + 1;

/// The smallest class that holds `bytes`. It is [`COUNT`] or more for 0 and above [`MAX_BYTES`].
#[inline]
pub const fn of(bytes: u64) -> usize {
    let last_unit = bytes.wrapping_sub(1) / UNIT;
    let shift = (last_unit | STEPS as u64).ilog2() - STEPS.ilog2();
    (shift as usize * STEPS) + (last_unit >> shift) as usize
}

/// The size of a class.
#[inline]
pub const fn bytes(class: usize) -> u64 {
    let shift = (class / STEPS).saturating_sub(1);
    ((class - shift * STEPS + 1) << shift) as u64 * UNIT
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_gets_the_smallest_class_that_holds_it() {
        for size in 1..=MAX_BYTES {
            let class = of(size);
            assert!(class < COUNT && bytes(class) >= size);
            assert!(class == 0 || bytes(class - 1) < size);
            assert!(bytes(class) - size < UNIT.max(size / 16 + 1));
        }
    }

    #[test]
    fn other_sizes_get_none() {
        assert!(
            [0, MAX_BYTES + 1, u64::MAX]
                .iter()
                .all(|&size| of(size) >= COUNT)
        );
    }
}
