//! Batches, and the device's own copies and fills.

use std::ffi::c_int;

use anyhow::Result;
use cudarc::driver::sys;
use usm::Pod;

use super::{GIB, KIB, MIB, Rig, race, versus};
use crate::table::Table;

const PIECES: usize = 10_000;
const TITLE: &str = "10,000 pieces of 1 KiB in one batch, to scattered places: us";

/// `CUmemcpyAttributes`, which cudarc declares only for some versions of CUDA.
#[repr(C)]
struct Attributes {
    source_order: c_int,
    hints_and_flags: [c_int; 5],
}

/// The driver may read the sources when it likes, which is the most that it can be allowed.
const ANY_ORDER: c_int = 3;

/// `cuMemcpyBatchAsync_v2`, of CUDA 13.
type Batch = unsafe extern "C" fn(
    *const u64,
    *const u64,
    *const usize,
    usize,
    *const Attributes,
    *const usize,
    usize,
    sys::CUstream,
) -> sys::CUresult;

pub(super) fn batches(rig: &Rig) -> Result<Table> {
    // SAFETY: the library is loaded already.
    let library = unsafe { libloading::Library::new("libcuda.so.1") }?;
    // SAFETY: that is the function's type.
    let Ok(batch) = (unsafe { library.get::<Batch>("cuMemcpyBatchAsync_v2") }) else {
        let mut table = Table::new(TITLE, [""; 0]);
        table.note("Skipped: the driver is older than CUDA 13.");
        return Ok(table);
    };
    let attributes = Attributes {
        source_order: ANY_ORDER,
        hints_and_flags: [0; 5],
    };
    let theirs = |src: &[u64], dst: &[u64]| {
        let sizes = [KIB; PIECES];
        // SAFETY: each list has that many pieces, which are ours and lie apart.
        rig.theirs(unsafe {
            batch(
                dst.as_ptr(),
                src.as_ptr(),
                sizes.as_ptr(),
                PIECES,
                &attributes,
                &0,
                1,
                rig.stream,
            )
        })
    };
    let mut starts = Vec::from_iter((0..PIECES).map(|piece| piece * 2 * KIB));
    fastrand::Rng::with_seed(1).shuffle(&mut starts);
    let ranges = || starts.iter().map(|&start| start..start + KIB);
    let ((mut a, a_at), (mut b, b_at)) =
        (rig.buffer(2 * KIB * PIECES)?, rig.buffer(2 * KIB * PIECES)?);
    let [a_at, b_at] =
        [a_at, b_at].map(|base| Vec::from_iter(starts.iter().map(|&it| base + it as u64)));
    let mut pieces = vec![vec![1_u8; KIB]; PIECES];
    let near = Vec::from_iter(pieces.iter_mut().map(|it| it.as_mut_ptr() as u64));
    let queue = &rig.queue;
    let up = race(|contender| match contender {
        0 => rig.ours(queue.upload_batch(pieces.iter().map(Vec::as_slice).zip(a.parts(ranges())?))),
        _ => theirs(&near, &a_at),
    })?;
    let spans = || {
        ranges()
            .map(|range| a.span(range))
            .collect::<usm::Result<Vec<_>>>()
    };
    let down = race(|contender| match contender {
        0 => Ok(queue.download_batch(
            spans()?
                .into_iter()
                .zip(pieces.iter_mut().map(Vec::as_mut_slice)),
        )?),
        _ => theirs(&a_at, &near),
    })?;
    let across = race(|contender| match contender {
        0 => rig.ours(queue.copy_batch(spans()?.into_iter().zip(b.parts(ranges())?))),
        _ => theirs(&a_at, &b_at),
    })?;
    let rows = [("Up", up), ("Down", down), ("Device to device", across)];
    let mut table = versus(TITLE, "cuMemcpyBatchAsync", 1e3, &rows);
    table.note("usm's time includes making the spans and checking that they do not overlap.");
    Ok(table)
}

pub(super) fn fills(rig: &Rig) -> Result<Table> {
    fn fill<T: Pod>(rig: &Rig, len: usize, value: T) -> Result<[f64; 2]> {
        let len = len / size_of::<T>() * size_of::<T>();
        let (mut buffer, at) = rig.buffer(len)?;
        race(|contender| match contender {
            0 => rig.ours(rig.queue.fill(buffer.span_mut(..)?.cast()?, value)),
            // SAFETY: the range is ours, and no other work uses it.
            _ => rig.theirs(unsafe { sys::cuMemsetD8Async(at, 1, len, rig.stream) }),
        })
    }
    let mut rows = Vec::new();
    for (size, len) in [("16 MiB", 16 * MIB), ("1 GiB", GIB)] {
        let ((src, from), (mut dst, to)) = (rig.buffer(len)?, rig.buffer(len)?);
        let copy = race(|contender| match contender {
            0 => rig.ours(rig.queue.copy(&src, &mut dst)),
            // SAFETY: both ranges are ours, and no other work uses them.
            _ => rig.theirs(unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, len, rig.stream) }),
        })?;
        let (width, pitch, height) = (KIB, 2 * KIB, len / (2 * KIB));
        let device = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
        let rectangle = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: device,
            srcHost: std::ptr::null(),
            srcDevice: from,
            srcArray: std::ptr::null_mut(),
            srcPitch: pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: device,
            dstHost: std::ptr::null_mut(),
            dstDevice: to,
            dstArray: std::ptr::null_mut(),
            dstPitch: pitch,
            WidthInBytes: width,
            Height: height,
        };
        let pitched = race(|contender| match contender {
            0 => rig.ours(
                rig.queue
                    .copy_2d(&src, pitch, &mut dst, pitch, [width, height]),
            ),
            // SAFETY: as above.
            _ => rig.theirs(unsafe { sys::cuMemcpy2DAsync_v2(&rectangle, rig.stream) }),
        })?;
        let times = [
            ("Copy", copy),
            ("Copy of every other KiB", pitched),
            ("Fill with f32", fill(rig, len, 1.5_f32)?),
            ("Fill with f64", fill(rig, len, 1.1_f64)?),
            ("Fill with 12 bytes", fill(rig, len, [1_u32, 2, 3])?),
            (
                "Fill with 4 KiB",
                fill::<[u32; KIB]>(rig, len, std::array::from_fn(|i| i as u32))?,
            ),
        ];
        rows.extend(times.map(|(name, times)| (format!("{name}, {size}"), times)));
    }
    Ok(versus(
        "In device memory: us",
        "Driver's copy or memset",
        1e3,
        &rows,
    ))
}
