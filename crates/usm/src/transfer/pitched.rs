//! Copies of rectangles and boxes.

use bytemuck::Pod;
use usm_core::Rows;

use crate::order::{Mode, Turn};
use crate::queue::is_awaited;
use crate::sync::fork;
use crate::{Error, Queue, Result, Span, SpanMut};

/// The pitches in bytes of a box, not empty, that must lie in `len` values of `size` bytes. One
/// that is never stepped by is made that of a box with no gaps.
fn check(
    side: &str,
    len: usize,
    size: usize,
    pitches: [usize; 2],
    extent: [usize; 3],
) -> Result<[usize; 2]> {
    let refuse = |why: String| Err(Error::InvalidArgument(format!("the {side} {why}")));
    let (mut covered, mut bytes) = (extent[0], [0; 2]);
    for (axis, name) in ["rows", "planes"].into_iter().enumerate() {
        let (pitch, count) = (pitches[axis], extent[axis + 1]);
        if count > 1 && pitch < covered {
            return refuse(format!(
                "{name} overlap: each covers {covered} values, and their pitch is {pitch}"
            ));
        }
        bytes[axis] = size.saturating_mul(if count > 1 { pitch } else { covered });
        covered = covered.saturating_add(pitch.saturating_mul(count - 1));
    }
    if covered > len {
        return refuse(format!("has {len} values, and the copy covers {covered}"));
    }
    Ok(bytes)
}

/// The same rows, as few and as long as they can be.
fn merge(mut it: Rows) -> Rows {
    for _ in 0..2 {
        if [it.src_pitch[0], it.dst_pitch[0]] == [it.bytes; 2] {
            (it.bytes, it.rows, it.planes) = (it.bytes * it.rows, it.planes, 1);
            [it.src_pitch, it.dst_pitch] =
                [it.src_pitch, it.dst_pitch].map(|[_, plane]| [plane, 0]);
        }
    }
    it
}

impl Queue {
    /// Copies a rectangle of `[width, height]` values from the start of `src` to that of `dst`. A
    /// pitch is the number of values from one row to the next. This queue must reach both sides.
    ///
    /// ```
    /// # let queue = usm::Device::from_env()?.queue()?;
    /// let image: usm::DeviceBuffer<u8> = queue.alloc_from(&[1, 2, 3, 4, 5, 6, 7, 8, 9])?;
    /// let mut corner: usm::HostBuffer<u8> = queue.alloc(4)?;
    /// queue.copy_2d(image.span(4..)?, 3, &mut corner, 2, [2, 2])?;
    /// assert_eq!(corner.host()?, [5, 6, 8, 9]);
    /// # Ok::<(), usm::Error>(())
    /// ```
    pub fn copy_2d<'a, T: Pod, S: 'a, D: 'a>(
        &self,
        src: impl Into<Span<'a, T, S>>,
        src_pitch: usize,
        dst: impl Into<SpanMut<'a, T, D>>,
        dst_pitch: usize,
        [width, height]: [usize; 2],
    ) -> Result<()> {
        self.copy_3d(src, [src_pitch, 0], dst, [dst_pitch, 0], [width, height, 1])
    }

    /// Like [`copy_2d`](Self::copy_2d) for a box of `[width, height, depth]` values. The pitches
    /// are the values from one row to the next, and from one plane to the next.
    pub fn copy_3d<'a, T: Pod, S: 'a, D: 'a>(
        &self,
        src: impl Into<Span<'a, T, S>>,
        src_pitch: [usize; 2],
        dst: impl Into<SpanMut<'a, T, D>>,
        dst_pitch: [usize; 2],
        extent: [usize; 3],
    ) -> Result<()> {
        if extent.contains(&0) {
            return fork::check();
        }
        let (src, dst, size) = (src.into(), dst.into(), size_of::<T>());
        let src_pitch = check("source", src.len(), size, src_pitch, extent)?;
        let dst_pitch = check("destination", dst.len(), size, dst_pitch, extent)?;
        let (src, dst, [width, rows, planes]) = (src.bytes, dst.bytes(), extent);
        let rows = merge(Rows {
            bytes: width * size,
            rows,
            planes,
            src_pitch,
            dst_pitch,
        });
        let touches = [src.touch(Mode::Read), dst.touch(Mode::Write)];
        let turn = Turn::begin(self.line, &touches)?;
        // SAFETY: the rows lie apart and in the spans, which the turn checks, orders and stamps.
        unsafe {
            match rows.rows * rows.planes {
                1 => turn.queue().copy(src.address(), dst.address(), rows.bytes),
                _ => turn.queue().copy_rows(src.address(), dst.address(), &rows),
            }
        }?;
        turn.end(is_awaited(&touches)).map(drop)
    }
}
