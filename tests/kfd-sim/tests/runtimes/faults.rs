//! Mistakes stop the process, and calls fail on request.

use usm_kfd_sim_control::Call;

use crate::hip::Hip;
use crate::hsa::{self, Hsa, OUT_OF_RESOURCES};
use crate::machine::{Machine, old, on, one, targets, two};
use crate::transfers::SVM_ACCESSIBLE;
use crate::{MIB, call, load, ok, read, sim};

/// Larger than the blocks that ROCr keeps and carves up.
const SIZE: usize = 4 * MIB;

/// Both versions of ROCr, and both engines.
fn engines() -> [Machine; 3] {
    [two(), two().with("HSA_ENABLE_SDMA", 0), old()]
}

/// Makes GPU 0 read host memory.
fn upload(hsa: &Hsa, from: u64, len: usize) {
    hsa.copy(
        (hsa.alloc(hsa.gpus[0], len), hsa.gpus[0]),
        (from, hsa.cpu),
        len,
    );
}

#[test]
fn host_memory_needs_a_grant() {
    on(engines(), || {
        let hsa = Hsa::open();
        upload(&hsa, hsa.alloc(hsa.cpu, SIZE), SIZE);
    })
    .stops(&["page fault on GPU 0: Read", "not granted"]);
}

#[test]
fn a_peers_memory_needs_a_grant() {
    on(engines(), || {
        let hsa = Hsa::open();
        let [to, from] = [1, 0].map(|gpu| (hsa.alloc(hsa.gpus[gpu], SIZE), hsa.gpus[gpu]));
        hsa.copy(to, from, SIZE);
    })
    .stops(&["page fault", "not granted"]);
}

#[test]
fn pageable_memory_is_out_of_reach() {
    on(engines(), || upload(&Hsa::open(), hsa::map(0, SIZE), SIZE))
        .stops(&["page fault on GPU 0: Read", "not mapped"]);
}

#[test]
fn a_copy_may_not_overrun() {
    on(engines(), || {
        let hsa = Hsa::open();
        upload(&hsa, hsa.granted(hsa.cpu, SIZE) + SIZE as u64 - 8, 9);
    })
    .stops(&["Read of 9 bytes", "past the end"]);
}

#[test]
fn memory_freed_under_queued_work_faults() {
    on(engines(), || {
        let hsa = Hsa::open();
        let [to, from] = [hsa.gpus[0], hsa.cpu].map(|at| (hsa.granted(at, SIZE), at));
        let gate = hsa.signal(1);
        let done = hsa.start_copy(to, from, SIZE, &[gate]);
        hsa.free(to.0);
        hsa.store(gate, 0);
        hsa.wait(done);
    })
    .stops(&["page fault on GPU 0: Write", "not mapped"]);
}

#[test]
fn shared_virtual_memory_is_granted_to_one_gpu_at_a_time() {
    on(engines(), || {
        let hsa = Hsa::open();
        upload(&hsa, hsa.svm(SIZE, SVM_ACCESSIBLE, hsa.gpus[1]), SIZE);
    })
    .stops(&["page fault on GPU 0: Read", "not granted"]);
}

#[test]
fn a_grant_ends_with_its_pages() {
    on([one()], || {
        let hsa = Hsa::open();
        let shared = hsa.svm(SIZE, SVM_ACCESSIBLE, hsa.gpus[0]);
        // SAFETY: the pages are this test's own.
        unsafe { libc::munmap(shared as *mut _, SIZE) };
        upload(&hsa, hsa::map(shared, SIZE), SIZE);
    })
    .stops(&["page fault on GPU 0: Read", "not mapped"]);
}

#[test]
fn read_only_memory_cannot_be_written() {
    const SVM_READ_ONLY: u64 = 1;
    on([one()], || {
        let hsa = Hsa::open();
        let (gpu, pair) = (hsa.gpus[0], [SVM_READ_ONLY, 1]);
        let shared = hsa.svm(SIZE, SVM_ACCESSIBLE, gpu);
        ok!(
            hsa.library,
            hsa_amd_svm_attributes_set(shared, SIZE, pair.as_ptr(), 1)
        );
        upload(&hsa, shared, SIZE);
        hsa.copy((shared, hsa.cpu), (hsa.alloc(gpu, SIZE), gpu), SIZE);
    })
    .stops(&["page fault on GPU 0: Write", "read-only"]);
}

#[test]
fn the_cpu_cannot_read_device_memory() {
    on(targets(two()).into_iter().chain([old()]), || {
        let hsa = Hsa::open();
        let device = hsa.granted(hsa.gpus[0], SIZE);
        ok!(hsa.library, hsa_amd_memory_fill(device, 7, 1));
        eprintln!("reading");
        std::hint::black_box(read(device, 4));
    })
    .dies("reading", libc::SIGSEGV);
}

#[test]
fn the_cpu_cannot_read_hips_device_memory() {
    on([one()], || {
        let device = Hip::open().device(4);
        eprintln!("reading");
        std::hint::black_box(read(device, 4));
    })
    .dies("reading", libc::SIGSEGV);
}

#[test]
fn an_unknown_packet_stops_the_process() {
    on([one()], || {
        let hsa = Hsa::open();
        hsa.wait(hsa.queue().submit(&[9]));
    })
    .stops(&["unknown AQL packet of type 9"]);
}

#[test]
fn a_dispatch_needs_a_workgroup() {
    const DISPATCH_IN_ONE_DIMENSION: u64 = 2 | 1 << 16;
    on([one()], || {
        let hsa = Hsa::open();
        hsa.wait(hsa.queue().submit(&[DISPATCH_IN_ONE_DIMENSION]));
    })
    .stops(&["workgroups of 1 to 1024"]);
}

#[test]
fn chosen_calls_fail_until_told_otherwise() {
    on([one(), old()], || {
        let hsa = Hsa::open();
        let alloc = || hsa.try_alloc(hsa.gpus[0], SIZE).err();
        let failing = sim().fail(Call::AllocMemory, libc::ENOMEM, 2);
        assert_eq!(
            [alloc(), alloc(), alloc()],
            [None, None, Some(OUT_OF_RESOURCES)]
        );
        drop(failing);
        assert_eq!(alloc(), None);

        hsa.queue();
        let failing = sim().fail(Call::CreateQueue, libc::ENOMEM, 0);
        assert_eq!(hsa.try_queue().err(), Some(OUT_OF_RESOURCES));
        drop(failing);
        let queues = sim().usage().queues;
        hsa.queue();
        assert_eq!(sim().usage().queues, queues + 1);
    })
    .passes();
}

#[test]
fn the_environment_can_fail_calls_from_the_start() {
    let machines =
        ["open:13", "svm:12:5,get_version:5"].map(|list| one().with("KFD_SIM_FAIL", list));
    on(machines, || {
        assert_eq!(call!(load(hsa::LIBRARY), hsa_init()), OUT_OF_RESOURCES)
    })
    .passes();
}

#[test]
fn bad_settings_are_refused() {
    let settings = [
        ("KFD_SIM_TARGET", "gfx803"),
        ("KFD_SIM_GPUS", "0"),
        ("KFD_SIM_DELAY_US", "soon"),
        ("KFD_SIM_FAIL", "alloc:12"),
    ];
    on(
        settings.map(|(name, value)| one().with(name, value)),
        || drop(Hsa::open()),
    )
    .stops(&["KFD_SIM_", ": expected "]);
}

/// Loads a copy of the simulator itself as `name`, which is all that versions are known by.
fn load_as(name: &str) {
    let folder = format!("{}/{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let copy = format!("{folder}/{name}");
    std::fs::create_dir_all(&folder).expect("a folder");
    std::fs::copy(crate::machine::setting("LD_PRELOAD", ""), &copy).expect("a copy");
    load(&copy);
    std::fs::remove_dir_all(folder).expect("no copy");
}

#[test]
fn an_unknown_rocr_is_refused() {
    on([one()], || {
        load_as("libhsa-runtime64.so.1.15.0");
        Hsa::open();
    })
    .stops(&["libhsa-runtime64.so.1.15.0", "unknown"]);
}

#[test]
fn an_unknown_hip_is_refused_even_if_loaded_late() {
    on([one()], || {
        let hsa = Hsa::open();
        load_as("libamdhip64.so.6.0.32831");
        hsa.queue();
    })
    .stops(&["libamdhip64.so.6.0.32831", "unknown"]);
}
