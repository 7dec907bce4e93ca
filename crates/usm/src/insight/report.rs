//! Live memory by label.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytesize::ByteSize;

use crate::Kind;
use crate::device::DeviceState;

/// A device's live buffers, grouped by kind and label: see [`Device::report`](crate::Device::report).
///
/// It displays as a table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Report {
    /// The groups, largest first.
    pub usage: Vec<Usage>,
}

/// The live buffers of one kind that have one label.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Usage {
    /// Their kind.
    pub kind: Kind,
    /// Their label, if they have one.
    pub label: Option<String>,
    /// How many there are. A split buffer counts as the one that was allocated.
    pub buffers: u64,
    /// Their size together.
    pub bytes: u64,
}

impl Report {
    pub(crate) fn new(device: &DeviceState) -> Self {
        let mut groups = BTreeMap::<(Kind, Option<Arc<str>>), (u64, u64)>::new();
        for kind in Kind::ALL {
            for pool in device.pools(kind) {
                pool.for_each_live(|len, label| {
                    let (buffers, bytes) = groups.entry((kind, label.cloned())).or_default();
                    *buffers += 1;
                    *bytes += len;
                });
            }
        }
        let mut usage =
            Vec::from_iter(groups.into_iter().map(|((kind, label), (buffers, bytes))| {
                let label = label.map(|label| label.to_string());
                Usage {
                    kind,
                    label,
                    buffers,
                    bytes,
                }
            }));
        usage.sort_by_key(|usage| std::cmp::Reverse(usage.bytes));
        Self { usage }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>10}  {:>8}  kind    label", "size", "buffers")?;
        for Usage {
            kind,
            label,
            buffers,
            bytes,
        } in &self.usage
        {
            write!(
                f,
                "\n{:>10}  {buffers:>8}  {kind:6}  ",
                ByteSize(*bytes).to_string()
            )?;
            match label {
                Some(label) => write!(f, "{label:?}")?,
                None => f.write_str("none")?,
            }
        }
        Ok(())
    }
}
