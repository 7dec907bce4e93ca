//! Launches reach the GPU as they were asked for, from HSA and from HIP alike.

use usm::{Device, DeviceBuffer, Error, Grid, Kernel, Queue};
use usm_kfd_sim_control::Dispatch;

use crate::machine::{on, one, targets};
use crate::{LONG, MIB, gpu, sim, stays_pending};

const SOURCE: &str = "
USM_KERNEL void mix(usm_u8 small, USM_GLOBAL usm_u32* x, usm_u32 n USM_DYNAMIC_LOCAL_PARAM(usm_u32, tile)) {
    USM_STATIC_LOCAL usm_u32 fixed[64];
    USM_DYNAMIC_LOCAL(usm_u32, tile);
    volatile usm_u32 stack[100];
    stack[n % 100] = small;
    fixed[usm_local_id(0)] = tile[n] = stack[small] + usm_global_size(0) * usm_global_size(2);
    usm_barrier();
    x[usm_global_id(1)] = fixed[n] + tile[small];
}
USM_KERNEL void speak() { printf(\"hello\"); }";

/// Where `mix` has its last argument, and its hidden ones.
const N: usize = 16;
const HIDDEN: usize = 24;

fn mix(device: &Device) -> (Queue, Kernel, DeviceBuffer<u32>) {
    let queue = device.queue().expect("a queue");
    let kernel = device.compile(SOURCE).and_then(|it| it.kernel("mix"));
    let x = queue.alloc(MIB).expect("the GPU is empty");
    (queue, kernel.expect("the source compiles"), x)
}

fn launch(queue: &Queue, kernel: &Kernel, x: &mut DeviceBuffer<u32>, n: u32) {
    let grid = Grid::new([5, 6, 7], [8, 4, 2]).with_local_bytes(1000);
    // SAFETY: the simulator runs no kernel.
    unsafe { queue.launch(kernel, grid, (9_u8, x, n)) }.expect("the launch is valid");
}

fn number(dispatch: &Dispatch, at: usize, size: usize) -> u64 {
    let bytes = dispatch.kernarg[at..at + size].iter().rev();
    bytes.fold(0, |value, &byte| value << 8 | u64::from(byte))
}

#[test]
fn a_launch_has_its_grid_and_arguments_on_every_target() {
    on(targets(one()), || {
        let [hsa, hip] = ["hsa", "hip"].map(|backend| {
            let (queue, kernel, mut x) = mix(&Device::select(backend).unwrap());
            let mut seen = sim().record(|| {
                launch(&queue, &kernel, &mut x, 77);
                queue.finish().unwrap();
            });
            assert_eq!(seen.len(), 1, "{backend}");
            let (dispatch, info) = (seen.remove(0), kernel.info());
            let packet = dispatch.launch;
            assert_eq!((&*dispatch.name, packet.dimensions), ("mix", 3));
            assert_eq!((packet.grid, packet.workgroup), ([40, 24, 14], [8, 4, 2]));
            assert_eq!((info.local_bytes, packet.group_segment_size), (256, 1256));
            assert!(info.scratch_bytes >= 400, "{backend}: {info:?}");
            assert_eq!(packet.private_segment_size as usize, info.scratch_bytes);
            let explicit = [(0, 1), (8, 8), (N, 4)].map(|(at, size)| number(&dispatch, at, size));
            assert_eq!(explicit, [9, x.as_ptr() as u64, 77], "{backend}");
            dispatch
        });
        // Group counts, group sizes, the number of axes, and the dynamic local memory.
        let fields = [
            (0, 4),
            (4, 4),
            (8, 4),
            (12, 2),
            (14, 2),
            (16, 2),
            (64, 2),
            (120, 4),
        ];
        let hidden = |it| fields.map(|(at, size)| number(it, HIDDEN + at, size));
        assert_eq!(hidden(&hsa), [5, 6, 7, 8, 4, 2, 3, 1000]);
        assert_eq!(hidden(&hsa), hidden(&hip));
        // A dispatch, with the barrier bit and system-wide fences on both sides.
        assert_eq!(hsa.launch.header, 2 | 1 << 8 | 2 << 9 | 2 << 11);
    })
    .passes();
}

#[test]
fn arguments_stay_until_their_kernel_has_run() {
    // More than the ring has packets, and far more than it has blocks of arguments.
    const LAUNCHES: u32 = 5000;
    on([one()], || {
        let (queue, kernel, mut x) = mix(&gpu(0));
        let seen = sim().record(|| {
            let held = sim().hold();
            (0..LAUNCHES).for_each(|n| launch(&queue, &kernel, &mut x, n));
            assert!(stays_pending(&queue.mark()));
            drop(held);
            queue.finish().unwrap();
        });
        assert!(
            seen.iter()
                .map(|it| number(it, N, 4))
                .eq(0..LAUNCHES.into())
        );
    })
    .passes();
}

#[test]
fn launches_take_their_turn_among_copies_loans_and_other_queues() {
    on([one()], || {
        let (queue, kernel, mut x) = mix(&gpu(0));
        let other = gpu(0).queue().unwrap();
        let mut y: DeviceBuffer<u32> = queue.alloc(MIB).unwrap();
        let seen = sim().record(|| {
            let stall = other.stall(LONG).unwrap();
            launch(&other, &kernel, &mut x, 1);
            queue.fill(&mut y, 5).unwrap();
            launch(&queue, &kernel, &mut y, 0);
            queue.finish().unwrap();
            launch(&queue, &kernel, &mut x, 2);
            queue.copy(&y, &mut x).unwrap();
            // SAFETY: the closure adds no packet of its own.
            unsafe { queue.external(&[], |_| launch(&queue, &kernel, &mut x, 3)) }.unwrap();
            launch(&other, &kernel, &mut x, 4);
            assert!(stays_pending(&queue.mark()));
            drop(stall);
            assert!(other.to_vec(&x).unwrap() == vec![5; MIB]);
        });
        assert!(seen.iter().map(|it| number(it, N, 4)).eq(0..5));
    })
    .passes();
}

#[test]
fn dropped_code_stays_for_its_launch_and_then_goes() {
    on([one().with("HSA_DISABLE_FRAGMENT_ALLOCATOR", 1)], || {
        let device = gpu(0);
        let binary = device.compile(SOURCE).unwrap().binary().unwrap();
        // SAFETY: the compiler made it.
        let load = || unsafe { device.load(&binary) }.unwrap();
        let round = || {
            let queue = device.queue().unwrap();
            let (kernel, mut x) = (load().kernel("mix").unwrap(), queue.alloc(1).unwrap());
            let seen = sim().record(|| {
                let stall = queue.stall(LONG).unwrap();
                launch(&queue, &kernel, &mut x, 0);
                drop(kernel);
                // This unloads what is idle. The simulator stops at code that has gone.
                drop(load());
                drop(stall);
                queue.finish().unwrap();
            });
            assert_eq!(seen.len(), 1);
            drop((queue, x));
            device.trim().unwrap();
            sim().usage()
        };
        assert_eq!(round(), [round(), round()][1]);
    })
    .passes();
}

#[test]
fn what_hsa_cannot_run_is_refused() {
    on([one()], || {
        let module = gpu(0).compile(SOURCE).unwrap();
        let speak = module.kernel("speak");
        assert!(
            matches!(&speak, Err(Error::Unsupported(why)) if why.contains("printf")),
            "{speak:?}"
        );
        let mut binary = module.binary().unwrap();
        // SAFETY: this backend reads a code object's tables before the runtime sees it.
        let load = |bytes: &[u8]| unsafe { gpu(0).load(bytes) }.unwrap_err().to_string();
        for len in (1..binary.len()).step_by(97) {
            assert!(load(&binary[..len]).contains("not a whole AMD code object"));
        }
        // The ELF header's flags now name gfx1100.
        binary[48..50].copy_from_slice(&[0x41, 0]);
        assert!(load(&binary).contains("built for this GPU"));
    })
    .passes();
}
