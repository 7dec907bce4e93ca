//! The pinned memory through which a queue moves the user's own.

use std::collections::VecDeque;

use parking_lot::Mutex;
use usm_core::{Address, Allocation};

use crate::order::{Line, Stamp};
use crate::{Error, Kind, Result};

/// A line waits for its earlier transfers rather than hold more than this.
const BUDGET: usize = 8 << 20;
const LEAST_CHUNK: usize = 256 << 10;
const MOST_CHUNK: usize = 2 << 20;
/// A longer transfer is not cut into pieces smaller than this.
const LEAST_PIECE: usize = 64 << 10;

struct Chunk {
    memory: Box<dyn Allocation>,
    used: usize,
    /// The last operation that uses it.
    last_use: u64,
}

#[derive(Default)]
struct Chunks {
    /// From the one used longest ago to the one being filled.
    ring: VecDeque<Chunk>,
    /// In the ring and lent.
    bytes: usize,
}

/// A ring of chunks. A thread takes a chunk out while it uses it, so no lock is held meanwhile.
#[derive(Default)]
pub(crate) struct Staging(Mutex<Chunks>);

/// Staging memory that no work uses, for one transfer on one line.
pub(super) struct Piece {
    line: &'static Line,
    chunk: Option<Chunk>,
    pub(super) address: Address,
    pub(super) len: usize,
}

impl Staging {
    pub(crate) fn bytes(&self) -> u64 {
        self.0.lock().bytes as u64
    }

    pub(crate) fn release_idle(&self, line: &'static Line) {
        line.refresh(0);
        let mut chunks = self.0.lock();
        let (idle, busy): (VecDeque<_>, _) = chunks
            .ring
            .drain(..)
            .partition(|chunk| chunk.last_use <= line.done());
        chunks.ring = busy;
        chunks.bytes -= idle.iter().map(|chunk| chunk.memory.size()).sum::<usize>();
        drop(chunks);
    }
}

impl Piece {
    /// Room for `bytes`, which is not 0, or for a good part of them.
    pub(super) fn new(line: &'static Line, bytes: usize) -> Result<Self> {
        let has_room =
            |chunk: &mut Chunk| chunk.memory.size() - chunk.used >= bytes.min(LEAST_PIECE);
        let current = line.staging.0.lock().ring.pop_back_if(has_room);
        let mut chunk = current.map_or_else(|| empty_chunk(line, bytes), Ok)?;
        let len = bytes.min(chunk.memory.size() - chunk.used);
        let ptr = chunk.memory.address().as_ptr().wrapping_add(chunk.used);
        chunk.used = (chunk.used + len)
            .next_multiple_of(64)
            .min(chunk.memory.size());
        Ok(Self {
            line,
            chunk: Some(chunk),
            address: Address {
                ptr,
                kind: Kind::Host,
                owner: line.device.ordinal,
            },
            len,
        })
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        if let Some(mut chunk) = self.chunk.take() {
            chunk.last_use = chunk.last_use.max(self.line.last().number);
            self.line.staging.0.lock().ring.push_back(chunk);
        }
    }
}

fn empty_chunk(line: &'static Line, bytes: usize) -> Result<Chunk> {
    let size = bytes.min(MOST_CHUNK).next_power_of_two().max(LEAST_CHUNK);
    let newest = line
        .staging
        .0
        .lock()
        .ring
        .back()
        .map(|chunk| chunk.last_use);
    newest.inspect(|&number| line.refresh(number));
    let mut chunks = line.staging.0.lock();
    let is_full = chunks.bytes + size > BUDGET;
    let will_do =
        |chunk: &mut Chunk| is_full || chunk.last_use <= line.done() && chunk.memory.size() >= size;
    if let Some(chunk) = chunks.ring.pop_front_if(will_do) {
        drop(chunks);
        if let Err(error) = (Stamp {
            line,
            number: chunk.last_use,
        })
        .wait()
        {
            line.staging.0.lock().ring.push_front(chunk);
            return Err(error);
        }
        return Ok(Chunk { used: 0, ..chunk });
    }
    chunks.bytes += size;
    drop(chunks);
    let memory = allocate(line, size).inspect_err(|_| line.staging.0.lock().bytes -= size)?;
    Ok(Chunk {
        memory,
        used: 0,
        last_use: 0,
    })
}

fn allocate(line: &Line, size: usize) -> Result<Box<dyn Allocation>> {
    let device = line.device;
    if let Some(memory) = device.raw.allocate_staging(size)? {
        return Ok(memory);
    }
    device.release_all()?;
    match device.raw.allocate_staging(size)? {
        Some(memory) => Ok(memory),
        None => {
            let cause = "a transfer needs it for staging: drop host buffers".into();
            Err(Error::OutOfMemory(Box::new(device.out_of_memory(
                Kind::Host,
                size as u64,
                cause,
            )?)))
        }
    }
}
