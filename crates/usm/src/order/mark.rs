//! Points in the work that a thread or a task can wait for.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::{Line, Stamp, Stamps, capture};
use crate::sync::{exit, fork};
use crate::{Error, Result};

/// Work that was enqueued up to some moment: see [`Queue::mark`](crate::Queue::mark) and
/// [`Buffer::ready`](crate::Buffer::ready).
///
/// It borrows nothing, and is a [`Future`] that any executor can run.
#[derive(Clone)]
#[must_use = "a mark does nothing unless it is waited for or awaited"]
pub struct Mark(Result<Stamps>);

impl Mark {
    /// Fences the work now, so that later work does not delay it.
    pub(crate) fn new(stamps: impl FnOnce() -> Stamps) -> Self {
        Self(capture::refuse("mark work").and_then(|()| {
            let stamps = stamps();
            stamps
                .iter()
                .try_for_each(|stamp| stamp.line.fence(stamp.number).map(drop))?;
            Ok(stamps)
        }))
    }

    fn stamps(&self) -> Result<&Stamps> {
        fork::check()?;
        self.0.as_ref().map_err(Error::clone)
    }

    fn first_unfinished(&self) -> Result<Option<Stamp>> {
        for stamp in self.stamps()?.iter() {
            if !stamp.has_ended()? {
                return Ok(Some(*stamp));
            }
        }
        Ok(None)
    }

    /// Whether [`wait`](Self::wait) would return at once, with success or with an error.
    pub fn is_done(&self) -> bool {
        !matches!(self.first_unfinished(), Ok(Some(_)))
    }

    /// Blocks until the work has ended. A fault in it is the error.
    pub fn wait(&self) -> Result<()> {
        capture::refuse("wait")?;
        self.stamps()?.wait()
    }
}

impl Future for Mark {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        match self.first_unfinished()? {
            Some(stamp) => wake_after(stamp, context.waker())
                .map_or_else(|error| Poll::Ready(Err(error)), |()| Poll::Pending),
            None => Poll::Ready(Ok(())),
        }
    }
}

impl fmt::Debug for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mark")
            .field("is_done", &self.is_done())
            .finish()
    }
}

/// The tasks that wait for a line, and whether a thread is watching it for them.
#[derive(Default)]
pub(super) struct Sleepers {
    /// By the number awaited, and by the two addresses that tell wakers apart.
    tasks: BTreeMap<(u64, usize, usize), Waker>,
    is_watched: bool,
    was_ever_watched: bool,
}

fn wake_after(Stamp { line, number }: Stamp, waker: &Waker) -> Result<()> {
    let mut sleepers = line.sleepers.lock();
    if !std::mem::replace(&mut sleepers.was_ever_watched, true) {
        exit::watch();
    }
    if !sleepers.is_watched {
        std::thread::Builder::new()
            .name("usm-waker".into())
            .spawn(move || watch(line))
            .map_err(|error| {
                Error::Unavailable(format!("cannot start a thread to wake tasks: {error}"))
            })?;
        sleepers.is_watched = true;
    }
    let task = waker.clone();
    let key = (
        number,
        task.data().addr(),
        &raw const *task.vtable() as usize,
    );
    sleepers.tasks.entry(key).or_insert(task);
    Ok(())
}

/// Follows the line one fence at a time, so that a task never waits for work after its own.
fn watch(line: &'static Line) {
    let mut has_failed = false;
    loop {
        let mut sleepers = line.sleepers.lock();
        let done = line.done();
        let later = (if has_failed { u64::MAX } else { done + 1 }, 0, 0);
        let due = Vec::from_iter(sleepers.tasks.extract_if(..later, |_, _| true));
        sleepers.is_watched = !sleepers.tasks.is_empty();
        let is_needed = sleepers.is_watched;
        drop(sleepers);
        due.into_iter().for_each(|(_, task)| task.wake());
        if !is_needed {
            return;
        }
        has_failed = poll_until_ended(line, done + 1).is_err();
    }
}

/// Polls, because a thread that is blocked in a driver can crash when the process exits under it.
/// That notices the end within a sixteenth of the wait, or the system's shortest sleep.
fn poll_until_ended(line: &'static Line, number: u64) -> Result<()> {
    let start = Instant::now();
    let has_ended = || {
        let _running = exit::postpone();
        line.has_ended(number)
    };
    while !has_ended()? {
        std::thread::sleep((start.elapsed() / 16).min(Duration::from_millis(1)));
    }
    Ok(())
}
