//! Memory is allocated and moved through ROCr.

use crate::hsa::{Hsa, OUT_OF_RESOURCES};
use crate::machine::{current, old, on, one, setting, two};
use crate::{MIB, call, ok, pattern, read, sim, write};

pub(crate) const SVM_ACCESSIBLE: u64 = 0x200;
const SVM_PREFETCH_LOCATION: u64 = 5;
const SYSTEM_SVM_SUPPORTED: u32 = 0x201;

#[test]
fn the_machine_is_the_one_asked_for() {
    on(current().into_iter().chain([old()]), || {
        let hsa = Hsa::open();
        assert_eq!(hsa.gpus.len().to_string(), setting("KFD_SIM_GPUS", "1"));
        for &gpu in &hsa.gpus {
            assert_eq!(hsa.name(gpu), setting("KFD_SIM_TARGET", "gfx90a"));
        }
        let mut svm = false;
        ok!(
            hsa.library,
            hsa_system_get_info(SYSTEM_SVM_SUPPORTED, &raw mut svm)
        );
        assert_eq!(svm, crate::machine::has_svm());
    })
    .passes();
}

#[test]
fn copies_and_fills_move_exactly_their_bytes() {
    let with_sdma = current().into_iter().chain([old()]);
    let machines =
        with_sdma.flat_map(|machine| [machine.clone().with("HSA_ENABLE_SDMA", 0), machine]);
    on(machines, || {
        let (hsa, size) = (Hsa::open(), 5 * MIB);
        let (cpu, first, last) = (hsa.cpu, hsa.gpus[0], hsa.gpus[hsa.gpus.len() - 1]);
        let [source, result, near, far] = [cpu, cpu, first, last].map(|at| hsa.granted(at, size));
        let mut expected = vec![0; size];
        write(source, &pattern(size));
        // Aligned, then misaligned, within a slice and over several packets.
        for (from, to, len) in [(0, 0, size), (1, 2, 1), (3, 7, 4099), (5, 64, size - 99)] {
            hsa.copy(
                (near + from as u64, first),
                (source + from as u64, cpu),
                len,
            );
            hsa.copy((far + to as u64, last), (near + from as u64, first), len);
            expected[to..][..len].copy_from_slice(&pattern(size)[from..][..len]);
            hsa.copy((result, cpu), (far, last), size);
            assert!(
                read(result, size) == expected,
                "{len} bytes from {from} to {to}"
            );
        }
        ok!(
            hsa.library,
            hsa_amd_memory_fill(far + 12, 0x0403_0201, MIB + 1)
        );
        expected[12..][..4 * MIB + 4].copy_from_slice(&[1, 2, 3, 4].repeat(MIB + 1));
        hsa.copy((result, cpu), (far, last), size);
        assert!(read(result, size) == expected);
    })
    .passes();
}

#[test]
fn the_copy_ring_wraps_around() {
    on([one().with("KFD_SIM_DELAY_US", 0)], || {
        let (hsa, count) = (Hsa::open(), 20_000);
        let (cpu, gpu) = (hsa.cpu, hsa.gpus[0]);
        let [host, device] = [cpu, gpu].map(|at| hsa.granted(at, count));
        write(host, &pattern(count));
        // The ring has 1 MiB, and a copy and its signal take at least 60 bytes.
        let done = hsa.signal(count as i64);
        for byte in 0..count as u64 {
            ok!(
                hsa.library,
                hsa_amd_memory_async_copy(device + byte, gpu, host + byte, cpu, 1, 0, 0, done)
            );
        }
        hsa.wait(done);
        write(host, &vec![0; count]);
        hsa.copy((host, cpu), (device, gpu), count);
        assert!(read(host, count) == pattern(count));
    })
    .passes();
}

#[test]
fn device_memory_is_lazy_runs_out_and_comes_back() {
    on([two(), old()], || {
        let (hsa, size) = (Hsa::open(), 3072 * MIB);
        let before = sim().usage().device_bytes;
        let first = hsa.alloc(hsa.gpus[0], size);
        assert_eq!(sim().usage().device_bytes, before + size as u64);
        assert_eq!(hsa.try_alloc(hsa.gpus[0], size), Err(OUT_OF_RESOURCES));
        hsa.free(hsa.alloc(hsa.gpus[1], size));
        hsa.free(first);
        assert_eq!(sim().usage().device_bytes, before);
        let last = hsa.alloc(hsa.gpus[0], size) + size as u64 - 4;
        ok!(hsa.library, hsa_amd_memory_fill(last, 7, 1));
        assert!(crate::process::resources().ru_maxrss < 512 << 10, "in KiB");
    })
    .passes();
}

#[test]
fn shared_virtual_memory_is_reached_in_place_and_remembers_prefetches() {
    on([two(), old()], || {
        let (hsa, size) = (Hsa::open(), 2 * MIB);
        let (cpu, gpu) = (hsa.cpu, hsa.gpus[1]);
        let (shared, device) = (hsa.svm(size, SVM_ACCESSIBLE, gpu), hsa.alloc(gpu, MIB));
        write(shared, &pattern(MIB));
        hsa.copy((device, gpu), (shared, cpu), MIB);
        hsa.copy((shared + MIB as u64, cpu), (device, gpu), MIB);
        assert!(read(shared, size) == pattern(MIB).repeat(2));

        let done = hsa.signal(1);
        ok!(
            hsa.library,
            hsa_amd_svm_prefetch_async(shared, MIB, gpu, 0, 0, done)
        );
        hsa.wait(done);
        let location = |len: usize| {
            let mut pair = [SVM_PREFETCH_LOCATION, 1];
            ok!(
                hsa.library,
                hsa_amd_svm_attributes_get(shared, len, pair.as_mut_ptr(), 1)
            );
            pair[1]
        };
        assert_eq!([location(MIB), location(size)], [gpu, 0]);
    })
    .passes();
}

#[test]
fn shared_virtual_memory_can_be_switched_off() {
    on([one().with("KFD_SIM_SVM", 0)], || {
        let hsa = Hsa::open();
        let (pages, pair) = (crate::hsa::map(0, MIB), [SVM_ACCESSIBLE, hsa.gpus[0]]);
        assert_ne!(
            call!(
                hsa.library,
                hsa_amd_svm_attributes_set(pages, MIB, pair.as_ptr(), 1)
            ),
            0
        );
    })
    .passes();
}
