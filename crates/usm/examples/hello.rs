//! The README's example: a copy on the best device present.

use usm::{Device, DeviceBuffer, SharedBuffer};

fn main() -> usm::Result<()> {
    let device = Device::from_env()?; // USM_DEVICE, else the best one present
    let queue = device.queue()?;
    let x: DeviceBuffer<f32> = queue.alloc_from(&[1.0, 2.0, 3.0])?;
    let mut y: SharedBuffer<f32> = queue.alloc_zeroed(3)?;
    queue.copy(&x, &mut y)?; // returns at once
    assert_eq!(y.host()?, [1.0, 2.0, 3.0]); // waits for that copy
    println!("{:?} on {device}", y.host()?);
    Ok(())
}
