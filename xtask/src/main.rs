//! Development tasks, run as `cargo xtask`.

mod asan;
mod bench;
mod cargo;
mod job;
mod package;
mod runtimes;
mod soak;
mod test;

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::Parser;
use xtask::fetch;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Development tasks of usm")]
enum Task {
    /// Run the workspace's tests, then the suite on each runtime and each GPU present
    Test {
        /// Fail if a runtime that needs no GPU is skipped
        #[arg(long)]
        require_all: bool,
        /// Run only the suite, on these runtimes
        #[arg(value_name = "RUNTIME", value_parser = runtimes::names())]
        only: Vec<String>,
    },
    /// Run a command under a runtime, fetching it if need be
    With {
        /// The runtime
        #[arg(value_parser = runtimes::names())]
        runtime: String,
        /// The command and its arguments; `usm` is the one built from this checkout
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Make the long runs on the device that USM_DEVICE selects: model, faults, memory use, exits
    Soak,
    /// Check that the model tests fail when a safeguard of usm is taken out
    Mutate,
    /// Run the suite on `native` under AddressSanitizer, which needs the nightly toolchain
    Asan,
    /// Time usm beside its peers, fetching them if need be
    Bench(bench::Bench),
    /// Package the crates, and use them from outside the checkout
    Package,
    /// Regenerate the -sys crates from their pinned headers, and usm.h
    Bindings {
        /// Write nothing, and fail if a committed file differs
        #[arg(long)]
        check: bool,
    },
}

fn main() -> Result<ExitCode> {
    match Task::parse() {
        Task::Test { require_all, only } => test::run(&only, require_all),
        Task::With { runtime, command } => {
            let setup = runtimes::find(&runtime)?.set_up()?;
            let program = match command[0].to_str() {
                Some("usm") => cargo::product("usm-cli")?.into(),
                _ => command[0].clone(),
            };
            hand_over(setup.command(program).args(&command[1..]))
        }
        Task::Soak => soak::run(),
        Task::Mutate => soak::mutate(),
        Task::Asan => asan::run(),
        Task::Bench(bench) => bench.run(),
        Task::Package => package::run().map(|()| ExitCode::SUCCESS),
        Task::Bindings { check } => {
            let mut generator = Command::new(cargo::example("xtask-bindings")?);
            generator.current_dir(cargo::root());
            hand_over(generator.args(check.then_some("--check")))
        }
    }
}

/// Runs a command on our terminal and ends as it did, with a shell's code for a signal.
fn hand_over(command: &mut Command) -> Result<ExitCode> {
    let status = command
        .status()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    #[cfg(unix)]
    if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&status) {
        eprintln!("{} ended by {status}", command.get_program().display());
        return Ok(ExitCode::from(128 + signal as u8));
    }
    let code = status.code().and_then(|code| u8::try_from(code).ok());
    Ok(code.map_or(ExitCode::FAILURE, ExitCode::from))
}
