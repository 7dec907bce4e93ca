//! Checks that end a test with a message, and print nothing.

use std::any::Any;
use std::fmt::{Debug, Display};
use std::panic::Location;

use usm::{Error, Rejected};

pub(crate) type Checked<T = ()> = Result<T, Stop>;

/// Why a test ended early.
pub(crate) enum Stop {
    Failed(String),
    Skipped(String),
}

impl Stop {
    #[track_caller]
    pub(crate) fn failed(message: impl Display) -> Self {
        let at = Location::caller();
        let file = at.file().rsplit(['/', '\\']).next().unwrap_or_default();
        Self::Failed(format!("{message} ({file}:{})", at.line()))
    }

    pub(crate) fn from_panic(panic: Box<dyn Any + Send>) -> Self {
        let literal = panic.downcast_ref::<&str>().copied();
        let message = literal.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
        Self::Failed(format!("panicked: {}", message.unwrap_or("no message")))
    }
}

impl From<Error> for Stop {
    #[track_caller]
    fn from(error: Error) -> Self {
        Self::failed(error)
    }
}

impl<B> From<Rejected<B>> for Stop {
    #[track_caller]
    fn from(rejected: Rejected<B>) -> Self {
        Self::failed(rejected)
    }
}

/// The tests of a module: each function, with its needs in brackets.
macro_rules! tests {
    ($($body:ident $([$($need:ident),+])?,)+) => {
        pub(super) const TESTS: &[crate::Test] = &[$(crate::Test {
            path: concat!(module_path!(), "::", stringify!($body)),
            needs: &[$($(crate::Need::$need),+)?],
            body: $body,
        }),+];
    };
}

macro_rules! check {
    ($holds:expr) => {
        check!($holds, "{} is false", stringify!($holds))
    };
    ($holds:expr, $($message:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(crate::Stop::failed(format_args!($($message)+)));
        }
    };
}

macro_rules! check_eq {
    ($found:expr, $expected:expr) => {
        match (&$found, &$expected) {
            (found, expected) => {
                let name = stringify!($found);
                check!(found == expected, "{name} is {found:?}, not {expected:?}");
            }
        }
    };
}

/// Runs a part of a test, and names it in a failure.
pub(crate) fn case(name: impl Display, body: impl FnOnce() -> Checked) -> Checked {
    body().map_err(|stop| match stop {
        Stop::Failed(message) => Stop::Failed(format!("{name}: {message}")),
        skipped => skipped,
    })
}

/// Checks that two slices are equal.
#[track_caller]
pub(crate) fn same<T: PartialEq + Debug>(found: &[T], expected: &[T]) -> Checked {
    if found.len() != expected.len() {
        let message = format!("{} values are not {}", found.len(), expected.len());
        return Err(Stop::failed(message));
    }
    if found != expected
        && let Some(at) = found.iter().zip(expected).position(|(a, b)| a != b)
    {
        let (len, found, expected) = (found.len(), &found[at], &expected[at]);
        let message = format!("value {at} of {len} is {found:?}, not {expected:?}");
        return Err(Stop::failed(message));
    }
    Ok(())
}

/// Checks that a call was refused for its arguments, with `cause` in the message.
#[track_caller]
pub(crate) fn refused<T, E: Into<Error>>(result: Result<T, E>, cause: &str) -> Checked {
    match result.map_err(Into::into) {
        Err(Error::InvalidArgument(message)) if message.contains(cause) => Ok(()),
        Err(error) => Err(Stop::failed(format!("expected {cause:?}, got {error:?}"))),
        Ok(_) => Err(Stop::failed(format!("expected {cause:?}, got success"))),
    }
}
