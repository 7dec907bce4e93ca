//! From any address to the arena and the region that hold it.
//!
//! A sorted map has every region. A two-level table, read without a lock, repeats it for each
//! 2 MiB granule that lies wholly in one region, which is nearly all of them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::RwLock;

use super::arena::Arena;
use super::block::Zone;
use crate::sync::Link;

const GRANULE: u64 = 2 << 20;
const PER_LEAF: usize = 1 << 12;
const LEAVES: usize = (1 << 48) / GRANULE as usize / PER_LEAF;

/// Where in its arena an address lies. The arena confirms it under its lock, since the table can
/// change while it is read.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Region(Zone, u32),
    View,
}

impl Place {
    fn encode(self) -> u32 {
        match self {
            Place::Region(zone, region) => region << 1 | zone as u32,
            Place::View => u32::MAX,
        }
    }

    #[inline]
    fn decode(code: u32) -> Self {
        if code == u32::MAX {
            Place::View
        } else {
            Place::Region(Zone::BOTH[code as usize & 1], code >> 1)
        }
    }
}

#[derive(Default)]
struct Entry {
    arena: Link<Arena>,
    place: AtomicU32,
}

/// Written under the write lock of `REGIONS`.
static TABLE: [Link<[Entry; PER_LEAF]>; LEAVES] = [const { Link::none() }; LEAVES];
/// Each region's end, arena and place, by its start.
static REGIONS: RwLock<BTreeMap<u64, (u64, &'static Arena, Place)>> = RwLock::new(BTreeMap::new());

#[inline]
pub(super) fn find(address: u64) -> Option<(&'static Arena, Place)> {
    find_in_table(address).or_else(|| find_in_map(address))
}

/// Like [`find`], but it takes no lock and misses the edges of regions.
#[inline(always)]
pub(super) fn find_in_table(address: u64) -> Option<(&'static Arena, Place)> {
    let granule = (address / GRANULE) as usize;
    let entry = &TABLE.get(granule / PER_LEAF)?.get()?[granule % PER_LEAF];
    Some((entry.arena.get()?, Place::decode(entry.place.load(Relaxed))))
}

fn find_in_map(address: u64) -> Option<(&'static Arena, Place)> {
    let regions = REGIONS.read();
    let (_, &(end, arena, place)) = regions.range(..=address).next_back()?;
    (address < end).then_some((arena, place))
}

fn entries(range: &Range<u64>) -> impl Iterator<Item = &'static Entry> {
    (range.start.div_ceil(GRANULE) as usize..(range.end / GRANULE) as usize).map_while(|granule| {
        let slot = TABLE.get(granule / PER_LEAF)?;
        if slot.get().is_none() {
            let leaf = Vec::from_iter(std::iter::repeat_with(Entry::default).take(PER_LEAF)).leak();
            slot.set(leaf.as_array());
        }
        Some(&slot.get()?[granule % PER_LEAF])
    })
}

/// A region's entry, removed on drop.
pub(super) struct Registration(Range<u64>);

impl Registration {
    pub(super) fn new(range: Range<u64>, arena: &'static Arena, place: Place) -> Self {
        let mut regions = REGIONS.write();
        regions.insert(range.start, (range.end, arena, place));
        for entry in entries(&range) {
            entry.place.store(place.encode(), Relaxed);
            entry.arena.set(Some(arena));
        }
        Self(range)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut regions = REGIONS.write();
        regions.remove(&self.0.start);
        entries(&self.0).for_each(|entry| entry.arena.set(None));
    }
}
