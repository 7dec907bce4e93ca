//! Uploads, computes and downloads at once, on three queues that record no events.
//!
//! `cargo run --release --example overlap [MiB]` times each stage alone, and then all together.

use std::time::{Duration, Instant};

use usm::{Device, DeviceBuffer, Grid, HostBuffer, Kernel, Queue, Result};

const CHUNKS: usize = 32;
const GROUP: usize = 256;

const SOURCE: &str = "
USM_KERNEL void scramble(USM_GLOBAL usm_u32* values, usm_u32 rounds) {
    usm_u32 x = values[usm_global_id(0)];
    for (usm_u32 i = 0; i < rounds; i++) x = (x ^ x >> 7) * 2654435761u;
    values[usm_global_id(0)] = x;
}";

fn scramble(x: u32, rounds: u32) -> u32 {
    (0..rounds).fold(x, |x, _| (x ^ x >> 7).wrapping_mul(2_654_435_761))
}

fn kernel(device: &Device) -> Result<Kernel> {
    match device.backend() {
        "native" => device.native_kernel("scramble", |call| {
            // SAFETY: the launch passes a buffer of `u32` for writing.
            let (values, rounds) = (unsafe { &mut *call.slice::<u32>(0) }, call.value(1));
            values.iter_mut().for_each(|x| *x = scramble(*x, rounds));
        }),
        _ => device.compile(SOURCE)?.kernel("scramble"),
    }
}

/// Buffers of its own, so that it is ordered apart from the other chunks.
struct Chunk {
    input: HostBuffer<u32>,
    work: DeviceBuffer<u32>,
    output: HostBuffer<u32>,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mib: u16 = std::env::args().nth(1).map_or(Ok(64), |it| it.parse())?;
    let len = (usize::from(mib) << 20) / size_of::<u32>() / CHUNKS;
    let device = Device::from_env()?;
    let kernel = kernel(&device)?;
    let is_gpu = device.info().device_type == usm::DeviceType::Gpu;
    let rounds: u32 = if is_gpu { 512 } else { 2 };
    let [up, compute, down] = [device.queue()?, device.queue()?, device.queue()?];
    let values = Vec::from_iter(0..len as u32);
    let chunk = |_| {
        let (input, work, output) = (up.alloc_from(&values)?, up.alloc(len)?, up.alloc(len)?);
        Ok(Chunk {
            input,
            work,
            output,
        })
    };
    let mut chunks = (0..CHUNKS).map(chunk).collect::<Result<Vec<_>>>()?;

    // Each stage runs on the queue that it is given, if any.
    let mut run = |stages: [Option<&Queue>; 3]| -> Result<Duration> {
        let start = Instant::now();
        for Chunk {
            input,
            work,
            output,
        } in &mut chunks
        {
            if let Some(queue) = stages[0] {
                queue.copy(&*input, &mut *work)?;
            }
            if let Some(queue) = stages[1] {
                // SAFETY: each work-item touches its own value.
                unsafe {
                    queue.launch(&kernel, Grid::new(len / GROUP, GROUP), (&mut *work, rounds))
                }?;
            }
            if let Some(queue) = stages[2] {
                queue.copy(&*work, output)?;
            }
        }
        stages.into_iter().flatten().try_for_each(Queue::finish)?;
        Ok(start.elapsed())
    };
    println!("{device}: {mib} MiB in {CHUNKS} chunks");
    for (name, stages) in [
        ("upload", [Some(&up), None, None]),
        ("kernel", [None, Some(&compute), None]),
        ("download", [None, None, Some(&down)]),
        ("both copies", [Some(&up), None, Some(&down)]),
        ("all on one queue", [Some(&up); 3]),
        (
            "all on three queues",
            [Some(&up), Some(&compute), Some(&down)],
        ),
    ] {
        let mut times = [run(stages)?, run(stages)?, run(stages)?];
        times.sort();
        println!("{name:>20}: {:.2?}", times[1]);
    }
    for chunk in &chunks {
        let mut samples = chunk.output.host()?.iter().zip(&values).step_by(997);
        assert!(samples.all(|(&found, &x)| found == scramble(x, rounds)));
    }
    Ok(())
}
