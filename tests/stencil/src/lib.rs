//! Heat diffusion by a five-point stencil, written as a library on `usm` would be: generic over the
//! kind of memory, and leaving the choice of backend to the application.
//!
//! The plate is cut into bands of rows, each with a queue of its own. Neighbours exchange their edge
//! rows by copies, and the arithmetic is done by the CPU. Nothing here synchronises: a wrong result
//! means that `usm` has misordered something.

use usm::{Buffer, Device, Error, HostBuffer, Queue, Result, SharedBuffer, UsmKind};

/// A rectangle of temperatures in memory of kind `K`, with 0 all around it.
pub struct Plate<K: UsmKind> {
    width: usize,
    bands: Vec<Band<K>>,
}

struct Band<K: UsmKind> {
    queue: Queue,
    /// The band's rows, between a copy of the row above and one of the row below.
    cells: Buffer<f32, K>,
}

impl<K: UsmKind> Plate<K> {
    /// Uploads rows of `width` cells, in bands of up to `band_rows` rows.
    pub fn new(device: &Device, cells: &[f32], width: usize, band_rows: usize) -> Result<Self> {
        if width == 0 || band_rows == 0 || !cells.len().is_multiple_of(width) {
            let cause = "a plate needs whole rows, and bands of at least one cell";
            return Err(Error::InvalidArgument(cause.into()));
        }
        let band = |rows: &[f32]| {
            let queue = device.queue()?;
            let mut cells = queue.alloc_zeroed(rows.len() + 2 * width)?;
            queue.upload(rows, cells.span_mut(width..width + rows.len())?)?;
            Ok(Band { queue, cells })
        };
        let bands = cells.chunks(width.saturating_mul(band_rows)).map(band);
        Ok(Self {
            width,
            bands: bands.collect::<Result<_>>()?,
        })
    }

    /// Replaces each cell by the mean of itself and its four neighbours.
    pub fn step(&mut self) -> Result<()> {
        self.exchange_edges()?;
        // All bands set out for the host before the CPU waits for the first.
        let windows: Vec<_> = self.bands.iter().map(Band::window).collect();
        for (band, window) in self.bands.iter_mut().zip(windows) {
            band.relax(window?.host()?, self.width)?;
        }
        Ok(())
    }

    /// The cells, row by row.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let mut cells = Vec::new();
        for band in &self.bands {
            let rows = band.cells.span(self.width..band.cells.len() - self.width)?;
            cells.extend(band.queue.to_vec(rows)?);
        }
        Ok(cells)
    }

    /// Each band fetches its neighbours' edges on its own queue.
    fn exchange_edges(&mut self) -> Result<()> {
        let width = self.width;
        for seam in 1..self.bands.len() {
            let (above, below) = self.bands.split_at_mut(seam);
            let (upper, lower) = (&mut above[seam - 1], &mut below[0]);
            let end = upper.cells.len() - width;
            let last_row = upper.cells.span(end - width..end)?;
            lower.queue.copy(last_row, lower.cells.span_mut(..width)?)?;
            let first_row = lower.cells.span(width..2 * width)?;
            upper.queue.copy(first_row, upper.cells.span_mut(end..)?)?;
        }
        Ok(())
    }
}

impl<K: UsmKind> Band<K> {
    /// A copy that the CPU may read, whatever `K` is.
    fn window(&self) -> Result<HostBuffer<f32>> {
        let mut window = self.queue.alloc(self.cells.len())?;
        self.queue.copy(&self.cells, &mut window)?;
        Ok(window)
    }

    fn relax(&mut self, old: &[f32], width: usize) -> Result<()> {
        let end = old.len() - width;
        let mut new: SharedBuffer<f32> = self.queue.alloc(end - width)?;
        for (cell, at) in new.host_mut()?.iter_mut().zip(width..) {
            let left = if at % width > 0 { old[at - 1] } else { 0.0 };
            let right = if (at + 1) % width > 0 {
                old[at + 1]
            } else {
                0.0
            };
            *cell = (old[at] + left + right + old[at - width] + old[at + width]) / 5.0;
        }
        // `new` is dropped with this copy under way, and the next band asks for as much memory.
        self.queue.copy(&new, self.cells.span_mut(width..end)?)
    }
}
