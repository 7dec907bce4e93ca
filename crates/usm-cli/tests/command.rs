//! The command, run as a user runs it, on `native`.

use std::process::{Command, Output};

use anyhow::{Result, ensure};
use serde_json::Value;

const SAMPLE: &str = "tests/sample.csv";

fn usm(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_usm"));
    command.env_clear().env("USM_DEVICE", "native");
    command.args(arguments);
    command
}

/// What a run prints that succeeds, with no progress or warning.
fn printed(arguments: &[&str]) -> Result<String> {
    let output = usm(arguments).output()?;
    ensure!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
    Ok(String::from_utf8(output.stdout)?)
}

fn json(arguments: &[&str]) -> Result<Value> {
    Ok(serde_json::from_str(&printed(
        &[arguments, &["--json"]].concat(),
    )?)?)
}

#[test]
fn info_describes_backends_and_devices() -> Result<()> {
    let report = json(&["info"])?;
    for backend in report["backends"].as_array().unwrap() {
        assert_eq!(backend["state"] == "ready", backend["reason"].is_null());
    }
    let native = report["devices"].as_array().unwrap().last().unwrap();
    assert_eq!(native["backend"], "native");
    assert!(native["memory_bytes"].as_u64() > Some(0));

    let text = printed(&["info", "--device", "native"])?;
    assert!(text.contains(&format!("native:0: {}", native["name"].as_str().unwrap())));
    assert!(text.contains("pool 0") && text.contains("peers") && !text.contains("cuda"));
    Ok(())
}

#[test]
fn bench_times_each_size_up_to_the_largest() -> Result<()> {
    let report = json(&["bench", "--size", "5000"])?;
    let rows = report["transfers"].as_array().unwrap();
    assert!(rows.iter().map(|row| &row["bytes"]).eq(&[4, 4096, 5000]));
    assert!(rows[2]["seconds"]["download"].as_f64() > Some(0.0));
    assert!(report["batch_seconds"]["copy"].as_f64() > Some(0.0));
    assert_eq!(
        usm(&["bench", "--size", "0"]).output()?.status.code(),
        Some(2)
    );
    Ok(())
}

#[test]
fn replay_verifies_busy_queues() -> Result<()> {
    let report = json(&["replay", SAMPLE, "--verify", "--busy", "--limit", "16MiB"])?;
    assert_eq!(report["events"], 11);
    assert_eq!(report["peak_live_bytes"], 5_001_003);
    assert_eq!(report["verified_marks"], 2 + 4 + 3 + 5);
    let reserved = report["peak_reserved_bytes"].as_u64().unwrap();
    assert!((5_001_003..=16 << 20).contains(&reserved));
    assert!(report["driver_calls"].as_u64() > Some(0) && report["seconds"].is_f64());
    Ok(())
}

#[test]
fn standard_input_is_a_log() -> Result<()> {
    let output = usm(&["replay", "-"])
        .stdin(std::fs::File::open(SAMPLE)?)
        .output()?;
    assert!(String::from_utf8(output.stdout)?.contains("(5001003 bytes)"));
    Ok(())
}

#[test]
fn failures_exit_with_1_and_bad_input_with_2() -> Result<()> {
    let cases: [(&[&str], _, _); 7] = [
        (
            &["replay", SAMPLE, "--limit", "4MiB"],
            1,
            "line 4: native:0 is out of",
        ),
        (&["replay", SAMPLE, "--limit", "lots"], 2, "such as 8GiB"),
        (&["replay", SAMPLE, "--plot", "log.csv"], 2, "end in .svg"),
        (&["replay", "Cargo.toml"], 2, "line 1: expected the header"),
        (&["replay", "absent.csv"], 2, "cannot open absent.csv"),
        (&["replay", SAMPLE, "--device", "native:9"], 2, "no device"),
        (&["info", "--device", "cdua"], 2, "cdua"),
    ];
    for (arguments, code, cause) in cases {
        let Output {
            status,
            stdout,
            stderr,
        } = usm(arguments).output()?;
        let stderr = String::from_utf8(stderr)?;
        assert_eq!(status.code(), Some(code), "{stderr}");
        assert!(stdout.is_empty() && stderr.contains(cause), "{stderr}");
    }
    Ok(())
}

#[test]
fn a_closed_pipe_is_not_an_error() -> Result<()> {
    let (_, writer) = std::io::pipe()?;
    let output = usm(&["replay", SAMPLE]).stdout(writer).output()?;
    assert!(output.status.success() && output.stderr.is_empty());
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_plots_title_stays_text() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [log, plot] = ["<script>&\u{1}.csv", "a.svg"].map(|name| folder.path().join(name));
    std::fs::copy(SAMPLE, &log)?;
    printed(&[
        "replay",
        log.to_str().unwrap(),
        "--plot",
        plot.to_str().unwrap(),
    ])?;
    let svg = std::fs::read_to_string(plot)?;
    assert!(
        svg.contains(">&lt;script&gt;&amp;\\u{1}.csv</text>"),
        "{svg}"
    );
    assert!(svg.contains("live, peak 4.8 MiB"));
    Ok(())
}

#[test]
fn check_exits_with_1_if_a_test_fails() -> Result<()> {
    let mut check = usm(&["check", "--device", "native", "--json"]);
    let output = check.env("USM_DEVICE_LIMIT", "0").output()?;
    assert_eq!(output.status.code(), Some(1));
    let report: Value = serde_json::from_slice(&output.stdout)?;
    let counts = ["passed", "failed", "skipped"].map(|key| report[key].as_u64().unwrap());
    assert!(counts[1] > 0);
    assert_eq!(
        counts.iter().sum::<u64>(),
        usm_conformance::tests().count() as u64
    );
    Ok(())
}
