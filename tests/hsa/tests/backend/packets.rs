//! A borrower's packets are ordered with the queue's own work, both ways.

use usm::{Access, DeviceBuffer, HostBuffer};

use crate::machine::on;
use crate::rocr::{Signal, lend};
use crate::{LONG, MIB, both, queue, settle, sim, stays_pending};

#[test]
fn a_packet_waits_for_a_running_copy() {
    on(both(), || {
        let (queue, done) = (queue(), Signal::new());
        let src: DeviceBuffer<u8> = queue.alloc_zeroed(MIB).unwrap();
        let mut dst: HostBuffer<u8> = queue.alloc(MIB).unwrap();
        queue.finish().unwrap();

        let held = sim().hold();
        queue.copy(&src, &mut dst).unwrap();
        lend(&queue, &[], |ring| ring.packet(None, Some(done))).unwrap();
        settle();
        assert!(!done.is_zero());
        drop(held);
        queue.finish().unwrap();
        assert!(done.is_zero());
    })
    .passes();
}

#[test]
fn a_packet_waits_for_a_stall_and_for_the_copy_behind_it() {
    on(both(), || {
        let (queue, done) = (queue(), Signal::new());
        let mut buffer: DeviceBuffer<u8> = queue.alloc_zeroed(256).unwrap();
        queue.finish().unwrap();

        let (stall, held) = (queue.stall(LONG).unwrap(), sim().hold());
        queue.fill(&mut buffer, 1).unwrap();
        lend(&queue, &[], |ring| ring.packet(None, Some(done))).unwrap();
        drop(stall);
        settle();
        assert!(!done.is_zero());
        drop(held);
        queue.finish().unwrap();
        assert!(done.is_zero());
    })
    .passes();
}

#[test]
fn a_packet_waits_for_work_enqueued_in_the_same_loan() {
    on(both(), || {
        let (queue, done) = (queue(), Signal::new());
        let stall = lend(&queue, &[], |ring| {
            let stall = queue.stall(LONG).unwrap();
            ring.packet(None, Some(done));
            stall
        });
        settle();
        assert!(!done.is_zero());
        drop(stall.unwrap());
        queue.finish().unwrap();
        assert!(done.is_zero());
    })
    .passes();
}

#[test]
fn copies_wait_for_a_packet_and_hold_up_no_other_queue() {
    on(both(), || {
        let (queue, reader, other, go) = (queue(), queue(), queue(), Signal::new());
        let mut src: HostBuffer<u8> = queue.alloc_zeroed(MIB).unwrap();
        let mut here: DeviceBuffer<u8> = queue.alloc(MIB).unwrap();
        let mut there: HostBuffer<u8> = reader.alloc(MIB).unwrap();
        let bytes = src.host_mut().unwrap().as_mut_ptr();

        let access = [Access::write(&mut src)];
        lend(&queue, &access, |ring| ring.packet(Some(go), None)).unwrap();
        queue.copy(&src, &mut here).unwrap();
        reader.copy(&src, &mut there).unwrap();
        assert!(stays_pending(&here.ready()) && stays_pending(&there.ready()));

        // This takes the engines that the two copies will.
        let unrelated: DeviceBuffer<u8> = other.alloc_from(&[5; MIB]).unwrap();
        assert!(other.to_vec(&unrelated).unwrap() == [5; MIB]);

        // SAFETY: this stands in for the write that the packet was declared to make.
        unsafe { bytes.write_bytes(7, MIB) };
        go.store(0);
        assert!(queue.to_vec(&here).unwrap() == [7; MIB]);
        assert!(there.host().unwrap() == [7; MIB]);
    })
    .passes();
}

#[test]
fn a_full_ring_behind_a_stall_blocks_no_call() {
    on(both(), || {
        let (queue, last) = (queue(), Signal::new());
        let mut buffer: HostBuffer<u32> = queue.alloc(64).unwrap();
        let stall = queue.stall(LONG).unwrap();
        lend(&queue, &[], |ring| {
            settle();
            while ring.room() > 0 {
                ring.packet(None, None);
            }
        })
        .unwrap();
        for value in 0..50 {
            assert_eq!(lend(&queue, &[], |ring| ring.room()), Ok(0));
            queue.fill(&mut buffer, value).unwrap();
        }
        assert!(stays_pending(&queue.mark()) && stall.is_holding());

        drop(stall);
        lend(&queue, &[], |ring| ring.packet(None, Some(last))).unwrap();
        queue.finish().unwrap();
        assert!(last.is_zero());
        assert_eq!(buffer.host().unwrap(), [49; 64]);
    })
    .passes();
}
