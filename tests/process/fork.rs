//! After `fork`, the child gets a clear error and cannot harm the parent.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use usm::{Device, DeviceBuffer, Error, HostBuffer, Kind, Options, Result, SharedBuffer};

crate::tests! {
    every_call_in_the_child_is_refused: crate::once,
    the_parent_keeps_its_buffers_and_work: |child| match usm_tests::no_bytes() {
        Some(reason) => Ok(libtest_mimic::Completion::ignored_with(reason)),
        None => crate::once(child),
    },
    kernels_are_refused_and_dropped_in_the_child: crate::once,
    a_child_needs_no_lock_that_a_thread_held: crate::once,
    a_child_of_a_process_that_has_not_used_usm_can: crate::once,
}

/// Runs `body` in a forked child, which has a copy of `state` to consume. The parent keeps its own.
pub(crate) fn in_child<T>(state: T, body: impl FnOnce(T)) -> T {
    // SAFETY: the child runs only `body`, and ends without the parent's exit handlers. The C
    // library keeps its allocator usable across a fork.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            crate::limit_time();
            let failed = catch_unwind(AssertUnwindSafe(|| body(state))).is_err();
            libc::_exit(failed.into());
        }
        let mut status = 0;
        assert!(child > 0 && libc::waitpid(child, &mut status, 0) == child);
        assert_eq!(status, 0, "the forked child's status");
    }
    state
}

#[track_caller]
fn is_refused<T>(result: Result<T, impl Into<Error>>) {
    assert_eq!(result.err().map(Into::into), Some(Error::Forked));
}

fn kernels_are_refused_and_dropped_in_the_child() -> Result<()> {
    let device = Device::from_env()?;
    let kernel = match device.compile("USM_KERNEL void idle() {}") {
        Err(Error::Unsupported(_) | Error::Unavailable(_)) => {
            Device::select("native")?.native_kernel("idle", |_| ())?
        }
        module => module?.kernel("idle")?,
    };
    let (queue, grid) = (kernel.device().queue()?, usm::Grid::new(1, 1));
    let state = in_child(kernel, |kernel| {
        is_refused(device.compile(""));
        is_refused(kernel.prefer(usm::CachePreference::Cache));
        // SAFETY: neither call gets as far as the driver.
        unsafe {
            is_refused(device.load(b"code"));
            is_refused(queue.launch(&kernel, grid, ()));
        }
    });
    drop((state, queue));
    device.trim()
}

fn every_call_in_the_child_is_refused() -> Result<()> {
    let device = Device::from_env()?;
    let queue = device.queue()?;
    let host: HostBuffer<u8> = queue.alloc_zeroed(100)?;
    let shared: SharedBuffer<u8> = queue.alloc_zeroed(100)?;
    // The fast path would serve a block of this size.
    drop(queue.alloc::<u8, usm::kind::Device>(100)?);
    let mark = queue.mark();
    queue.finish()?;
    let buffers = in_child((host, shared), |(mut host, mut shared)| {
        is_refused(Device::from_env());
        is_refused(usm::devices());
        is_refused(device.queue());
        is_refused(device.context());
        is_refused(device.trim());
        is_refused(device.set_limit(Kind::Host, 0));
        for len in [0, 100, 4 << 20] {
            is_refused(queue.alloc::<u8, usm::kind::Device>(len));
            is_refused(queue.alloc_any::<u8>(Kind::Host, len, Options::new().dedicated()));
        }
        is_refused(queue.copy(&host, &mut shared));
        is_refused(queue.fill(&mut shared, 1));
        is_refused(queue.upload(&[1; 100], &mut host));
        is_refused(queue.to_vec(&host));
        is_refused(queue.prefetch(&shared, usm::Location::Host));
        is_refused(queue.stall(Duration::ZERO));
        // SAFETY: the closure does nothing.
        is_refused(unsafe { queue.external(&[], |_| ()) });
        is_refused(queue.finish());
        is_refused(host.host());
        is_refused(shared.host_mut());
        for mark in [mark, queue.mark(), host.ready()] {
            is_refused(mark.wait());
        }
        assert_eq!(usm::pointer_info(host.as_ptr()), None);
        assert_eq!(device.info().free_bytes, None);
        assert_eq!(device.stats(Kind::Host), usm::Stats::default());
        is_refused(host.split_at(1));
        assert!(Error::Forked.to_string().contains("after fork"));
    });
    drop((buffers, queue));
    device.trim()
}

fn the_parent_keeps_its_buffers_and_work() -> Result<()> {
    let queue = Device::from_env()?.queue()?;
    let mut buffers = Vec::new();
    for (kind, len) in Kind::ALL
        .into_iter()
        .flat_map(|it| [(it, 100), (it, 4 << 20)])
    {
        let mut buffer = queue.alloc_any::<u8>(kind, len, Options::new())?;
        queue.fill(&mut buffer, 1)?;
        buffers.push(buffer);
    }
    queue.finish()?;
    let stall = queue.stall(Duration::from_secs(30))?;
    for buffer in &mut buffers {
        queue.fill(buffer.span_mut(..1)?, 2)?;
    }
    let (queue, buffers, stall) = in_child((queue, buffers, stall), |(queue, buffers, stall)| {
        drop(stall);
        for mut buffer in buffers {
            is_refused(queue.fill(&mut buffer, 3));
        }
        is_refused(queue.device().trim());
    });
    assert!(stall.is_holding() && !queue.mark().is_done());
    drop(stall);
    for buffer in &buffers {
        let mut expected = vec![1; buffer.len()];
        expected[0] = 2;
        assert!(queue.to_vec(buffer)? == expected, "{buffer:?} changed");
    }
    Ok(())
}

fn a_child_needs_no_lock_that_a_thread_held() -> Result<()> {
    let queue = Device::from_env()?.queue()?;
    let mut buffer: DeviceBuffer<u8> = queue.alloc(100)?;
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let busy = scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                let _: DeviceBuffer<u8> = queue.device().queue()?.alloc(100)?;
                queue.device().stats(Kind::Device);
            }
            Ok(())
        });
        let forks = catch_unwind(AssertUnwindSafe(|| {
            for _ in 0..10 {
                let own = queue.device().queue().expect("a queue");
                (buffer, _) = in_child((buffer, own), |(buffer, own)| {
                    assert_eq!(usm::pointer_info(buffer.as_ptr()), None);
                    is_refused(own.alloc::<u8, usm::kind::Device>(100));
                });
            }
        }));
        is_over.store(true, Ordering::Relaxed);
        assert!(forks.is_ok());
        busy.join().expect("a panic")
    })
}

fn a_child_of_a_process_that_has_not_used_usm_can() -> Result<()> {
    let round_trip = || {
        let queue = Device::select("native")?.queue()?;
        queue.to_vec(&queue.alloc_from::<u8, usm::kind::Device>(&[7])?)
    };
    in_child((), |()| assert_eq!(round_trip(), Ok(vec![7])));
    assert_eq!(round_trip()?, [7]);
    Ok(())
}
