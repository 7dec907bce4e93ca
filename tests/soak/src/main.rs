//! Long runs on the device that `USM_DEVICE` selects. `cargo xtask soak` makes them all.

mod flat;
mod programs;
mod trap;

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Parser, Subcommand};
use usm::Device;

#[derive(Parser)]
#[command(about = "Long runs of usm on the device that USM_DEVICE selects")]
struct Arguments {
    #[command(subcommand)]
    run: Run,
    /// Take it for a hang, and abort, after this many seconds
    #[arg(long, global = true, default_value_t = 3600)]
    timeout: u64,
}

#[derive(Subcommand)]
enum Run {
    /// Check random programs against a sequential model
    Model(programs::Random),
    /// Fail each call of the driver in turn, and lose the device at each
    Faults(programs::Faults),
    /// Check that a kernel that traps gives an error. The process cannot use the device after that
    Trap,
    /// Make and drop threads and queues, and check that memory use is flat
    Threads {
        #[arg(default_value_t = 10_000)]
        count: u64,
    },
    /// Allocate and drop buffers, and check that memory use is flat
    Allocations {
        #[arg(default_value_t = 100_000_000)]
        count: u64,
    },
}

fn main() -> Result<()> {
    let Arguments { run, timeout } = Arguments::parse();
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_secs(timeout));
        eprintln!("FAILED: no end after {timeout} s");
        std::process::abort();
    });
    let (device, start) = (Device::from_env()?, Instant::now());
    let done = match run {
        Run::Model(random) => random.run(&device),
        Run::Faults(faults) => faults.run(&device),
        Run::Trap => match trap::obstacle(&device) {
            Some(why) => {
                println!("skipped: {why}");
                return Ok(());
            }
            None => trap::run(&device),
        },
        Run::Threads { count } => flat::threads(&device, count),
        Run::Allocations { count } => flat::allocations(&device, count),
    }?;
    println!("ok on {device:?} in {:.1?}: {done}", start.elapsed());
    Ok(())
}
