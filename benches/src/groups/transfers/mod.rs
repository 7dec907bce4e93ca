//! Transfers beside the CUDA driver's and cudarc's, on the same GPU and the same memory.
//!
//! Each call is timed until the data has arrived. The contenders take turns, since timing drifts.

mod device;
mod ordinary;
mod pinning;

use std::time::{Duration, Instant};

use anyhow::Result;
use cudarc::driver::sys;
use usm::{DeviceBuffer, Queue};

use crate::Bench;
use crate::peers::cuda::Gpu;
use crate::table::Table;
use crate::timing::{each, median};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const TURNS: usize = 5;
/// A turn is as many calls as fit in this time, and at least one.
const TURN: Duration = Duration::from_millis(4);

/// A queue for usm, and a stream for the driver. Each is idle while the other works.
struct Rig {
    queue: Queue,
    stream: sys::CUstream,
    gpu: Gpu,
}

pub(super) fn run(bench: &Bench) -> Result<Vec<Table>> {
    let gpu = match Gpu::of(&bench.device) {
        Ok(gpu) => gpu,
        Err(error) => {
            let mut table = Table::new("Transfers", [""; 0]);
            table.note(format!("Skipped: {error}. `usm bench` times any device."));
            return Ok(vec![table]);
        }
    };
    let (queue, stream) = (bench.device.queue()?, gpu.stream(0)?.stream());
    let rig = &Rig { queue, stream, gpu };
    let mut tables = ordinary::sizes(rig)?;
    for table in [
        ordinary::threads,
        ordinary::file,
        pinning::run,
        device::batches,
        device::fills,
    ] {
        tables.push(table(rig)?);
    }
    Ok(tables)
}

impl Rig {
    /// A buffer that usm has no work on, and its address for the driver.
    fn buffer(&self, len: usize) -> Result<(DeviceBuffer<u8>, sys::CUdeviceptr)> {
        let buffer: DeviceBuffer<u8> = self.queue.alloc_zeroed(len)?;
        self.queue.finish()?;
        let address = buffer.as_ptr() as _;
        Ok((buffer, address))
    }

    /// Waits for what `call` enqueued on usm's queue.
    fn ours(&self, call: usm::Result<()>) -> Result<()> {
        Ok(call.and_then(|()| self.queue.finish())?)
    }

    /// Waits for what `call` enqueued on the driver's stream.
    fn theirs(&self, call: sys::CUresult) -> Result<()> {
        call.result()?;
        // SAFETY: the stream is never destroyed.
        Ok(unsafe { sys::cuStreamSynchronize(self.stream) }.result()?)
    }
}

/// The median nanoseconds of `call` for each contender, which it is given the number of.
fn race<const N: usize>(mut call: impl FnMut(usize) -> Result<()>) -> Result<[f64; N]> {
    let mut times = [const { Vec::new() }; N];
    (0..N).try_for_each(&mut call)?;
    for contender in (0..N).cycle().take(N * TURNS) {
        let (start, times) = (Instant::now(), &mut times[contender]);
        while start.elapsed() < TURN {
            times.push(each(1, || call(contender))?);
        }
    }
    Ok(times.map(median))
}

/// A table of usm, the first contender, beside its peer, the second.
fn versus(title: &str, peer: &str, unit: f64, rows: &[(impl AsRef<str>, [f64; 2])]) -> Table {
    let mut table = Table::new(title, rows.iter().map(|(name, _)| name.as_ref()));
    let column = |index: usize| rows.iter().map(move |(_, times)| times[index] / unit);
    table.column("usm", column(0));
    table.peer(peer, Ok(column(1).collect()));
    table.with_speedup()
}
