//! Code is unloaded when it should be, and a closure cannot misread its arguments.

use std::sync::Arc;
use std::time::Duration;

use usm::{Device, DeviceBuffer, Error, Grid, Kind, Result};

crate::tests! {
    dropped_code_goes_at_the_next_load_or_trim: crate::once,
    a_closure_that_misreads_its_arguments_fails_its_queue: crate::once,
    a_failed_queue_leaves_the_pool_to_the_others: crate::once,
}

fn dropped_code_goes_at_the_next_load_or_trim() -> Result<()> {
    let device = Device::select("native")?;
    let (queue, token) = (device.queue()?, Arc::new(()));
    let load = || {
        let token = token.clone();
        device.native_kernel("holder", move |_| _ = Arc::strong_count(&token))
    };
    let loaded = || Arc::strong_count(&token) - 1;
    let stall = queue.stall(Duration::from_secs(60))?;
    // SAFETY: the kernel touches no buffer.
    unsafe { queue.launch(&load()?, Grid::new(1, 1), ()) }?;
    drop(load()?);
    assert_eq!(loaded(), 2, "a drop unloads nothing");
    let kept = load()?;
    assert_eq!(loaded(), 2, "a load unloads only what is idle");
    drop(stall);
    device.trim()?;
    assert_eq!(loaded(), 1, "a trim waits for launches");
    drop(kept);
    device.trim()?;
    assert_eq!(loaded(), 0);
    Ok(())
}

fn a_closure_that_misreads_its_arguments_fails_its_queue() -> Result<()> {
    let device = Device::select("native")?;
    assert!(matches!(device.compile(""), Err(Error::Unsupported(_))));
    let kernel = device.native_kernel("reader", |call| {
        _ = (call.slice::<u16>(0), call.value::<u32>(1));
    })?;
    let bytes: DeviceBuffer<u8> = device.queue()?.alloc(8)?;
    let run = |range, value: &dyn usm::Argument| {
        let (queue, span) = (device.queue()?, bytes.span(range)?);
        let arguments: &[&dyn usm::Argument] = &[&span, value];
        // SAFETY: the kernel touches no buffer.
        unsafe { queue.launch(&kernel, Grid::new(1, 1), arguments) }?;
        queue.finish()
    };
    run(2..6, &1_u32)?;
    run(1..1, &1_u32)?;
    assert!(run(1..3, &1_u32).is_err() && run(0..3, &1_u32).is_err());
    assert!(run(0..2, &1_u64).is_err() && run(0..2, &&bytes).is_err());
    Ok(())
}

fn a_failed_queue_leaves_the_pool_to_the_others() -> Result<()> {
    const LEN: usize = 2 << 20;
    let device = Device::select("native")?;
    device.set_limit(Kind::Device, 3 * LEN as u64)?;
    let (failing, healthy) = (device.queue()?, device.queue()?);
    let kernel = device.native_kernel("trap", |_| std::panic::resume_unwind(Box::new(())))?;
    let alloc = |len| healthy.alloc::<u8, usm::kind::Device>(len);
    let (alone, shared, spare) = (alloc(LEN)?, alloc(LEN)?, alloc(LEN)?);
    let stall = healthy.stall(Duration::from_millis(50))?;
    // SAFETY: nothing touches a buffer.
    unsafe {
        healthy.external(&[usm::Access::read(&shared)], |_| ())?;
        failing.launch(&kernel, Grid::new(1, 1), (&alone, &shared))?;
    }
    assert!(failing.finish().is_err());
    drop((alone, shared));
    assert!(alloc(LEN).is_err(), "memory of failed work was reused");
    drop((stall, spare));
    // The second needs the page back from the driver, as a trim that meets the failure gives it.
    for options in [usm::Options::new(), usm::Options::new().dedicated()] {
        let mut buffer: DeviceBuffer<u8> = healthy.alloc_with(LEN, options)?;
        healthy.fill(&mut buffer, 7)?;
        assert!(healthy.to_vec(&buffer)? == vec![7; LEN]);
    }
    Ok(())
}
