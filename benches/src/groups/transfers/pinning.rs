//! Calls that make new host memory.

use std::time::Instant;

use anyhow::Result;
use cudarc::driver::{CudaContext, result, sys};
use usm::HostBuffer;

use super::{GIB, Rig, race, versus};
use crate::table::Table;
use crate::timing::median;

/// The nanoseconds that `make` takes, and what it made.
fn timed<T, E>(make: impl FnOnce() -> Result<T, E>) -> Result<(f64, T), E> {
    let start = Instant::now();
    make().map(|made| (start.elapsed().as_secs_f64() * 1e9, made))
}

pub(super) fn run(rig: &Rig) -> Result<Table> {
    let (queue, device) = (&rig.queue, rig.queue.device());
    let (mut buffer, far) = rig.buffer(GIB)?;
    let stream = CudaContext::new(device.raw().handle().addr())?.new_stream()?;
    let slice = stream.alloc_zeros::<u8>(GIB)?;
    let to_vec = || -> Result<[f64; 2]> {
        let ours = timed(|| queue.to_vec(&buffer))?.0;
        let theirs = || {
            stream
                .clone_dtoh(&slice)
                .and_then(|values| stream.synchronize().map(|()| values))
        };
        Ok([ours, timed(theirs)?.0])
    };
    let vectors = [to_vec()?, to_vec()?, to_vec()?];

    let (mut pins, mut rates) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        device.trim()?;
        let (ours, host): (_, HostBuffer<u8>) = timed(|| queue.alloc(GIB))?;
        // SAFETY: only the device reads it, and it is freed once that has ended.
        let (theirs, pinned) = timed(|| unsafe { result::malloc_host(GIB, 0) })?;
        pins.push([ours, theirs]);
        if rates.is_empty() {
            rates.push(race(|contender| match contender {
                0 => rig.ours(queue.copy(&host, &mut buffer)),
                // SAFETY: both ranges are ours, and no other work uses them.
                _ => rig.theirs(unsafe { sys::cuMemcpyHtoDAsync_v2(far, pinned, GIB, rig.stream) }),
            })?);
        }
        // SAFETY: it is not used again.
        unsafe { result::free_host(pinned) }?;
    }
    let typical =
        |rounds: &[[f64; 2]]| [0, 1].map(|it| median(rounds.iter().map(|round| round[it])));
    let rows = [
        (
            "to_vec beside cudarc's clone_dtoh, page faults included",
            typical(&vectors),
        ),
        (
            "First host allocation beside cuMemHostAlloc",
            typical(&pins),
        ),
        ("A copy from that memory to the device", typical(&rates)),
    ];
    Ok(versus("New host memory, 1 GiB: ms", "Peer", 1e6, &rows))
}
