//! `usm replay`.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;
use usm::{Device, Kind};
use usm_cli::log::{Log, Summary};
use usm_cli::replay::{Pooled, Replay};

use crate::plot::Plot;
use crate::{Common, output};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A log in RMM's format, plain or gzipped; - is standard input
    trace: PathBuf,
    /// Fail rather than reserve more device memory than this, such as 8GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    limit: Option<u64>,
    /// Write marks at both ends and every 2 MiB of each block, and read them back when it is freed
    #[arg(long)]
    verify: bool,
    /// Keep each queue busy with a backlog of work that touches each block
    #[arg(long)]
    busy: bool,
    /// Draw live and reserved memory over the course of the log
    #[arg(long, value_name = "FILE.svg", value_parser = svg_path)]
    plot: Option<PathBuf>,
}

fn size(text: &str) -> Result<u64, &'static str> {
    let size = text.trim().parse::<ByteSize>();
    size.map(|size| size.0)
        .or(Err("expected a size such as 8GiB, 1.5GB or 4096"))
}

/// Insisting on the extension keeps swapped arguments from overwriting a log.
fn svg_path(text: &str) -> Result<PathBuf, &'static str> {
    let is_svg = text.to_ascii_lowercase().ends_with(".svg");
    is_svg.then(|| text.into()).ok_or("it must end in .svg")
}

#[derive(Serialize)]
struct Report {
    device: String,
    #[serde(flatten)]
    log: Summary,
    peak_reserved_bytes: u64,
    limit_bytes: Option<u64>,
    driver_calls: u64,
    verified_marks: Option<u64>,
    busy_share: Option<f64>,
    seconds: f64,
}

pub(crate) fn run(arguments: &Arguments, common: &Common) -> Result<()> {
    let name = arguments.trace.display();
    let (input, bar) = open(&arguments.trace).with_context(|| format!("cannot open {name}"))?;
    let resolve = |path: &Path| path.canonicalize().ok();
    let written = std::env::var_os("USM_TRACE").and_then(|path| resolve(path.as_ref()));
    if written.is_some() && written == resolve(&arguments.trace) {
        anyhow::bail!("USM_TRACE names {name}, so replaying would overwrite it: unset USM_TRACE");
    }
    let mut log = Log::new(bar.wrap_read(input)).with_context(|| name.to_string())?;
    let device = common.chosen()?.map_or_else(Device::from_env, Ok)?;
    if let Some(limit) = arguments.limit {
        device.set_limit(Kind::Device, limit)?;
    }
    let create = |path: &PathBuf| {
        File::create(path).with_context(|| format!("cannot create {}", path.display()))
    };
    let file = arguments.plot.as_ref().map(create).transpose()?;
    let mut plot = file.as_ref().map(|_| Plot::default());
    // Asking for the description starts the driver's context, which is then not timed.
    let subtitle = format!("{device}, {}", device.info().name);

    let report = replay(arguments, &device, &mut log, plot.as_mut());
    bar.finish_and_clear();
    // A replay that ran out of memory is the one most worth looking at.
    if let Some((mut file, plot)) = file.zip(plot) {
        let title = Path::new(arguments.trace.file_name().unwrap_or_default());
        let svg = plot.svg(&title.to_string_lossy(), &subtitle);
        file.write_all(svg.as_bytes())
            .context("cannot write the plot")?;
    }
    let report = report.with_context(|| name.to_string())?;
    match common.json {
        true => output::print_json(&json!(report)),
        false => output::print(&text(&report, subtitle)),
    }
}

fn open(path: &Path) -> Result<(Box<dyn Read>, ProgressBar)> {
    if path == "-" {
        return Ok((Box::new(std::io::stdin()), output::progress(None)?));
    }
    let file = File::open(path)?;
    let len = Some(file.metadata()?.len()).filter(|&len| len > 0);
    Ok((Box::new(file), output::progress(len)?))
}

fn replay(
    arguments: &Arguments,
    device: &Device,
    log: &mut Log<'_>,
    mut plot: Option<&mut Plot>,
) -> Result<Report> {
    let pool = match arguments.verify {
        true => Pooled::verified(device.clone()),
        false => Pooled::new(device.clone()),
    };
    let mut replay = match arguments.busy {
        true => Replay::busy(pool),
        false => Replay::new(pool),
    };
    let start = Instant::now();
    while let Some(event) = log.next_event()? {
        (replay.step(event)).with_context(|| format!("line {}", log.line()))?;
        if let Some(plot) = &mut plot {
            let (log, pool) = (log.summary(), device.stats(Kind::Device));
            plot.add(log.events, log.live_bytes, pool.reserved_bytes);
        }
    }
    replay.finish()?;
    let seconds = start.elapsed().as_secs_f64();
    let stats = device.stats(Kind::Device);
    Ok(Report {
        device: device.to_string(),
        log: log.summary(),
        peak_reserved_bytes: stats.peak_reserved_bytes,
        limit_bytes: stats.limit_bytes,
        driver_calls: stats.driver_calls,
        verified_marks: arguments.verify.then(|| replay.target().verified_marks()),
        busy_share: replay.busy_share(),
        seconds,
    })
}

fn text(report: &Report, device: String) -> String {
    let log = &report.log;
    let size = |bytes| format!("{} ({bytes} bytes)", ByteSize(bytes));
    let if_any = |count: u64| (count > 0).then(|| count.to_string());
    let left = format!("{}, of {}", log.live_blocks, ByteSize(log.live_bytes));
    let ratio = report.peak_reserved_bytes as f64 / log.peak_live_bytes as f64;
    let percent = |share: f64| format!("{:.0}% of checks", 100.0 * share);
    let rows = [
        ("device", Some(device)),
        ("events", Some(log.events.to_string())),
        ("  allocations", if_any(log.allocations)),
        ("  frees", if_any(log.frees)),
        ("  skipped: no bytes", if_any(log.empty_rows)),
        ("  skipped: failed", if_any(log.failed_allocations)),
        ("  skipped: unknown block", if_any(log.unknown_frees)),
        ("queues", Some(log.streams.to_string())),
        ("blocks never freed", (log.live_blocks > 0).then_some(left)),
        ("peak live", Some(size(log.peak_live_bytes))),
        ("peak reserved", Some(size(report.peak_reserved_bytes))),
        (
            "reserved over live",
            ratio.is_finite().then(|| format!("{ratio:.3}")),
        ),
        ("limit", report.limit_bytes.map(size)),
        ("driver calls", Some(report.driver_calls.to_string())),
        (
            "marks verified",
            report.verified_marks.map(|n| n.to_string()),
        ),
        ("queues were behind at", report.busy_share.map(percent)),
        ("seconds", Some(format!("{:.3}", report.seconds))),
    ];
    let known = |(label, value): (&str, _)| Some([label.to_owned(), value?]);
    output::table(rows.into_iter().filter_map(known))
}
