//! The tests, by group.

mod transfers;

pub(crate) const ALL: &[&[crate::Test]] = &[transfers::TESTS];
