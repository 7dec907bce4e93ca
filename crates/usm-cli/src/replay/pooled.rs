//! usm's pool of device memory as a replay's target.

use anyhow::Result;
use usm::{Device, DeviceBuffer, HostBuffer, Mark, Queue};

use super::verify::{Marks, Readback};
use super::{BALLAST_BYTES, Target};

/// A device's pool, with a queue for each stream.
pub struct Pooled {
    device: Device,
    streams: Vec<Stream>,
    /// Those of the next block, if blocks are verified.
    marks: Option<Marks>,
}

struct Stream {
    queue: Queue,
    ballast: Option<HostBuffer<u8>>,
    readback: Readback,
}

impl Pooled {
    /// Allocates device memory on `device`.
    pub fn new(device: Device) -> Self {
        Self {
            device,
            streams: Vec::new(),
            marks: None,
        }
    }

    /// Also writes marks into each block, and fails if they have changed when it is freed.
    pub fn verified(device: Device) -> Self {
        Self {
            marks: Some(Marks::default()),
            ..Self::new(device)
        }
    }

    /// The number of marks that have been read back and found unchanged.
    pub fn verified_marks(&self) -> u64 {
        self.streams.iter().map(|s| s.readback.verified).sum()
    }

    fn stream(&mut self, index: usize) -> Result<&mut Stream> {
        while self.streams.len() <= index {
            self.streams.push(Stream {
                queue: self.device.queue()?,
                ballast: None,
                readback: Readback::default(),
            });
        }
        Ok(&mut self.streams[index])
    }
}

impl Target for Pooled {
    type Block = (DeviceBuffer<u8>, Option<Marks>);
    type Mark = Mark;

    fn allocate(&mut self, stream: usize, bytes: usize, touch: usize) -> Result<Self::Block> {
        let marks = self.marks.as_mut().map(|next| next.take(bytes));
        let queue = &self.stream(stream)?.queue;
        let mut buffer = queue.alloc(bytes)?;
        queue.fill(buffer.span_mut(..touch)?, 0)?;
        if let Some(marks) = marks {
            marks.write(queue, &mut buffer)?;
        }
        Ok((buffer, marks))
    }

    fn free(&mut self, stream: usize, block: Self::Block, touch: usize) -> Result<()> {
        let (mut buffer, marks) = block;
        let Stream {
            queue, readback, ..
        } = self.stream(stream)?;
        if let Some(marks) = marks {
            readback.request(queue, &buffer, marks)?;
        }
        Ok(queue.fill(buffer.span_mut(..touch)?, 0)?)
    }

    fn ballast(&mut self, stream: usize) -> Result<()> {
        let Stream { queue, ballast, .. } = self.stream(stream)?;
        let ballast = match ballast {
            Some(ballast) => ballast,
            None => ballast.insert(queue.alloc(BALLAST_BYTES)?),
        };
        Ok(queue.fill(ballast, 0)?)
    }

    fn mark(&mut self, stream: usize) -> Result<Mark> {
        Ok(self.stream(stream)?.queue.mark())
    }

    fn is_done(&mut self, mark: &Mark) -> Result<bool> {
        Ok(mark.is_done())
    }

    fn wait(&mut self, mark: Mark) -> Result<()> {
        Ok(mark.wait()?)
    }

    fn finish(&mut self) -> Result<()> {
        self.streams.iter_mut().try_for_each(|stream| {
            stream.readback.compare()?;
            Ok(stream.queue.finish()?)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_at_any_marked_place_is_found() -> Result<()> {
        let bytes = (4 << 20) + 4099;
        for offset in [0, 2 << 20, 4 << 20, bytes - 5, bytes - 1] {
            let mut pool = Pooled::verified(Device::select("native")?);
            let mut block = pool.allocate(0, bytes, 0)?;
            let queue = &pool.streams[0].queue;
            let byte = queue.to_vec(block.0.span(offset..=offset)?)?[0];
            queue.fill(block.0.span_mut(offset..=offset)?, !byte)?;
            pool.free(1, block, 0)?;
            let error = pool.finish().unwrap_err().to_string();
            assert!(error.starts_with("allocation 1 of the log"), "{error}");
        }
        Ok(())
    }

    #[test]
    fn another_blocks_marks_are_found() -> Result<()> {
        let mut pool = Pooled::verified(Device::select("native")?);
        let (first, mut second) = (pool.allocate(0, 256, 0)?, pool.allocate(0, 256, 0)?);
        pool.streams[0].queue.copy(&first.0, &mut second.0)?;
        pool.free(0, first, 0)?;
        pool.free(0, second, 0)?;
        let error = pool.finish().unwrap_err().to_string();
        assert!(error.starts_with("allocation 2 of the log"), "{error}");
        Ok(())
    }
}
