//! Spreads a hot spot on an OpenCL device. CI checks that this brings in no other vendor's crate.

use usm::{Device, kind};
use usm_stencil::Plate;

fn main() -> usm::Result<()> {
    let device = Device::select("opencl")?;
    let cells = [0.0, 0.0, 0.0, 0.0, 5.0, 0.0, 0.0, 0.0, 0.0];
    let mut plate = Plate::<kind::Device>::new(&device, &cells, 3, 1)?;
    plate.step()?;
    let cells = plate.to_vec()?;
    println!("{}: {cells:?}", device.info().name);
    assert_eq!(cells, [0.0, 1.0, 0.0, 1.0, 1.0, 1.0, 0.0, 1.0, 0.0]);
    Ok(())
}
