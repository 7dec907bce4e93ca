//! Level Zero's real loader and validation layer, over our test driver or Intel's own.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::{Runtime, Setup, Tests, opencl};
use crate::cargo;
use crate::fetch::{self, DEBIAN_LIB};

const DRIVER: &str = "usm-ze-driver";

pub(super) fn runtimes() -> Vec<Runtime> {
    vec![
        Runtime::new("level-zero", "Level Zero over our test driver", ours),
        Runtime::new(
            "level-zero-intel",
            "Intel's GPU driver 22.43 with no hardware: no bytes move",
            intel,
        ),
    ]
}

/// Adds the loader to `setup`, with `driver` as its only one.
fn under_loader(mut setup: Setup, driver: PathBuf, devices: &[u32]) -> Result<Setup> {
    let loader = fetch::conda("ze-loader", &["level-zero=1.33.1"])?;
    // First, because it needs the newer C++ library beside it.
    setup.libraries.insert(0, loader.join("lib"));
    setup.devices = devices.iter().map(|n| format!("level_zero:{n}")).collect();
    Ok(setup
        .env("ZE_ENABLE_ALT_DRIVERS", driver)
        .env("ZE_ENABLE_VALIDATION_LAYER", "1")
        .env("ZE_ENABLE_PARAMETER_VALIDATION", "1")
        .env("ZEL_ENABLE_BASIC_LEAK_CHECKER", "1"))
}

/// The leak checker prints its table at exit, and leaves the exit code alone. Tests end by trimming
/// their devices, which leaves only the one context that `usm` keeps for each driver.
fn no_leak<const DRIVERS: i64>(output: &str) -> Result<()> {
    let is_leak = |line: &&str| {
        line.split_once("LEAK = ").is_some_and(|(row, count)| {
            let is_kept =
                |count| row.contains("zeContextDestroy") && (1..=DRIVERS).contains(&count);
            !count.trim().parse().is_ok_and(is_kept)
        })
    };
    let leaks: Vec<_> = output.lines().filter(is_leak).collect();
    ensure!(
        leaks.is_empty(),
        "Level Zero objects leaked; does each test end with `Device::trim`?\n{}",
        leaks.join("\n")
    );
    Ok(())
}

/// Intel's GPU driver, and its compiler `libocloc`.
fn intel_libraries() -> Result<PathBuf> {
    Ok(fetch::debian("intel-gpu", &["intel-opencl-icd=22.43.*"])?.join(DEBIAN_LIB))
}

fn ours() -> Result<Setup> {
    let runtime = opencl::pocl7()?.libraries(intel_libraries()?);
    // Device 0 has a recent driver and a peer. Device 2 has a driver with no in-order lists.
    let mut setup = under_loader(runtime, cargo::product(DRIVER)?, &[0, 2])?;
    setup.check = Some(no_leak::<2>);
    setup
        .tests
        .extend(["strict", "backend"].map(|target| Tests {
            package: DRIVER,
            target: Some(target),
        }));
    Ok(setup)
}

fn intel() -> Result<Setup> {
    let libraries = intel_libraries()?;
    let driver = libraries.join("libze_intel_gpu.so.1");
    let ocloc = libraries.join("../../bin/ocloc");
    let mut setup = Setup::on(["level_zero"]).libraries(libraries);
    setup.check = Some(no_leak::<1>);
    setup.tests.push(Tests {
        package: "usm-tests",
        target: Some("narrow"),
    });
    setup.leave_out = &[("stencil_in", "no bytes move")];
    // Commands are written to a trace, which is thrown away. There is one device, because in this
    // mode the driver crashes when it is asked whether two are peers.
    Ok(under_loader(setup, driver, &[0])?
        .env("USM_TEST_NO_BYTES", "this driver moves no bytes")
        .env("USM_TEST_OCLOC", ocloc)
        .env("NEOReadDebugKeys", "1")
        .env("SetCommandStreamReceiver", "1")
        .env("AUBDumpCaptureFileName", "/dev/null")
        .env("ProductFamilyOverride", "tgllp"))
}

#[cfg(test)]
mod tests {
    use super::no_leak;

    #[test]
    fn an_unbalanced_row_fails_the_run() {
        let row = "zeEventCreate = 64    \\--->    zeEventDestroy = ";
        no_leak::<1>(&format!("{row}64\n")).unwrap();
        let error = no_leak::<1>(&format!("{row}63 ---> LEAK = 1\n")).unwrap_err();
        assert!(error.to_string().contains("zeEventCreate"));
    }

    #[test]
    fn only_one_context_for_each_driver_may_remain() {
        let row = "zeContextCreate = 2    \\--->    zeContextDestroy = 0 ---> LEAK = 2";
        no_leak::<2>(row).unwrap();
        no_leak::<1>(row).unwrap_err();
    }
}
