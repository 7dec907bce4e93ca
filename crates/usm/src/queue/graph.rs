//! Capturing work once and replaying it many times.

use std::fmt;
use std::sync::Arc;

use super::{Queue, is_awaited};
use crate::kernel::Loaded;
use crate::order::Turn;
use crate::order::capture::{self, Capture, Kept};
use crate::{Device, Error, Result};

/// Work that [`Queue::capture`] has noted, for [`Queue::replay`].
///
/// It keeps alive all the memory and the kernels that the work uses, although their buffers and
/// modules may be dropped. Dropping it does not block, and replays in flight run to their end.
pub struct Graph {
    /// Retired before the code that it launches.
    raw: Loaded,
    code: Vec<Arc<Loaded>>,
    kept: Vec<Kept>,
}

impl Graph {
    /// The device whose queues can replay it.
    pub fn device(&self) -> Device {
        Device(self.raw.device)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (buffers, device) = (self.kept.len(), self.device());
        write!(f, "Graph({buffers} buffers on {device})")
    }
}

impl Queue {
    /// Notes the work that `work` enqueues on this queue, without running it. `cuda`, `hip` and
    /// `native` can; elsewhere it is [`Error::Unsupported`].
    ///
    /// The closure may copy, fill, launch, call [`external`](Self::external), allocate and drop.
    /// Uploads, downloads, marks, waits, CPU access and other queues are errors there. Other
    /// threads can wait for the queue's earlier work meanwhile, but their new work on it waits for
    /// the capture to end. An error or a panic ends the capture and discards its work.
    ///
    /// A buffer made in the closure holds only what a replay writes: its memory may also serve
    /// buffers that the closure dropped earlier. So make inputs before the capture.
    ///
    /// ```
    /// use usm::{DeviceBuffer, SharedBuffer};
    ///
    /// let queue = usm::Device::select("cuda,native")?.queue()?;
    /// let mut input: SharedBuffer<u32> = queue.alloc(2)?;
    /// let (graph, output) = queue.capture(|| {
    ///     let mut output: DeviceBuffer<u32> = queue.alloc_zeroed(3)?;
    ///     queue.copy(&input, output.span_mut(1..)?)?;
    ///     Ok::<_, usm::Error>(output)
    /// })?;
    /// for step in 1..4 {
    ///     input.host_mut()?.fill(step);
    ///     // SAFETY: nothing else is using `input` or `output`.
    ///     unsafe { queue.replay(&graph) }?;
    ///     assert_eq!(queue.to_vec(&output)?, [0, step, step]);
    /// }
    /// # Ok::<(), usm::Error>(())
    /// ```
    pub fn capture<R, E: From<Error>>(
        &self,
        work: impl FnOnce() -> Result<R, E>,
    ) -> Result<(Graph, R), E> {
        let mut capture = Capture::begin(self.line)?;
        let value = work()?;
        let (raw, recording) = capture.end()?;
        drop(capture);
        let graph = Graph {
            raw: Loaded::of_graph(self.line.device, raw),
            code: recording.code,
            kept: recording.kept.into_values().collect(),
        };
        Ok((graph, value))
    }

    /// Enqueues a graph of this device, as one operation that reads and writes all that the captured
    /// work did. It is ordered with other queues and with the CPU as a copy would be.
    ///
    /// # Safety
    ///
    /// - The graph borrows none of its buffers. Those that it writes or that were made in the
    ///   capture have no slice from `host` alive, and those that it reads have none from `host_mut`.
    /// - During the call, no other thread makes a call that conflicts with the graph's use of a
    ///   buffer, as another replay may, or splits one. Any may be dropped.
    /// - What was promised for each captured launch and `external` call still holds.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        capture::refuse("replay a graph")?;
        let is_ours = std::ptr::eq(graph.raw.device, self.line.device);
        let Some(raw) = graph.raw.graph().filter(|_| is_ours) else {
            let (owner, queue) = (graph.device(), self.device());
            return Err(Error::InvalidArgument(format!(
                "the graph was captured on {owner}, not on this queue's {queue}"
            )));
        };
        let mut parts = Vec::with_capacity(graph.kept.len());
        for kept in &graph.kept {
            (kept.memory).for_each_part(|part| parts.push((part, kept.mode)));
        }
        let touches = Vec::from_iter(parts.iter().map(|(part, mode)| (&**part, *mode)));
        let turn = Turn::begin(self.line, &touches)?;
        graph.raw.note(self.line);
        graph.code.iter().for_each(|code| code.note(self.line));
        // SAFETY: the graph is this device's, and it and its code stay loaded. The turn orders and
        // stamps all its memory, and the caller vouched for the rest.
        unsafe { turn.queue().replay(raw) }?;
        turn.end(is_awaited(&touches)).map(drop)
    }
}
