//! Blocks that were split, and the label that their parts have between them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::State;
use crate::pool::block::{Block, LABELLED, NO_CLASS, Origin};

impl State {
    /// Two blocks that share the memory of `parent`, which is freed when both have been.
    pub(in crate::pool) fn split(
        &mut self,
        parent: &'static Block,
        at: u64,
    ) -> [&'static Block; 2] {
        parent.halves.store(2, Relaxed);
        let whole = self.whole_of(parent);
        let halves = [(0, at), (at, parent.len() - at)].map(|(offset, len)| {
            let half = self.new_block();
            half.place(Origin::Half, parent.address() + offset, len, NO_CLASS);
            half.uses.copy_from(&parent.uses);
            self.parents.insert(half.key(), [parent, whole]);
            half
        });
        self.pins.split(parent, halves);
        halves
    }

    /// The block that was allocated, unless `block` is pinned, or a part of it while others live.
    /// A part is gone after this.
    #[inline(always)]
    pub(in crate::pool) fn last_of_whole(
        &mut self,
        mut block: &'static Block,
    ) -> Option<&'static Block> {
        if self.pins.keep(block) {
            return None;
        }
        while block.origin() == Origin::Half {
            block = self.rejoin(block)?;
        }
        Some(block)
    }

    fn whole_of(&self, block: &'static Block) -> &'static Block {
        (self.parents.get(&block.key())).map_or(block, |[_, whole]| whole)
    }

    pub(in crate::pool) fn label(&self, block: &'static Block) -> Option<&Arc<str>> {
        self.labels.get(&self.whole_of(block).key())
    }

    pub(in crate::pool) fn set_label(&mut self, block: &'static Block, label: Arc<str>) {
        let whole = self.whole_of(block);
        whole.set_class(LABELLED);
        self.labels.insert(whole.key(), label);
    }

    /// Hands a half's uses to its parent, and returns that if it has no half left.
    #[cold]
    fn rejoin(&mut self, half: &'static Block) -> Option<&'static Block> {
        let [parent, _] = self.parents.remove(&half.key())?;
        parent.uses.inherit(&half.uses);
        self.retire(half);
        (parent.halves.fetch_sub(1, Relaxed) == 1).then_some(parent)
    }
}
