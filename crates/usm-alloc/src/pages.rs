//! Picking scattered free pages that will be mapped side by side to hold one block.
//!
//! Such a block is made of pieces, each from one free [`Run`]. Where two pieces meet, both are at
//! a page boundary. The block's two ends need not be, so it wastes nothing.

use std::ops::Range;

use crate::Run;

/// The smallest page.
pub const MIN_BYTES: u64 = 2 << 20;

/// The size of the next page of a space that has `backed` bytes. Mapping costs the same for any
/// page, so they grow with the space, while one stays a small part of it.
pub fn next_size(backed: u64) -> u64 {
    1 << (backed / 32).clamp(MIN_BYTES, 16 << 20).ilog2()
}

/// A free run that holds or touches a page boundary.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// The run.
    pub run: Run,
    /// From its first page boundary to its last.
    pub whole: Range<u64>,
}

/// Part of a block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The run that it is cut from. No other piece is.
    pub run: Run,
    /// Its addresses.
    pub range: Range<u64>,
}

/// The pieces of a block of `size`, in order, or else how many bytes of whole pages are missing.
///
/// Small runs are used up first, so that later blocks find the large ones. The same candidates in
/// the same order always give the same pieces, so a loop that repeats can keep its mappings.
pub fn gather(mut candidates: Vec<Candidate>, size: u64) -> Result<Vec<Piece>, u64> {
    candidates.sort_by_key(|candidate| candidate.whole.end - candidate.whole.start);
    let mut pieces = Vec::new();
    let mut missing = size;
    let head = |index: &usize| candidates[*index].whole.start - candidates[*index].run.start;
    if let Some(index) = (0..candidates.len()).rev().max_by_key(head) {
        let Candidate { run, whole } = candidates.remove(index);
        let range = run.start..whole.end.min(run.start + missing);
        missing -= range.end - range.start;
        pieces.extend((!range.is_empty()).then_some(Piece { run, range }));
    }
    for Candidate { run, whole } in candidates {
        let is_last = run.end - whole.start >= missing;
        let range = if is_last {
            whole.start..whole.start + missing
        } else {
            whole
        };
        missing -= range.end - range.start;
        pieces.extend((!range.is_empty()).then_some(Piece { run, range }));
    }
    if missing == 0 {
        Ok(pieces)
    } else {
        Err(missing)
    }
}
