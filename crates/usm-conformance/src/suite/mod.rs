//! The tests, by group.

mod adopted;
mod allocation;
mod buffers;
mod cpu;
mod devices;
mod external;
mod footprint;
mod graphs;
mod heap;
mod kernels;
mod launches;
mod limits;
mod marks;
mod model;
mod ordering;
mod random;
mod raw;
mod registered;
mod reuse;
#[cfg(target_os = "linux")]
mod sharing;
mod stress;
mod transfers;

pub(crate) const ALL: &[&[crate::Test]] = &[
    transfers::TESTS,
    random::TESTS,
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
    adopted::TESTS,
    #[cfg(target_os = "linux")]
    sharing::TESTS,
    heap::TESTS,
    devices::TESTS,
    stress::TESTS,
    model::TESTS,
];
