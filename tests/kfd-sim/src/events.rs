//! Events: what a thread sleeps on until a GPU or another thread raises an interrupt.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::{Result, abi};

/// Signals have a slot each in a page of this many. Other events are numbered after them.
const SLOTS: u32 = 4096;

/// On a driver without event ages, as this is, ROCr loses a wake-up now and then when two of its
/// threads wait for one event, as they do when a queue is destroyed. After a time-out it looks again.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Event {
    auto_reset: bool,
    is_set: bool,
    /// How often it has been set. A sleeper wakes when this changes.
    age: u64,
    sleepers: usize,
}

#[derive(Default)]
pub(crate) struct Events {
    events: Mutex<BTreeMap<u32, Event>>,
    changed: Condvar,
}

impl Events {
    pub(crate) fn create(&self, args: &mut abi::CreateEvent) -> Result {
        let signal = args.event_type == abi::EVENT_SIGNAL;
        let mut ids = if signal { 1..SLOTS } else { SLOTS..2 * SLOTS };
        let mut events = self.events.lock();
        let id = ids
            .find(|id| !events.contains_key(id))
            .ok_or(libc::ENOSPC)?;
        events.insert(
            id,
            Event {
                auto_reset: args.auto_reset != 0,
                ..Event::default()
            },
        );
        (args.event_id, args.trigger_data, args.slot_index) = (id, id, id);
        // The runtime brings its own page of slots, and uses it if this offset is not 0.
        args.page_offset = if signal { abi::PAGE } else { 0 };
        Ok(())
    }

    pub(crate) fn destroy(&self, id: u32) -> Result {
        self.events.lock().remove(&id).ok_or(libc::EINVAL)?;
        self.changed.notify_all();
        Ok(())
    }

    /// Wakes all its sleepers. An event that resets itself stays set only if it had none.
    pub(crate) fn set(&self, id: u32) -> Result {
        let mut events = self.events.lock();
        let event = events.get_mut(&id).ok_or(libc::EINVAL)?;
        event.is_set = !event.auto_reset || event.sleepers == 0;
        event.age += 1;
        if event.sleepers > 0 {
            self.changed.notify_all();
        }
        Ok(())
    }

    pub(crate) fn reset(&self, id: u32) -> Result {
        self.events.lock().get_mut(&id).ok_or(libc::EINVAL)?.is_set = false;
        Ok(())
    }

    /// Sleeps until one or `all` of the events are set. Returns false if the time runs out first.
    pub(crate) fn wait(&self, ids: &[u32], all: bool, timeout: Duration) -> Result<bool> {
        let deadline = Instant::now() + timeout.min(LONGEST_SLEEP);
        let mut events = self.events.lock();
        if !ids.iter().all(|id| events.contains_key(id)) {
            return Err(libc::EINVAL);
        }
        // The age of each event, or `None` if it is set already.
        let mut ages = Vec::new();
        for id in ids {
            events.entry(*id).and_modify(|event| {
                ages.push((!event.is_set).then_some(event.age));
                event.is_set &= !event.auto_reset;
                event.sleepers += 1;
            });
        }
        let needed = if all { ids.len() } else { 1 };
        let outcome = loop {
            let set = ids.iter().zip(&ages).try_fold(0, |set, (id, &age)| {
                Some(set + usize::from(age != Some(events.get(id)?.age)))
            });
            match set {
                None => break Err(libc::EIO),
                Some(set) if set >= needed => break Ok(true),
                Some(_) if Instant::now() >= deadline => break Ok(false),
                Some(_) => self.changed.wait_until(&mut events, deadline),
            };
        };
        for id in ids {
            // The id may by now be a new event's.
            events
                .entry(*id)
                .and_modify(|event| event.sleepers = event.sleepers.saturating_sub(1));
        }
        outcome
    }
}
