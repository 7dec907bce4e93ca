//! Copies of more than one range.

/// One copy of a list. Devices read the list, so its layout is fixed.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Move {
    /// The first byte read.
    pub src: *mut u8,
    /// The first byte written.
    pub dst: *mut u8,
    /// From 1 to [`Move::MAX_BYTES`].
    pub bytes: usize,
}

impl Move {
    /// A longer range is worth a copy of its own.
    pub const MAX_BYTES: usize = 256 << 10;
}

/// Planes of equally spaced rows. No figure but a pitch is 0.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Rows {
    /// The length of a row.
    pub bytes: usize,
    /// The rows in a plane.
    pub rows: usize,
    /// The number of planes.
    pub planes: usize,
    /// The bytes from one row of the source to the next, and from one plane to the next.
    pub src_pitch: [usize; 2],
    /// The same for the destination.
    pub dst_pitch: [usize; 2],
}

impl Rows {
    /// Where each row starts in the source and in the destination.
    pub fn offsets(&self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.planes).flat_map(move |z| {
            let pitches = [self.src_pitch, self.dst_pitch];
            (0..self.rows).map(move |y| pitches.map(|[row, plane]| y * row + z * plane))
        })
    }
}
