//! A buffer can be dropped at any time: its memory is reused or freed only after its work.

use usm::{AnyBuffer, Kind, Queue};

use crate::check::{Checked, case, same};
use crate::proxy::Quirks;
use crate::rig::{KIB, MIB, Rig, alloc, exhaust, filled, is_all, noise, on_threads, queues};
use crate::stall::Stall;

tests! {
    dropping_does_not_wait [Bytes],
    a_dropped_queues_work_goes_on [Bytes],
    a_queue_reuses_its_busy_memory_at_once [Bytes],
    another_queues_busy_memory_is_left_alone [Bytes],
    a_new_owner_waits_for_another_queues_read [Bytes],
    a_new_owner_waits_for_several_queues [Bytes],
    a_new_owner_waits_for_both_halves [Bytes],
    reused_memory_is_ordered_on_a_third_queue [Bytes],
    merged_memory_keeps_its_work [Bytes],
    gathered_pages_keep_their_work [Bytes, Pages],
    the_driver_gets_memory_back_after_its_work [Bytes],
}

/// A pool treats small, medium and large blocks differently.
const LENS: [usize; 3] = [16 * KIB, 512 * KIB, 2 * MIB];

/// A read of ones that is still to run, behind a brief stall.
struct LateRead {
    copy: AnyBuffer<u8>,
    _stall: Stall,
}

/// A kind that a limit on `kind` leaves free, and that copies from `kind` run on the device for.
fn other_than(kind: Kind) -> Kind {
    match kind {
        Kind::Device => Kind::Host,
        _ => Kind::Device,
    }
}

impl LateRead {
    fn new(reader: &Queue, buffer: &mut AnyBuffer<u8>) -> Checked<Self> {
        reader.fill(&mut *buffer, 1)?;
        let mut copy = filled(reader, other_than(buffer.kind()), buffer.len(), 0)?;
        let _stall = Stall::brief(reader)?;
        reader.copy(&*buffer, &mut copy)?;
        Ok(Self { copy, _stall })
    }

    #[track_caller]
    fn saw_ones(&self, queue: &Queue) -> Checked {
        is_all(queue, &self.copy, 1)
    }
}

/// Runs `body` with three queues and a buffer from the first that holds all the memory to be had.
fn with_the_last_buffer(
    rig: &Rig,
    body: impl Fn(&[Queue; 3], AnyBuffer<u8>) -> Checked,
) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queues = queues(device)?;
        for len in LENS {
            let mut all = exhaust(&queues[0], kind, 2 * len, len)?;
            case(format!("{len} bytes"), || body(&queues, all.remove(0)))?;
            drop(all);
            device.trim()?;
        }
        Ok(())
    })
}

/// Allocates, and overwrites what it got.
fn take_over(queue: &Queue, kind: Kind, len: usize) -> Checked<AnyBuffer<u8>> {
    let mut buffer = alloc(queue, kind, len)?;
    queue.fill(&mut buffer, 2)?;
    Ok(buffer)
}

fn dropping_does_not_wait(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queue = device.queue()?;
        let stall = Stall::long(&queue)?;
        let mut buffers = Vec::new();
        for len in LENS {
            buffers.push(take_over(&queue, kind, len)?);
            drop(take_over(&queue, kind, len)?);
        }
        let dedicated = usm::Options::new().dedicated();
        queue.fill(&mut queue.alloc_any(kind, MIB, dedicated)?, 1_u8)?;
        let (buffers, calls) = (parking_lot::Mutex::new(buffers), device.calls());
        on_threads(3, |_| {
            drop(buffers.lock().pop());
            Ok(())
        })?;
        check_eq!(device.calls(), calls);
        check_eq!(device.stats(kind).live_bytes, 0);
        stall.was_not_awaited()
    })
}

fn a_dropped_queues_work_goes_on(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    // The third is dropped at once, so the driver need make no queue during the stall.
    let [a, b, _] = queues(&device)?;
    let mut x = filled(&a, Kind::Device, MIB, 1)?;
    let stall = Stall::long(&a)?;
    a.fill(&mut x, 2)?;
    drop(a);
    stall.holds_back(&x.ready())?;
    // A new queue must not be the old one with its work.
    stall.lets_pass(&filled(&device.queue()?, Kind::Device, KIB, 3)?.ready())?;
    drop(stall);
    is_all(&b, &x, 2)
}

fn a_queue_reuses_its_busy_memory_at_once(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queue = device.queue()?;
        let stall = Stall::long(&queue)?;
        for len in LENS {
            drop(take_over(&queue, kind, len)?);
            let held = device.held(kind);
            (0..8).try_for_each(|_| take_over(&queue, kind, len).map(drop))?;
            check_eq!(device.held(kind), held);
        }
        stall.was_not_awaited()
    })
}

fn another_queues_busy_memory_is_left_alone(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let [a, b] = &queues(device)?;
        let stall = Stall::long(b)?;
        for (len, owner) in LENS.into_iter().flat_map(|len| [(len, b), (len, a)]) {
            b.fill(&mut alloc(owner, kind, len)?, 1_u8)?;
            stall.lets_pass(&take_over(a, kind, len)?.ready())?;
        }
        Ok(())
    })
}

fn a_new_owner_waits_for_another_queues_read(rig: &Rig) -> Checked {
    with_the_last_buffer(rig, |[a, b, _], mut x| {
        let (kind, len) = (x.kind(), x.len());
        // The reader did not allocate the buffer, and then it did.
        for (reader, taker) in [(b, a), (a, b)] {
            let read = LateRead::new(reader, &mut x)?;
            drop(x);
            x = take_over(taker, kind, len)?;
            read.saw_ones(taker)?;
        }
        Ok(())
    })
}

fn a_new_owner_waits_for_several_queues(rig: &Rig) -> Checked {
    with_the_last_buffer(rig, |[a, b, c], mut x| {
        let (kind, len) = (x.kind(), x.len());
        let mut second = alloc(c, other_than(kind), len)?;
        let first = LateRead::new(b, &mut x)?;
        let _stall = Stall::brief(c)?;
        c.copy(&x, &mut second)?;
        drop(x);
        take_over(a, kind, len)?;
        first.saw_ones(a)?;
        is_all(a, &second, 1)
    })
}

fn a_new_owner_waits_for_both_halves(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let [a, b, c] = &queues(&device)?;
    for len in LENS {
        let x = exhaust(a, Kind::Device, len, len)?.remove(0);
        let (mut left, mut right) = x.split_at(len / 2)?;
        let reads = [LateRead::new(b, &mut left)?, LateRead::new(c, &mut right)?];
        drop((left, right));
        take_over(a, Kind::Device, len)?;
        reads.iter().try_for_each(|read| read.saw_ones(a))?;
        device.trim()?;
    }
    Ok(())
}

/// The queue that allocates may take its own busy memory, but another may be the first to use it.
fn reused_memory_is_ordered_on_a_third_queue(rig: &Rig) -> Checked {
    with_the_last_buffer(rig, |[a, b, _], mut x| {
        let (kind, len) = (x.kind(), x.len());
        let read = LateRead::new(a, &mut x)?;
        drop(x);
        b.fill(&mut alloc(a, kind, len)?, 2_u8)?;
        read.saw_ones(b)
    })
}

fn merged_memory_keeps_its_work(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let [a, b] = &queues(device)?;
        for (len, reader) in [(16 * KIB, a), (16 * KIB, b), (2 * MIB, a), (2 * MIB, b)] {
            // The parts come from one range, so they can merge again.
            drop(exhaust(a, kind, 3 * len, 3 * len)?);
            let parts = (0..3).map(|_| alloc(a, kind, len));
            let mut parts = parts.collect::<usm::Result<Vec<_>>>()?;
            let read = LateRead::new(reader, &mut parts[1])?;
            drop(parts);
            b.fill(&mut alloc(a, kind, 3 * len)?, 2_u8)?;
            read.saw_ones(a)?;
            device.trim()?;
        }
        Ok(())
    })
}

fn gathered_pages_keep_their_work(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let [a, b] = &queues(&device)?;
    for reader in [a, b] {
        let mut all = exhaust(a, Kind::Device, 16 * MIB, 4 * MIB)?;
        all.iter_mut().try_for_each(|it| a.fill(it, 3))?;
        let read = LateRead::new(reader, &mut all[2])?;
        drop((all.remove(2), all.remove(0)));
        let mut gathered = alloc(a, Kind::Device, 8 * MIB)?;
        b.fill(&mut gathered, 2)?;
        read.saw_ones(b)?;
        let values = noise(1, gathered.len());
        b.upload(&values, &mut gathered)?;
        same(&a.to_vec(&gathered)?, &values)?;

        // The pages go back to their first addresses with the work that used the second.
        let read = LateRead::new(reader, &mut gathered)?;
        drop(gathered);
        b.fill(&mut alloc(a, Kind::Device, 4 * MIB)?, 2_u8)?;
        read.saw_ones(b)?;
        all.iter().try_for_each(|kept| is_all(a, kept, 3))?;
        drop(all);
        device.trim()?;
    }
    Ok(())
}

fn the_driver_gets_memory_back_after_its_work(rig: &Rig) -> Checked {
    with_the_last_buffer(rig, |[a, b, _], x| {
        let (device, kind, len) = (a.device(), x.kind(), x.len());
        device.set_limit(kind, u64::MAX)?;
        let held = device.stats(kind).reserved_bytes;
        for reader in [a, b] {
            let mut y = alloc(a, kind, len)?;
            let read = LateRead::new(reader, &mut y)?;
            drop(y);
            device.trim()?;
            check_eq!(device.stats(kind).reserved_bytes, held);
            read.saw_ones(a)?;
        }
        Ok(())
    })
}
