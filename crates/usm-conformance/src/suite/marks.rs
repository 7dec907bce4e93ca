//! Marks tell when work has ended, to threads and to tasks.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use usm::{Kind, Mark};

use crate::check::{Checked, Stop};
use crate::proxy::Quirks;
use crate::rig::{KIB, Rig, alloc, filled, on_threads, queues};
use crate::stall::Stall;

tests! {
    no_work_is_done_at_once,
    a_stall_ends_by_itself [Bytes],
    a_mark_covers_earlier_work_only [Bytes],
    a_buffer_is_ready_after_its_reads_and_writes [Bytes],
    several_threads_wait_for_one_mark [Bytes],
    a_task_is_woken_when_its_work_ends [Bytes],
    a_mark_outlives_its_queue_and_buffer [Bytes],
}

/// An executor of one task.
struct Task {
    mark: Mark,
    waker: Waker,
    woken: mpsc::Receiver<()>,
}

struct Bell(mpsc::Sender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(());
    }
}

impl Task {
    fn new(mark: Mark) -> Self {
        let (bell, woken) = mpsc::channel();
        let waker = Arc::new(Bell(bell)).into();
        Self { mark, waker, woken }
    }

    fn is_ready(&mut self) -> Checked<bool> {
        let poll = pin!(&mut self.mark).poll(&mut Context::from_waker(&self.waker))?;
        Ok(poll == Poll::Ready(()))
    }

    /// Runs a task that is pending to its end, polling it only when it has been woken.
    fn finish(&mut self) -> Checked {
        loop {
            let woken = self.woken.recv_timeout(Duration::from_secs(20));
            woken.map_err(|_| Stop::failed("a task was never woken"))?;
            if self.is_ready()? {
                return Ok(());
            }
        }
    }
}

fn no_work_is_done_at_once(rig: &Rig) -> Checked {
    let queue = rig.private(Quirks::NONE)?.queue()?;
    for mark in [queue.mark(), alloc::<u8>(&queue, Kind::Host, 1)?.ready()] {
        check!(mark.is_done());
        mark.wait()?;
        check!(Task::new(mark).is_ready()?);
    }
    Ok(queue.finish()?)
}

fn a_stall_ends_by_itself(rig: &Rig) -> Checked {
    let queue = rig.device.queue()?;
    let stall = Stall::brief(&queue)?;
    queue.finish()?;
    stall.was_awaited()
}

fn a_mark_covers_earlier_work_only(rig: &Rig) -> Checked {
    let queue = rig.device.queue()?;
    let mut x = alloc(&queue, Kind::Device, 256 * KIB)?;
    let first = Stall::long(&queue)?;
    queue.fill(&mut x, 1_u8)?;
    let marks = [queue.mark(), x.ready()];
    let second = Stall::long(&queue)?;
    queue.fill(&mut x, 2)?;
    marks.iter().try_for_each(|mark| first.holds_back(mark))?;
    drop(first);
    for mark in &marks {
        second.lets_pass(mark)?;
        check!(mark.is_done());
    }
    second.holds_back(&queue.mark())
}

fn a_buffer_is_ready_after_its_reads_and_writes(rig: &Rig) -> Checked {
    let [a, b] = &queues(&*rig.private(Quirks::NONE)?)?;
    let src = filled(a, Kind::Device, KIB, 1)?;
    let mut dst = filled(a, Kind::Device, KIB, 2)?;
    let untouched = filled(b, Kind::Device, KIB, 3)?;
    let stall = Stall::long(b)?;
    b.copy(&src, &mut dst)?;
    stall.holds_back(&src.ready())?;
    stall.holds_back(&dst.ready())?;
    stall.lets_pass(&untouched.ready())
}

fn several_threads_wait_for_one_mark(rig: &Rig) -> Checked {
    let queue = rig.device.queue()?;
    let stall = parking_lot::Mutex::new(Some(Stall::long(&queue)?));
    let (mark, is_open) = (queue.mark(), AtomicBool::new(false));
    on_threads(4, |thread| {
        if thread == 0 {
            // Polling must not block while the others wait.
            let stall = stall.lock().take();
            let held = stall.iter().try_for_each(|it| it.holds_back(&mark));
            is_open.store(true, Ordering::SeqCst);
            return held;
        }
        mark.wait()?;
        check!(
            is_open.load(Ordering::SeqCst),
            "a wait ended before its work"
        );
        Ok(())
    })
}

fn a_task_is_woken_when_its_work_ends(rig: &Rig) -> Checked {
    let queue = rig.device.queue()?;
    let first = Stall::long(&queue)?;
    let mut early = Task::new(queue.mark());
    let mut moved = Task::new(queue.mark());
    let second = Stall::long(&queue)?;
    let mut late = Task::new(queue.mark());
    let mut cancelled = Task::new(queue.mark());
    for task in [&mut late, &mut cancelled, &mut early, &mut moved] {
        check!(!task.is_ready()?);
    }
    drop(cancelled);
    // The waker of the latest poll is the one that counts.
    let mut moved = Task::new(moved.mark);
    check!(!moved.is_ready()?);
    drop(first);
    early.finish()?;
    moved.finish()?;
    second.holds_back(&late.mark)?;
    drop(second);
    late.finish()
}

/// No driver queue is kept for a mark, and a later queue's work is not taken for the mark's.
fn a_mark_outlives_its_queue_and_buffer(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let queue = device.queue()?;
    let mut x = alloc(&queue, Kind::Device, KIB)?;
    let stall = Stall::brief(&queue)?;
    queue.fill(&mut x, 1_u8)?;
    let marks = [queue.mark(), x.ready()];
    drop((queue, x));
    device.trim()?;
    stall.was_awaited()?;
    check_eq!(device.ledger(|ledger| ledger.complaint()), None::<String>);
    let later = Stall::long(&device.queue()?)?;
    marks.iter().try_for_each(|mark| later.lets_pass(mark))
}
