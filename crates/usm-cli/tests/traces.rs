//! The recorded traces replay on `native` with the peak that they are known to have, and within the
//! footprint that the documentation states.

use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use libtest_mimic::{Arguments, Trial};
use serde_json::Value;

struct Trace {
    name: &'static str,
    peak: u64,
    /// The most that pages may reserve, and the least limit that must do, over the peak.
    pages: (f64, f64),
    /// What PyTorch's default allocator reserves over the peak, which slabs must beat.
    pytorch: f64,
}

const fn trace(name: &'static str, peak: u64, pages: (f64, f64), pytorch: f64) -> Trace {
    Trace {
        name,
        peak,
        pages,
        pytorch,
    }
}

const ONE_QUEUE: (f64, f64) = (1.04, 1.02);
const SEVERAL_QUEUES: (f64, f64) = (1.06, 1.05);

const TRACES: [Trace; 8] = [
    trace("gpt2-train", 13_260_432_596, ONE_QUEUE, 1.184),
    trace("resnet-train", 5_120_109_603, ONE_QUEUE, 1.411),
    trace("llama-generate", 4_270_610_708, ONE_QUEUE, 1.796),
    trace("serving", 4_356_192_488, SEVERAL_QUEUES, 3.560),
    trace("bert-train", 15_068_073_856, ONE_QUEUE, 1.230),
    trace("t5-train", 15_670_626_626, ONE_QUEUE, 1.167),
    trace("convnext-train", 9_240_578_276, ONE_QUEUE, 1.079),
    trace("mixtral-generate", 6_679_672_375, ONE_QUEUE, 1.736),
];

impl Trace {
    /// Peak reserved over peak live bytes.
    fn footprint(&self, pool: &str, limit: Option<f64>) -> Result<f64> {
        let limit = limit.map(|limit| format!("--limit={}", (self.peak as f64 * limit) as u64));
        let output = Command::new(env!("CARGO_BIN_EXE_usm"))
            .env("USM_POOL", pool)
            .args(["replay", "--device", "native", "--json"])
            .arg(format!("../../benches/traces/{}.csv.gz", self.name))
            .args(limit)
            .output()?;
        ensure!(output.status.success(), "{output:?}");
        let report: Value = serde_json::from_slice(&output.stdout)?;
        ensure!(report["peak_live_bytes"] == self.peak, "{report}");
        Ok(report["peak_reserved_bytes"].as_f64().unwrap_or(0.0) / self.peak as f64)
    }

    fn check(&self) -> Result<()> {
        let (most, limit) = self.pages;
        for (pool, limit, most) in [
            ("pages", None, most),
            ("pages", Some(limit), limit),
            ("slabs", None, self.pytorch),
        ] {
            let footprint = self.footprint(pool, limit)?;
            ensure!((1.0..=most).contains(&footprint), "{footprint} on {pool}");
        }
        Ok(())
    }
}

fn main() -> Result<ExitCode> {
    // The memory is never touched, but `native` grants no more than the machine has.
    let device = usm::Device::select("native")?;
    let (memory, has_pages) = (
        device.info().memory_bytes,
        device.raw().virtual_memory().is_some(),
    );
    let trials = TRACES.map(|trace| {
        let can_run = has_pages && memory as f64 > trace.peak as f64 * trace.pytorch;
        Trial::test(trace.name, move || {
            trace.check().map_err(|error| format!("{error:#}").into())
        })
        .with_ignored_flag(!can_run)
    });
    Ok(libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code())
}
