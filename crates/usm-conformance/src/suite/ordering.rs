//! Queues wait for each other where they touch one buffer and one writes, and nowhere else.

use usm::{Advice, AnyBuffer, Kind, Location, Queue, SharedBuffer};

use crate::check::{Checked, case, same};
use crate::proxy::Quirks;
use crate::rig::{KIB, MIB, Rig, alloc, filled, holding, is_all, kind_pairs, noise, queues};
use crate::stall::Stall;

tests! {
    one_queue_runs_in_order [Bytes],
    enqueueing_does_not_wait [Bytes],
    a_read_waits_for_another_queues_write [Bytes],
    a_write_waits_for_another_queues_read [Bytes],
    a_write_waits_for_another_queues_write [Bytes],
    a_write_waits_for_both_of_two_readers [Bytes],
    each_new_write_is_waited_for [Bytes],
    order_carries_through_a_third_queue [Bytes],
    reads_overlap [Bytes],
    unrelated_work_overlaps [Bytes],
    marked_work_is_not_held_up_by_later_work [Bytes],
    spans_are_ordered_as_their_buffer [Bytes],
    halves_are_ordered_separately [Bytes],
    halves_wait_for_work_on_the_whole [Bytes],
}

const LEN: usize = 256 * KIB;

/// Runs `body` with two idle queues, a buffer of ones, and a device buffer of zeros. The former is
/// of each kind and from each queue in turn.
fn each_buffer(
    rig: &Rig,
    body: impl Fn(&Queue, &Queue, AnyBuffer<u8>, AnyBuffer<u8>) -> Checked,
) -> Checked {
    let [a, b] = &queues(&*rig.private(Quirks::NONE)?)?;
    for kind in Kind::ALL {
        for (name, owner) in [("first", a), ("second", b)] {
            case(format!("{kind} memory from the {name} queue"), || {
                let out = filled(b, Kind::Device, LEN, 0)?;
                body(a, b, filled(owner, kind, LEN, 1)?, out)?;
                Ok(a.finish().and(b.finish())?)
            })?;
        }
    }
    Ok(())
}

/// Each step may run on another of the device's engines.
fn one_queue_runs_in_order(rig: &Rig) -> Checked {
    let queue = rig.private(Quirks::NONE)?.queue()?;
    let mut expected = noise(1, MIB);
    let mut last = holding(&queue, Kind::Device, &expected)?;
    let stall = Stall::long(&queue)?;
    let kinds = kind_pairs().flat_map(|(first, second)| [first, second]);
    for (step, kind) in kinds.enumerate() {
        let mut next = alloc(&queue, kind, MIB)?;
        queue.copy(&last, &mut next)?;
        queue.fill(&mut last, 0xee)?;
        let end = MIB - step * KIB;
        queue.fill(next.span_mut(end - KIB..end)?, step as u8)?;
        expected[end - KIB..end].fill(step as u8);
        last = next;
    }
    drop(stall);
    same(&queue.to_vec(&last)?, &expected)
}

fn enqueueing_does_not_wait(rig: &Rig) -> Checked {
    let queue = rig.private(Quirks::NONE)?.queue()?;
    for (from, to) in kind_pairs() {
        case(format!("{from} to {to}"), || {
            let mut src = filled(&queue, from, 4 * MIB, 0)?;
            let mut dst = filled(&queue, to, 4 * MIB, 0)?;
            let stall = Stall::long(&queue)?;
            for len in [64, 4 * KIB, 4 * MIB] {
                queue.fill(src.span_mut(..len)?, 1)?;
                queue.copy(src.span(..len)?, dst.span_mut(..len)?)?;
            }
            queue.upload(&[1; 100], dst.span_mut(..100)?)?;
            queue.upload(&vec![1; MIB], dst.span_mut(..MIB)?)?;
            stall.holds_back(&queue.mark())?;
            drop(stall);
            is_all(&queue, &dst, 1)
        })?;
    }
    let shared: SharedBuffer<u8> = queue.alloc_zeroed(MIB)?;
    let stall = Stall::long(&queue)?;
    queue.advise(&shared, Advice::Reset)?;
    queue.prefetch(&shared, Location::Device)?;
    stall.was_not_awaited()
}

fn a_read_waits_for_another_queues_write(rig: &Rig) -> Checked {
    each_buffer(rig, |a, b, mut x, mut out| {
        let stall = Stall::long(a)?;
        a.fill(&mut x, 2)?;
        b.copy(&x, &mut out)?;
        stall.holds_back(&b.mark())?;
        drop(stall);
        is_all(b, &out, 2)
    })
}

fn a_write_waits_for_another_queues_read(rig: &Rig) -> Checked {
    each_buffer(rig, |a, b, mut x, mut out| {
        let stall = Stall::long(a)?;
        a.copy(&x, &mut out)?;
        b.fill(&mut x, 2)?;
        stall.holds_back(&b.mark())?;
        drop(stall);
        is_all(b, &out, 1)?;
        is_all(b, &x, 2)
    })
}

fn a_write_waits_for_another_queues_write(rig: &Rig) -> Checked {
    each_buffer(rig, |a, b, mut x, out| {
        let stall = Stall::long(a)?;
        a.fill(&mut x, 2)?;
        b.copy(&out, &mut x)?;
        stall.holds_back(&b.mark())?;
        drop(stall);
        is_all(a, &x, 0)
    })
}

fn a_write_waits_for_both_of_two_readers(rig: &Rig) -> Checked {
    let all = queues::<3>(&*rig.private(Quirks::NONE)?)?;
    let [first, second, writer] = &all;
    for (owner, slow) in (0..3).flat_map(|owner| [(owner, 0), (owner, 1)]) {
        case(format!("from queue {owner}, reader {slow} late"), || {
            let mut x = filled(&all[owner], Kind::Device, LEN, 1)?;
            let mut early = filled(first, Kind::Device, LEN, 0)?;
            let mut late = filled(second, Kind::Device, LEN, 0)?;
            let stall = Stall::long(&all[slow])?;
            first.copy(&x, &mut early)?;
            second.copy(&x, &mut late)?;
            writer.fill(&mut x, 2)?;
            stall.holds_back(&writer.mark())?;
            drop(stall);
            is_all(writer, &early, 1)?;
            is_all(writer, &late, 1)
        })?;
    }
    Ok(())
}

/// Having waited for a queue once must not count for that queue's later work.
fn each_new_write_is_waited_for(rig: &Rig) -> Checked {
    each_buffer(rig, |a, b, mut x, mut out| {
        a.fill(&mut x, 2)?;
        b.copy(&x, &mut out)?;
        let mut y = alloc(a, x.kind(), LEN)?;
        let stall = Stall::long(a)?;
        a.fill(&mut y, 3)?;
        b.copy(&y, &mut out)?;
        stall.holds_back(&b.mark())?;
        drop(stall);
        is_all(b, &out, 3)
    })
}

fn order_carries_through_a_third_queue(rig: &Rig) -> Checked {
    let [a, b, c] = &queues(&*rig.private(Quirks::NONE)?)?;
    let mut x = filled(a, Kind::Host, LEN, 0)?;
    let mut y = filled(b, Kind::Device, LEN, 0)?;
    let mut z = filled(c, Kind::Shared, LEN, 0)?;
    let stall = Stall::long(a)?;
    a.fill(&mut x, 1)?;
    b.copy(&x, &mut y)?;
    c.copy(&y, &mut z)?;
    a.fill(&mut y, 2)?;
    stall.holds_back(&c.mark())?;
    drop(stall);
    is_all(b, &z, 1)?;
    is_all(c, &y, 2)
}

fn reads_overlap(rig: &Rig) -> Checked {
    each_buffer(rig, |a, b, x, mut out| {
        let mut late = filled(a, Kind::Device, KIB, 0)?;
        let stall = Stall::long(a)?;
        // A long copy would wait on a copy engine, which HIP's streams share.
        a.copy(x.span(..KIB)?, &mut late)?;
        b.copy(&x, &mut out)?;
        is_all(b, &out, 1)?;
        stall.was_not_awaited()
    })
}

fn unrelated_work_overlaps(rig: &Rig) -> Checked {
    each_buffer(rig, |a, b, mut x, mut out| {
        let stall = Stall::long(a)?;
        a.fill(&mut x, 2)?;
        let mut neighbour = holding(b, x.kind(), &vec![3; LEN])?;
        b.copy(&neighbour, &mut out)?;
        b.fill(&mut neighbour, 4)?;
        is_all(b, &out, 3)?;
        stall.lets_pass(&b.mark())
    })
}

fn marked_work_is_not_held_up_by_later_work(rig: &Rig) -> Checked {
    each_buffer(rig, |a, b, mut x, mut out| {
        a.fill(&mut x, 2)?;
        drop(a.mark());
        let stall = Stall::long(a)?;
        b.copy(&x, &mut out)?;
        is_all(b, &out, 2)?;
        stall.was_not_awaited()
    })
}

fn spans_are_ordered_as_their_buffer(rig: &Rig) -> Checked {
    each_buffer(rig, |a, b, mut x, mut out| {
        let stall = Stall::long(a)?;
        a.fill(x.span_mut(LEN / 2..)?.cast()?, 0x0202_u16)?;
        b.copy(x.span(LEN / 2 - 1..=LEN / 2)?, out.span_mut(..2)?)?;
        stall.holds_back(&b.mark())?;
        drop(stall);
        same(&b.to_vec(out.span(..3)?)?, &[1, 2, 0])
    })
}

fn halves_are_ordered_separately(rig: &Rig) -> Checked {
    each_buffer(rig, |a, b, x, _| {
        let (mut left, mut right) = x.split_at(LEN / 2)?;
        a.finish().and(left.ready().wait())?;
        right.ready().wait()?;
        let stall = Stall::long(a)?;
        a.fill(&mut left, 2)?;
        b.fill(&mut right, 3)?;
        is_all(b, &right, 3)?;
        stall.holds_back(&left.ready())?;
        drop(stall);
        is_all(b, &left, 2)
    })
}

fn halves_wait_for_work_on_the_whole(rig: &Rig) -> Checked {
    each_buffer(rig, |a, b, mut x, _| {
        let _stall = Stall::brief(a)?;
        a.fill(&mut x, 2)?;
        let (mut left, right) = x.split_at(1001)?;
        b.fill(&mut left, 3)?;
        is_all(b, &right, 2)?;
        is_all(a, &left, 3)
    })
}
