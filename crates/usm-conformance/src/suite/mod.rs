//! The tests, by group.

mod allocation;
mod buffers;
mod cpu;
mod devices;
mod external;
mod footprint;
mod graphs;
mod kernels;
mod launches;
mod limits;
mod marks;
mod ordering;
mod raw;
mod registered;
mod reuse;
mod stress;
mod transfers;

pub(crate) const ALL: &[&[crate::Test]] = &[
    transfers::TESTS,
    registered::TESTS,
    buffers::TESTS,
    allocation::TESTS,
    limits::TESTS,
    footprint::TESTS,
    marks::TESTS,
    ordering::TESTS,
    cpu::TESTS,
    reuse::TESTS,
    external::TESTS,
    raw::TESTS,
    kernels::TESTS,
    launches::TESTS,
    graphs::TESTS,
    devices::TESTS,
    stress::TESTS,
];
