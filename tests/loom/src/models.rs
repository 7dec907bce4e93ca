//! The models. Each panics if data is raced on, lost or waited for in vain.

use std::thread::{JoinHandle, spawn};

use usm_core::Queue;

use crate::block::{Block, Inbox};
use crate::order::{Line, Mode, Stamp, Uses};
use crate::queue::{NativeQueue, enqueue};
use crate::sync::{Biased, Link, forever};

/// A number that loom watches for unordered access.
#[derive(Default)]
struct Data(std::watched::UnsafeCell<u32>);

// SAFETY: loom runs one thread at a time, and panics at a race.
unsafe impl Sync for Data {}

impl Data {
    fn bump(&self) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value += 1 });
    }

    fn get(&self) -> u32 {
        // SAFETY: as above.
        self.0.with(|value| unsafe { *value })
    }
}

fn join(threads: impl IntoIterator<Item = JoinHandle<()>>) {
    for thread in threads {
        thread.join().expect("no panic");
    }
}

/// A lock that the next turn of this thread will make it the owner of.
fn nearly_owned() -> &'static Biased<Data> {
    let lock = forever(Biased::new(Data::default(), true));
    (0..256).for_each(|_| drop(lock.lock()));
    assert!(lock.lock_as_owner().is_none());
    lock
}

fn owned() -> &'static Biased<Data> {
    let lock = nearly_owned();
    drop(lock.lock());
    assert!(lock.lock_as_owner().is_some());
    lock
}

/// Two threads take a lock while its owner goes in and out.
pub fn visitors_meet_an_owner() {
    let lock = owned();
    let visitors = [(); 2].map(|()| spawn(|| lock.lock().bump()));
    lock.lock().bump();
    lock.lock().bump();
    join(visitors);
    assert_eq!(lock.lock().get(), 4);
}

/// A thread takes a lock while another is becoming its owner.
pub fn a_visitor_meets_a_new_owner() {
    let lock = nearly_owned();
    let visitor = spawn(|| lock.lock().bump());
    lock.lock().bump();
    lock.lock().bump();
    join([visitor]);
    assert_eq!(lock.lock().get(), 3);
}

/// A thread that gets an ended thread's record gets its lock as well.
pub fn an_owner_has_an_heir() {
    let lock = spawn(owned).join().expect("no panic");
    let users = [(); 2].map(|()| spawn(|| lock.lock().bump()));
    join(users);
    assert_eq!(lock.lock().get(), 2);
}

/// Whoever finds a value in a link sees what was written to it before.
pub fn a_link_publishes() {
    let link = forever(Link::<Data>::none());
    let writer = spawn(|| {
        let data = forever(Data::default());
        data.bump();
        link.set(Some(data));
    });
    assert!(link.get().is_none_or(|data| data.get() == 1));
    join([writer]);
}

/// Blocks that two threads drop each come out of the inbox once, after their last use.
pub fn the_inbox_loses_nothing() {
    let inbox = forever(Inbox::default());
    let blocks = forever(<[(Block, Data); 2]>::default());
    let droppers = blocks.each_ref().map(|(block, data)| {
        spawn(|| {
            data.bump();
            inbox.push(block);
        })
    });
    let collect = || {
        let mut dropped = inbox.take();
        while let Some(block) = dropped.pop() {
            let found = blocks.iter().find(|(it, _)| std::ptr::eq(it, block));
            found.expect("a known block").1.bump();
        }
    };
    collect();
    join(droppers);
    collect();
    assert!(blocks.iter().all(|(_, data)| data.get() == 2));
}

/// Three queues read a block at once, two of which race to give it a list. A writer waits for all.
pub fn no_use_is_forgotten() {
    let stamps = [&Line(0), &Line(1), &Line(2)].map(|line| Stamp { line, number: 1 });
    let uses = forever(Uses::default());
    uses.reset(stamps[0].line, 0);
    let read = move |stamp| {
        uses.note(Mode::Read, stamp);
        assert!(uses.all().0.contains(&stamp));
    };
    let readers = [stamps[1], stamps[2]].map(|stamp| spawn(move || read(stamp)));
    read(stamps[0]);
    join(readers);
    assert!(uses.all().0.into_iter().eq(stamps));
    uses.drop_list();
}

/// Two threads sleep until different jobs have ended, while workers come and go.
pub fn a_native_queue_wakes_its_sleepers() {
    let mut queue = NativeQueue::default();
    let [first, second] = [(); 2].map(|()| {
        let data = forever(Data::default());
        let handle = queue.handle().expect("a handle");
        // SAFETY: the queue has just lent it.
        unsafe { enqueue(handle, || data.bump()) }.expect("a sound queue");
        let fence = queue.record().expect("a sound queue");
        move || {
            fence.wait().expect("a sound queue");
            assert_eq!(data.get(), 1);
        }
    });
    let sleeper = spawn(first);
    second();
    join([sleeper]);
}
