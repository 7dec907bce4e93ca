//! An arena's free ranges, and which queue may take each without waiting for another.
//!
//! A range that a line may still be using has that line's colour and number, and only that line
//! takes it. Once the work is known to have ended, it turns [`COMMON`].
//!
//! While one line does all the allocating it is the arena's *home*, and its busy ranges are common
//! too, with their numbers. Placement is then plain best fit, whatever the device's timing.

use usm_alloc::{Colour, Id, Range, Ranges, Run};

use super::block::Zone;
use super::want::Want;
use crate::order::{Line, Stamp, Stamps};

/// Idle, or busy on the home line.
pub(super) const COMMON: Colour = 0;
/// Addresses with no memory behind them.
pub(super) const HOLE: Colour = 1;
const FIRST_LINE: Colour = 2;
/// A line that stops being home gets a colour beyond these. With `patience`, that is under 33 lines.
const MAX_LINES: usize = 62;
/// How many ranges of each colour a request looks at, unless it is thorough.
const GLANCE: usize = 128;

pub(super) struct Free {
    zones: [Ranges; 2],
    home: Option<&'static Line>,
    /// The line of each colour from [`FIRST_LINE`] on.
    lines: Vec<Option<&'static Line>>,
    /// A bit for each colour whose ranges nobody may take or add to: see [`Free::freeze`].
    frozen: u128,
    /// The last line to allocate, and how many times in a row it has.
    streak: (Option<&'static Line>, u64),
    /// The streak that makes a line home. It rises each time that proves wrong, since a home's
    /// busy ranges swallow their idle neighbours.
    patience: u64,
    /// Work that may still use any common range, and that every new block must wait for. There is
    /// some only after the pool could not grow.
    pub(super) debt: Stamps,
}

impl std::ops::Index<Zone> for Free {
    type Output = Ranges;

    #[inline]
    fn index(&self, zone: Zone) -> &Ranges {
        &self.zones[zone as usize]
    }
}

impl std::ops::IndexMut<Zone> for Free {
    #[inline]
    fn index_mut(&mut self, zone: Zone) -> &mut Ranges {
        &mut self.zones[zone as usize]
    }
}

impl Free {
    pub(super) fn new() -> Self {
        Self {
            zones: [Ranges::new(4 << 10), Ranges::new(1 << 20)],
            home: None,
            lines: Vec::new(),
            frozen: 0,
            streak: (None, 0),
            patience: 0,
            debt: Stamps::default(),
        }
    }

    /// A good range for `line`, in constant time.
    #[inline]
    pub(super) fn best_fit(&mut self, line: &'static Line, zone: Zone, size: u64) -> Option<Id> {
        if self.home == Some(line) {
            self[zone].best_fit(size, COMMON)
        } else {
            self.best_fit_away(line, zone, size)
        }
    }

    fn best_fit_away(&mut self, line: &'static Line, zone: Zone, size: u64) -> Option<Id> {
        self.serve(line);
        let ranges = &self[zone];
        let own = self
            .colour_of(line)
            .and_then(|own| ranges.best_fit(size, own));
        own.into_iter()
            .chain(ranges.best_fit(size, COMMON))
            .min_by_key(|id| ranges.get(*id).size)
    }

    /// The stretches of at least `size` that the request may take: all of them only if it is thorough.
    pub(super) fn runs(&mut self, want: Want, zone: Zone, size: u64) -> Vec<Run> {
        self.serve(want.line);
        let most = if want.is_thorough { usize::MAX } else { GLANCE };
        self[zone].runs(COMMON, self.colour_of(want.line), size, most)
    }

    /// Makes it true that the numbers of common ranges are `line`'s.
    pub(super) fn serve(&mut self, line: &'static Line) {
        match self.home {
            Some(home) if home == line => return,
            Some(home) => self.leave(home),
            None => {}
        }
        self.streak = (
            Some(line),
            if self.streak.0 == Some(line) && self.frozen == 0 {
                self.streak.1 + 1
            } else {
                1
            },
        );
        if self.streak.1 > self.patience && self.frozen == 0 {
            self.home = Some(line);
            if let Some(own) = self.colour_of(line) {
                self.recolour(own, |_, range| Some((COMMON, range.number())));
            }
        }
    }

    #[cold]
    fn leave(&mut self, home: &'static Line) {
        self.home = None;
        self.patience = self.patience.saturating_mul(4).max(16);
        if self.colour_of(home).is_none() && !self.lines.contains(&None) {
            self.lines.push(Some(home));
        }
        self.recolour(COMMON, |free, range| {
            let stamp = Stamp {
                line: home,
                number: range.number(),
            };
            (stamp.number > 0).then(|| {
                free.colour_for(stamp)
                    .expect("room was made for the colour")
            })
        });
    }

    /// Whether `line`, having just been served, may take this range.
    pub(super) fn is_for(&self, line: &'static Line, range: &Range) -> bool {
        range
            .colour()
            .is_some_and(|colour| colour == COMMON || Some(colour) == self.colour_of(line))
    }

    fn colour_of(&self, line: &'static Line) -> Option<Colour> {
        let mut known = (FIRST_LINE..).zip(&self.lines);
        let own = known.find(|(colour, known)| **known == Some(line) && !self.is_frozen(*colour));
        own.map(|(colour, _)| colour)
    }

    /// Keeps the busy ranges from everyone until their work has ended. Else a line that goes on
    /// taking a part of one and giving it back would keep all of it busy for ever.
    pub(super) fn freeze(&mut self) {
        if let Some(home) = self.home {
            self.leave(home);
        }
        (self.coloured_lines()).for_each(|(colour, _)| self.frozen |= 1 << colour);
    }

    fn is_frozen(&self, colour: Colour) -> bool {
        self.frozen != 0 && self.frozen >> colour & 1 == 1
    }

    /// The colour and number for a range whose last use is `stamp`, unless colours have run out.
    #[inline]
    pub(super) fn colour_for(&mut self, stamp: Stamp) -> Option<(Colour, u64)> {
        if self.home == Some(stamp.line) {
            Some((COMMON, stamp.number))
        } else if stamp.is_done() {
            Some((COMMON, 0))
        } else {
            Some((
                self.colour_of(stamp.line)
                    .or_else(|| self.new_colour(stamp.line))?,
                stamp.number,
            ))
        }
    }

    /// Has other queues learn promptly when the ranges just given this colour become idle.
    #[cold]
    pub(super) fn hasten(&self, colour: Colour) {
        self.lines[usize::from(colour - FIRST_LINE)].inspect(|line| line.fence_soon());
    }

    fn new_colour(&mut self, line: &'static Line) -> Option<Colour> {
        match self.lines.iter().position(Option::is_none) {
            Some(vacant) => self.lines[vacant] = Some(line),
            None if self.lines.len() < MAX_LINES => self.lines.push(Some(line)),
            None => {}
        }
        self.colour_of(line)
    }

    /// Adds to the debt, and returns the colour and number for a range whose last use is `stamp`.
    pub(super) fn owe(&mut self, stamp: Stamp) -> (Colour, u64) {
        self.debt.add(stamp);
        (COMMON, 0)
    }

    fn recolour(
        &mut self,
        colour: Colour,
        mut new: impl FnMut(&mut Self, &Range) -> Option<(Colour, u64)>,
    ) {
        for zone in Zone::BOTH {
            for range in self[zone].free_ranges(colour, 0).collect::<Vec<_>>() {
                if let Some((colour, number)) = new(self, &range) {
                    self[zone].recolour(range.id, colour, number);
                }
            }
        }
    }

    fn coloured_lines(&self) -> impl Iterator<Item = (Colour, &'static Line)> + use<> {
        (FIRST_LINE..)
            .zip(self.lines.clone())
            .filter_map(|(colour, line)| Some((colour, line?)))
    }

    fn ranges(&self, colour: Colour) -> impl Iterator<Item = Range> {
        self.zones
            .iter()
            .flat_map(move |ranges| ranges.free_ranges(colour, 0))
    }

    /// Makes common every range whose work is known to have ended.
    pub(super) fn sweep(&mut self) {
        self.debt.forget_done();
        for (colour, line) in self.coloured_lines() {
            let done = line.done();
            self.recolour(colour, |_, range| {
                (range.number() <= done).then_some((COMMON, 0))
            });
            if self.ranges(colour).next().is_none() {
                self.lines[usize::from(colour - FIRST_LINE)] = None;
                self.frozen &= !(1 << colour);
            }
        }
    }

    /// Lets `taker` have the ranges that are busy on other lines, at the price of waiting for them.
    pub(super) fn borrow_all(&mut self, taker: &'static Line) {
        self.serve(taker);
        // A debt to a line that has failed would fail the work of every later block.
        let may_lend = |(_, line): &(Colour, &Line)| *line != taker && !line.has_failed();
        for (colour, line) in self.coloured_lines().filter(may_lend) {
            self.recolour(colour, |free, range| {
                let number = range.number();
                (!free.is_frozen(colour)).then(|| free.owe(Stamp { line, number }))
            });
        }
    }

    /// Adds the work that keeps free ranges from `taker`, or with `None` from being released.
    pub(super) fn add_awaited(&self, taker: Option<&'static Line>, stamps: &mut Stamps) {
        self.debt.iter().for_each(|stamp| stamps.add(*stamp));
        let home = self.home.map(|home| (COMMON, home));
        for (colour, line) in self
            .coloured_lines()
            .chain(home)
            .filter(|(colour, line)| Some(*line) != taker || self.is_frozen(*colour))
        {
            let number = self
                .ranges(colour)
                .map(|range| range.number())
                .max()
                .unwrap_or(0);
            stamps.add(Stamp { line, number });
        }
    }

    /// The free ranges of at least `size` that no work can be using.
    pub(super) fn idle(&self, zone: Zone, size: u64) -> Vec<Range> {
        let done = self.home.map_or(0, Line::done);
        let ranges = self[zone].free_ranges(COMMON, size);
        ranges
            .filter(|range| range.number() <= done && self.debt.is_empty())
            .collect()
    }

    /// The size of the largest free range, to within 1/32.
    pub(super) fn largest(&self) -> u64 {
        let colours = self
            .coloured_lines()
            .map(|(colour, _)| colour)
            .chain([COMMON]);
        colours
            .flat_map(|colour| self.zones.iter().map(move |ranges| ranges.largest(colour)))
            .max()
            .unwrap_or(0)
    }
}
