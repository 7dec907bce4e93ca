//! Running a log's events through an allocator, in order, on one thread.

mod pooled;
mod verify;

use std::collections::VecDeque;

use anyhow::{Context, Result};

pub use self::pooled::Pooled;
use crate::log::Event;

/// How much of a block a busy replay fills, after allocating it and before freeing it.
const TOUCH_BYTES: usize = 64 << 10;
/// The size of a [`Target::ballast`]: about 10 µs of a PCIe 5 link.
pub const BALLAST_BYTES: usize = 512 << 10;
/// A busy stream is marked after every so many allocations.
const ALLOCATIONS_PER_MARK: u64 = 32;
/// A busy stream may fall behind by this many marks.
const MARKS_BEHIND: usize = 4;

/// An allocator with streams. Stream `n` is first named after all those below it.
pub trait Target {
    /// A live block.
    type Block;
    /// A point in a stream's work.
    type Mark;

    /// Allocates a block, and enqueues a fill of its first `touch` bytes.
    fn allocate(&mut self, stream: usize, bytes: usize, touch: usize) -> Result<Self::Block>;
    /// Enqueues a fill of a block's first `touch` bytes, and frees it.
    fn free(&mut self, stream: usize, block: Self::Block, touch: usize) -> Result<()>;
    /// Enqueues a fill of [`BALLAST_BYTES`] of pinned memory, which belong to the stream.
    fn ballast(&mut self, stream: usize) -> Result<()>;
    /// Marks the work enqueued so far.
    fn mark(&mut self, stream: usize) -> Result<Self::Mark>;
    /// Whether the work before a mark has ended.
    fn is_done(&mut self, mark: &Self::Mark) -> Result<bool>;
    /// Waits for the work before a mark.
    fn wait(&mut self, mark: Self::Mark) -> Result<()>;
    /// Waits for the work of every stream.
    fn finish(&mut self) -> Result<()>;
}

struct Live<B> {
    block: B,
    stream: usize,
    touch: usize,
}

struct Backlog<M> {
    allocations: u64,
    marks: VecDeque<M>,
}

/// A replay in progress.
pub struct Replay<T: Target> {
    slots: Vec<Option<Live<T::Block>>>,
    /// By stream, in a busy replay.
    backlogs: Option<Vec<Backlog<T::Mark>>>,
    /// How often a stream's last mark was looked at, and how often it had not been reached.
    looks: u64,
    busy_looks: u64,
    target: T,
}

impl<T: Target> Replay<T> {
    /// A replay that enqueues no work.
    pub fn new(target: T) -> Self {
        Self {
            slots: Vec::new(),
            backlogs: None,
            looks: 0,
            busy_looks: 0,
            target,
        }
    }

    /// A replay whose streams lag behind it, as a model's do, so that blocks are freed while work
    /// on them is pending.
    pub fn busy(target: T) -> Self {
        Self {
            backlogs: Some(Vec::new()),
            ..Self::new(target)
        }
    }

    /// The allocator.
    pub fn target(&self) -> &T {
        &self.target
    }

    /// The share of its checks at which a busy replay found the stream 32 allocations behind or more.
    pub fn busy_share(&self) -> Option<f64> {
        (self.looks > 0).then(|| self.busy_looks as f64 / self.looks as f64)
    }

    /// Replays the next event of a log.
    pub fn step(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Allocate {
                slot,
                stream,
                bytes,
            } => {
                let touch = (self.backlogs.as_ref()).map_or(0, |_| bytes.min(TOUCH_BYTES));
                let block = self.target.allocate(stream, bytes, touch)?;
                self.slots
                    .resize_with(self.slots.len().max(slot + 1), || None);
                self.slots[slot] = Some(Live {
                    block,
                    stream,
                    touch,
                });
                self.keep_busy(stream)
            }
            Event::Free { slot, stream } => {
                let live = self.slots.get_mut(slot).and_then(Option::take);
                let live = live.context("the events do not come from one log")?;
                self.target.free(stream, live.block, live.touch)
            }
        }
    }

    fn keep_busy(&mut self, stream: usize) -> Result<()> {
        let Some(backlogs) = &mut self.backlogs else {
            return Ok(());
        };
        backlogs.resize_with(backlogs.len().max(stream + 1), || Backlog {
            allocations: 0,
            marks: VecDeque::new(),
        });
        let Backlog { allocations, marks } = &mut backlogs[stream];
        self.target.ballast(stream)?;
        *allocations += 1;
        if !allocations.is_multiple_of(ALLOCATIONS_PER_MARK) {
            return Ok(());
        }
        if let Some(last) = marks.back() {
            self.looks += 1;
            self.busy_looks += u64::from(!self.target.is_done(last)?);
        }
        marks.push_back(self.target.mark(stream)?);
        let is_far_behind = marks.len() > MARKS_BEHIND;
        let oldest = marks.pop_front_if(|_| is_far_behind);
        oldest.map_or(Ok(()), |mark| self.target.wait(mark))
    }

    /// Frees the blocks that the log did not, and waits for all work.
    pub fn finish(&mut self) -> Result<()> {
        for live in self.slots.drain(..).flatten() {
            self.target.free(live.stream, live.block, 0)?;
        }
        let backlogs = self.backlogs.iter_mut().flatten();
        for mark in backlogs.flat_map(|backlog| backlog.marks.drain(..)) {
            self.target.wait(mark)?;
        }
        self.target.finish()
    }
}
