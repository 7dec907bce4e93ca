//! Captured work runs only when it is replayed, in order, on memory that stays alive.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;
use std::time::Duration;

use usm::{Access, Error, Graph, Kind, Location, Queue, SharedBuffer};

use super::launches::{LEN, add, adder, all};
use crate::check::{Checked, Stop, case, refused, same};
use crate::proxy::Quirks;
use crate::rig::{KIB, MIB, Rig, alloc, filled, is_all, kind_pairs, on_threads, queues};
use crate::stall::Stall;

tests! {
    work_runs_at_each_replay_and_not_before [Bytes],
    any_value_can_be_filled [Bytes],
    launches_are_captured_and_keep_their_code [Kernels],
    a_long_capture_records_no_fence [Bytes],
    what_would_wait_is_refused [Bytes],
    only_the_capture_reuses_what_it_dropped [Bytes],
    a_graph_keeps_dropped_buffers_alive [Bytes],
    a_replay_is_ordered_on_every_buffer [Bytes],
    a_replay_is_ordered_with_later_halves [Bytes],
    a_graph_may_be_dropped_while_its_replay_waits [Bytes],
    other_threads_go_on_meanwhile [Bytes],
    an_error_or_a_panic_ends_the_capture [Bytes],
}

/// Captures `work`, or skips the test.
pub(super) fn capture<R>(queue: &Queue, work: impl FnOnce() -> Checked<R>) -> Checked<(Graph, R)> {
    match queue.capture(|| Ok(work())) {
        Err(Error::Unsupported(reason)) => Err(Stop::Skipped(reason)),
        captured => captured.map(|(graph, value)| Ok((graph, value?)))?,
    }
}

pub(super) fn replay(queue: &Queue, graph: &Graph) -> usm::Result<()> {
    // SAFETY: no test here has a slice or a second thread at the time.
    unsafe { queue.replay(graph) }
}

fn work_runs_at_each_replay_and_not_before(rig: &Rig) -> Checked {
    let queue = rig.private(Quirks::NONE)?.queue()?;
    for (from, to) in kind_pairs() {
        case(format!("{from} to {to}"), || {
            let (mut x, mut y) = (filled(&queue, from, KIB, 1)?, filled(&queue, to, KIB, 0)?);
            let (graph, ()) = capture(&queue, || {
                queue.copy(&x, &mut y)?;
                Ok(queue.fill(&mut x, 9)?)
            })?;
            is_all(&queue, &y, 0)?;
            for value in 2..5 {
                queue.fill(&mut x, value)?;
                replay(&queue, &graph)?;
                is_all(&queue, &y, value)?;
                is_all(&queue, &x, 9)?;
            }
            Ok(())
        })?;
    }
    let (empty, ()) = capture(&queue, || Ok(()))?;
    replay(&queue, &empty)?;
    refused(replay(&rig.device.queue()?, &empty), "was captured on")
}

fn any_value_can_be_filled(rig: &Rig) -> Checked {
    let queue = rig.private(Quirks::NONE)?.queue()?;
    let mut wide = alloc::<f64>(&queue, Kind::Device, 100)?;
    let mut odd = alloc::<[u8; 3]>(&queue, Kind::Device, 100)?;
    let (graph, ()) = capture(&queue, || {
        queue.fill(&mut wide, 0.1)?;
        Ok(queue.fill(odd.span_mut(1..)?, [1, 2, 3])?)
    })?;
    replay(&queue, &graph)?;
    same(&queue.to_vec(&wide)?, &[0.1; 100])?;
    same(&queue.to_vec(odd.span(1..)?)?, &[[1, 2, 3]; 99])
}

fn launches_are_captured_and_keep_their_code(rig: &Rig) -> Checked {
    let queue = rig.device.queue()?;
    let (adder, mut x) = (adder(rig, &queue)?, all(&queue, 0)?);
    let (graph, ()) = capture(&queue, || {
        let mut y = alloc(&queue, Kind::Device, LEN)?;
        add(&queue, &adder, &x, &mut y, 1)?;
        add(&queue, &adder, &y, &mut x, 10)
    })?;
    drop(adder);
    rig.device.trim()?;
    (0..3).try_for_each(|_| replay(&queue, &graph))?;
    same(&queue.to_vec(&x)?, &[33; LEN])
}

fn a_long_capture_records_no_fence(rig: &Rig) -> Checked {
    let queue = rig.private(Quirks::NONE)?.queue()?;
    let x = filled(&queue, Kind::Device, 300, 7)?;
    let mut y: SharedBuffer<u8> = queue.alloc_zeroed(300)?;
    let (graph, ()) = capture(&queue, || {
        (0..300).try_for_each(|i| queue.copy(x.span(i..=i)?, y.span_mut(i..=i)?))?;
        queue.prefetch(&y, Location::Host)?;
        // SAFETY: no foreign work is enqueued.
        unsafe { queue.external(&[Access::write(&mut y)], |_| ()) }?;
        // This looks for work that has ended, and then grows the pool.
        Ok(alloc::<u8>(&queue, Kind::Device, 8 * MIB).map(drop)?)
    })?;
    replay(&queue, &graph)?;
    same(y.host()?, &[7; 300])
}

fn what_would_wait_is_refused(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let [a, b] = &queues(&device)?;
    let mut x: usm::HostBuffer<u8> = a.alloc_zeroed(1)?;
    let (earlier, (other, ())) = (a.mark(), capture(a, || Ok(()))?);
    let (graph, ()) = capture(a, || {
        let cause = "inside a capture";
        refused(a.upload(&[1], &mut x), cause)?;
        refused(a.to_vec(&x), cause)?;
        refused(x.host(), cause)?;
        refused(x.ready().wait(), cause)?;
        refused(earlier.wait(), cause)?;
        refused(a.finish(), cause)?;
        refused(a.stall(Duration::ZERO), cause)?;
        refused(device.trim(), cause)?;
        refused(replay(a, &other), cause)?;
        refused(a.capture(|| Ok::<_, Error>(())), cause)?;
        refused(b.fill(&mut x, 1), "another queue")?;
        refused(alloc::<u8>(b, Kind::Device, 1), "another queue")?;
        let blank = alloc(a, Kind::Device, 1)?;
        refused(a.copy(&blank, &mut x), "allocate inputs before")?;
        Ok(a.fill(&mut x, 2)?)
    })?;
    // SAFETY: no foreign work is enqueued.
    let lent = unsafe { a.external(&[], |_| a.capture(|| Ok::<_, Error>(()))) }?;
    refused(lent, "is lent")?;
    replay(a, &graph)?;
    same(x.host()?, &[2])
}

fn only_the_capture_reuses_what_it_dropped(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queue = device.queue()?;
        for len in [KIB, MIB] {
            let input = filled(&queue, kind, len, 1)?;
            let (graph, output) = capture(&queue, || {
                let mut last = input;
                for _ in 0..8 {
                    let mut next = alloc(&queue, kind, len)?;
                    queue.copy(&last, &mut next)?;
                    last = next;
                }
                let mut scratch = alloc(&queue, kind, len - 1)?;
                queue.fill(&mut scratch, 3_u8)?;
                Ok(last)
            })?;
            // The input, and two blocks that took turns.
            check_eq!(device.stats(kind).live_bytes, 3 * len as u64 - 1);
            device.trim()?;
            let others = [filled(&queue, kind, len, 2)?, filled(&queue, kind, len, 2)?];
            (0..2).try_for_each(|_| replay(&queue, &graph))?;
            is_all(&queue, &output, 1)?;
            others.iter().try_for_each(|it| is_all(&queue, it, 2))?;
        }
        check_eq!(device.stats(kind).live_bytes, 0);
        Ok(())
    })
}

fn a_graph_keeps_dropped_buffers_alive(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queue = device.queue()?;
        let (x, mut y) = (filled(&queue, kind, KIB, 1)?, alloc(&queue, kind, KIB)?);
        let (first, ()) = capture(&queue, || Ok(queue.copy(&x, &mut y)?))?;
        let (second, ()) = capture(&queue, || Ok(queue.copy(&x, &mut y)?))?;
        std::thread::scope(|scope| _ = scope.spawn(|| drop(x)));
        drop(first);
        device.trim()?;
        let _other = filled(&queue, kind, KIB, 2)?;
        replay(&queue, &second)?;
        drop(second);
        check_eq!(device.stats(kind).live_bytes, 2 * KIB as u64);
        is_all(&queue, &y, 1)
    })
}

fn a_replay_is_ordered_on_every_buffer(rig: &Rig) -> Checked {
    let [a, b, c] = &queues(&*rig.private(Quirks::NONE)?)?;
    let mut x = filled(a, Kind::Device, KIB, 0)?;
    let mut y: SharedBuffer<u8> = a.alloc(KIB)?;
    let mut z = filled(a, Kind::Device, KIB, 0)?;

    let stall = Stall::long(b)?;
    b.fill(&mut x, 1)?;
    let (graph, ()) = capture(a, || Ok(a.copy(&x, &mut y)?))?;
    stall.lets_pass(&y.ready())?;
    replay(a, &graph)?;
    stall.holds_back(&y.ready())?;
    drop(stall);
    same(y.host()?, &[1; KIB])?;

    let stall = Stall::long(c)?;
    replay(c, &graph)?;
    a.copy(&x, &mut z)?;
    stall.lets_pass(&a.mark())?;
    a.copy(&y, &mut z)?;
    stall.holds_back(&a.mark())?;
    b.fill(&mut x, 2)?;
    stall.holds_back(&b.mark())
}

fn a_replay_is_ordered_with_later_halves(rig: &Rig) -> Checked {
    let [a, b] = &queues(&*rig.private(Quirks::NONE)?)?;
    let mut whole = filled(a, Kind::Device, 2 * KIB, 0)?;
    let (graph, ()) = capture(a, || Ok(a.fill(&mut whole, 1)?))?;
    let (first, rest) = whole.split_at(KIB)?;
    let (second, third) = rest.split_at(KIB / 2)?;
    drop((first, third));
    let stall = Stall::long(a)?;
    replay(a, &graph)?;
    stall.holds_back(&second.ready())?;
    drop(stall);
    is_all(b, &second, 1)
}

fn a_graph_may_be_dropped_while_its_replay_waits(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let [a, b] = &queues(&device)?;
    let mut y = filled(a, Kind::Device, KIB, 0)?;
    let (graph, ()) = capture(a, || {
        let mut x = alloc(a, Kind::Device, KIB)?;
        a.fill(&mut x, 1)?;
        Ok(a.copy(&x, &mut y)?)
    })?;
    let stall = Stall::long(a)?;
    replay(a, &graph)?;
    drop(graph);
    // The proxy would catch it if this got the graph's memory.
    let other = filled(b, Kind::Device, KIB, 2)?;
    stall.was_not_awaited()?;
    drop(stall);
    is_all(b, &y, 1)?;
    is_all(b, &other, 2)
}

fn other_threads_go_on_meanwhile(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let [a, b] = &queues(&device)?;
    let new = || alloc(a, Kind::Device, KIB);
    let (x, y, z) = (&mut new()?, &mut new()?, &mut new()?);
    a.fill(&mut *x, 1)?;
    let x = &*x;
    std::thread::scope(|scope| {
        let (report, reported) = mpsc::channel();
        let (graph, filler) = capture(a, || {
            a.copy(x, &mut *y)?;
            let device = &device;
            scope.spawn(move || {
                report.send(on_threads(1, |_| {
                    is_all(b, x, 1)?;
                    a.finish()?;
                    drop(filled(b, Kind::Host, MIB, 0)?);
                    drop(filled(&device.queue()?, Kind::Device, 4 * MIB, 0)?);
                    Ok(device.trim()?)
                }))
            });
            let ended = reported.recv_timeout(Duration::from_secs(10));
            ended.map_err(|_| Stop::failed("another thread waited for the capture"))??;
            let filler = scope.spawn(|| a.fill(&mut *z, 2).and_then(|()| a.to_vec(&*z)));
            std::thread::sleep(Duration::from_millis(10));
            check!(!filler.is_finished(), "another thread got into the capture");
            Ok(filler)
        })?;
        same(&filler.join().map_err(Stop::from_panic)??, &[2; KIB])?;
        replay(a, &graph)?;
        is_all(a, y, 1)
    })
}

fn an_error_or_a_panic_ends_the_capture(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let queue = device.queue()?;
    let mut x = filled(&queue, Kind::Device, KIB, 1)?;
    capture(&queue, || Ok(()))?;
    for panics in [false, true] {
        let work = || {
            let _scratch = alloc::<u8>(&queue, Kind::Device, KIB)?;
            queue.fill(&mut x, 2)?;
            if panics {
                // Unlike `panic!`, this prints nothing.
                resume_unwind(Box::new(()));
            }
            queue.finish()
        };
        match catch_unwind(AssertUnwindSafe(|| queue.capture(work))) {
            Ok(captured) => refused(captured, "inside a capture")?,
            Err(_) => check_eq!(panics, true),
        }
        check_eq!(device.stats(Kind::Device).live_bytes, KIB as u64);
        is_all(&queue, &x, 1)?;
    }
    let (graph, ()) = capture(&queue, || Ok(queue.fill(&mut x, 3)?))?;
    replay(&queue, &graph)?;
    is_all(&queue, &x, 3)
}
