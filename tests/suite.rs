//! The conformance suite, on the device that `USM_DEVICE` selects.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};
use usm_conformance::Outcome;

fn main() -> ExitCode {
    let trials = usm_conformance::tests().map(|test| {
        Trial::ignorable_test(test.name(), || {
            match usm_tests::runner(&usm::Device::from_env()?).run(test) {
                Outcome::Passed => Ok(Completion::Completed),
                Outcome::Skipped(reason) => Ok(Completion::ignored_with(reason)),
                Outcome::Failed(message) => Err(message.into()),
            }
        })
    });
    let arguments = Arguments {
        test_threads: Some(1),
        ..Arguments::from_args()
    };
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
