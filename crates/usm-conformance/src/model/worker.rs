//! One thread of a program: its choices, and what it makes of errors.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use parking_lot::{
    MappedRwLockReadGuard, MappedRwLockWriteGuard, RwLockReadGuard, RwLockWriteGuard,
};
use usm::{Error, Kernel, Mark, Rejected, Stall};

use super::actions::{Action, Captured};
use super::shadow::place;
use super::world::{Item, Lane, World};
use super::{LARGEST, Tally};
use crate::check::{Checked, Stop, case};
use crate::proxy::is_planned;
use crate::rig::noise;

/// Why an action did not end well.
pub(super) enum Miss {
    /// No buffer or queue suits it.
    Nothing,
    Error(Error),
    Wrong(Stop),
}

pub(super) type Step<T = ()> = Result<T, Miss>;

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl<B> From<Rejected<B>> for Miss {
    fn from(rejected: Rejected<B>) -> Self {
        Self::Error(rejected.error)
    }
}

impl From<Stop> for Miss {
    fn from(stop: Stop) -> Self {
        Self::Wrong(stop)
    }
}

/// Gives an action up unless something holds.
pub(super) fn only_if(holds: bool) -> Step {
    holds.then_some(()).ok_or(Miss::Nothing)
}

pub(super) type Source<'a> = MappedRwLockReadGuard<'a, Item>;
pub(super) type Target<'a> = MappedRwLockWriteGuard<'a, Item>;
pub(super) type Held<'a> = RwLockWriteGuard<'a, Option<Item>>;

/// What a tally calls a call that returned a planned failure.
pub(super) const FAILED: &str = "failed as planned";

pub(super) struct Worker<'a> {
    pub(super) world: &'a World<'a>,
    pub(super) rng: Rng,
    /// A run of work on one queue is what most programs do, and takes other paths.
    last_lane: usize,
    pub(super) stall: Option<Stall>,
    pub(super) mark: Option<Mark>,
    pub(super) graph: Option<Captured>,
    pub(super) tally: Tally,
}

impl<'a> Worker<'a> {
    pub(super) fn new(world: &'a World<'a>, rng: Rng) -> Self {
        Self {
            world,
            rng,
            last_lane: 0,
            stall: None,
            mark: None,
            graph: None,
            tally: Tally::default(),
        }
    }

    /// Takes `steps` actions from a deck, shuffling it each time through.
    pub(super) fn run(&mut self, mut deck: Vec<&Action>, steps: usize) -> Checked {
        for step in 0..steps {
            if step % deck.len() == 0 {
                self.rng.shuffle(&mut deck);
            }
            let Action { name, body, .. } = deck[step % deck.len()];
            case(format_args!("step {step}, {name}"), || {
                let ended = body(self);
                self.judge(name, ended)
            })?;
        }
        Ok(())
    }

    /// Counts how an action ended. A program may run out of memory, or ask for what a device lacks.
    pub(super) fn judge(&mut self, name: &'static str, ended: Step) -> Checked {
        match ended {
            Ok(()) => *self.tally.done.entry(name).or_default() += 1,
            Err(Miss::Nothing | Miss::Error(Error::Unsupported(_))) => {}
            Err(Miss::Error(Error::OutOfMemory(_))) => self.tally.note("out of memory", 1),
            Err(Miss::Error(error)) if is_planned(&error) => self.tally.note(FAILED, 1),
            Err(Miss::Error(error)) => return Err(Stop::Failed(error.to_string())),
            Err(Miss::Wrong(stop)) => return Err(stop),
        }
        Ok(())
    }

    pub(super) fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    pub(super) fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub(super) fn bytes(&mut self, len: usize) -> &'static [u8] {
        const SHIFTS: usize = 4096;
        static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| noise(0, LARGEST + SHIFTS));
        &NOISE[self.rng.usize(..SHIFTS)..][..len]
    }

    /// The first site, more often than not.
    pub(super) fn site(&mut self) -> usize {
        usize::from(self.one_in(5))
    }

    pub(super) fn lane_of(&mut self, site: usize) -> Arc<Lane> {
        if self.one_in(self.world.program.run_length) {
            self.last_lane = self.rng.usize(..self.world.program.lanes);
        }
        self.world.sites[site].lanes[self.last_lane].lock().clone()
    }

    /// A lane that reaches all these buffers.
    pub(super) fn lane(&mut self, items: &[&Item]) -> Step<Arc<Lane>> {
        let first = self.site();
        let reaches = |site: &usize| items.iter().all(|item| self.world.reaches(*site, item));
        let site = [first, 1 - first].into_iter().find(reaches);
        Ok(self.lane_of(site.ok_or(Miss::Nothing)?))
    }

    pub(super) fn kernel(&self, site: usize) -> Step<Kernel> {
        only_if(self.world.program.has_kernels)?;
        let site = &self.world.sites[site];
        let known = site.kernel.lock().clone();
        let kernel = known.map_or_else(|| site.code.load(&site.device), Ok)?;
        Ok(site.kernel.lock().insert(kernel).clone())
    }

    /// Every index of a slot, from a random one on.
    fn indices(&mut self) -> impl Iterator<Item = usize> + use<> {
        let count = self.world.slots.len();
        let first = self.rng.usize(..count);
        (first..count).chain(0..first)
    }

    /// A slot that suits, and its index.
    pub(super) fn slot(
        &mut self,
        suits: impl Fn(Option<&Item>) -> bool,
    ) -> Step<(usize, Held<'a>)> {
        let slots = &self.world.slots;
        let mut free =
            (self.indices()).filter_map(|index| Some((index, slots[index].try_write()?)));
        free.find(|(_, slot)| suits(slot.as_ref()))
            .ok_or(Miss::Nothing)
    }

    /// A buffer that suits, and that no other thread has.
    pub(super) fn target(&mut self, suits: impl Fn(&Item) -> bool) -> Step<Target<'a>> {
        let (_, slot) = self.slot(|item| item.is_some_and(&suits))?;
        RwLockWriteGuard::try_map(slot, Option::as_mut).map_err(|_| Miss::Nothing)
    }

    /// A buffer that suits, which other threads may read too, and a known range of it.
    pub(super) fn source(
        &mut self,
        suits: impl Fn(&Item) -> bool,
    ) -> Step<(Source<'a>, Range<usize>)> {
        let slots = &self.world.slots;
        let item = self.indices().find_map(|index| {
            let slot = slots[index].try_read()?;
            RwLockReadGuard::try_map(slot, |item| item.as_ref().filter(|it| suits(it))).ok()
        });
        let item = item.ok_or(Miss::Nothing)?;
        let range = item.shadow.pick(&mut self.rng);
        Ok((item, range))
    }

    /// A known range, and a place for it in another buffer. If `is_near`, one queue reaches both.
    pub(super) fn pair(
        &mut self,
        is_near: bool,
    ) -> Step<(Source<'a>, Range<usize>, Target<'a>, usize)> {
        let (world, (src, from)) = (self.world, self.source(|_| true)?);
        let dst = self.target(|dst| !is_near || world.reaches(src.site, dst))?;
        let len = from.len().min(dst.buffer.len());
        let at = place(&mut self.rng, len, 0..dst.buffer.len()).start;
        Ok((src, from.start..from.start + len, dst, at))
    }
}
