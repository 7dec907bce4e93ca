//! The `usm` command.

mod bench;
mod check;
mod info;
mod output;
mod plot;
mod replay;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use usm::Device;
use usm_cli::log::LogError;

/// Unified shared memory on any GPU
#[derive(Parser)]
#[command(name = "usm", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
struct Common {
    /// The one device to use, such as cuda, gpu, hip:1 or opencl:cpu:0
    #[arg(long, global = true, value_name = "FILTER")]
    device: Option<String>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Show each backend's state, and each device's properties, memory pools and peers
    Info,
    /// Run the conformance suite on each device
    Check,
    /// Run an allocation log through a device's pool, and report the memory it took
    Replay(replay::Arguments),
    /// Time allocation and transfers on a device
    Bench(bench::Arguments),
}

impl Common {
    /// The device that `--device` selects, unless it is absent or empty.
    fn chosen(&self) -> usm::Result<Option<Device>> {
        let filter = self.device.as_deref().filter(|f| !f.trim().is_empty());
        filter.map(Device::select).transpose()
    }
}

/// 2 if what the user gave is at fault, and 1 if the work failed.
fn exit_code(error: &anyhow::Error) -> u8 {
    use usm::Error::{InvalidArgument, InvalidFilter, NoDevice};
    let is_setting = matches!(
        error.downcast_ref(),
        Some(InvalidArgument(_) | InvalidFilter(_) | NoDevice(_))
    );
    1 + u8::from(is_setting || error.is::<LogError>() || error.is::<std::io::Error>())
}

fn run(Arguments { command, common }: Arguments) -> Result<()> {
    match command {
        Command::Info => info::run(&common),
        Command::Bench(arguments) => bench::run(&arguments, &common),
        Command::Check => check::run(&common),
        Command::Replay(arguments) => replay::run(&arguments, &common),
    }
}

fn main() -> ExitCode {
    env_logger::init_from_env(env_logger::Env::new().filter_or("USM_LOG", "warn"));
    let Err(error) = run(Arguments::parse()) else {
        return ExitCode::SUCCESS;
    };
    for line in format!("usm: {error:#}").lines() {
        _ = writeln!(std::io::stderr(), "{}", output::plain(line));
    }
    exit_code(&error).into()
}
