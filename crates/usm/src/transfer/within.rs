//! Copies inside one buffer.

use std::ops::RangeBounds;

use bytemuck::Pod;

use crate::span::Bytes;
use crate::sync::fork;
use crate::{DeviceBuffer, Queue, Result, SpanMut};

/// Ranges closer than this are moved through a spare buffer of this size, since copies as short as
/// their distance would be too many.
const SPARE: usize = 16 << 20;

impl Queue {
    /// Copies the values in `src` to the position `dst` of the same buffer or span. The two ranges
    /// may overlap, as in [`slice::copy_within`]; that may take 16 MiB of device memory for a while.
    ///
    /// ```
    /// # let queue = usm::Device::from_env()?.queue()?;
    /// let mut window: usm::DeviceBuffer<u8> = queue.alloc_from(&[1, 2, 3, 4])?;
    /// queue.copy_within(&mut window, 1.., 0)?;
    /// assert_eq!(queue.to_vec(&window)?, [2, 3, 4, 4]);
    /// # Ok::<(), usm::Error>(())
    /// ```
    pub fn copy_within<'a, T: Pod, K: 'a>(
        &self,
        buffer: impl Into<SpanMut<'a, T, K>>,
        src: impl RangeBounds<usize>,
        dst: usize,
    ) -> Result<()> {
        let buffer = buffer.into();
        let src = buffer.span(src)?;
        let dst = buffer.span(dst..dst.saturating_add(src.len()))?;
        self.shift(src.bytes, dst.bytes)
    }

    fn shift(&self, src: Bytes<'_>, dst: Bytes<'_>) -> Result<()> {
        let (len, distance) = (src.len, src.ptr().addr().abs_diff(dst.ptr().addr()));
        if len == 0 || distance == 0 {
            return fork::check();
        }
        let is_far = distance >= SPARE.min(len.div_ceil(4));
        let spare: Option<DeviceBuffer<u8>> =
            (!is_far).then(|| self.alloc(len.min(SPARE))).transpose()?;
        let size = spare.as_ref().map_or(distance, DeviceBuffer::len);
        let chunks = len.div_ceil(size);
        for chunk in 0..chunks {
            // Each chunk is read before another overwrites it.
            let at = size
                * if dst.ptr() < src.ptr() {
                    chunk
                } else {
                    chunks - 1 - chunk
                };
            let (mut from, to) = (src.part(at, size), dst.part(at, size));
            if let Some(spare) = &spare {
                let spare = Bytes::whole(&spare.memory).part(0, from.len);
                self.copy_bytes(from, spare)?;
                from = spare;
            }
            self.copy_bytes(from, to)?;
        }
        Ok(())
    }
}
