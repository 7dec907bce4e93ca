//! The simulator keeps out of the way of the process around it.

use std::process::Command;

use crate::hip::Hip;
use crate::hsa::{self, Hsa};
use crate::machine::{old, on, one};
use crate::queues::BARRIER_AND;
use crate::{MIB, call, load, ok, pattern, read, sim, write};

pub(crate) fn resources() -> libc::rusage {
    // SAFETY: `rusage` is plain integers, and a place to write.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    }
}

/// Runs `child` in a forked process, which must end with status 0.
fn fork(child: impl FnOnce()) {
    // SAFETY: the child runs only the closure, which is what is being tested.
    unsafe {
        let (process, mut status) = (libc::fork(), -1);
        if process == 0 {
            libc::alarm(60);
            let panicked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_err();
            libc::_exit(panicked.into());
        }
        libc::waitpid(process, &mut status, 0);
        assert_eq!(status, 0);
    }
}

fn round_trip(hsa: &Hsa) {
    let [from, device, to] = [hsa.cpu, hsa.gpus[0], hsa.cpu].map(|at| (hsa.granted(at, MIB), at));
    write(from.0, &pattern(MIB));
    hsa.copy(device, from, MIB);
    hsa.copy(to, device, MIB);
    assert!(read(to.0, MIB) == pattern(MIB));
}

/// The descriptors of this process that are the simulator's.
fn descriptors() -> Vec<i32> {
    let target = |fd: &i32| std::fs::read_link(format!("/proc/self/fd/{fd}"));
    let is_ours =
        |fd: &i32| target(fd).is_ok_and(|to| to.to_string_lossy().contains("memfd:kfd-sim"));
    (0..256).filter(is_ours).collect()
}

#[test]
fn nothing_happens_until_the_driver_is_opened() {
    // A setting that was read would stop the process.
    on([one().with("KFD_SIM_GPUS", "many")], || {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let name = |thread: std::fs::DirEntry| std::fs::read(thread.path().join("comm")).unwrap();
        load(hsa::LIBRARY);
        assert_eq!(sim().usage(), Default::default());
        assert!(threads().map(name).all(|name| name != b"kfd-sim\n"));
        assert_eq!(descriptors(), []);

        let script = r#"umask 022; file=$(mktemp -u); echo hello > "$file"; stat -c %a "$file"
            sed s/h/j/ "$file"; rm "$file"; ls -d /proc/self; "$0" --version | cut -c -5"#;
        let output = Command::new("bash")
            .args(["-c", script, env!("CARGO")])
            .output()
            .unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        assert_eq!(output.stdout, b"644\njello\n/proc/self\ncargo\n");
    })
    .passes();
}

#[test]
fn libdrm_is_reached_until_the_driver_is_opened() {
    on([one()], || {
        let process = libloading::Library::from(libloading::os::unix::Library::this());
        // The real library finds no such node. The simulator has every node.
        let open = || call!(process, drmOpenRender(9999)).cast_signed();
        assert!(open() < 0);
        Hsa::open();
        assert!(open() >= 0);
    })
    .passes();
}

#[test]
fn a_forked_child_is_refused_and_its_parent_goes_on() {
    const GET_VERSION: libc::c_ulong = 0x8008_4b01;
    on([one(), old()], || {
        let hsa = Hsa::open();
        round_trip(&hsa);
        let (fd, mut version) = (descriptors()[1], [0_u32; 2]);
        // SAFETY: the request writes two integers.
        let mut get_version = || unsafe { libc::ioctl(fd, GET_VERSION, &raw mut version) };
        fork(|| {
            assert_eq!(get_version(), -1);
            assert_eq!(
                std::io::Error::last_os_error().raw_os_error(),
                Some(libc::EBADF)
            );
            assert!(hsa.try_alloc(hsa.gpus[0], 4 * MIB).is_err());
        });
        assert_eq!(get_version(), 0);
        round_trip(&hsa);
    })
    .passes();
}

#[test]
fn the_runtime_starts_again_here_and_in_a_child() {
    on([one(), old()], || {
        for _ in 0..2 {
            let hsa = Hsa::open();
            round_trip(&hsa);
            ok!(hsa.library, hsa_shut_down());
            assert_eq!(sim().usage().queues, 0);
        }
        fork(|| round_trip(&Hsa::open()));
    })
    .passes();
}

#[test]
fn a_process_exits_with_work_blocked() {
    on([one(), old()], || {
        let hsa = Hsa::open();
        let gate = hsa.signal(1);
        let [to, from] = [hsa.gpus[0], hsa.cpu].map(|at| (hsa.granted(at, MIB), at));
        hsa.start_copy(to, from, MIB, &[gate]);
        assert!(hsa.stays_pending(hsa.queue().submit(&[BARRIER_AND, gate])));
    })
    .passes();
}

#[test]
fn a_process_exits_with_work_running() {
    on([one()], || {
        let (hip, size) = (Hip::open(), 64 * MIB);
        let (host, device) = (hip.host(size), hip.device(size));
        ok!(hip.library, hipMemsetD8Async(device, 1, size, hip.stream));
        hip.copy(host, device, size);
    })
    .passes();
}
