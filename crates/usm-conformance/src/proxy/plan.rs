//! Failing a proxy's calls on purpose.

use usm::{Error, Result};

const BACKEND: &str = "proxy";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    /// One call returns an error. If it is work, that has been enqueued all the same.
    Once,
    /// One request for memory or addresses is told that there are none.
    Refusal,
    /// Work is accepted and not run, until another call tells of the loss. Then every call fails.
    Loss,
}

/// A failure, and the call that it starts at.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub(crate) failure: Failure,
    /// How many calls that could fail in that way are still to come, with the one that will.
    left: u64,
    /// The name of that call, once it has come.
    pub(crate) failed: Option<&'static str>,
    /// Whether any call has returned an error.
    pub(crate) has_erred: bool,
}

/// What a call does, which decides how it can fail.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sort {
    Request,
    Work,
    Other,
}

impl Plan {
    pub(crate) fn new(failure: Failure, at: u64) -> Self {
        Self {
            failure,
            left: at,
            failed: None,
            has_erred: false,
        }
    }

    /// Whether the call is to reach the driver, and what it returns if it succeeds there.
    pub(super) fn decide(&mut self, call: &'static str, sort: Sort) -> (bool, Result<()>) {
        let counts = self.failure != Failure::Refusal || sort == Sort::Request;
        let is_first = counts && self.left == 1;
        self.left = self.left.saturating_sub(u64::from(counts));
        if is_first {
            self.failed = Some(call);
        }
        let reaches = match self.failure {
            Failure::Once if is_first => sort == Sort::Work,
            Failure::Refusal if is_first => return (false, Ok(())),
            Failure::Loss if self.left == 0 && sort == Sort::Work && !self.has_erred => {
                return (false, Ok(()));
            }
            Failure::Loss if self.left == 0 => false,
            _ => return (true, Ok(())),
        };
        self.has_erred = true;
        let advice = "the test asked for this";
        (
            reaches,
            Err(Error::driver(BACKEND, call, -7, "PLANNED", advice)),
        )
    }
}

/// Whether an error is one that a plan made.
pub(crate) fn is_planned(error: &Error) -> bool {
    matches!(error, Error::Driver(error) if error.backend == BACKEND)
}
