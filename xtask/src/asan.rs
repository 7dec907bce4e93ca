//! `cargo xtask asan`.

use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::{cargo, fetch};

pub(crate) fn run() -> Result<ExitCode> {
    // A bare `cargo +nightly` would download the toolchain.
    let nightly = |program| {
        let mut command = Command::new("rustup");
        command.args(["run", "nightly", program]);
        command
    };
    let mut rustc = nightly("rustc");
    rustc.args(["--print", "host-tuple"]);
    let host = match fetch::output(rustc.env_remove("RUST_BACKTRACE")) {
        Ok(host) => host,
        Err(error) => {
            println!("skipped AddressSanitizer, which needs rustup's nightly toolchain: {error:#}");
            return Ok(ExitCode::SUCCESS);
        }
    };
    // Naming the target keeps the flag from build scripts and macros.
    let mut test = nightly("cargo");
    test.args(["test", "--package", "usm-tests", "--test", "suite"])
        .args(["--target", host.trim(), "--target-dir", "target/asan"])
        .env("RUSTFLAGS", "-Zsanitizer=address")
        .env("USM_DEVICE", "native")
        .current_dir(cargo::root());
    crate::hand_over(&mut test)
}
