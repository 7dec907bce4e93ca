//! Work runs late, in order, and apart from other queues.

use std::time::{Duration, Instant};

use crate::hsa::Hsa;
use crate::machine::{old, on, one};
use crate::{pattern, read, sim, write};

pub(crate) const BARRIER_AND: u64 = 3;
const BARRIER_OR: u64 = 5;
const BARRIER_VALUE: u64 = 2 << 16;

/// Starts copying a pattern over zeroed host memory. Returns that memory and the signal.
fn start_download(hsa: &Hsa, prepared: impl FnOnce() -> Vec<u64>) -> (u64, u64) {
    let [host, device] = [hsa.cpu, hsa.gpus[0]].map(|at| (hsa.granted(at, 64), at));
    write(host.0, &pattern(64));
    hsa.copy(device, host, 64);
    write(host.0, &[0; 64]);
    (host.0, hsa.start_copy(host, device, 64, &prepared()))
}

#[test]
fn work_is_at_least_as_late_as_asked() {
    let late = one().with("KFD_SIM_DELAY_US", 100_000);
    on([late.clone().with("HSA_ENABLE_SDMA", 0), late], || {
        let (hsa, mut start) = (Hsa::open(), Instant::now());
        let (host, done) = start_download(&hsa, || {
            start = Instant::now();
            vec![]
        });
        hsa.wait(done);
        assert!(start.elapsed() >= Duration::from_millis(100));
        assert_eq!(read(host, 64), pattern(64));
    })
    .passes();
}

#[test]
fn held_work_does_not_start() {
    on([one(), one().with("HSA_ENABLE_SDMA", 0)], || {
        let (hsa, mut hold) = (Hsa::open(), None);
        let (host, done) = start_download(&hsa, || {
            hold = Some(sim().hold());
            vec![]
        });
        assert!(hsa.stays_pending(done));
        assert_eq!(read(host, 64), [0; 64]);
        drop(hold);
        hsa.wait(done);
        assert_eq!(read(host, 64), pattern(64));
    })
    .passes();
}

#[test]
fn a_packet_waits_for_its_doorbell() {
    on([one(), old()], || {
        let hsa = Hsa::open();
        let queue = hsa.queue();
        // Three times round the ring.
        (0..192).for_each(|_| hsa.wait(queue.submit(&[BARRIER_AND])));
        let (index, done) = queue.write(&[BARRIER_AND]);
        assert!(hsa.stays_pending(done));
        queue.ring(index);
        hsa.wait(done);
    })
    .passes();
}

#[test]
fn barriers_wait_for_all_or_any_and_hold_what_follows() {
    on([one(), old()], || {
        let hsa = Hsa::open();
        let (first, second, queue) = (hsa.signal(1), hsa.signal(1), hsa.queue());
        let any = queue.submit(&[BARRIER_OR, first, 0, second]);
        let all = queue.submit(&[BARRIER_AND, second, 0, 0, 0, first]);
        let next = queue.submit(&[BARRIER_AND]);
        assert!(hsa.stays_pending(any));
        hsa.store(second, 0);
        hsa.wait(any);
        assert!(hsa.stays_pending(all) && hsa.stays_pending(next));
        hsa.store(first, 0);
        hsa.wait(next);
        assert!(!hsa.stays_pending(all));
    })
    .passes();
}

#[test]
fn a_barrier_value_compares_signed_under_its_mask() {
    on([one()], || {
        let hsa = Hsa::open();
        let queue = hsa.queue();
        // Equal, not equal, less, and at least: each to 5.
        for (condition, mask, blocks, passes) in [
            (0, 0xf, 4, 0x15),
            (1, 0xf, 0x15, 6),
            (2, !0, 5, -1),
            (3, !0, -1, 5),
        ] {
            let signal = hsa.signal(blocks);
            let done = queue.submit(&[BARRIER_VALUE, signal, 5, mask, condition]);
            assert!(hsa.stays_pending(done), "condition {condition}");
            hsa.store(signal, passes);
            hsa.wait(done);
        }
    })
    .passes();
}

#[test]
fn blocked_queues_hold_no_others_and_do_not_spin() {
    on([one(), old()], || {
        let hsa = Hsa::open();
        let gate = hsa.signal(1);
        let barriers = [(); 8].map(|()| hsa.queue().submit(&[BARRIER_AND, gate]));
        let (host, polling) = start_download(&hsa, || vec![gate]);

        hsa.wait(hsa.queue().submit(&[BARRIER_AND]));
        let device = hsa.alloc(hsa.gpus[0], 64);
        crate::ok!(hsa.library, hsa_amd_memory_fill(device, 7, 16));
        assert!(hsa.stays_pending(polling) && hsa.stays_pending(barriers[0]));
        assert_eq!(read(host, 64), [0; 64]);

        // A thread that spun would use the processor all the while, and never sleep.
        let (before, start) = (crate::process::resources(), Instant::now());
        std::thread::sleep(Duration::from_millis(500));
        let (after, waited) = (crate::process::resources(), start.elapsed());
        let micros = |usage: libc::rusage| -> i64 {
            let times = [usage.ru_utime, usage.ru_stime];
            times
                .iter()
                .map(|time| time.tv_sec * 1_000_000 + time.tv_usec)
                .sum()
        };
        assert!(micros(after) - micros(before) < waited.as_micros() as i64 / 5);
        assert!(after.ru_nvcsw - before.ru_nvcsw < waited.as_millis() as i64);

        hsa.store(gate, 0);
        barriers
            .into_iter()
            .chain([polling])
            .for_each(|done| hsa.wait(done));
        assert_eq!(read(host, 64), pattern(64));
    })
    .passes();
}

#[test]
fn an_interrupt_wakes_a_sleeping_thread() {
    on([one(), old()], || {
        let hsa = Hsa::open();
        let gate = hsa.signal(1);
        let done = hsa.queue().submit(&[BARRIER_AND, gate]);
        std::thread::scope(|scope| {
            scope.spawn(|| hsa.wait(done));
            assert!(hsa.stays_pending(done));
            hsa.store(gate, 0);
        });
    })
    .passes();
}
