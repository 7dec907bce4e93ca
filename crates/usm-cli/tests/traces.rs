//! The recorded traces replay on `native`, with the peak that they are known to have.

use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use libtest_mimic::{Arguments, Trial};
use serde_json::Value;

const PEAKS: [(&str, u64); 4] = [
    ("gpt2-train", 13_260_432_596),
    ("resnet-train", 5_120_109_603),
    ("llama-generate", 4_270_610_708),
    ("serving", 4_356_192_488),
];

fn replay(trace: &str, peak: u64) -> Result<()> {
    let output = Command::new(env!("CARGO_BIN_EXE_usm"))
        .args(["replay", "--device", "native", "--json"])
        .arg(format!("../../benches/traces/{trace}.csv.gz"))
        .output()?;
    ensure!(output.status.success(), "{output:?}");
    let report: Value = serde_json::from_slice(&output.stdout)?;
    ensure!(report["peak_live_bytes"] == peak, "{report}");
    ensure!(
        report["peak_reserved_bytes"].as_u64() >= Some(peak),
        "{report}"
    );
    Ok(())
}

fn main() -> Result<ExitCode> {
    // The memory is never touched, but `native` grants no more than the machine has.
    let memory = usm::Device::select("native")?.info().memory_bytes;
    let trials = PEAKS.map(|(trace, peak)| {
        let test = move || replay(trace, peak).map_err(|error| format!("{error:#}").into());
        Trial::test(trace, test).with_ignored_flag(memory < peak + peak / 10)
    });
    Ok(libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code())
}
