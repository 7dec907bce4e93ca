//! Shared virtual memory: attributes on the process's own pages, which GPUs reach where they are.

use std::ops::Range;

use rangemap::RangeMap;

use crate::abi::{self, SvmAttribute};
use crate::memory::Access;
use crate::settings::{Gpu, MAX_GPUS, Settings};
use crate::{Result, pages};

#[derive(Clone, Copy, PartialEq, Eq)]
struct Attributes {
    preferred: u32,
    prefetched: u32,
    flags: u32,
    granularity: u32,
    /// One of the three kinds of access attribute, for each GPU.
    access: [u32; MAX_GPUS],
}

const UNSET: Attributes = Attributes {
    preferred: abi::SVM_LOCATION_UNDEFINED,
    prefetched: abi::SVM_LOCATION_UNDEFINED,
    flags: abi::SVM_FLAG_HOST_ACCESS | abi::SVM_FLAG_COHERENT,
    granularity: 9,
    access: [abi::SVM_NO_ACCESS; MAX_GPUS],
};

impl Attributes {
    fn set(&mut self, SvmAttribute { kind, value }: SvmAttribute, settings: &Settings) -> Result {
        let location = || {
            if value == 0 {
                Ok(0)
            } else {
                settings.gpu(value).map(Gpu::id)
            }
        };
        match kind {
            abi::SVM_PREFERRED_LOCATION if value == UNSET.preferred => self.preferred = value,
            abi::SVM_PREFERRED_LOCATION => self.preferred = location()?,
            abi::SVM_PREFETCH_LOCATION => self.prefetched = location()?,
            abi::SVM_ACCESS..=abi::SVM_NO_ACCESS => self.access[settings.gpu(value)?.0] = kind,
            abi::SVM_SET_FLAGS => self.flags |= value,
            abi::SVM_CLEAR_FLAGS => self.flags &= !value,
            abi::SVM_GRANULARITY => self.granularity = value,
            _ => return Err(libc::EINVAL),
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Svm(RangeMap<u64, Attributes>);

impl Svm {
    /// Sets all the attributes, or none.
    pub(crate) fn set(
        &mut self,
        range: Range<u64>,
        list: &[SvmAttribute],
        settings: &Settings,
    ) -> Result {
        let mut parts = self.parts(&range);
        for (_, part) in &mut parts {
            list.iter()
                .try_for_each(|&attribute| part.set(attribute, settings))?;
        }
        self.0.extend(parts);
        Ok(())
    }

    /// Answers each attribute with what holds for the whole range.
    pub(crate) fn get(
        &self,
        range: Range<u64>,
        list: &mut [SvmAttribute],
        settings: &Settings,
    ) -> Result {
        let parts = self.parts(&range);
        let all = || parts.iter().map(|(_, part)| part);
        let common = |field: &dyn Fn(&Attributes) -> u32, mixed| {
            let first = field(&parts[0].1);
            if all().all(|part| field(part) == first) {
                first
            } else {
                mixed
            }
        };
        for SvmAttribute { kind, value } in list {
            match *kind {
                abi::SVM_PREFERRED_LOCATION => *value = common(&|a| a.preferred, UNSET.preferred),
                abi::SVM_PREFETCH_LOCATION => *value = common(&|a| a.prefetched, UNSET.prefetched),
                abi::SVM_ACCESS => {
                    let gpu = settings.gpu(*value)?;
                    *kind = common(&|a| a.access[gpu.0], abi::SVM_NO_ACCESS);
                }
                abi::SVM_SET_FLAGS => *value = all().fold(!0, |set, a| set & a.flags),
                abi::SVM_CLEAR_FLAGS => *value = all().fold(!0, |clear, a| clear & !a.flags),
                abi::SVM_GRANULARITY => {
                    *value = all().fold(!0, |least, a| a.granularity.min(least))
                }
                _ => return Err(libc::EINVAL),
            }
        }
        Ok(())
    }

    pub(crate) fn forget(&mut self, range: Range<u64>) {
        self.0.remove(range);
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.0
            .iter()
            .map(|(range, _)| range.end - range.start)
            .sum()
    }

    /// Says why `gpu` may not access `range`, if it may not.
    pub(crate) fn check(
        &self,
        gpu: Gpu,
        range: Range<u64>,
        access: Access,
    ) -> std::result::Result<(), &'static str> {
        let known = !range.is_empty() && self.0.gaps(&range).next().is_none();
        // libc unmaps a large block that is freed without calling this library's `munmap`.
        if !known || !pages::are_mapped(range.start, range.end - range.start) {
            return Err("not mapped");
        }
        for (_, part) in self.0.overlapping(&range) {
            if part.access[gpu.0] == abi::SVM_NO_ACCESS {
                return Err("not granted to this GPU");
            }
            if access == Access::Write && part.flags & abi::SVM_FLAG_READ_ONLY != 0 {
                return Err("read-only");
            }
        }
        Ok(())
    }

    /// Cuts `range` into parts whose pages have the same attributes.
    fn parts(&self, range: &Range<u64>) -> Vec<(Range<u64>, Attributes)> {
        let clip = |part: &Range<u64>| part.start.max(range.start)..part.end.min(range.end);
        let known = self
            .0
            .overlapping(range)
            .map(|(part, &set)| (clip(part), set));
        known
            .chain(self.0.gaps(range).map(|gap| (gap, UNSET)))
            .collect()
    }
}
