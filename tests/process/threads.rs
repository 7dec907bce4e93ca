//! The copy threads, and the one that releases registered memory.

use usm::{Device, DeviceBuffer, Error, Queue, Result};

crate::tests! {
    start_on_first_need_and_within_the_cores: crate::once,
    can_be_turned_off: |mut child| {
        child.env("USM_COPY_THREADS", "0");
        crate::once(child)
    },
    a_bad_count_is_an_error: |mut child| {
        child.env("USM_COPY_THREADS", "many");
        crate::once(child)
    },
    let_the_process_fork_and_exit: crate::once,
}

const LEN: usize = 8 << 20;

fn round_trip(queue: &Queue, len: usize) -> Result<()> {
    let buffer: DeviceBuffer<u8> = queue.alloc_from(&vec![7; len])?;
    assert!(queue.to_vec(&buffer)? == vec![7; len]);
    Ok(())
}

/// Checks how many copy threads there are after a transfer of `len` bytes.
#[track_caller]
fn leaves(queue: &Queue, len: usize, expected: usize) -> Result<()> {
    let count = || {
        let tasks = std::fs::read_dir("/proc/self/task").expect("no /proc");
        let names = tasks
            .flatten()
            .flat_map(|it| std::fs::read(it.path().join("comm")));
        names.filter(|name| name == b"usm-copy\n").count()
    };
    round_trip(queue, len)?;
    // A thread names itself once it runs, and the child's timer ends a wait for one that never does.
    loop {
        std::thread::sleep(std::time::Duration::from_millis(50));
        if count() >= expected {
            assert_eq!(count(), expected);
            return Ok(());
        }
    }
}

fn start_on_first_need_and_within_the_cores() -> Result<()> {
    let queue = Device::select("native")?.queue()?;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    usm::set_copy_threads(usize::MAX);
    assert_eq!(usm::copy_threads(), (cores - 1).min(64));
    leaves(&queue, 64 << 10, 0)?;
    usm::set_copy_threads(1);
    leaves(&queue, LEN, usize::from(cores > 1))
}

fn can_be_turned_off() -> Result<()> {
    leaves(&Device::select("native")?.queue()?, LEN, 0)
}

fn a_bad_count_is_an_error() -> Result<()> {
    let error = Device::select("native").expect_err("a device");
    assert!(error.to_string().contains("USM_COPY_THREADS"), "{error}");
    Ok(())
}

fn let_the_process_fork_and_exit() -> Result<()> {
    let mut device = Device::from_env()?;
    if device.register(vec![0_u8]).is_err() {
        device = Device::select("native")?;
    }
    let queue = device.queue()?;
    round_trip(&queue, LEN)?;
    let mut registered = crate::fork::in_child(device.register(vec![1_u8; LEN])?, |mut buffer| {
        assert_eq!(queue.upload(&vec![2; LEN], &mut buffer), Err(Error::Forked));
        assert!(
            device
                .register(vec![0_u8])
                .is_err_and(|it| it.buffer == [0])
        );
    });
    assert!(queue.to_vec(&registered)? == vec![1; LEN]);
    round_trip(&queue, LEN)?;
    // Its release races the exit.
    queue.fill(&mut registered, 3)
}
