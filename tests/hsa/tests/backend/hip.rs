//! HSA and HIP in one process.

use std::collections::BTreeSet;

use usm::{Device, DeviceBuffer};

use crate::machine::{on, setting, two};
use crate::{LONG, MIB};

#[test]
fn both_backends_work_at_once_on_one_runtime() {
    let orders = ["hsa,hip", "hip,hsa"].map(|order| two().with("OPEN_ORDER", order));
    on(orders, || {
        let order = setting("OPEN_ORDER", "");
        let open = |backend| Device::select(backend).unwrap().queue().unwrap();
        let queues: Vec<_> = order.split(',').map(open).collect();

        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let is_rocr = |word: &&str| word.contains("libhsa-runtime64");
        let copies: BTreeSet<_> = maps.split_whitespace().filter(is_rocr).collect();
        assert_eq!(copies.len(), 1, "{copies:?}");

        let round_trip = |queue: &usm::Queue, value: u8| {
            let src: DeviceBuffer<u8> = queue.alloc_from(&vec![value; MIB]).unwrap();
            let mut dst: DeviceBuffer<u8> = queue.alloc_zeroed(MIB).unwrap();
            queue.copy(&src, &mut dst).unwrap();
            assert!(queue.to_vec(&dst).unwrap() == vec![value; MIB]);
        };
        std::thread::scope(|scope| {
            for (queue, values) in queues.iter().zip([1..11, 11..21]) {
                scope.spawn(|| values.for_each(|value| round_trip(queue, value)));
            }
        });

        // They share the copy engines, which a stalled HSA queue leaves free.
        let [hsa, hip] = ["hsa", "hip"].map(open);
        let stall = hsa.stall(LONG).unwrap();
        let behind: DeviceBuffer<u8> = hsa.alloc_from(&vec![30; MIB]).unwrap();
        round_trip(&hip, 31);
        assert!(stall.is_holding());
        drop(stall);
        assert!(hsa.to_vec(&behind).unwrap() == vec![30; MIB]);
    })
    .passes();
}
