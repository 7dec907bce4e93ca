//! Transfers of memory that is not pinned.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::Barrier;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use cudarc::driver::sys;
use memmap2::Mmap;
use usm::HostBuffer;

use super::{GIB, KIB, MIB, Rig, race, versus};
use crate::table::Table;
use crate::timing::{each, median};

/// Each with its length, and its offset on both sides.
const SIZES: [(&str, usize, usize); 13] = [
    ("4 B", 4, 0),
    ("1,001 B, offset 3", 1001, 3),
    ("4 KiB", 4 * KIB, 0),
    ("16 KiB", 16 * KIB, 0),
    ("64 KiB", 64 * KIB, 0),
    ("100,003 B, offset 1", 100_003, 1),
    ("256 KiB", 256 * KIB, 0),
    ("1 MiB", MIB, 0),
    ("4,000,037 B, offset 5", 4_000_037, 5),
    ("16 MiB", 16 * MIB, 0),
    ("64 MiB", 64 * MIB, 0),
    ("256 MiB", 256 * MIB, 0),
    ("1 GiB", GIB, 0),
];

pub(super) fn sizes(rig: &Rig) -> Result<Vec<Table>> {
    let Rig { queue, stream, .. } = rig;
    let ((mut buffer, address), mut values) = (rig.buffer(GIB)?, vec![1_u8; GIB]);
    let mut pinned: HostBuffer<u8> = queue.alloc(GIB)?;
    let pinned = pinned.host_mut()?.as_mut_ptr();
    let mut tables = Vec::new();
    for (name, is_up) in [("upload", true), ("download", false)] {
        let mut rows = Vec::new();
        for (_, len, at) in SIZES {
            let (near, far) = (&mut values[at..at + len], address + at as u64);
            rows.push(race::<3>(|contender| {
                let host = [near.as_mut_ptr(), pinned.wrapping_add(at)][contender / 2];
                match (contender, is_up) {
                    (0, true) => rig.ours(queue.upload(near, buffer.span_mut(at..at + len)?)),
                    (0, false) => Ok(queue.download(buffer.span(at..at + len)?, near)?),
                    // SAFETY: both ranges are ours, and no other work uses them.
                    (_, true) => rig.theirs(unsafe {
                        sys::cuMemcpyHtoDAsync_v2(far, host.cast(), len, *stream)
                    }),
                    // SAFETY: as above.
                    (_, false) => rig.theirs(unsafe {
                        sys::cuMemcpyDtoHAsync_v2(host.cast(), far, len, *stream)
                    }),
                }
            })?);
        }
        let pairs = Vec::from_iter(
            SIZES
                .iter()
                .zip(&rows)
                .map(|(size, it)| (size.0, [it[0], it[1]])),
        );
        let mut table = versus(
            &format!("One {name} of ordinary memory: us"),
            "Driver",
            1e3,
            &pairs,
        );
        table.column(
            "usm, GB/s",
            SIZES
                .iter()
                .zip(&rows)
                .map(|(size, it)| size.1 as f64 / it[0]),
        );
        table.column(
            "% of the driver's pinned rate",
            rows.iter().map(|it| 100.0 * it[2] / it[0]),
        );
        table.note(format!("{} copy threads.", usm::copy_threads()));
        tables.push(table);
    }
    Ok(tables)
}

/// Several threads at once, each with its own queue or stream.
pub(super) fn threads(rig: &Rig) -> Result<Table> {
    const THREADS: usize = 4;
    const LEN: usize = 128 * MIB;
    let (device, gpu, barrier) = (rig.queue.device(), &rig.gpu, Barrier::new(THREADS));
    let lane = |thread| {
        Ok((
            device.queue()?,
            gpu.stream(thread)?,
            rig.buffer(LEN)?,
            vec![1_u8; LEN],
        ))
    };
    let mut lanes = (0..THREADS).map(lane).collect::<Result<Vec<_>>>()?;
    let mut round = |is_ours: bool, is_up: bool| -> Result<[f64; 2]> {
        let barrier = &barrier;
        let times = std::thread::scope(|scope| {
            let threads = Vec::from_iter(lanes.iter_mut().map(
                |(queue, stream, (buffer, far), near)| {
                    scope.spawn(move || {
                        let (entered, stream) = (gpu.enter(), stream.stream());
                        barrier.wait();
                        entered?;
                        each(1, || {
                            match (is_ours, is_up) {
                                (true, true) => {
                                    queue.upload(near, buffer).and_then(|()| queue.finish())?
                                }
                                (true, false) => queue.download(&*buffer, near)?,
                                // SAFETY: both ranges are this thread's, and no other work uses them.
                                (false, _) => unsafe {
                                    let near = near.as_mut_ptr() as _;
                                    let (src, dst) =
                                        if is_up { (near, *far) } else { (*far, near) };
                                    sys::cuMemcpyAsync(dst, src, LEN, stream).result()?;
                                    sys::cuStreamSynchronize(stream).result()?;
                                },
                            }
                            Ok(())
                        })
                    })
                },
            ));
            let ended = threads
                .into_iter()
                .map(|it| it.join().map_err(|_| anyhow!("a thread panicked"))?);
            ended.collect::<Result<Vec<_>>>()
        })?;
        Ok([f64::min, f64::max].map(|pick| times.iter().copied().fold(f64::NAN, pick)))
    };
    let mut rows = Vec::new();
    for (name, is_up) in [("Upload", true), ("Download", false)] {
        let rounds = (0..super::TURNS).map(|_| Ok([round(true, is_up)?, round(false, is_up)?]));
        let rounds = rounds.collect::<Result<Vec<_>>>()?;
        for (end, which) in ["first", "last"].into_iter().enumerate() {
            let typical = |contender: usize| median(rounds.iter().map(|it| it[contender][end]));
            rows.push((format!("{name}, the {which} to end"), [0, 1].map(typical)));
        }
    }
    Ok(versus(
        "Four threads move 128 MiB each at once: ms",
        "Driver",
        1e6,
        &rows,
    ))
}

/// A mapping that is new each time, so that its page faults count, and one that is kept.
pub(super) fn file(rig: &Rig) -> Result<Table> {
    const LEN: usize = 256 * MIB;
    let ((mut buffer, far), mut file) = (rig.buffer(LEN)?, tempfile::tempfile()?);
    file.write_all(&vec![1; LEN])?;
    file.sync_all()?;
    // SAFETY: the file has no name, and is not written again.
    let map = || unsafe { Mmap::map(&file) };
    let mut upload = |contender, map: &Mmap| match contender {
        0 => rig.ours(rig.queue.upload(map, &mut buffer)),
        // SAFETY: both ranges are ours, and no other work uses them.
        _ => rig.theirs(unsafe {
            sys::cuMemcpyHtoDAsync_v2(far, map.as_ptr().cast(), LEN, rig.stream)
        }),
    };
    let mut fresh = |is_cold: bool, contender| {
        if is_cold {
            // SAFETY: the advice changes no contents.
            let code =
                unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
            ensure!(code == 0, "the file cannot be dropped from the page cache");
        }
        let map = map()?;
        each(1, || upload(contender, &map))
    };
    let mut rows = Vec::new();
    for (name, is_cold) in [
        ("Cold: dropped from the page cache", true),
        ("Warm: cached, newly mapped", false),
    ] {
        let rounds = (0..3).map(|_| Ok([fresh(is_cold, 0)?, fresh(is_cold, 1)?]));
        let rounds = rounds.collect::<Result<Vec<_>>>()?;
        rows.push((
            name,
            [0, 1].map(|it| median(rounds.iter().map(|round| round[it]))),
        ));
    }
    let kept = map()?;
    rows.push((
        "Warm: mapped and read before",
        race(|contender| upload(contender, &kept))?,
    ));
    let mut table = versus(
        "Upload of a mapped file of 256 MiB: ms",
        "Driver",
        1e6,
        &rows,
    );
    let start = Instant::now();
    table.note(match rig.queue.device().register_source(kept) {
        Ok(source) => {
            let registering = start.elapsed();
            let [copy] = race(|_| rig.ours(rig.queue.copy(&source, &mut buffer)))?;
            format!(
                "Registering it took {registering:.1?}, and a copy from it then {:.1} ms.",
                copy / 1e6
            )
        }
        Err(refusal) => format!("It could not be registered: {refusal}."),
    });
    Ok(table)
}
