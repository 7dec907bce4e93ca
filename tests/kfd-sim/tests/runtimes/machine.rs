//! Runs the body of a test in a new process for each simulated machine.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use usm_kfd_sim_control::FAULT_STATUS;

const CHILD: &str = "KFD_SIM_TEST_CHILD";
/// Printed once the body has returned, since a process can end with status 0 before that.
const FINISHED: &str = "the body has finished";

/// The environment of a process.
#[derive(Clone, Debug, Default)]
pub(crate) struct Machine(Vec<(&'static str, String)>);

impl Machine {
    pub(crate) fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.0.push((name, value.to_string()));
        self
    }
}

/// One gfx90a under ROCm 6.3.
pub(crate) fn one() -> Machine {
    Machine::default()
}

pub(crate) fn two() -> Machine {
    one().with("KFD_SIM_GPUS", 2)
}

/// Two gfx90a under ROCr 5.2.
pub(crate) fn old() -> Machine {
    let libraries = std::env::var("OLD_ROCR_LIBRARIES").expect("xtask sets OLD_ROCR_LIBRARIES");
    two().with("LD_LIBRARY_PATH", libraries)
}

/// `machine` as each target.
pub(crate) fn targets(machine: Machine) -> Vec<Machine> {
    let target = |name| machine.clone().with("KFD_SIM_TARGET", name);
    ["gfx90a", "gfx942", "gfx1100"].map(target).into()
}

/// Each target with one GPU and no SVM, and with two GPUs and SVM.
pub(crate) fn current() -> Vec<Machine> {
    [targets(one().with("KFD_SIM_SVM", 0)), targets(two())].concat()
}

/// A setting of the machine that the body runs on.
pub(crate) fn setting(name: &str, default: &str) -> String {
    std::env::var(name).unwrap_or(default.into())
}

pub(crate) fn has_svm() -> bool {
    setting("KFD_SIM_SVM", "1") == "1"
}

/// How each process ended, and all it printed.
#[must_use]
pub(crate) struct Ended(Vec<(Machine, ExitStatus, String)>);

/// Runs `body`, a closure written in the test itself, on each machine. Call it once in a test.
pub(crate) fn on(machines: impl IntoIterator<Item = Machine>, body: impl FnOnce()) -> Ended {
    if std::env::var_os(CHILD).is_some() {
        let no_core = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: these only end a process that hangs, and keep one that crashes from dumping.
        unsafe {
            libc::alarm(90);
            libc::setrlimit(libc::RLIMIT_CORE, &no_core);
        }
        body();
        eprintln!("{FINISHED}");
        std::process::exit(0);
    }
    let test = std::any::type_name_of_val(&body).trim_end_matches("::{{closure}}");
    let (_crate, test) = test.split_once("::").expect("a test has a path");
    let run = |machine: Machine| {
        let mut child = Command::new(std::env::current_exe().expect("the test has a file"));
        child.args(["--exact", test, "--nocapture"]).env(CHILD, "1");
        let output = child
            .envs(machine.0.clone())
            .output()
            .expect("the test starts");
        (
            machine,
            output.status,
            String::from_utf8_lossy(&output.stderr).into(),
        )
    };
    Ended(machines.into_iter().map(run).collect())
}

impl Ended {
    #[track_caller]
    fn all(self, expected: impl Fn(ExitStatus, &str) -> bool) {
        for (machine, status, printed) in self.0 {
            assert!(
                expected(status, &printed),
                "{machine:?}: {status}\n{printed}"
            );
        }
    }

    /// The body returned, and the process then exited with status 0.
    #[track_caller]
    pub(crate) fn passes(self) {
        self.all(|status, printed| status.success() && printed.contains(FINISHED));
    }

    /// The simulator stopped the process, in a line with all these words.
    #[track_caller]
    pub(crate) fn stops(self, words: &[&str]) {
        self.all(|status, printed| {
            let says = |line: &str| words.iter().all(|word| line.contains(word));
            status.code() == Some(FAULT_STATUS)
                && printed
                    .lines()
                    .any(|line| line.starts_with("kfd-sim: ") && says(line))
        });
    }

    /// The process printed `last_words`, and was then killed by `signal`.
    #[track_caller]
    pub(crate) fn dies(self, last_words: &str, signal: i32) {
        self.all(|status, printed| status.signal() == Some(signal) && printed.trim() == last_words);
    }
}
