//! What a test is given.

use usm::{AnyBuffer, Device, Kind, Options, Pod, Queue};

use crate::Need;
use crate::check::{Checked, Stop};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

pub(crate) struct Rig {
    /// The device under test. The rest of the process shares its pools.
    pub(crate) device: Device,
}

impl Rig {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
        }
    }

    pub(crate) fn require(&self, need: Need) -> Checked {
        let lacks = need == Need::Pages && self.device.raw().virtual_memory().is_none();
        if lacks {
            return Err(Stop::Skipped("the device has no virtual memory".into()));
        }
        Ok(())
    }

    pub(crate) fn finish(&self) -> Checked {
        Ok(self.device.trim()?)
    }
}

pub(crate) fn alloc<T: Pod>(queue: &Queue, kind: Kind, len: usize) -> usm::Result<AnyBuffer<T>> {
    queue.alloc_any(kind, len, Options::new())
}

/// A buffer with a copy of `values`.
pub(crate) fn holding<T: Pod>(
    queue: &Queue,
    kind: Kind,
    values: &[T],
) -> usm::Result<AnyBuffer<T>> {
    let mut buffer = alloc(queue, kind, values.len())?;
    queue.upload(values, &mut buffer)?;
    Ok(buffer)
}

/// Bytes that show a misplaced copy. They repeat, at a prime distance, to be quick in debug builds.
pub(crate) fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut period = vec![0; len.clamp(1, 4099)];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// Every kind with every kind.
pub(crate) fn kind_pairs() -> impl Iterator<Item = (Kind, Kind)> {
    let with_each = |first| Kind::ALL.map(|second| (first, second));
    Kind::ALL.into_iter().flat_map(with_each)
}
