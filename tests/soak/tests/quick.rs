//! Each long run, cut short, on `native`.

use std::process::Command;

fn soak(arguments: &str) -> String {
    let mut soak = Command::new(env!("CARGO_BIN_EXE_usm-soak"));
    soak.args(arguments.split(' ')).args(["--timeout", "240"]);
    let output = soak
        .env("USM_DEVICE", "native")
        .output()
        .expect("no program");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{}\n{text}", output.status);
    text
}

#[test]
fn programs_of_every_operation_match_the_model() {
    let text = soak("model --operations 50000");
    assert!(text.contains("out of memory"), "no limit was met:\n{text}");
    let has_stitched = !text.contains("pages stitched 0");
    assert!(has_stitched || !cfg!(target_os = "linux"), "{text}");
}

#[test]
fn every_failure_of_the_driver_is_survived() {
    soak("faults --programs 2 --stride 7");
}

#[test]
fn a_kernel_that_traps_gives_an_error() {
    soak("trap");
}

#[test]
fn threads_and_queues_leave_nothing_behind() {
    soak("threads 2000");
}

#[test]
fn allocations_leave_nothing_behind() {
    soak("allocations 1000000");
}
