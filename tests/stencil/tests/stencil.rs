//! The stencil library gives plain Rust's result, bit for bit, on the device in `USM_DEVICE`.

use usm::{Device, Result, UsmKind, kind};
use usm_stencil::Plate;

const STEPS: usize = 6;

fn reference_step(cells: &[f32], width: usize) -> Vec<f32> {
    let rows: Vec<_> = cells.chunks(width).collect();
    let at = |x: usize, y: usize| *rows.get(y).and_then(|row| row.get(x)).unwrap_or(&0.0);
    let points = (0..rows.len()).flat_map(|y| (0..width).map(move |x| (x, y)));
    points
        .map(|(x, y)| {
            let along = at(x, y) + at(x.wrapping_sub(1), y) + at(x + 1, y);
            (along + at(x, y.wrapping_sub(1)) + at(x, y + 1)) / 5.0
        })
        .collect()
}

fn matches_reference<K: UsmKind>() -> Result<()> {
    let device = Device::from_env()?;
    // Odd rows with a short last band; bands of one row; one band.
    for (width, height, band_rows) in [(509, 100, 31), (1, 3, 1), (7, 5, 9)] {
        let mut expected: Vec<_> = (0..width * height)
            .map(|i| (1 + i * 7919 % 1009) as f32)
            .collect();
        let mut plate = Plate::<K>::new(&device, &expected, width, band_rows)?;
        for _ in 0..STEPS {
            plate.step()?;
            expected = reference_step(&expected, width);
        }
        let cells = plate.to_vec()?;
        assert_eq!(cells.len(), expected.len());
        let wrong = (0..cells.len()).find(|&i| cells[i] != expected[i]);
        assert_eq!(wrong, None, "the first wrong cell of {width} by {height}");
    }
    // Some runtimes check for leaks at exit.
    device.trim()
}

#[test]
fn stencil_in_host_memory() -> Result<()> {
    matches_reference::<kind::Host>()
}

#[test]
fn stencil_in_device_memory() -> Result<()> {
    matches_reference::<kind::Device>()
}

#[test]
fn stencil_in_shared_memory() -> Result<()> {
    matches_reference::<kind::Shared>()
}
