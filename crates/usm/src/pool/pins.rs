//! Blocks that graphs keep alive, whether or not their buffers are dropped.
//!
//! A pinned block is never cached, so only the slow way of freeing has to look for a pin.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::Memory;
use super::block::{Block, LABELLED, NO_CLASS};
use crate::sync::fork;

#[derive(Default)]
struct Holds {
    count: usize,
    /// Whether its buffer is gone, so that the last pin frees it.
    is_dropped: bool,
    /// What it was split into while pinned. It holds a pin on each.
    halves: Option<[&'static Block; 2]>,
}

/// An arena's pinned blocks, by key.
#[derive(Default)]
pub(super) struct Pins(HashMap<u64, Holds>);

impl Pins {
    fn add(&mut self, block: &'static Block) {
        if block.class() != usize::from(LABELLED) {
            block.set_class(NO_CLASS);
        }
        self.0.entry(block.key()).or_default().count += 1;
    }

    /// Takes away one pin, and adds the blocks that are now to be freed.
    fn remove(&mut self, block: &'static Block, unowned: &mut Vec<&'static Block>) {
        let mut blocks = vec![block];
        while let Some(block) = blocks.pop() {
            if let Entry::Occupied(mut holds) = self.0.entry(block.key()) {
                holds.get_mut().count -= 1;
                if holds.get().count == 0 {
                    let holds = holds.remove();
                    unowned.extend(holds.is_dropped.then_some(block));
                    blocks.extend(holds.halves.into_iter().flatten());
                }
            }
        }
    }

    /// Takes over the block of a dropped buffer if it is pinned, and tells whether it did.
    #[inline]
    pub(super) fn keep(&mut self, block: &'static Block) -> bool {
        !self.0.is_empty()
            && (self.0.get_mut(&block.key())).is_some_and(|holds| {
                holds.is_dropped = true;
                true
            })
    }

    pub(super) fn split(&mut self, parent: &'static Block, halves: [&'static Block; 2]) {
        if let Some(holds) = self.0.get_mut(&parent.key()) {
            holds.halves = Some(halves);
            halves.into_iter().for_each(|half| self.add(half));
        }
    }
}

/// A block that is not freed while this lives. It shares the block with its buffer, if there is one.
pub(crate) struct Pinned(ManuallyDrop<Memory>);

impl Memory {
    pub(crate) fn pin(&self) -> Pinned {
        self.arena.lock().pins.add(self.block);
        Pinned(self.alias(self.block))
    }

    /// A number that no other live or pinned block has.
    pub(crate) fn key(&self) -> u64 {
        self.block.key()
    }

    fn alias(&self, block: &'static Block) -> ManuallyDrop<Self> {
        let arena = self.arena;
        ManuallyDrop::new(Self { block, arena })
    }
}

impl Pinned {
    /// Calls `visit` on each part that is ordered by itself: the whole, unless it has been split.
    /// The parts are valid as long as `self`.
    pub(crate) fn for_each_part(&self, mut visit: impl FnMut(ManuallyDrop<Memory>)) {
        let mut blocks = SmallVec::from_buf([self.0.block]);
        while let Some(block) = blocks.pop() {
            let halves = || self.0.arena.lock().pins.0.get(&block.key())?.halves;
            match (block.halves.load(Relaxed) > 0).then(halves).flatten() {
                Some(halves) => blocks.extend(halves),
                None => visit(self.0.alias(block)),
            }
        }
    }

    /// Gives the block to a new buffer, if nothing else has it and it is aligned. `len` is not 0,
    /// and is at most the length that the block was allocated with.
    pub(crate) fn revive(&self, len: usize, align: usize) -> Option<Memory> {
        let Memory { block, arena } = *self.0;
        let mut state = arena.lock();
        let holds = state.pins.0.get_mut(&block.key())?;
        if !holds.is_dropped || holds.count > 1 || !block.address().is_multiple_of(align as u64) {
            return None;
        }
        holds.is_dropped = false;
        state.renew(block, len as u64);
        Some(Memory { block, arena })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let Memory { block, arena } = *self.0;
        let mut unowned = Vec::new();
        if fork::check().is_ok() {
            arena.lock().pins.remove(block, &mut unowned);
        }
        unowned.into_iter().for_each(|block| arena.free(block));
    }
}
