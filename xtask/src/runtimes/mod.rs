//! The runtimes that stand in for hardware. Each family has a file, listed in [`all`].

mod level_zero;
mod opencl;
mod rocm;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use clap::builder::{PossibleValue, PossibleValuesParser};

/// Every runtime, in the order they are tested.
pub(crate) fn all() -> Vec<Runtime> {
    [
        vec![Runtime::new("native", "the built-in backend", || {
            Ok(Setup::on(["native"]))
        })],
        opencl::runtimes(),
        rocm::runtimes(),
        level_zero::runtimes(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

pub(crate) fn find(name: &str) -> Result<Runtime> {
    let found = all().into_iter().find(|runtime| runtime.name == name);
    found.with_context(|| format!("there is no runtime `{name}`"))
}

/// Accepts the name of a runtime on the command line.
pub(crate) fn names() -> PossibleValuesParser {
    let value = |runtime: Runtime| PossibleValue::new(runtime.name).help(runtime.about);
    PossibleValuesParser::new(all().into_iter().map(value))
}

/// A vendor's runtime, or a stand-in for one, in one configuration.
pub(crate) struct Runtime {
    pub(crate) name: &'static str,
    about: &'static str,
    set_up: Box<dyn Fn() -> Result<Setup>>,
}

impl Runtime {
    /// `set_up` fetches and builds what the runtime needs. Its error fails a test run, unless it is
    /// [`Unavailable`](crate::fetch::Unavailable).
    pub(crate) fn new(
        name: &'static str,
        about: &'static str,
        set_up: impl Fn() -> Result<Setup> + 'static,
    ) -> Self {
        Self {
            name,
            about,
            set_up: Box::new(set_up),
        }
    }

    pub(crate) fn set_up(&self) -> Result<Setup> {
        (self.set_up)()
    }
}

/// Test programs to run under a runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tests {
    pub(crate) package: &'static str,
    /// One `[[test]]`, else all that `cargo test` builds. A test that makes sense under one runtime
    /// only is declared with `test = false` and named here.
    pub(crate) target: Option<&'static str>,
}

/// The suite that every runtime passes.
pub(crate) const SUITE: Tests = Tests {
    package: "usm-tests",
    target: None,
};

/// A library that must give the same result on every runtime.
const STENCIL: Tests = Tests {
    package: "usm-stencil",
    target: None,
};

/// Judges all that a test program printed, for faults that leave its exit code 0.
pub(crate) type Check = fn(&str) -> Result<()>;

/// A runtime that is ready for use.
#[derive(Clone)]
pub(crate) struct Setup {
    pub(crate) env: Vec<(&'static str, OsString)>,
    /// Searched before the system's libraries.
    pub(crate) libraries: Vec<PathBuf>,
    /// The tests run once for each of these, as `USM_DEVICE`.
    pub(crate) devices: Vec<String>,
    pub(crate) tests: Vec<Tests>,
    /// Tests that cannot pass here: a part of their name, and why. They count as skipped.
    pub(crate) leave_out: &'static [(&'static str, &'static str)],
    pub(crate) check: Option<Check>,
}

impl Setup {
    /// The suite on each of these device filters, in an unchanged environment.
    pub(crate) fn on(devices: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            env: Vec::new(),
            libraries: Vec::new(),
            devices: devices.into_iter().map(Into::into).collect(),
            tests: vec![SUITE, STENCIL],
            leave_out: &[],
            check: None,
        }
    }

    pub(crate) fn env(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.env.push((name, value.into()));
        self
    }

    pub(crate) fn libraries(mut self, folder: PathBuf) -> Self {
        self.libraries.push(folder);
        self
    }

    /// A command that runs under this runtime.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.envs(self.env.iter().cloned());
        if !self.libraries.is_empty() {
            let inherited = std::env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
            let ours = self.libraries.iter().map(OsString::from);
            let folders: Vec<_> = ours.chain(inherited).collect();
            command.env("LD_LIBRARY_PATH", folders.join(OsStr::new(":")));
        }
        command
    }
}
