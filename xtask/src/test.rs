//! `cargo xtask test`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::process::{Command, ExitCode};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::cargo::{self, Artifact};
use crate::fetch::{self, Unavailable};
use crate::job::{Job, Tally};
use crate::runtimes::{self, Setup, Tests};

/// For one test program under one runtime.
const TIMEOUT: Duration = Duration::from_secs(300);
/// For all of the workspace's own tests, some of which compile code.
const WORKSPACE_TIMEOUT: Duration = Duration::from_secs(1200);
/// How many runtimes are tested at a time.
const LANES: usize = 2;

/// Runs everything, or the suite on the runtimes in `only`, none of which may then be skipped.
pub(crate) fn run(only: &[String], require_all: bool) -> Result<ExitCode> {
    let everything = only.is_empty();
    let mut session = Session {
        everything,
        built: HashMap::new(),
        total: Tally::default(),
    };
    if everything {
        eprintln!("building and running the workspace's tests");
        session.programs(runtimes::SUITE)?;
        let mut tests = cargo::command();
        tests.args(["test", "--workspace", "--no-fail-fast"]);
        tests.env("USM_DEVICE", "native");
        let mut loom = cargo::command();
        loom.args(["test", "--manifest-path", "tests/loom/Cargo.toml"]);
        let job = |name: &str, command| Job {
            name: name.into(),
            commands: vec![command],
            timeout: WORKSPACE_TIMEOUT,
            check: None,
        };
        let workspace = job("workspace, and the suite on native", tests);
        session.run(vec![workspace, job("loom", loom)], LANES)?;
    }

    let mut jobs = Vec::new();
    for runtime in runtimes::all() {
        let name = runtime.name;
        if only.iter().any(|only| only == name) || (everything && name != "native") {
            match runtime
                .set_up()
                .and_then(|setup| session.jobs(name, &setup))
            {
                Ok(more) => jobs.extend(more),
                Err(error) if error.is::<Unavailable>() && everything && !require_all => {
                    session.skip(name, &format!("{error:#}"));
                }
                Err(error) => session.fail(name, &error),
            }
        }
    }
    session.run(jobs, LANES)?;

    if everything {
        match gpus() {
            Ok(gpus) if gpus.is_empty() => session.skip("hardware", "no GPU is present"),
            Ok(gpus) => {
                let jobs = session.jobs("hardware", &Setup::on(gpus))?;
                session.run(jobs, 1)?;
            }
            Err(error) => session.fail("hardware", &error),
        }
    }
    println!("{}", session.total);
    Ok(ExitCode::from(u8::from(session.total.failed > 0)))
}

/// A filter for each GPU that the system's own drivers have.
fn gpus() -> Result<Vec<String>> {
    let mut info = Command::new(cargo::product("usm-cli")?);
    let info = fetch::output(info.args(["info", "--json"]).env_remove("USM_DEVICE"))?;
    let info: Value = serde_json::from_str(&info)?;
    let devices = info["devices"].as_array().context("no list of devices")?;
    let gpus = devices.iter().filter(|device| device["type"] == "gpu");
    gpus.map(|gpu| {
        Some(format!(
            "{}:{}",
            gpu["backend"].as_str()?,
            gpu["ordinal"].as_u64()?
        ))
    })
    .collect::<Option<_>>()
    .context("a device has no backend or ordinal")
}

struct Session {
    everything: bool,
    built: HashMap<Tests, Vec<Artifact>>,
    total: Tally,
}

impl Session {
    fn skip(&mut self, name: &str, why: &str) {
        println!("skipped {name}: {why}");
        self.total.skipped += 1;
    }

    fn fail(&mut self, name: &str, error: &anyhow::Error) {
        println!("FAILED  {name}: {error:#}");
        self.total.failed += 1;
    }

    /// Builds test programs, once.
    fn programs(&mut self, tests: Tests) -> Result<&[Artifact]> {
        let entry = match self.built.entry(tests) {
            Entry::Occupied(entry) => return Ok(entry.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        let mut args = vec!["test", "--no-run"];
        // One choice of packages throughout keeps features alike, so nothing is built twice.
        match self.everything {
            true => args.push("--workspace"),
            false => args.extend(["--package", tests.package]),
        }
        args.extend(tests.target.iter().flat_map(|target| ["--test", target]));
        let mut built = cargo::build(&args)?;
        built.retain(|built| built.is_test && built.package == tests.package);
        built.sort_by(|a, b| a.target.cmp(&b.target));
        Ok(entry.insert(built))
    }

    /// One job for each of a runtime's devices. `usm` never falls back from an explicit
    /// `USM_DEVICE`, so the tests fail where the device is missing.
    fn jobs(&mut self, runtime: &str, setup: &Setup) -> Result<Vec<Job>> {
        let mut programs = Vec::new();
        for &tests in &setup.tests {
            programs.extend_from_slice(self.programs(tests)?);
        }
        for (name, why) in setup.leave_out {
            println!("skipped on {runtime}: *{name}*, {why}");
        }
        let command = |program: &Artifact, device: &str| {
            let mut command = setup.command(&program.path);
            command.current_dir(&program.folder);
            command.env("CARGO_MANIFEST_DIR", &program.folder);
            command.env("USM_DEVICE", device);
            command.args(
                setup
                    .leave_out
                    .iter()
                    .flat_map(|(name, _)| ["--skip", name]),
            );
            command
        };
        let job = |device: &String| Job {
            name: format!("{runtime} on {device}"),
            commands: programs.iter().map(|p| command(p, device)).collect(),
            timeout: TIMEOUT,
            check: setup.check,
        };
        Ok(setup.devices.iter().map(job).collect())
    }

    /// Runs jobs, `lanes` at a time, and reports each as it ends.
    fn run(&mut self, jobs: Vec<Job>, lanes: usize) -> Result<()> {
        let logs = std::env::current_exe()?.with_file_name(format!("xtask-{}", std::process::id()));
        std::fs::create_dir_all(&logs)?;
        let waiting = &std::sync::Mutex::new(jobs.into_iter());
        let (report, ended) = mpsc::channel();
        std::thread::scope(|scope| {
            for lane in 0..lanes {
                let (report, log) = (report.clone(), logs.join(format!("{lane}.log")));
                scope.spawn(move || {
                    let next = || waiting.lock().ok()?.next();
                    while let Some(mut job) = next() {
                        _ = report.send((job.run(&log), job.name));
                    }
                });
            }
            drop(report);
            for (outcome, name) in ended {
                let (tally, time) = (outcome.tally, outcome.time);
                let verdict = if tally.failed > 0 { "FAILED" } else { "ok" };
                println!(
                    "{}{verdict:7} {name}: {tally} in {time:.1?}",
                    outcome.failures
                );
                for skip in outcome.skips {
                    println!("          skipped {skip}");
                }
                self.total += tally;
            }
        });
        Ok(std::fs::remove_dir_all(logs)?)
    }
}
