//! Second mappings of pages, for stitched blocks. They are kept, so a loop that repeats maps nothing.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use usm_core::{Reservation, VirtualMemory};

use super::account::Account;
use super::arena::Arena;
use super::pages::Page;
use super::registry::{Place, Registration};
use crate::Result;
use crate::order::Stamps;

/// Views that are not in use are removed while more pages than this are mapped in all of them.
const MOST_PAGES: usize = 16_384;
/// The pages that may be mapped in a burst to save memory, at some 20 microseconds each on a GPU.
const BURST: f64 = 12_000.0;
/// The pages that may be mapped each second after that. Beyond it, the arena grows instead.
const RATE: f64 = 1000.0;

/// Some pages, mapped side by side. At most one block at a time is in it.
pub(super) struct View {
    _registration: Registration,
    reservation: Box<dyn Reservation>,
    account: &'static Account,
    pub(super) start: u64,
    bytes: usize,
    last_uses: Mutex<Stamps>,
}

impl View {
    /// Notes the work that used a block in the view.
    pub(super) fn note(&self, uses: &Stamps) {
        let mut last_uses = self.last_uses.lock();
        uses.iter().for_each(|stamp| last_uses.add(*stamp));
    }
}

pub(super) struct Views {
    /// Each view and when it was last shown, by the addresses that its pages have in their spaces.
    by_pages: HashMap<Vec<u64>, (Arc<View>, u64)>,
    shown: u64,
    pages: usize,
    /// The pages that could be mapped at that time.
    credit: (f64, Instant),
}

impl Default for Views {
    fn default() -> Self {
        Self {
            by_pages: HashMap::new(),
            shown: 0,
            pages: 0,
            credit: (BURST, Instant::now()),
        }
    }
}

impl Views {
    fn credit(&self) -> f64 {
        BURST.min(self.credit.0 + self.credit.1.elapsed().as_secs_f64() * RATE)
    }

    /// Whether there is time for a new view.
    pub(super) fn has_credit(&self, is_short: bool) -> bool {
        is_short || self.credit() > 0.0
    }

    /// Whether there is a view of these pages, or time to make one.
    pub(super) fn may_show(&self, addresses: &[u64], is_short: bool) -> bool {
        self.has_credit(is_short) || self.by_pages.contains_key(addresses)
    }

    /// The view of these pages, made if need be. `None` if addresses have run out.
    pub(super) fn show(
        &mut self,
        arena: &'static Arena,
        memory: &dyn VirtualMemory,
        addresses: Vec<u64>,
        pages: &BTreeMap<u64, Page>,
    ) -> Result<Option<Arc<View>>> {
        self.shown += 1;
        if let Some((view, shown)) = self.by_pages.get_mut(&addresses) {
            *shown = self.shown;
            return Ok(Some(view.clone()));
        }
        self.make_room()?;
        let bytes = addresses
            .iter()
            .map(|address| pages[address].charge.bytes as usize)
            .sum();
        let account = arena.pool.account();
        account.count_call();
        let Some(reservation) = memory.reserve(bytes)? else {
            return Ok(None);
        };
        account.count_call();
        let raw: Vec<_> = addresses
            .iter()
            .map(|address| &*pages[address].raw)
            .collect();
        // SAFETY: the reservation is new, and as long as the pages together.
        if !unsafe { reservation.map(0, &raw) }? {
            return Ok(None);
        }
        let start = reservation.address().as_ptr().expose_provenance() as u64;
        let _registration = Registration::new(start..start + bytes as u64, arena, Place::View);
        let view = Arc::new(View {
            _registration,
            reservation,
            account,
            start,
            bytes,
            last_uses: Mutex::default(),
        });
        self.credit = (
            (self.credit() - addresses.len() as f64).max(-BURST),
            Instant::now(),
        );
        self.pages += addresses.len();
        self.by_pages.insert(addresses, (view.clone(), self.shown));
        Ok(Some(view))
    }

    /// Removes the views that were shown longest ago, among those that nothing can be using.
    fn make_room(&mut self) -> Result<()> {
        while self.pages > MOST_PAGES {
            // A block holds its view until after it has noted its uses there.
            let is_unused = |view: &Arc<View>| {
                Arc::strong_count(view) == 1
                    && view.last_uses.lock().iter().all(|stamp| stamp.is_done())
            };
            let unused = self
                .by_pages
                .iter()
                .filter(|(_, (view, _))| is_unused(view));
            let Some((addresses, _)) = unused.min_by_key(|(_, (_, shown))| *shown) else {
                break;
            };
            // SAFETY: it has no block, and the work of its earlier ones has ended.
            unsafe { self.remove(&addresses.clone()) }?;
        }
        Ok(())
    }

    /// Removes every view of a page in `range`.
    ///
    /// # Safety
    ///
    /// Those views have no block and no unfinished work.
    pub(super) unsafe fn remove_showing(&mut self, range: &Range<u64>) -> Result<()> {
        let showing = self
            .by_pages
            .keys()
            .filter(|addresses| addresses.iter().any(|address| range.contains(address)));
        // SAFETY: the caller vouches for these views.
        showing
            .cloned()
            .collect::<Vec<_>>()
            .iter()
            .try_for_each(|addresses| unsafe { self.remove(addresses) })
    }

    /// # Safety
    ///
    /// The view has no block and no unfinished work.
    unsafe fn remove(&mut self, addresses: &[u64]) -> Result<()> {
        let (view, _) = &self.by_pages[addresses];
        view.account.count_call();
        // SAFETY: all of a view is mapped, and the caller vouches that it is unused.
        unsafe { view.reservation.unmap(0, view.bytes) }?;
        view.account.count_call();
        self.pages -= addresses.len();
        self.by_pages.remove(addresses);
        Ok(())
    }
}
