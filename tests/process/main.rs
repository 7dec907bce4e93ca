//! Tests of what a whole process does. Each runs in a child, which is this program again.

mod exit;
mod fake;
#[cfg(unix)]
mod fork;
mod insight;
mod kernels;
mod selection;
#[cfg(target_os = "linux")]
mod sharing;
#[cfg(target_os = "linux")]
mod threads;

use std::process::{Command, ExitCode, Output};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

/// Holds the name of the test that a child is to run.
const CHILD: &str = "USM_TEST_CHILD";

struct Test {
    path: &'static str,
    /// What the child does. The test passes if it then ends with code 0.
    body: fn() -> usm::Result<()>,
    /// Starts the child, as often and in whatever environment the test needs.
    start: fn(Command) -> Result<Completion, Failed>,
}

impl Test {
    fn name(&self) -> &'static str {
        self.path.trim_start_matches("process::")
    }
}

/// The tests of a module: each child's function, and what starts it.
macro_rules! tests {
    ($($body:ident: $start:expr,)+) => {
        pub(crate) const TESTS: &[crate::Test] = &[$(crate::Test {
            path: concat!(module_path!(), "::", stringify!($body)),
            body: $body,
            start: $start,
        }),+];
    };
}
use tests;

fn succeeds(child: &mut Command) -> Result<Output, Failed> {
    let output = child.output()?;
    let (status, errors) = (output.status, String::from_utf8_lossy(&output.stderr));
    match status.success() {
        true => Ok(output),
        false => Err(format!("the child ended with {status}\n{errors}").into()),
    }
}

fn once(mut child: Command) -> Result<Completion, Failed> {
    succeeds(&mut child).map(|_| Completion::Completed)
}

/// Ends a process that hangs.
fn limit_time() {
    #[cfg(unix)]
    // SAFETY: it only sets this process's timer.
    unsafe {
        libc::alarm(60);
    }
}

fn main() -> usm::Result<ExitCode> {
    let groups = [
        exit::TESTS,
        #[cfg(unix)]
        fork::TESTS,
        insight::TESTS,
        kernels::TESTS,
        selection::TESTS,
        #[cfg(target_os = "linux")]
        sharing::TESTS,
        #[cfg(target_os = "linux")]
        threads::TESTS,
    ];
    let mut tests = groups.into_iter().flatten();
    if let Ok(name) = std::env::var(CHILD) {
        limit_time();
        let test = tests.find(|test| test.name() == name);
        return (test.expect("no such test").body)().map(|()| ExitCode::SUCCESS);
    }
    let trials = tests.map(|test| {
        Trial::ignorable_test(test.name(), || {
            let mut child = Command::new(std::env::current_exe()?);
            child.env(CHILD, test.name());
            (test.start)(child)
        })
    });
    Ok(libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code())
}
