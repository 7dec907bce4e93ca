//! Small copies and fills beside the driver's own calls, on the same stream and the same memory.
//!
//! The two take turns, since the GPU's timing drifts.

use anyhow::Result;
use cudarc::driver::{result, sys};
use usm::{Access, Buffer, DeviceBuffer, HostBuffer, Queue};

use crate::Bench;
use crate::peers::cuda::Gpu;
use crate::table::Table;
use crate::timing::{each, median};

const BYTES: usize = 4096;
/// Few enough that the driver's queue never fills.
const BATCH: usize = 200;
const TURNS: usize = 101;

/// Nanoseconds a call for usm and for the driver.
type Pair = [f64; 2];

pub(super) fn run(bench: &Bench) -> Result<Vec<Table>> {
    let rows = [
        "Fill",
        "Copy, device to device",
        "Copy, host to device",
        "Copy, device to host",
        "The same, the driver also recording an event",
    ];
    let mut table = Table::new("Enqueueing 4 KiB of work: ns per call", rows);
    if let Err(error) = Gpu::of(&bench.device) {
        table.note(format!("Skipped: {error}"));
        return Ok(vec![table]);
    }
    let queue = &bench.device.queue()?;
    let mut a: DeviceBuffer<u8> = queue.alloc_zeroed(BYTES)?;
    let mut b: DeviceBuffer<u8> = queue.alloc_zeroed(BYTES)?;
    let mut host: HostBuffer<u8> = queue.alloc_zeroed(BYTES)?;
    let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
    let pairs = [
        fill(queue, &mut a)?,
        copy(queue, &a, &mut b, None)?,
        copy(queue, &host, &mut a, None)?,
        copy(queue, &a, &mut host, None)?,
        copy(queue, &a, &mut host, Some(event))?,
    ];
    // SAFETY: it is not used again.
    unsafe { result::event::destroy(event) }?;
    table.column("usm", pairs.map(|[ours, _]| ours));
    table.peer("Driver", Ok(pairs.map(|[_, driver]| driver).into()));
    table.compare("usm / driver", |ours, driver| ours / driver);
    table.note("usm fences copies into host memory, up to 32 small ones at a time.");
    Ok(vec![table])
}

fn fill(queue: &Queue, dst: &mut DeviceBuffer<u8>) -> Result<Pair> {
    take_turns(queue, |is_ours| match is_ours {
        true => batch(|| Ok(queue.fill(&mut *dst, 1)?)),
        // SAFETY: the work is on the lent stream, and writes only the declared buffer.
        false => unsafe {
            queue.external(&[Access::write(&mut *dst)], |lent| {
                let (dst, stream) = (lent.ptr::<u8>(0) as _, lent.queue().cast());
                batch(|| Ok(sys::cuMemsetD8Async(dst, 1, BYTES, stream).result()?))
            })?
        },
    })
}

fn copy<S, D>(
    queue: &Queue,
    src: &Buffer<u8, S>,
    dst: &mut Buffer<u8, D>,
    event: Option<sys::CUevent>,
) -> Result<Pair> {
    take_turns(queue, |is_ours| match is_ours {
        true => batch(|| Ok(queue.copy(src, &mut *dst)?)),
        // SAFETY: the work is on the lent stream, and touches the buffers as declared.
        false => unsafe {
            queue.external(&[Access::read(src), Access::write(&mut *dst)], |lent| {
                let [src, dst] = [0, 1].map(|index| lent.ptr::<u8>(index) as _);
                let stream = lent.queue().cast();
                batch(|| {
                    sys::cuMemcpyAsync(dst, src, BYTES, stream).result()?;
                    Ok(event.map_or(Ok(()), |event| result::event::record(event, stream))?)
                })
            })?
        },
    })
}

pub(super) fn batch(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    each(BATCH, || (0..BATCH).try_for_each(|_| call()))
}

/// Medians of batches that each start on an idle queue.
pub(super) fn take_turns(
    queue: &Queue,
    mut batch: impl FnMut(bool) -> Result<f64>,
) -> Result<Pair> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..=TURNS {
        for (times, is_ours) in times.iter_mut().zip([true, false]) {
            queue.finish()?;
            times.push(batch(is_ours)?);
        }
    }
    Ok(times.map(|times| median(times.into_iter().skip(1))))
}
