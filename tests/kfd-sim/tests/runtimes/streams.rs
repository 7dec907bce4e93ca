//! HIP, whose work is mostly its own kernels. Starting it is slow, so each test does much.

use std::time::Duration;

use usm_kfd_sim_control::{Call, Launch};

use crate::hip::{self, Hip};
use crate::hsa::Hsa;
use crate::machine::{current, has_svm, on, one, setting, targets};
use crate::{MIB, call, ok, pattern, read, sim, write};

const OUT_OF_MEMORY: u32 = 2;
const NOT_READY: u32 = 600;
const SIZE: usize = 3 * MIB;

#[test]
fn hip_works_on_every_machine() {
    on(current(), || {
        let hip = Hip::open();
        copies_and_fills(&hip);
        managed_memory(&hip);
        stream_values(&hip);
        if Hsa::open().gpus.len() > 1 {
            peers(&hip);
        }
        let _failing = sim().fail(Call::AllocMemory, libc::ENOMEM, 0);
        let mut address = 0_u64;
        assert_eq!(
            call!(hip.library, hipMalloc(&raw mut address, 64 * MIB)),
            OUT_OF_MEMORY
        );
    })
    .passes();
}

fn copies_and_fills(hip: &Hip) {
    let (host, near, far) = (hip.host(SIZE), hip.device(SIZE), hip.device(SIZE));
    let (source, mut expected) = (pattern(SIZE), vec![0; SIZE]);
    write(host, &source);
    for (from, to, len) in [(0, 0, SIZE), (1, 2, 1), (3, 7, 4099), (5, 64, SIZE - 99)] {
        hip.copy(near + from as u64, host + from as u64, len);
        hip.copy(far + to as u64, near + from as u64, len);
        expected[to..][..len].copy_from_slice(&source[from..][..len]);
        assert!(
            hip.to_vec(far, SIZE) == expected,
            "{len} bytes from {from} to {to}"
        );
    }
    ok!(
        hip.library,
        hipMemsetD8Async(far + 3, 9, MIB + 2, hip.stream)
    );
    ok!(
        hip.library,
        hipMemsetD16Async(far + 6, 0x0201, 1001, hip.stream)
    );
    ok!(
        hip.library,
        hipMemsetD32Async(far + 12, 0x0605_0403, 33, hip.stream)
    );
    expected[3..][..MIB + 2].fill(9);
    expected[6..][..2002].copy_from_slice(&[1, 2].repeat(1001));
    expected[12..][..132].copy_from_slice(&[3, 4, 5, 6].repeat(33));
    assert!(hip.to_vec(far, SIZE) == expected);
}

fn managed_memory(hip: &Hip) {
    const ATTACH_GLOBAL: u32 = 1;
    const ADVISE_READ_MOSTLY: u32 = 1;
    const RANGE_READ_MOSTLY: u32 = 1;
    const RANGE_LAST_PREFETCH: u32 = 4;
    let (mut managed, device) = (0_u64, hip.device(SIZE));
    ok!(
        hip.library,
        hipMallocManaged(&raw mut managed, SIZE, ATTACH_GLOBAL)
    );
    write(managed, &pattern(SIZE));
    ok!(
        hip.library,
        hipMemAdvise(managed, MIB, ADVISE_READ_MOSTLY, 0)
    );
    ok!(
        hip.library,
        hipMemPrefetchAsync(managed, SIZE, 0, hip.stream)
    );
    hip.copy(device, managed, SIZE);
    ok!(hip.library, hipMemsetD8Async(managed, 7, SIZE, hip.stream));
    assert!(hip.to_vec(device, SIZE) == pattern(SIZE));
    assert!(read(managed, SIZE) == vec![7; SIZE]);

    let attribute = |which: u32, len: usize| {
        let mut value = 0_i32;
        ok!(
            hip.library,
            hipMemRangeGetAttribute(&raw mut value, 4, which, managed, len)
        );
        value
    };
    if has_svm() {
        assert_eq!(
            [MIB, SIZE].map(|len| attribute(RANGE_READ_MOSTLY, len)),
            [1, 0]
        );
        assert_eq!(attribute(RANGE_LAST_PREFETCH, SIZE), 0);
    }
    let before = sim().usage().svm_bytes;
    ok!(hip.library, hipFree(managed));
    assert_eq!(before - sim().usage().svm_bytes >= SIZE as u64, has_svm());
}

/// One stream waits for a value that another writes.
fn stream_values(hip: &Hip) {
    let (writer, word) = (Hip::open(), hip.host(8));
    let is_blocked = || {
        std::thread::sleep(Duration::from_millis(20));
        call!(hip.library, hipStreamQuery(hip.stream)) == NOT_READY
    };
    // At least, equal, and, nor: each with 6, under the mask 7.
    for (comparison, blocks, passes) in [(0, 13_u64, 7), (1, 7, 14), (2, 9, 2), (3, 1, 14)] {
        write(word, &blocks.to_le_bytes());
        ok!(
            hip.library,
            hipStreamWaitValue32(hip.stream, word, 6, comparison, 7)
        );
        assert!(is_blocked(), "comparison {comparison}");
        ok!(
            hip.library,
            hipStreamWriteValue32(writer.stream, word, passes, 0)
        );
        hip.finish();
    }
    ok!(
        hip.library,
        hipStreamWaitValue64(hip.stream, word, 1_u64 << 40, 0, u64::MAX)
    );
    assert!(is_blocked());
    ok!(
        hip.library,
        hipStreamWriteValue64(writer.stream, word, 1_u64 << 41, 0)
    );
    hip.finish();
    assert_eq!(read(word, 8), (1_u64 << 41).to_le_bytes());
}

fn peers(first: &Hip) {
    let (near, source, mut can) = (first.device(SIZE), pattern(SIZE), 0_i32);
    first.copy(near, source.as_ptr() as u64, SIZE);
    first.finish();
    ok!(first.library, hipDeviceCanAccessPeer(&raw mut can, 1, 0));
    assert_eq!(can, 1);
    ok!(first.library, hipSetDevice(1));
    ok!(first.library, hipDeviceEnablePeerAccess(0, 0));
    let second = Hip::open();
    let far = second.device(SIZE);
    second.copy(far, near, SIZE);
    assert!(second.to_vec(far, SIZE) == source);
}

/// Loads a kernel, and returns what launches it and waits.
fn saxpy(hip: &Hip, vector: u64) -> impl Fn() {
    let source = cr#"extern "C" __global__ void other() {}
        extern "C" __global__ void saxpy(float *y, int n) {
            __shared__ volatile float tile[32];
            volatile float own[64];
            own[threadIdx.x] = n;
            tile[threadIdx.x] = own[n];
            y[threadIdx.x] += tile[n];
        }"#;
    let code = hip::compile(source, &setting("KFD_SIM_TARGET", "gfx90a"));
    let (mut module, mut kernel, n) = (0_u64, 0_u64, 17_i32);
    ok!(
        hip.library,
        hipModuleLoadData(&raw mut module, code.as_ptr())
    );
    ok!(
        hip.library,
        hipModuleGetFunction(&raw mut kernel, module, c"saxpy".as_ptr())
    );
    move || {
        let arguments = [(&raw const vector).cast::<()>(), (&raw const n).cast()];
        ok!(
            hip.library,
            hipModuleLaunchKernel(
                kernel,
                5,
                3,
                2,
                8,
                4,
                1,
                256,
                hip.stream,
                arguments.as_ptr(),
                0
            )
        );
        hip.finish();
    }
}

#[test]
fn other_kernels_are_recorded() {
    const DISPATCH: u16 = 2;
    on(targets(one()), || {
        let hip = Hip::open();
        let vector = hip.device(128);
        let [dispatch] = sim().record(saxpy(&hip, vector)).try_into().unwrap();
        assert_eq!(dispatch.name, "saxpy");
        // The fences are HIP's choice, and scratch beyond the array's 256 bytes the compiler's.
        let expected = Launch {
            gpu: 0,
            header: dispatch.launch.header & !0xff | DISPATCH,
            dimensions: 3,
            grid: [40, 12, 2],
            workgroup: [8, 4, 1],
            private_segment_size: dispatch.launch.private_segment_size.max(256),
            group_segment_size: 128 + 256,
        };
        assert_eq!(dispatch.launch, expected);
        assert_eq!(dispatch.kernarg[..8], vector.to_le_bytes());
        assert_eq!(dispatch.kernarg[8..12], 17_i32.to_le_bytes());
    })
    .passes();
}

#[test]
fn a_kernel_that_nobody_records_stops_the_process() {
    on([one()], || saxpy(&Hip::open(), 0)()).stops(&["\"saxpy\" cannot run here"]);
}
