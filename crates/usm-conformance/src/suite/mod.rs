//! The tests, by group.

mod allocation;
mod buffers;
mod cpu;
mod devices;
mod external;
mod limits;
mod marks;
mod ordering;
mod reuse;
mod stress;
mod transfers;

pub(crate) const ALL: &[&[crate::Test]] = &[
    transfers::TESTS,
    buffers::TESTS,
    allocation::TESTS,
    limits::TESTS,
    marks::TESTS,
    ordering::TESTS,
    cpu::TESTS,
    reuse::TESTS,
    external::TESTS,
    devices::TESTS,
    stress::TESTS,
];
