//! Running one test program, and reading its result.

use std::fmt;
use std::fs::{self, File};
use std::ops::AddAssign;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use wait_timeout::ChildExt;

use crate::runtimes::Check;

/// Numbers of tests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub(crate) passed: u32,
    pub(crate) failed: u32,
    pub(crate) skipped: u32,
}

impl Tally {
    /// Adds up the harness's `test result:` lines. `None` if there is none.
    fn read(output: &str) -> Option<Self> {
        let mut total = None;
        for line in output.lines() {
            let Some((_, counts)) = line
                .strip_prefix("test result: ")
                .and_then(|l| l.split_once(". "))
            else {
                continue;
            };
            let total: &mut Self = total.get_or_insert_default();
            for (count, what) in counts.split("; ").filter_map(|part| part.split_once(' ')) {
                match what {
                    "passed" => total.passed += count.parse::<u32>().ok()?,
                    "failed" => total.failed += count.parse::<u32>().ok()?,
                    "ignored" | "filtered out" => total.skipped += count.parse::<u32>().ok()?,
                    _ => {}
                }
            }
        }
        total
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed += other.failed;
        self.skipped += other.skipped;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            passed,
            failed,
            skipped,
        } = self;
        write!(f, "{passed} passed, {failed} failed, {skipped} skipped")
    }
}

/// Test programs that are run one after the other and reported as one.
pub(crate) struct Job {
    pub(crate) name: String,
    pub(crate) commands: Vec<Command>,
    /// For each command.
    pub(crate) timeout: Duration,
    pub(crate) check: Option<Check>,
}

/// What came of a [`Job`].
#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) tally: Tally,
    /// The harness's line for each test that it skipped.
    pub(crate) skips: Vec<String>,
    /// Each failure's cause and output.
    pub(crate) failures: String,
    pub(crate) time: Duration,
}

impl Job {
    /// Runs the job with its output in `log`. One in which no test passes has failed.
    pub(crate) fn run(&mut self, log: &Path) -> Outcome {
        let start = Instant::now();
        let mut outcome = Outcome::default();
        for command in &mut self.commands {
            let ended = execute(command, log, self.timeout);
            let output = fs::read(log).unwrap_or_default();
            let output = String::from_utf8_lossy(&output);
            let counted = Tally::read(&output);
            let verdict = ended
                .and_then(|()| counted.context("it reported no result").map(drop))
                .and_then(|()| self.check.map_or(Ok(()), |check| check(&output)));
            let mut tally = counted.unwrap_or_default();
            if let Err(error) = verdict {
                tally.failed = tally.failed.max(1);
                let program = command.get_program().display();
                outcome.failures += &format!("{output}\n{program}: {error:#}\n");
            }
            outcome.tally += tally;
            let skips = output.lines().filter(|line| line.contains("... ignored"));
            outcome.skips.extend(skips.map(|line| {
                let words: Vec<_> = line.split_whitespace().skip(1).collect();
                words.join(" ").replacen(" ... ignored", "", 1)
            }));
        }
        if outcome.tally.passed + outcome.tally.failed == 0 {
            outcome.tally.failed = 1;
            outcome.failures += "no test ran\n";
        }
        outcome.time = start.elapsed();
        outcome
    }
}

/// Writes to a file, since a pipe would keep us waiting for the children of a program that hangs.
fn execute(command: &mut Command, log: &Path, timeout: Duration) -> Result<()> {
    let log = File::create(log)?;
    command.stdin(Stdio::null());
    let mut child = command.stdout(log.try_clone()?).stderr(log).spawn()?;
    let Some(status) = child.wait_timeout(timeout)? else {
        child.kill()?;
        child.wait()?;
        anyhow::bail!("killed after {timeout:?}");
    };
    ensure!(status.success(), "it ended with {status}");
    Ok(())
}

#[cfg(test)]
#[cfg(unix)]
mod tests {
    use super::*;

    const GOOD: &str = "echo 'test a   ... ignored, no peer'; echo 'test result: ok. 3 passed; \
                        0 failed; 1 ignored; 0 measured; 2 filtered out; finished in 0.1s'";

    fn run(script: &str, timeout_ms: u64, check: Option<Check>) -> Outcome {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        let (process, thread) = (std::process::id(), std::thread::current().id());
        let log = std::env::temp_dir().join(format!("usm-xtask-{process}-{thread:?}.log"));
        let outcome = Job {
            name: String::new(),
            commands: vec![command],
            timeout: Duration::from_millis(timeout_ms),
            check,
        }
        .run(&log);
        fs::remove_file(log).unwrap();
        outcome
    }

    #[test]
    fn results_add_up_and_skips_are_named() {
        let outcome = run(&format!("{GOOD}; {GOOD}"), 60_000, None);
        assert_eq!(outcome.tally.to_string(), "6 passed, 0 failed, 6 skipped");
        assert_eq!(outcome.skips, ["a, no peer"; 2]);
    }

    #[test]
    fn faults_that_the_harness_does_not_count_are_failures() {
        let leak: Check = |_| anyhow::bail!("a leak");
        for (outcome, cause) in [
            (run(&format!("{GOOD}; kill -9 $$"), 60_000, None), "signal"),
            (run(GOOD, 60_000, Some(leak)), "a leak"),
            (run("exec sleep 60", 50, None), "killed after"),
            (run("true", 60_000, None), "no result"),
            (run(&GOOD.replace('3', "0"), 60_000, None), "no test ran"),
        ] {
            assert_eq!(outcome.tally.failed, 1, "{cause}");
            assert!(outcome.failures.contains(cause), "{}", outcome.failures);
        }
    }
}
