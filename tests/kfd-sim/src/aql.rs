//! The packets of compute queues: those of the HSA specification, and AMD's barrier-value.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use bytemuck::{Pod, Zeroable, cast};

use crate::memory::{Access, View};
use crate::queue::{Packet, Ring};
use crate::stop;
use crate::work::{Condition, Step, Test, Word};

const VENDOR: u8 = 0;
const INVALID: u8 = 1;
const DISPATCH: u8 = 2;
const BARRIER_AND: u8 = 3;
const BARRIER_OR: u8 = 5;

/// ROCr sends these PM4 commands only to flush caches.
const VENDOR_PM4: u8 = 1;
const VENDOR_BARRIER_VALUE: u8 = 2;

/// What all packets share, with the dependencies of a barrier.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Common {
    header: u16,
    vendor_format: u8,
    reserved: [u8; 5],
    dependencies: [u64; 5],
    reserved2: u64,
    completion: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BarrierValue {
    header: u64,
    signal: u64,
    value: i64,
    mask: u64,
    condition: u32,
    rest: [u32; 7],
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Dispatch {
    pub(crate) header: u16,
    pub(crate) dimensions: u16,
    pub(crate) workgroup: [u16; 3],
    reserved: u16,
    pub(crate) grid: [u32; 3],
    pub(crate) private_segment_size: u32,
    pub(crate) group_segment_size: u32,
    pub(crate) kernel_object: u64,
    pub(crate) kernarg: u64,
    rest: [u64; 2],
}

/// `amd_signal_t`, whose address is a signal's handle.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Signal {
    kind: i64,
    value: i64,
    mailbox: u64,
    event: u32,
    reserved: u32,
    start: u64,
    end: u64,
}

const VALUE: u64 = offset_of!(Signal, value) as u64;
const START: u64 = offset_of!(Signal, start) as u64;
const END: u64 = offset_of!(Signal, end) as u64;

/// Takes packet number `index` from its slot, unless its writer has yet to publish it.
pub(crate) fn decode(memory: View, ring: Ring, index: u64) -> Option<Packet> {
    let slot = ring.at(index * size_of::<Common>() as u64);
    let header: &AtomicU16 = memory.atomic(slot, Access::Write);
    if header.load(SeqCst) as u8 == INVALID {
        return None;
    }
    let packet: Common = memory.read(slot);
    header.store(INVALID.into(), SeqCst);

    let dependencies = packet
        .dependencies
        .into_iter()
        .filter(|&signal| signal != 0);
    let dependencies = dependencies.map(|signal| condition(signal, !0, Test::Equal(0)));
    let mut steps = match (packet.header as u8, packet.vendor_format) {
        (DISPATCH, _) => vec![Step::Delay(None), Step::Kernel(checked(cast(packet)))],
        (BARRIER_AND, _) => dependencies.map(|one| Step::Wait(vec![one])).collect(),
        (BARRIER_OR, _) => vec![Step::Wait(dependencies.collect())],
        (VENDOR, VENDOR_BARRIER_VALUE) => barrier_value(cast(packet)).into_iter().collect(),
        (VENDOR, VENDOR_PM4) => vec![],
        (kind, format) => stop(format!(
            "unknown AQL packet of type {kind}, format {format}"
        )),
    };
    if packet.completion != 0 {
        let at = packet.completion;
        let Signal { mailbox, event, .. } = memory.read(at);
        steps.insert(0, Step::Timestamp { to: at + START });
        steps.push(Step::Timestamp { to: at + END });
        steps.push(Step::Add {
            to: at + VALUE,
            value: (-1_i64).cast_unsigned(),
        });
        steps.extend((mailbox != 0).then_some(Step::Interrupt { event }));
    }
    Some(Packet {
        steps,
        next: index + 1,
    })
}

fn condition(signal: u64, mask: u64, test: Test) -> Condition {
    Condition {
        word: Word::U64(signal.wrapping_add(VALUE)),
        mask,
        test,
    }
}

fn barrier_value(packet: BarrierValue) -> Option<Step> {
    let test = match packet.condition {
        0 => Test::Equal(packet.value.cast_unsigned()),
        1 => Test::NotEqual(packet.value.cast_unsigned()),
        2 => Test::SignedBelow(packet.value),
        3 => Test::SignedAtLeast(packet.value),
        other => stop(format!(
            "unknown condition {other} in a barrier-value packet"
        )),
    };
    (packet.signal != 0).then(|| Step::Wait(vec![condition(packet.signal, packet.mask, test)]))
}

/// Stops at a dispatch that hardware would refuse.
fn checked(packet: Dispatch) -> Dispatch {
    let work_items: u64 = packet.workgroup.into_iter().map(u64::from).product();
    let rules = [
        ((1..=3).contains(&packet.dimensions), "1 to 3 dimensions"),
        (
            (1..=1024).contains(&work_items),
            "workgroups of 1 to 1024 work-items",
        ),
        (
            packet.group_segment_size <= 64 << 10,
            "at most 64 KiB of group segment",
        ),
        (
            packet.kernarg.is_multiple_of(16),
            "arguments aligned to 16 bytes",
        ),
    ];
    if let Some((_, rule)) = rules.iter().find(|(holds, _)| !holds) {
        stop(format!("a dispatch needs {rule}: {packet:?}"));
    }
    packet
}
