//! The tests that every device of every `usm` backend passes. `usm check` runs them, and so can the
//! author of a backend:
//!
//! ```
//! use usm_conformance::{Outcome, Runner};
//!
//! let runner = Runner::new(&usm::Device::select("native")?);
//! for test in usm_conformance::tests().filter(|test| test.name().starts_with("transfers::")) {
//!     match runner.run(test) {
//!         Outcome::Passed => {}
//!         Outcome::Skipped(reason) => println!("skipped {}: {reason}", test.name()),
//!         Outcome::Failed(message) => panic!("{}: {message}", test.name()),
//!     }
//! }
//! # Ok::<(), usm::Error>(())
//! ```
//!
//! They are safe to run on a GPU that is in use: they hold under 256 MiB of shared memory, and run
//! out only of limits that they set themselves. No verdict depends on speed. Ordering is tested
//! behind a [stalled](usm::Queue::stall) queue, and every stall ends by itself.
//!
//! Most tests give the device pools of their own, behind a proxy of its driver. The proxy counts
//! calls, fakes shortages, and catches a race, an early free or a leak whatever the timing. The
//! [`model`] tests also work the device's own pools under limits, and replace its
//! [handler](Device::on_out_of_memory), so the process should hold no other buffers on it.

#[macro_use]
mod check;
pub mod model;
mod proxy;
mod rig;
mod stall;
mod suite;

use std::panic::{AssertUnwindSafe, catch_unwind};

use parking_lot::Mutex;
use usm::Device;

use crate::check::{Checked, Stop};
use crate::rig::Rig;

/// Every test, in the order to run them.
pub fn tests() -> impl Iterator<Item = &'static Test> + Clone {
    suite::ALL.iter().copied().flatten()
}

/// One test of the suite.
#[derive(Debug)]
pub struct Test {
    path: &'static str,
    needs: &'static [Need],
    body: fn(&Rig) -> Checked,
}

impl Test {
    /// Its group and what it shows, such as `ordering::a_read_waits_for_another_queues_write`.
    pub fn name(&self) -> &'static str {
        self.path.trim_start_matches("usm_conformance::suite::")
    }

    /// What it is skipped without.
    pub fn needs(&self) -> &'static [Need] {
        self.needs
    }
}

/// Something that not every device has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Need {
    /// Queues really run their work. Only a driver with no hardware behind it lacks this. It is
    /// never probed, since a broken driver would look the same: see [`Runner::without`].
    Bytes,
    /// Kernels really run, as a simulated GPU's do not. It is never probed either. A test that
    /// compiles is also skipped where there is no compiler.
    Kernels,
    /// The device has virtual memory.
    Pages,
    /// A [registered](usm::register) backend lists it, as one from [`Device::from_raw`] is not.
    Listed,
    /// Its platform has another device.
    Sibling,
    /// It can reach another device's memory.
    Peer,
}

/// How a test ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Every check held.
    Passed,
    /// A check did not hold, a call failed or something panicked. The text says what and where.
    Failed(String),
    /// The device lacks something, which the text names.
    Skipped(String),
}

/// Runs tests on one device.
#[derive(Clone, Debug)]
pub struct Runner {
    device: Device,
    lacks: Vec<(Need, String)>,
}

impl Runner {
    /// A runner that skips only the tests for which the device is known to lack something.
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            lacks: Vec::new(),
        }
    }

    /// Also skips the tests that have this need, for this reason.
    #[must_use]
    pub fn without(mut self, need: Need, reason: impl Into<String>) -> Self {
        self.lacks.push((need, reason.into()));
        self
    }

    /// Runs a test, and [trims](Device::trim) every device that it used.
    ///
    /// A process runs one test at a time, because a driver's free may wait for another test's stall.
    pub fn run(&self, test: &Test) -> Outcome {
        static RUNNING: Mutex<()> = Mutex::new(());
        if let Some((_, reason)) = self.lacks.iter().find(|(it, _)| test.needs.contains(it)) {
            return Outcome::Skipped(reason.clone());
        }
        let _one_at_a_time = RUNNING.lock();
        let rig = Rig::new(&self.device);
        let ran = caught(|| {
            test.needs.iter().try_for_each(|need| rig.require(*need))?;
            (test.body)(&rig)
        });
        match (ran, caught(|| rig.finish())) {
            (Err(Stop::Failed(message)), _) | (_, Err(Stop::Failed(message))) => {
                Outcome::Failed(message)
            }
            (Err(Stop::Skipped(reason)), _) => Outcome::Skipped(reason),
            (Ok(()), _) => Outcome::Passed,
        }
    }
}

fn caught<T>(body: impl FnOnce() -> Checked<T>) -> Checked<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(Stop::from_panic(panic)))
}

#[cfg(test)]
mod tests {
    use usm::backend::{Address, Request};
    use usm::{Kind, kind};

    use super::*;
    use crate::proxy::Quirks;

    fn run(body: fn(&Rig) -> Checked) -> Outcome {
        let (path, needs) = ("", &[Need::Bytes]);
        let test = Test { path, needs, body };
        let runner = Runner::new(&Device::select("native").unwrap());
        let skipped = runner.clone().without(Need::Bytes, "why").run(&test);
        assert_eq!(skipped, Outcome::Skipped("why".into()));
        runner.run(&test)
    }

    #[track_caller]
    fn fails(cause: &str, body: fn(&Rig) -> Checked) {
        let outcome = run(body);
        let names_it = matches!(&outcome, Outcome::Failed(message) if message.contains(cause));
        assert!(names_it, "{outcome:?}");
    }

    #[test]
    fn a_panic_and_a_leak_are_failures() {
        assert_eq!(run(|_| Ok(())), Outcome::Passed);
        fails("panicked: 7", |_| panic!("{}", 7));
        fails("left after a trim", |rig| {
            let queue = rig.private(Quirks::NONE)?.queue()?;
            std::mem::forget(queue.alloc::<u8, kind::Host>(1)?);
            Ok(())
        });
    }

    /// Fills one allocation from some queues of a proxy, and frees it without waiting.
    fn fill_from(rig: &Rig, queues: usize) -> Checked {
        let (raw, kind) = (rig.private(Quirks::NONE)?.raw(), Kind::Device);
        let (bytes, grain) = (256, None);
        let memory = raw.allocate(Request { kind, bytes, grain })?.unwrap();
        let (ptr, owner) = (memory.address().as_ptr(), 0);
        for mut queue in (0..queues)
            .map(|_| raw.queue())
            .collect::<usm::Result<Vec<_>>>()?
        {
            // SAFETY: the proxy refuses a fill that would race, and leaks memory that is in use.
            unsafe { queue.fill(Address { ptr, kind, owner }, &[0], bytes) }?;
            std::mem::forget(queue);
        }
        Ok(())
    }

    #[test]
    fn the_proxy_catches_a_race_and_an_early_free() {
        fails("in no order", |rig| fill_from(rig, 2));
        fails("before its last use", |rig| fill_from(rig, 1));
    }
}
