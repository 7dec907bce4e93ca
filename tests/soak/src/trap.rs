//! A kernel that traps.

use std::time::Duration;

use anyhow::{Result, ensure};
use usm::{Device, DeviceBuffer, DeviceType, Error, Grid, HostBuffer, Kernel};

const SOURCE: &str = r#"
USM_KERNEL void trap(USM_GLOBAL usm_u32* out) {
#if defined(USM_CUDA)
    __trap();
#elif defined(USM_NVIDIA)
    USM_PTX("trap;");
#else
    __builtin_trap();
#endif
}"#;

/// Why no kernel can trap on the device, if none can.
pub(crate) fn obstacle(device: &Device) -> Option<String> {
    let is_cpu = device.backend() != "native" && device.info().device_type != DeviceType::Gpu;
    let signal = is_cpu.then(|| format!("a trap on {device} would be a signal to this process"));
    std::env::var("USM_TEST_NO_KERNELS").ok().or(signal)
}

fn kernel(device: &Device) -> usm::Result<Kernel> {
    match device.backend() {
        // Unlike `panic!`, this prints nothing.
        "native" => device.native_kernel("trap", |_| std::panic::resume_unwind(Box::new(()))),
        _ => device.compile(SOURCE)?.kernel("trap"),
    }
}

/// Every way of waiting for the kernel, or for work that depends on it, must give the driver's
/// error, and the process must still drop what it has and end.
pub(crate) fn run(device: &Device) -> Result<String> {
    let (kernel, queue, other) = (kernel(device)?, device.queue()?, device.queue()?);
    let mut out: DeviceBuffer<u32> = queue.alloc_zeroed(64)?;
    let mut seen: HostBuffer<u32> = other.alloc_zeroed(64)?;
    other.copy(&out, &mut seen)?;
    ensure!(
        seen.host()? == [0; 64],
        "the device does not work before the trap"
    );

    // All is enqueued before the kernel runs, unless the driver waits the stall out to load it.
    let stall = queue.stall(Duration::from_millis(200))?;
    // SAFETY: the kernel touches no memory.
    unsafe { queue.launch(&kernel, Grid::new(1, 1), (&mut out,)) }?;
    let (mark, copied) = (queue.mark(), other.copy(&out, &mut seen));
    drop(stall);

    let waits = [
        ("finish", queue.finish()),
        ("a mark", mark.wait()),
        ("ready", out.ready().wait()),
        ("a download", other.to_vec(&out).map(drop)),
        (
            "reading a copy",
            copied.and_then(|()| seen.host().map(drop)),
        ),
    ];
    for (name, waited) in &waits {
        ensure!(
            matches!(waited, Err(Error::Driver(_))),
            "{name} gave {waited:?}"
        );
    }
    ensure!(mark.is_done(), "a mark that has failed is not done");
    drop((out, seen, kernel, queue, other));
    ensure!(
        device.trim().is_err(),
        "a trim released memory whose work never ended"
    );
    let [(_, finished), ..] = waits;
    Ok(finished.err().map(|it| it.to_string()).unwrap_or_default())
}
