//! `usm check`.

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;
use usm_conformance::{Outcome, Runner, tests};

use crate::Common;
use crate::output::{self, plain};

#[derive(Default, Serialize)]
struct Tally {
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl Tally {
    /// Counts an outcome, and returns its word and its reason.
    fn add<'a>(&mut self, outcome: &'a Outcome) -> (&'static str, Option<&'a str>) {
        let (count, word, reason) = match outcome {
            Outcome::Passed => (&mut self.passed, "passed", None),
            Outcome::Failed(why) => (&mut self.failed, "failed", Some(&why[..])),
            Outcome::Skipped(why) => (&mut self.skipped, "skipped", Some(&why[..])),
        };
        *count += 1;
        (word, reason)
    }
}

pub(crate) fn run(common: &Common) -> Result<()> {
    let devices = (common.chosen()?).map_or_else(usm::devices, |device| Ok(vec![device]))?;
    let bar = output::progress(Some((devices.len() * tests().count()) as u64))?;
    // Text is printed as it comes, so that a driver that crashes does not take it along.
    let say = |line: String| match common.json {
        true => Ok(()),
        false => bar.suspend(|| output::print(&plain(&line))),
    };
    let (mut total, mut reports) = (Tally::default(), Vec::new());
    for device in devices {
        let name = &device.raw().info().name;
        say(format!("{device}: {name}"))?;
        let runner = Runner::new(&device);
        let (mut tally, mut results) = (Tally::default(), Vec::new());
        for test in tests() {
            bar.set_message(format!("{device} {}", test.name()));
            let outcome = runner.run(test);
            total.add(&outcome);
            let (word, reason) = tally.add(&outcome);
            if let Some(reason) = reason {
                say(format!("  {word} {}: {reason}", test.name()))?;
            }
            results.push(json!({ "name": test.name(), "outcome": word, "reason": reason }));
            bar.inc(1);
        }
        let Tally {
            passed,
            failed,
            skipped,
        } = tally;
        say(format!(
            "  {passed} passed, {failed} failed, {skipped} skipped"
        ))?;
        reports.push(json!({
            "device": device.to_string(), "name": name,
            "passed": passed, "failed": failed, "skipped": skipped, "tests": results,
        }));
    }
    bar.finish_and_clear();
    if common.json {
        let mut report = json!(total);
        report["devices"] = reports.into();
        output::print_json(&report)?;
    }
    ensure!(total.failed == 0, "{} of the tests failed", total.failed);
    Ok(())
}
