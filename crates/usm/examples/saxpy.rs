//! `y += a * x` from one source, on the device that `USM_DEVICE` selects or the best one present.

use usm::{Device, DeviceBuffer, Grid, Kernel};

const SOURCE: &str = "
USM_KERNEL void saxpy(float a, USM_GLOBAL const float* x, USM_GLOBAL float* y, usm_u32 n) {
    size_t i = usm_global_id(0);
    if (i < n) y[i] += a * x[i];
}";

fn saxpy(device: &Device) -> usm::Result<Kernel> {
    if device.backend() != "native" {
        return device.compile(SOURCE)?.kernel("saxpy");
    }
    device.native_kernel("saxpy", |call| {
        let a: f32 = call.value(0);
        // SAFETY: the launch passes one buffer for reading and another for writing.
        let (x, y) = unsafe { (&*call.slice::<f32>(1), &mut *call.slice::<f32>(2)) };
        y.iter_mut().zip(x).for_each(|(y, x)| *y += a * x);
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    const N: usize = 1_000_000;
    let device = Device::from_env()?;
    let (queue, saxpy) = (device.queue()?, saxpy(&device)?);

    let values: Vec<f32> = (0..N).map(|i| i as f32).collect();
    let x: DeviceBuffer<f32> = queue.alloc_from(&values)?;
    let mut y: DeviceBuffer<f32> = queue.alloc_from(&values)?;
    let grid = Grid::covering(N, 256);
    // SAFETY: these are the kernel's parameters, and both buffers have `N` values.
    unsafe { queue.launch(&saxpy, grid, (2.0_f32, &x, &mut y, N as u32)) }?;

    let y = queue.to_vec(&y)?;
    assert!(y.iter().zip(&values).all(|(y, x)| *y == 3.0 * x));
    println!("{device}: y[{}] = {}", N - 1, y[N - 1]);
    Ok(())
}
