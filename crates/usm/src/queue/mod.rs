//! The safe handle of a queue.

mod adopt;
mod alloc;
mod external;
mod graph;
mod hints;
mod ops;
mod raw;
mod stall;

use std::fmt;
use std::sync::Arc;

pub use self::alloc::Options;
pub(crate) use self::external::is_awaited;
pub use self::external::{Access, External};
pub use self::graph::Graph;
pub(crate) use self::hints::Advised;
pub(crate) use self::ops::{WORTH_A_FENCE, check_lengths};
pub use self::stall::Stall;
use crate::device::DeviceState;
use crate::order::{Line, Stamps, capture};
use crate::pool::Pool;
use crate::sync::fork;
use crate::{Device, Mark, Result};

/// An in-order stream of work on one device, and where buffers are allocated.
///
/// Calls enqueue their work and return. Work on other queues, and the CPU, is ordered with it
/// wherever both touch one buffer and one of them writes. Clones are the same queue, and dropping
/// the last one neither waits for its work nor cancels it.
#[derive(Clone)]
pub struct Queue {
    pub(crate) line: &'static Line,
    pools: [&'static Pool; 3],
    _lease: Arc<Lease>,
}

/// Hands the line back to its device on drop.
struct Lease(&'static Line);

impl Drop for Lease {
    fn drop(&mut self) {
        if fork::check().is_ok() {
            self.0.let_go();
            self.0.device.retire(self.0);
        }
    }
}

impl Queue {
    pub(crate) fn new(device: &'static DeviceState) -> Result<Self> {
        device.open_line().map(Self::on)
    }

    /// Takes over a line that has a driver queue and no other `Queue`.
    pub(crate) fn on(line: &'static Line) -> Self {
        Self {
            line,
            pools: line.device.plain_pools(),
            _lease: Arc::new(Lease(line)),
        }
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        Device(self.line.device)
    }

    /// The work enqueued so far, to be waited for or awaited later.
    ///
    /// ```
    /// # let queue = usm::Device::from_env()?.queue()?;
    /// let mut buffer: usm::DeviceBuffer<u8> = queue.alloc(1 << 20)?;
    /// queue.fill(&mut buffer, 1)?;
    /// let filled = queue.mark();
    /// filled.wait()?; // or `filled.await?`
    /// assert!(filled.is_done());
    /// # Ok::<(), usm::Error>(())
    /// ```
    pub fn mark(&self) -> Mark {
        Mark::new(|| {
            let mut stamps = Stamps::default();
            stamps.add(self.line.everything());
            stamps
        })
    }

    /// Waits for the work enqueued so far.
    pub fn finish(&self) -> Result<()> {
        capture::refuse("wait")?;
        self.line.everything().wait()
    }
}

impl PartialEq for Queue {
    fn eq(&self, other: &Self) -> bool {
        self.line == other.line
    }
}

impl Eq for Queue {}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue({:p} on {})", self.line, self.device())
    }
}
