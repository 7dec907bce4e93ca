//! Showing what waits and what does not, with one queue stalled.

use std::time::Duration;

use usm::{Error, Mark, Queue};

use crate::check::{Checked, Stop};

/// Only a test that fails lets this pass.
const LONG: Duration = Duration::from_secs(10);
/// The time that wrongly ordered work is given to show itself. Too little can only hide a fault.
const BRIEF: Duration = Duration::from_millis(10);

pub(crate) struct Stall(usm::Stall);

impl Stall {
    fn new(queue: &Queue, at_most: Duration) -> Checked<Self> {
        match queue.stall(at_most) {
            Err(Error::Unsupported(reason)) => Err(Stop::Skipped(reason)),
            stall => Ok(Self(stall?)),
        }
    }

    /// One that holds until it is dropped, for calls that must not wait.
    pub(crate) fn long(queue: &Queue) -> Checked<Self> {
        Self::new(queue, LONG)
    }

    /// One that soon ends by itself, for calls that must or may wait.
    pub(crate) fn brief(queue: &Queue) -> Checked<Self> {
        Self::new(queue, BRIEF)
    }

    /// Checks that nothing so far has waited for the stalled queue.
    #[track_caller]
    pub(crate) fn was_not_awaited(&self) -> Checked {
        check!(self.0.is_holding(), "a call waited for a stalled queue");
        Ok(())
    }

    /// Checks that the last call waited for the stalled queue.
    #[track_caller]
    pub(crate) fn was_awaited(&self) -> Checked {
        check!(!self.0.is_holding(), "a call did not wait for earlier work");
        Ok(())
    }

    /// Checks that the marked work ends although the stall goes on.
    #[track_caller]
    pub(crate) fn lets_pass(&self, work: &Mark) -> Checked {
        work.wait()?;
        self.was_not_awaited()
    }

    /// Checks that the marked work, which nothing has waited for, cannot end before the stall does.
    #[track_caller]
    pub(crate) fn holds_back(&self, work: &Mark) -> Checked {
        std::thread::sleep(BRIEF);
        if work.is_done() {
            work.wait()?;
            check!(!self.0.is_holding(), "work overtook what it depends on");
        }
        self.was_not_awaited()
    }
}
