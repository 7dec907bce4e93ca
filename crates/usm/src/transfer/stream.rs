//! The CPU's copies.

use super::crew::{Crew, Work};

/// What one thread copies at a time.
const PART: usize = 128 << 10;
/// A transfer this long would only flush the caches on its way through them.
pub(super) const PAST_THE_CACHE: usize = 8 << 20;
/// A device reads slowly what a core has just written to its cache. From this length on, that costs
/// more than writing past the cache does.
pub(super) const FOR_A_DEVICE: usize = 32 << 10;

/// A copy between two ranges of system memory.
#[derive(Clone, Copy)]
pub(super) struct Memcpy {
    src: *const u8,
    dst: *mut u8,
    len: usize,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    bypasses_cache: bool,
}

// SAFETY: its parts write different bytes.
unsafe impl Sync for Memcpy {}

impl Memcpy {
    /// # Safety
    ///
    /// Whenever it runs, the ranges are valid, do not overlap and see no conflicting access.
    pub(super) unsafe fn new(
        src: *const u8,
        dst: *mut u8,
        len: usize,
        bypasses_cache: bool,
    ) -> Self {
        Self {
            src,
            dst,
            len,
            bypasses_cache,
        }
    }
}

impl Work for Memcpy {
    fn parts(&self) -> usize {
        self.len.div_ceil(PART)
    }

    unsafe fn run(&self, part: usize) {
        let (at, len) = (part * PART, PART.min(self.len - part * PART));
        // SAFETY: `new`'s caller vouched for the ranges, and the part lies in them.
        unsafe {
            let (src, dst) = (self.src.add(at), self.dst.add(at));
            #[cfg(target_arch = "x86_64")]
            if self.bypasses_cache && is_x86_feature_detected!("avx") {
                return stream(src, dst, len);
            }
            dst.copy_from_nonoverlapping(src, len);
        }
    }
}

/// Copies with as many threads as pay off.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
pub(super) unsafe fn copy(src: *const u8, dst: *mut u8, len: usize) {
    // SAFETY: the caller's promise is passed on, and the copy has ended on return.
    unsafe {
        if len < 1 << 20 {
            dst.copy_from_nonoverlapping(src, len);
        } else {
            Crew::run(len, Memcpy::new(src, dst, len, len >= PAST_THE_CACHE));
        }
    }
}

/// Copies with stores that neither read `dst` first nor stay in the cache.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`], and the processor has AVX.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(src: *const u8, dst: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    const LINE: usize = 64;
    const PAGE: usize = 4096;
    /// The processor prefetches within a page, so it has more reads in flight on several.
    const PAGES: usize = 4;
    let mut done = dst.align_offset(LINE).min(len);
    // SAFETY: every access lies in the ranges, the stores are aligned, and the fence orders them
    // before whatever this thread does next.
    unsafe {
        let line = |at: usize| {
            let low = _mm256_loadu_si256(src.add(at).cast());
            let high = _mm256_loadu_si256(src.add(at + LINE / 2).cast());
            _mm256_stream_si256(dst.add(at).cast(), low);
            _mm256_stream_si256(dst.add(at + LINE / 2).cast(), high);
        };
        dst.copy_from_nonoverlapping(src, done);
        while len - done >= PAGES * PAGE {
            for at in (done..done + PAGE).step_by(2 * LINE) {
                for page in 0..PAGES {
                    line(at + page * PAGE);
                    line(at + page * PAGE + LINE);
                }
            }
            done += PAGES * PAGE;
        }
        while len - done >= LINE {
            line(done);
            done += LINE;
        }
        _mm_sfence();
        dst.add(done)
            .copy_from_nonoverlapping(src.add(done), len - done);
    }
}
