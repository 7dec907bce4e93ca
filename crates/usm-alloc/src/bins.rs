//! Lists of free ranges by size, with a bitmap of those that are not empty.

/// Each doubling of size is cut into `1 << STEP_BITS` bins.
const STEP_BITS: u32 = 5;
/// More than `of(u32::MAX) + 1`, and a power of two so that indexing needs no check.
const BINS: usize = 1024;

/// The bin of a range of `units`. All ranges in later bins are larger.
#[inline]
pub(crate) fn of(units: u32) -> usize {
    let shift = (units | 1 << STEP_BITS).ilog2() - STEP_BITS;
    ((shift << STEP_BITS) + (units >> shift)) as usize
}

/// The first node of each bin's list, or 0.
///
/// Bit `b` of `words` is set exactly when `heads[b]` is not 0, and bit `w` of `summary` exactly
/// when `words[w]` is not 0.
#[derive(Clone)]
pub(crate) struct Bins {
    summary: u32,
    words: [u64; BINS / 64],
    heads: [u32; BINS],
}

impl Bins {
    pub(crate) const EMPTY: Self = Self {
        summary: 0,
        words: [0; BINS / 64],
        heads: [0; BINS],
    };

    #[inline]
    pub(crate) fn head(&self, bin: usize) -> u32 {
        self.heads[bin % BINS]
    }

    /// Has no branch, since whether a list empties is as good as random.
    #[inline]
    pub(crate) fn set_head(&mut self, bin: usize, node: u32) {
        let (bin, word) = (bin % BINS, bin % BINS / 64);
        self.heads[bin] = node;
        let bits = self.words[word] & !(1 << (bin % 64)) | u64::from(node != 0) << (bin % 64);
        self.words[word] = bits;
        self.summary = self.summary & !(1 << word) | u32::from(bits != 0) << word;
    }

    /// The last bin that is not empty.
    pub(crate) fn last(&self) -> Option<usize> {
        let word = self.summary.checked_ilog2()? as usize;
        Some(word * 64 + self.words[word].ilog2() as usize)
    }

    /// The first bin from `bin` on that is not empty.
    #[inline]
    pub(crate) fn first_from(&self, bin: usize) -> Option<usize> {
        let word = bin % BINS / 64;
        let near = self.words[word] & u64::MAX << (bin % 64);
        let far_word = (self.summary & !1 << word).trailing_zeros() as usize;
        let far = if far_word < self.words.len() {
            self.words[far_word]
        } else {
            0
        };
        let (word, bits) =
            std::hint::select_unpredictable(near != 0, (word, near), (far_word, far));
        (bits != 0).then(|| word * 64 + bits.trailing_zeros() as usize)
    }
}
