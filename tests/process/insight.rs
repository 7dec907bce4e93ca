//! What the environment turns on: limits, slabs, the trace and debugging.

use std::process::Command;

use libtest_mimic::{Completion, Failed};
use usm::{Access, Device, DeviceBuffer, Error, HostBuffer, Kind, Options, Result};

use crate::{once, succeeds};

crate::tests! {
    limits_come_from_the_environment: |child| with(child, &[("USM_DEVICE_LIMIT", " 8 MiB"), ("USM_HOST_LIMIT", "50%")]),
    a_bad_setting_is_named: |child| with(child, &[("USM_SHARED_LIMIT", "lots")]),
    an_unwritable_trace_is_named: |child| with(child, &[("USM_TRACE", "/dev/null/trace.csv")]),
    slabs_can_be_chosen: |child| with(child, &[("USM_POOL", "slabs")]),
    a_trace_has_every_buffer: read_trace,
    debugging_poisons_and_bypasses_the_pool: |child| debugged(child, ""),
    debugging_catches_a_write_outside_a_buffer: |child| debugged(child, "byte 100 of the host buffer \"rows\""),
    debugging_reports_leaks: |child| debugged(child, "1000 B         1  device  \"lost\\n\""),
}

const MIB: usize = 1 << 20;

fn with(mut child: Command, variables: &[(&str, &str)]) -> Result<Completion, Failed> {
    child.envs(variables.iter().copied());
    once(child)
}

/// Passes if the child says `expected`, or says nothing of ours if that is empty.
fn debugged(mut child: Command, expected: &str) -> Result<Completion, Failed> {
    if let Some(why) = usm_tests::no_bytes() {
        return Ok(Completion::ignored_with(why));
    }
    let output = succeeds(child.env("USM_DEBUG", "1"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    let is_right = said.contains(expected) && said.contains("usm: ") != expected.is_empty();
    is_right
        .then_some(Completion::Completed)
        .ok_or(format!("the child said {said:?}").into())
}

fn limits_come_from_the_environment() -> Result<()> {
    let device = Device::from_env()?;
    let limits = Kind::ALL.map(|kind| device.stats(kind).limit_bytes);
    assert_eq!(
        limits,
        [Some(device.info().memory_bytes / 2), Some(8 << 20), None]
    );
    let refused: Result<DeviceBuffer<u8>> = device.queue()?.alloc(9 * MIB);
    assert!(matches!(refused, Err(Error::OutOfMemory(_))));
    device.trim()
}

fn names(variable: &str) -> Result<()> {
    let error = Device::from_env().expect_err("the setting was accepted");
    assert!(error.to_string().contains(variable), "{error}");
    Ok(())
}

fn a_bad_setting_is_named() -> Result<()> {
    names("USM_SHARED_LIMIT is \"lots\"")
}

fn an_unwritable_trace_is_named() -> Result<()> {
    names("USM_TRACE: cannot write")
}

fn slabs_can_be_chosen() -> Result<()> {
    let device = Device::from_env()?;
    let buffer: DeviceBuffer<u8> = device.queue()?.alloc(40 * MIB)?;
    assert_eq!(device.stats(Kind::Device).driver_calls, 1);
    drop(buffer);
    device.trim()
}

fn a_trace_has_every_buffer() -> Result<()> {
    let device = Device::from_env()?;
    let (a, b) = (device.queue()?, device.queue()?);
    // Enough for the fast path to have taken over.
    for _ in 0..1000 {
        let _: DeviceBuffer<u8> = a.alloc(7)?;
    }
    let whole: DeviceBuffer<u8> = b.alloc(100)?;
    let halves = whole.split_at(10)?;
    std::thread::spawn(|| drop(halves))
        .join()
        .expect("no panic");
    device.set_limit(Kind::Device, 0)?;
    assert!(a.alloc::<u8, usm::kind::Device>(5).is_err());
    drop((a, b));
    device.trim()
}

fn read_trace(mut child: Command) -> Result<Completion, Failed> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("trace.csv");
    std::fs::write(&path, "stale\n".repeat(50_000))?;
    succeeds(child.env("USM_TRACE", &path))?;
    let text = std::fs::read_to_string(&path)?;
    let rows: Vec<Vec<&str>> = text.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(
        rows[0],
        ["Thread", "Time", "Action", "Pointer", "Size", "Stream"]
    );
    assert_eq!(rows.len(), 2004);
    for pair in rows[1..2003].chunks(2) {
        assert_eq!((pair[0][2], pair[1][2]), ("allocate", "free"));
        assert_eq!(pair[0][3..], pair[1][3..]);
    }
    assert_eq!((rows[1][4], rows[2001][4]), ("7", "100"));
    assert_ne!(rows[1][5], rows[2001][5], "two queues are two streams");
    assert_ne!(rows[2001][0], rows[2002][0], "another thread freed it");
    assert_eq!(rows[2003][2..5], ["allocate failure", "0x0", "5"]);

    // A log that another process is writing is left alone.
    let held = std::fs::File::open(&path)?;
    held.lock()?;
    succeeds(&mut child)?;
    assert_eq!(std::fs::read_to_string(&path)?, text);
    assert_eq!(folder.path().read_dir()?.count(), 2);
    Ok(Completion::Completed)
}

fn debugging_poisons_and_bypasses_the_pool() -> Result<()> {
    let device = Device::from_env()?;
    let queue = device.queue()?;
    for kind in Kind::ALL {
        for (len, alignment) in [(1, 1), (1001, 4096), (3 * MIB, 1)] {
            let mut buffer =
                queue.alloc_any::<u8>(kind, len, Options::new().alignment(alignment))?;
            assert_eq!(queue.to_vec(&buffer)?, vec![0xCD; len]);
            let (start, info) = (buffer.as_ptr().addr(), usm::pointer_info(buffer.as_ptr()));
            assert_eq!(
                (start % alignment, info.map(|info| info.range)),
                (0, Some(start..start + len))
            );
            queue.fill(&mut buffer, 1)?;
            drop(buffer.split_at(1)?);
            assert_eq!(device.stats(kind).reserved_bytes, 0);
        }
    }
    drop(queue);
    device.trim()
}

fn debugging_catches_a_write_outside_a_buffer() -> Result<()> {
    let queue = Device::select("native")?.queue()?;
    for offset in [100, -1] {
        let mut buffer: HostBuffer<u8> = queue.alloc_with(100, Options::new().label("rows"))?;
        let write = |lent: usm::External<'_>| {
            // SAFETY: a debugged buffer has guards on both sides, and no work is in flight.
            unsafe { lent.ptr::<u8>(0).offset(offset).write(0) }
        };
        // SAFETY: nothing is enqueued.
        unsafe { queue.external(&[Access::write(&mut buffer)], write) }?;
        assert!(std::thread::spawn(|| drop(buffer)).join().is_err());
    }
    Ok(())
}

fn debugging_reports_leaks() -> Result<()> {
    let queue = Device::select("native")?.queue()?;
    let lost: DeviceBuffer<u8> = queue.alloc_with(1000, Options::new().label("lost\n"))?;
    std::mem::forget(lost);
    Ok(())
}
