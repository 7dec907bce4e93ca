//! The record of one buffer, kept outside the managed memory.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use usm_alloc::Id;

use crate::order::Uses;
use crate::sync::Link;

/// Small and large blocks are kept apart, so that a small one seldom pins much memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Zone {
    Small,
    Large,
}

impl Zone {
    pub(super) const BOTH: [Zone; 2] = [Zone::Small, Zone::Large];
    /// The largest block of the small zone.
    pub(super) const SPLIT: u64 = usm_alloc::class::MAX_BYTES;

    #[inline]
    pub(super) fn of(size: u64) -> Self {
        if size <= Self::SPLIT {
            Zone::Small
        } else {
            Zone::Large
        }
    }
}

/// Where a block's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// One range of a zone.
    Range(Zone, Id),
    /// Several ranges, whose pages are mapped side by side.
    Stitched,
    /// Part of a block that was split.
    Half,
    /// Nowhere: it is empty.
    Nothing,
    /// Outside the pool.
    Foreign,
}

/// The `class` of a block that is never cached.
pub(super) const NO_CLASS: u8 = u8::MAX;
/// The `class` of a block that has a label, and is never cached either.
pub(super) const LABELLED: u8 = NO_CLASS - 1;

/// One cache line. Apart from `uses` and `next`, it changes only under its arena's lock and while
/// no buffer has it; the fields are atomic so that a plain reference can be shared.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Block {
    pub(super) uses: Uses,
    /// The next in a cache, or among spare blocks or those that other threads dropped.
    pub(super) next: Link<Block>,
    address: AtomicU64,
    /// The bytes asked for, or 0 once freed.
    len: AtomicU64,
    range: AtomicU32,
    origin: AtomicU8,
    class: AtomicU8,
    /// How many of its two halves are alive, if it was split.
    pub(super) halves: AtomicU8,
}

const _: () = assert!(size_of::<Block>() == 64);

impl Block {
    #[inline]
    pub(super) fn place(&self, origin: Origin, address: u64, len: u64, class: u8) {
        let (tag, Id(range)) = match origin {
            Origin::Range(zone, id) => (zone as u8, id),
            Origin::Stitched => (2, Id(0)),
            Origin::Half => (3, Id(0)),
            Origin::Nothing => (4, Id(0)),
            Origin::Foreign => (5, Id(0)),
        };
        self.origin.store(tag, Relaxed);
        self.range.store(range, Relaxed);
        self.address.store(address, Relaxed);
        self.class.store(class, Relaxed);
        self.set_len(len);
    }

    #[inline]
    pub(super) fn origin(&self) -> Origin {
        match self.origin.load(Relaxed) {
            tag @ 0..2 => Origin::Range(Zone::BOTH[usize::from(tag)], Id(self.range.load(Relaxed))),
            2 => Origin::Stitched,
            3 => Origin::Half,
            4 => Origin::Nothing,
            _ => Origin::Foreign,
        }
    }

    #[inline]
    pub(super) fn address(&self) -> u64 {
        self.address.load(Relaxed)
    }

    #[inline]
    pub(super) fn len(&self) -> u64 {
        self.len.load(Relaxed)
    }

    #[inline]
    pub(super) fn set_len(&self, len: u64) {
        self.len.store(len, Relaxed);
    }

    #[inline]
    pub(super) fn class(&self) -> usize {
        self.class.load(Relaxed).into()
    }

    pub(super) fn set_class(&self, class: u8) {
        self.class.store(class, Relaxed);
    }

    /// Whether a raw pointer stands for the buffer. A live block is in no list, so its link is
    /// free to say so by pointing to itself.
    #[inline]
    pub(super) fn is_raw(&self) -> bool {
        self.next.is(self)
    }

    #[inline]
    pub(super) fn set_raw(&'static self, is_raw: bool) {
        self.next.set(is_raw.then_some(self));
    }

    /// Moves its start further into its range.
    pub(super) fn advance(&self, bytes: u64) {
        self.address.fetch_add(bytes, Relaxed);
    }

    /// A number that names the block, such as the owner of its range.
    #[inline]
    pub(super) fn key(&'static self) -> u64 {
        std::ptr::from_ref(self).expose_provenance() as u64
    }

    /// The block that has taken a range, unless that is a piece or a page in passing.
    ///
    /// # Safety
    ///
    /// `owner` is the owner of a range of an arena, which is always a block's key or 0.
    #[inline]
    pub(super) unsafe fn from_owner(owner: u64) -> Option<&'static Self> {
        // SAFETY: a key is the exposed address of a block that is never freed.
        unsafe { std::ptr::with_exposed_provenance::<Self>(owner as usize).as_ref() }
    }
}

/// Blocks linked through `next`.
#[derive(Clone, Copy, Default)]
pub(super) struct Stack(Option<&'static Block>);

impl Stack {
    #[inline]
    pub(super) fn push(&mut self, block: &'static Block) {
        block.next.set(self.0.replace(block));
    }

    #[inline]
    pub(super) fn top(&self) -> Option<&'static Block> {
        self.0
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<&'static Block> {
        let block = self.0?;
        self.0 = block.next.get();
        Some(block)
    }

    /// The top block, making more if there is none.
    #[inline]
    pub(super) fn pop_or_new(&mut self) -> &'static Block {
        self.pop().unwrap_or_else(|| self.refill())
    }

    #[cold]
    fn refill(&mut self) -> &'static Block {
        let blocks = Vec::from_iter(std::iter::repeat_with(Block::default).take(256)).leak();
        blocks[1..].iter().rev().for_each(|block| self.push(block));
        &blocks[0]
    }
}

/// Blocks dropped by threads that do not own the arena's lock. Pushing never waits.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Inbox(Link<Block>);

impl Inbox {
    pub(super) fn push(&self, block: &'static Block) {
        loop {
            let top = self.0.get();
            block.next.set(top);
            if self.0.replace(top, block) {
                return;
            }
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.get().is_none()
    }

    pub(super) fn take(&self) -> Stack {
        Stack(self.0.take())
    }
}
