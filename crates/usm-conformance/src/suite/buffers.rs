//! Spans, casts and halves name exactly their bytes, and a pointer leads back to its buffer.

use std::ops::Bound;

use usm::{AnyBuffer, DeviceBuffer, HostBuffer, Kind, SharedBuffer, pointer_info, pointer_kind};

use crate::check::{Checked, Stop, refused, same};
use crate::proxy::Quirks;
use crate::rig::{KIB, MIB, Rig, alloc, holding, noise};

tests! {
    a_span_is_the_range_that_it_names,
    nothing_reaches_past_a_buffer,
    casts_check_size_and_alignment,
    a_kind_can_be_chosen_at_run_time,
    halves_keep_their_values [Bytes],
    memory_is_free_once_both_halves_are,
    a_pointer_leads_to_its_live_buffer,
    a_foreign_pointer_leads_nowhere,
}

fn a_span_is_the_range_that_it_names(rig: &Rig) -> Checked {
    let values: Vec<u32> = (0..100).collect();
    let mut buffer: HostBuffer<u32> = rig.device.queue()?.alloc(100)?;
    buffer.host_mut()?.copy_from_slice(&values);
    let span = buffer.span(10..=29)?;
    check_eq!(span.as_ptr(), buffer.as_ptr().wrapping_add(10));
    same(span.host()?, &values[10..30])?;
    same(span.span(5..)?.span(..3)?.host()?, &values[15..18])?;
    check!(span.span(20..)?.is_empty());

    let mut span = buffer.span_mut(90..)?;
    span.span_mut(1..3)?.host_mut()?.fill(0);
    span.into_span_mut(4..5)?.into_host_mut()?.fill(1);
    same(&buffer.host()?[89..96], &[89, 90, 0, 0, 93, 1, 95])
}

fn nothing_reaches_past_a_buffer(rig: &Rig) -> Checked {
    let mut buffer: DeviceBuffer<u64> = rig.device.queue()?.alloc(10)?;
    let (from, to) = (Bound::Included, Bound::Excluded);
    for range in [
        (from(0), to(11)),
        (from(0), Bound::Included(10)),
        (from(11), Bound::Unbounded),
        (from(5), to(4)),
        (from(0), Bound::Included(usize::MAX)),
        (Bound::Excluded(usize::MAX), Bound::Unbounded),
        (from(usize::MAX / 8 + 1), to(usize::MAX / 8 + 2)),
    ] {
        refused(buffer.span(range), "within 10 values")?;
        refused(buffer.span_mut(range), "within 10 values")?;
    }
    refused(buffer.span(2..6)?.span(..5), "within 4 values")?;
    refused(buffer.split_at(11), "within 10 values")
}

fn casts_check_size_and_alignment(rig: &Rig) -> Checked {
    let mut bytes: SharedBuffer<u8> = rig.device.queue()?.alloc(12)?;
    bytes.host_mut()?.fill(1);
    refused(bytes.span(..6)?.cast::<u32>(), "6 bytes")?;
    refused(bytes.span(2..6)?.cast::<u32>(), "not a multiple of 4")?;
    refused(bytes.span_mut(1..3)?.cast::<u16>(), "not a multiple of 2")?;
    bytes.span_mut(4..8)?.cast::<u32>()?.host_mut()?[0] = 0;
    let rejected = bytes.cast::<u64>().err();
    let bytes = rejected.ok_or(Stop::failed("12 bytes became u64"))?.buffer;
    same(bytes.cast::<u32>()?.host()?, &[0x0101_0101, 0, 0x0101_0101])
}

fn a_kind_can_be_chosen_at_run_time(rig: &Rig) -> Checked {
    let queue = rig.device.queue()?;
    for kind in Kind::ALL {
        let any = alloc::<u16>(&queue, kind, 5)?;
        let address = any.as_ptr();
        check_eq!((any.kind(), any.len()), (kind, 5));
        check_eq!(any.device(), rig.device);
        let (is_shared, any) = match SharedBuffer::try_from(any) {
            Ok(shared) => (true, AnyBuffer::from(shared)),
            Err(rejected) => (false, rejected.buffer),
        };
        check_eq!((is_shared, any.as_ptr()), (kind == Kind::Shared, address));
    }
    Ok(())
}

fn halves_keep_their_values(rig: &Rig) -> Checked {
    let queue = rig.device.queue()?;
    let values = noise(1, 5000);
    for (kind, at) in [0, 1, 256, 4999, 5000]
        .into_iter()
        .flat_map(|at| Kind::ALL.map(|kind| (kind, at)))
    {
        let (left, right) = holding(&queue, kind, &values)?.split_at(at)?;
        let (mut first, second) = left.split_at(at / 2)?;
        same(&queue.to_vec(&first)?, &values[..at / 2])?;
        queue.fill(&mut first, 0)?;
        drop(first);
        same(&queue.to_vec(&second)?, &values[at / 2..at])?;
        same(&queue.to_vec(&right)?, &values[at..])?;
    }
    Ok(())
}

fn memory_is_free_once_both_halves_are(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queue = device.queue()?;
        for len in [KIB, 3 * MIB] {
            let (left, right) = alloc::<u8>(&queue, kind, len)?.split_at(100)?;
            check_eq!((left.len(), right.len()), (100, len - 100));
            drop(left);
            device.trim()?;
            check_eq!(pointer_info(right.as_ptr()).map(|it| it.kind), Some(kind));
            drop(right);
            device.trim()?;
            check_eq!((device.stats(kind).live_bytes, device.held(kind)), (0, 0));
        }
        Ok(())
    })
}

fn a_pointer_leads_to_its_live_buffer(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queue = device.queue()?;
        let lens = [1, 255, 1000, 1000, 70 * KIB + 1, 3 * MIB + 1];
        let buffers = lens.map(|len| alloc::<u8>(&queue, kind, len));
        for buffer in buffers {
            let buffer = buffer?;
            let (start, len) = (buffer.as_ptr(), buffer.len());
            let expected = Some((kind, queue.device(), start.addr()..start.addr() + len));
            for ptr in [0, len / 2, len - 1].map(|offset| start.wrapping_add(offset)) {
                let info = pointer_info(ptr).map(|it| (it.kind, it.device, it.range));
                check_eq!(info, expected);
                check_eq!(pointer_kind(ptr), Some(kind));
            }
            check_eq!(pointer_info(start.wrapping_add(len)), None);
            drop(buffer);
            check_eq!(pointer_info(start), None);
        }
        Ok(())
    })
}

fn a_foreign_pointer_leads_nowhere(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let queue = device.queue()?;
    let _live = alloc::<u8>(&queue, Kind::Host, KIB)?;
    let returned = alloc::<u8>(&queue, Kind::Device, 2 * MIB)?.as_ptr();
    device.trim()?;
    let (stack, heap) = (0_u8, Box::new(0_u8));
    let numbers = [0, 1, usize::MAX / 2, usize::MAX].map(std::ptr::without_provenance);
    for ptr in [returned, &stack, &*heap].into_iter().chain(numbers) {
        check_eq!((pointer_info(ptr), pointer_kind(ptr)), (None, None));
    }
    Ok(())
}
