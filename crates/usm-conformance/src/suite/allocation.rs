//! Sizes, alignments and options, and what they cost in driver calls.

use usm::{
    Advice, AnyBuffer, Device, DeviceBuffer, Error, Grain, HostBuffer, Kind, Location, Options,
    SharedBuffer,
};

use crate::check::{Checked, Stop, case, refused, same};
use crate::proxy::{Failure, Plan, Quirks};
use crate::rig::{KIB, MIB, Rig, alloc, noise, out_of_memory};

tests! {
    length_zero_calls_no_driver,
    a_warm_pool_calls_no_driver,
    any_alignment_is_honoured,
    a_driver_that_misaligns_is_corrected,
    an_alignment_of_one_gibibyte_is_honoured,
    other_alignments_are_refused,
    huge_sizes_are_errors,
    slabs_respect_the_largest_allocation,
    a_dedicated_buffer_has_its_own_allocation,
    the_grain_reaches_the_driver,
    buffers_with_options_hold_values [Bytes],
    a_driver_error_changes_nothing,
}

fn length_zero_calls_no_driver(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let queue = device.queue()?;
    let mut full: DeviceBuffer<u32> = queue.alloc(4)?;
    let calls = device.calls();
    let mut host: HostBuffer<u32> = queue.alloc_zeroed(0)?;
    let mut shared: SharedBuffer<u32> = queue.alloc_from(&[])?;
    check!(host.host()?.is_empty() && shared.host_mut()?.is_empty());
    queue.prefetch(&shared, Location::Device)?;
    queue.advise(&shared, Advice::ReadMostly)?;
    for kind in Kind::ALL {
        let mut empty =
            queue.alloc_any::<u32>(kind, 0, Options::new().alignment(4096).dedicated())?;
        check!(!empty.as_ptr().is_null() && empty.as_ptr().addr().is_multiple_of(4096));
        queue.fill(&mut empty, 1)?;
        queue.copy(&empty, &mut host)?;
        queue.copy(&empty, full.span_mut(4..)?)?;
        queue.upload(&[], &mut empty)?;
        queue.download(full.span(2..2)?, &mut [])?;
        check!(queue.to_vec(&empty)?.is_empty() && empty.ready().is_done());
        check_eq!(usm::pointer_info(empty.as_ptr()), None);
        empty.split_at(0)?;
    }
    queue.finish()?;
    drop((host, shared));
    check_eq!(device.calls(), calls);
    Ok(())
}

fn a_warm_pool_calls_no_driver(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queue = device.queue()?;
        let mut calls = Vec::new();
        for _ in 0..6 {
            let before = device.calls();
            let lens = [1, 4 * KIB, 4 * KIB, 100 * KIB, MIB, 5 * MIB + 1];
            let buffers = lens.into_iter().map(|len| alloc::<u8>(&queue, kind, len));
            drop(buffers.collect::<usm::Result<Vec<_>>>()?);
            calls.push(device.calls() - before);
        }
        check!(calls[0] > 0 && calls[2..] == [0; 4], "by round: {calls:?}");

        // Nor does memory that the same queue is still using.
        let mut busy = alloc(&queue, kind, 5 * MIB)?;
        queue.fill(&mut busy, 1_u8)?;
        let before = device.calls();
        drop(busy);
        alloc::<u8>(&queue, kind, 5 * MIB)?;
        check_eq!(device.calls(), before);
        Ok(())
    })
}

fn check_alignments(device: &Device, kind: Kind) -> Checked {
    let queue = device.queue()?;
    let mut buffers: Vec<AnyBuffer<u8>> = Vec::new();
    for align in [0, 4, 8, 9, 12, 16, 17, 21, 23].map(|bits| 1 << bits) {
        for len in [1, 3 * KIB + 1, MIB + 1] {
            let plain = Options::new().alignment(align);
            for options in [plain.clone(), plain.dedicated()] {
                let buffer = queue.alloc_any(kind, len, options)?;
                let ptr: *const u8 = buffer.as_ptr();
                let is_aligned = ptr.addr().is_multiple_of(align.max(256));
                check!(is_aligned, "{ptr:?} is not aligned to {align}");
                buffers.push(buffer);
            }
        }
    }
    buffers.sort_by_key(AnyBuffer::as_ptr);
    for pair in buffers.windows(2) {
        let end = pair[0].as_ptr().wrapping_add(pair[0].len());
        check!(end <= pair[1].as_ptr(), "{pair:?} overlap");
    }
    // A proxy sees whether each one ends within its allocation.
    (buffers.iter_mut()).try_for_each(|it| Ok(queue.fill(it.span_mut(it.len() - 1..)?, 1)?))
}

fn any_alignment_is_honoured(rig: &Rig) -> Checked {
    for kind in Kind::ALL {
        case(kind, || check_alignments(&rig.device, kind))?;
        rig.device.trim()?;
    }
    Ok(())
}

fn a_driver_that_misaligns_is_corrected(rig: &Rig) -> Checked {
    let quirks = Quirks {
        misaligns: true,
        ..Quirks::SLABS
    };
    rig.each_pool(quirks, |device, kind| check_alignments(device, kind))
}

/// Without virtual memory this reserves as much, so it is tried on device memory only.
fn an_alignment_of_one_gibibyte_is_honoured(rig: &Rig) -> Checked {
    const GIB: usize = 1 << 30;
    let info = rig.device.info();
    let room = (info.free_bytes.unwrap_or(0) / 2).min(info.max_allocation_bytes);
    let capacity = GIB + 4 * MIB;
    if room < capacity as u64 {
        return Err(Stop::Skipped("it could exhaust the device".into()));
    }
    let device = rig.private(Quirks {
        capacity,
        ..Quirks::NONE
    })?;
    let buffer: DeviceBuffer<u8> = device.queue()?.alloc_aligned(2 * MIB, GIB)?;
    check_eq!(buffer.as_ptr().addr() % GIB, 0);
    Ok(())
}

fn other_alignments_are_refused(rig: &Rig) -> Checked {
    let queue = rig.private(Quirks::NONE)?.queue()?;
    for align in [0, 3, 257, 768, 1 << 31, usize::MAX] {
        for len in [0, 1] {
            let cause = format!("alignment of {align}");
            refused(
                queue.alloc_aligned::<u8, usm::kind::Host>(len, align),
                &cause,
            )?;
            let options = Options::new().alignment(align);
            refused(queue.alloc_any::<u8>(Kind::Device, len, options), &cause)?;
        }
    }
    Ok(())
}

fn huge_sizes_are_errors(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queue = device.queue()?;
        for len in [usize::MAX, usize::MAX / 8 + 2, usize::MAX / 16 + 1] {
            refused(alloc::<u64>(&queue, kind, len), "more than an address")?;
        }
        refused(alloc::<u8>(&queue, kind, usize::MAX - 254), "more than")?;
        let most = isize::MAX as usize;
        for len in [most, most - 255, most / 2, most >> 17] {
            for align in [1, 1 << 30] {
                let options = Options::new().alignment(align);
                let report = out_of_memory(queue.alloc_any::<u8>(kind, len, options))?;
                check_eq!(report.requested, len as u64);
            }
        }
        check_eq!(device.ledger(|ledger| ledger.asked), 0);
        check_eq!(alloc::<u8>(&queue, kind, 1)?.len(), 1);
        Ok(())
    })
}

/// The proxy fails any request above the size that it reports.
fn slabs_respect_the_largest_allocation(rig: &Rig) -> Checked {
    let most = MIB + 512 * KIB;
    let largest = Some(most);
    rig.each_pool(
        Quirks {
            largest,
            ..Quirks::SLABS
        },
        |device, kind| {
            let queue = device.queue()?;
            let lens = [KIB, MIB + 1, most].repeat(8);
            let buffers = lens.into_iter().map(|len| alloc::<u8>(&queue, kind, len));
            let _buffers = buffers.collect::<usm::Result<Vec<_>>>()?;
            let report = out_of_memory(alloc::<u8>(&queue, kind, most + 1))?;
            check!(report.cause.contains("1.5 MiB"), "the cause is {report}");
            Ok(())
        },
    )
}

fn a_dedicated_buffer_has_its_own_allocation(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queue = device.queue()?;
        drop(alloc::<u8>(&queue, kind, KIB)?);
        let mut buffers = Vec::new();
        for len in [KIB, KIB, 4 * MIB] {
            let held = device.held(kind);
            buffers.push(queue.alloc_any::<u8>(kind, len, Options::new().dedicated())?);
            let request = device.ledger(|ledger| ledger.last_request.take());
            check_eq!(request.map(|it| (it.kind, it.bytes)), Some((kind, len)));
            check_eq!(device.held(kind) - held, len as u64);
        }
        Ok(())
    })
}

fn the_grain_reaches_the_driver(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queue = device.queue()?;
        drop(alloc::<u8>(&queue, kind, KIB)?);
        for grain in [Grain::Fine, Grain::Coarse] {
            drop(queue.alloc_any::<u8>(kind, KIB, Options::new().grain(grain))?);
            let request = device.ledger(|ledger| ledger.last_request.take());
            check_eq!(request.and_then(|it| it.grain), Some(grain));
        }
        Ok(())
    })
}

fn buffers_with_options_hold_values(rig: &Rig) -> Checked {
    let queue = rig.device.queue()?;
    let values = noise(1, 70 * KIB + 1);
    for options in [
        Options::new().grain(Grain::Fine),
        Options::new().grain(Grain::Coarse),
        Options::new().dedicated(),
        Options::new().alignment(MIB),
    ] {
        case(format!("{options:?}"), || {
            let mut host: HostBuffer<u8> = queue.alloc_with(values.len(), options.clone())?;
            let mut device: DeviceBuffer<u8> = queue.alloc_with(values.len(), options.clone())?;
            let mut shared: SharedBuffer<u8> = queue.alloc_with(values.len(), options.clone())?;
            host.host_mut()?.copy_from_slice(&values);
            queue.copy(&host, &mut device)?;
            queue.copy(&device, &mut shared)?;
            same(shared.host()?, &values)?;
            queue.fill(&mut device, 7)?;
            queue.copy(&device, &mut host)?;
            same(host.host()?, &vec![7; values.len()])
        })?;
    }
    Ok(())
}

fn a_driver_error_changes_nothing(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queue = device.queue()?;
        device.ledger(|ledger| ledger.plan = Some(Plan::new(Failure::Loss, 1)));
        for len in [KIB, 4 * MIB] {
            let error = alloc::<u8>(&queue, kind, len).err();
            let is_the_drivers = matches!(&error, Some(Error::Driver(it)) if it.code == -7);
            check!(is_the_drivers, "the error is {error:?}");
        }
        let stats = device.stats(kind);
        check_eq!((stats.live_bytes, stats.peak_reserved_bytes), (0, 0));
        check_eq!(stats.reserved_bytes, 0);
        device.ledger(|ledger| ledger.plan = None);
        check_eq!(alloc::<u8>(&queue, kind, 4 * MIB)?.len(), 4 * MIB);
        Ok(())
    })
}
