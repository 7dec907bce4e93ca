//! Finds a kernel's name in the code object that the runtime has loaded around it.
//!
//! Asking the runtime would take its loader's lock, which it holds while it waits for a GPU.

use std::ffi::{CStr, CString};

use bytemuck::{Pod, Zeroable};

use crate::memory::View;

const MAGIC: [u8; 4] = *b"\x7fELF";
/// The least alignment of a loaded code object.
const ALIGNMENT: u64 = 256;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_STRSZ: u64 = 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    identity: [u64; 4],
    segments: u64,
    sections: [u64; 2],
    segment_count: u16,
    rest: [u16; 3],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: u64,
    address: u64,
    physical: u64,
    size: u64,
    rest: [u64; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Symbol {
    name: u32,
    info: u32,
    address: u64,
    size: u64,
}

fn table<T: Pod>(memory: View, start: u64, count: u64) -> impl Iterator<Item = T> {
    (0..count).map(move |index| memory.read(start + index * size_of::<T>() as u64))
}

/// The name of the kernel whose descriptor is at `descriptor`.
pub(crate) fn name(memory: View, descriptor: u64) -> Option<CString> {
    let first = memory.allocation(descriptor)?.start;
    let mut starts = (first / ALIGNMENT..=descriptor / ALIGNMENT).map(|n| n * ALIGNMENT);
    let base = starts.rfind(|&start| memory.read::<[u8; 4]>(start) == MAGIC)?;

    let header: Header = memory.read(base);
    let dynamic = table::<Segment>(memory, base + header.segments, header.segment_count.into())
        .find(|segment| segment.kind == libc::PT_DYNAMIC)?;
    let entry = |wanted| {
        table::<[u64; 2]>(memory, base + dynamic.address, dynamic.size / 16)
            .find_map(|[tag, value]| (tag == wanted).then_some(value))
    };
    let [_buckets, count]: [u32; 2] = memory.read(base + entry(DT_HASH)?);
    let names = memory.bytes(base + entry(DT_STRTAB)?, entry(DT_STRSZ)?);
    table::<Symbol>(memory, base + entry(DT_SYMTAB)?, count.into())
        .filter(|symbol| symbol.address == descriptor - base)
        .find_map(|symbol| {
            let name = CStr::from_bytes_until_nul(names.get(symbol.name as usize..)?).ok()?;
            CString::new(name.to_bytes().strip_suffix(b".kd")?).ok()
        })
}
