//! How much the pool holds, and what it tells about that.

use usm::{Kind, Options};

use crate::check::Checked;
use crate::proxy::Quirks;
use crate::rig::{KIB, MIB, Rig, alloc, filled, is_all, queues};

tests! {
    a_small_program_reserves_little,
    a_large_pinned_block_wastes_at_most_a_page,
    idle_memory_flows_between_queues [Bytes],
    scattered_pages_serve_a_large_block [Pages, Bytes],
    the_report_groups_by_label,
}

fn a_small_program_reserves_little(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queue = device.queue()?;
        let _kept = alloc::<u8>(&queue, kind, KIB)?;
        for _ in 0..1000 {
            alloc::<u8>(&queue, kind, KIB)?;
        }
        check!(device.held(kind) <= 2 * MIB as u64);
        Ok(())
    })
}

fn a_large_pinned_block_wastes_at_most_a_page(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let (queue, len) = (device.queue()?, 33 * MIB + 1);
    let _first = alloc::<u8>(&queue, Kind::Host, len)?;
    check!(device.held(Kind::Host) <= (len + 2 * MIB) as u64);
    Ok(())
}

fn idle_memory_flows_between_queues(rig: &Rig) -> Checked {
    rig.each_pool(Quirks::NONE, |device, kind| {
        let queues = queues::<4>(device)?;
        drop(filled(&queues[0], kind, 8 * MIB, 0)?);
        let held = device.held(kind);
        for queue in queues.iter().cycle().take(12) {
            drop(filled(queue, kind, 8 * MIB, 1)?);
        }
        check_eq!(device.held(kind), held);
        Ok(())
    })
}

fn scattered_pages_serve_a_large_block(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let queue = device.queue()?;
    let mut kept = Vec::new();
    for value in 0..8 {
        kept.push((filled(&queue, Kind::Device, 16 * MIB + 256, value)?, value));
    }
    kept.retain(|(_, value)| value % 2 == 1);
    let held = device.held(Kind::Device);
    let mut calls = Vec::new();
    for round in 10..14 {
        let large = filled(&queue, Kind::Device, 40 * MIB + 3, round)?;
        is_all(&queue, &large, round)?;
        let inside = usm::pointer_info(large.as_ptr().wrapping_add(30 * MIB));
        check_eq!(
            inside.map(|info| info.range.start),
            Some(large.as_ptr().addr())
        );
        calls.push(device.stats(Kind::Device).driver_calls);
    }
    check_eq!((device.held(Kind::Device), calls[0]), (held, calls[3]));
    (kept.iter()).try_for_each(|(buffer, value)| is_all(&queue, buffer, *value))
}

fn the_report_groups_by_label(rig: &Rig) -> Checked {
    let device = rig.private(Quirks::NONE)?;
    let queue = device.queue()?;
    let labelled =
        |len, label| queue.alloc_any::<u8>(Kind::Device, len, Options::new().label(label));
    let (first, second) = (labelled(MIB, "cache")?, labelled(10, "cache")?);
    let (mut half, _) = labelled(300, "old")?.split_at(100)?;
    half.set_label("new");
    let _plain = alloc::<u8>(&queue, Kind::Host, 20)?;
    drop(labelled(10, "gone")?);
    let reuse = alloc::<u8>(&queue, Kind::Device, 10)?;
    check_eq!((first.label(), reuse.label()), (second.label(), None));
    let usage = device.report().usage;
    let rows = usage
        .iter()
        .map(|it| (it.kind, it.label.as_deref(), it.buffers, it.bytes));
    let expected = vec![
        (Kind::Device, Some("cache"), 2, MIB as u64 + 10),
        (Kind::Device, Some("new"), 1, 300),
        (Kind::Host, None, 1, 20),
        (Kind::Device, None, 1, 10),
    ];
    check_eq!(Vec::from_iter(rows), expected);
    Ok(())
}
