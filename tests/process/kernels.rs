//! Code is unloaded when it should be, and a closure cannot misread its arguments.

use std::sync::Arc;
use std::time::Duration;

use usm::{Device, DeviceBuffer, Error, Grid, Result};

crate::tests! {
    dropped_code_goes_at_the_next_load_or_trim: crate::once,
    a_closure_that_misreads_its_arguments_fails_its_queue: crate::once,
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
