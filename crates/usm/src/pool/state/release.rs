//! Turning freed blocks back into free ranges.

use usm_alloc::{Colour, class};

use super::{State, Stitch};
use crate::order::{Line, Stamps};
use crate::pool::block::{Block, LABELLED, Origin, Zone};
use crate::pool::foreign;
use crate::pool::free::COMMON;

impl State {
    /// Takes back the block of a dropped buffer.
    #[inline(always)]
    pub(in crate::pool) fn free(&mut self, block: &'static Block) {
        match self.cache.get_mut(block.class()) {
            Some(cache) if !block.uses.has_list() => {
                cache.push(block);
                self.discount(block);
            }
            _ => self.free_uncached(block),
        }
    }

    fn free_uncached(&mut self, block: &'static Block) {
        let Some(block) = self.last_of_whole(block) else {
            return;
        };
        if block.class() == usize::from(LABELLED) {
            self.labels.remove(&block.key());
        }
        if block.origin() == Origin::Foreign {
            if self.exportable.remove(&block.key()).is_some() {
                self.discount(block);
            }
            foreign::free(block);
            return self.retire(block);
        }
        self.discount(block);
        self.release(block);
    }

    /// Turns a freed block back into free ranges, or keeps it pending.
    #[inline(always)]
    pub(super) fn release(&mut self, block: &'static Block) {
        let colour = match block.uses.last_on_own_line() {
            Some(stamp) if !block.uses.has_list() => self.free.colour_for(stamp),
            _ => self.colour_for_all(block),
        };
        match colour {
            Some(colour) => self.release_as(block, colour),
            None => self.pending.push(block),
        }
    }

    #[cold]
    fn colour_for_all(&mut self, block: &Block) -> Option<(Colour, u64)> {
        match *block.uses.all() {
            [] => Some((COMMON, 0)),
            [stamp] => self.free.colour_for(stamp),
            _ => None,
        }
    }

    #[inline(always)]
    fn release_as(&mut self, block: &'static Block, (colour, number): (Colour, u64)) {
        if colour != COMMON && !matches!(block.origin(), Origin::Range(Zone::Small, _)) {
            self.free.hasten(colour);
        }
        match block.origin() {
            Origin::Range(zone, id) => _ = self.free[zone].release(id, colour, number),
            Origin::Stitched => self.unstitch(block, colour, number),
            Origin::Half | Origin::Nothing | Origin::Foreign => {}
        }
        self.retire(block);
    }

    #[cold]
    fn unstitch(&mut self, block: &Block, colour: Colour, number: u64) {
        let Some(Stitch { pieces, view, .. }) = self.stitches.remove(&block.address()) else {
            return;
        };
        view.inspect(|view| view.note(&block.uses.all()));
        for piece in pieces {
            self.free[Zone::Large].release(piece, colour, number);
        }
    }

    #[inline(always)]
    pub(super) fn retire(&mut self, block: &'static Block) {
        if block.uses.has_list() {
            block.uses.drop_list();
        }
        self.spare.push(block);
    }

    /// Releases up to `count` cached blocks, the largest first, and tells whether there were any.
    pub(in crate::pool) fn flush(&mut self, count: usize) -> bool {
        let mut released = 0;
        for class in (0..class::COUNT).rev() {
            while released < count
                && let Some(block) = self.cache[class].pop()
            {
                self.release(block);
                released += 1;
            }
        }
        released > 0
    }

    /// Frees for all lines the memory whose work is known to have ended.
    pub(in crate::pool) fn sweep(&mut self) {
        self.free.sweep();
        for block in std::mem::take(&mut self.pending) {
            self.release(block);
        }
    }

    /// Lets `taker` have all free memory, at the price of waiting for the lines that are busy with it.
    pub(in crate::pool) fn borrow_all(&mut self, taker: &'static Line) {
        self.flush(usize::MAX);
        self.free.borrow_all(taker);
        for block in std::mem::take(&mut self.pending) {
            let uses = block.uses.all();
            if uses.iter().any(|stamp| stamp.line.has_failed()) {
                self.pending.push(block);
                continue;
            }
            uses.iter().for_each(|stamp| _ = self.free.owe(*stamp));
            self.release_as(block, (COMMON, 0));
        }
    }

    /// The work that keeps free memory from `taker`, or with `None` from being released.
    pub(in crate::pool) fn awaited(&self, taker: Option<&'static Line>) -> Stamps {
        let mut stamps = Stamps::default();
        self.free.add_awaited(taker, &mut stamps);
        for block in &self.pending {
            block.uses.all().iter().for_each(|stamp| stamps.add(*stamp));
        }
        stamps
    }
}
