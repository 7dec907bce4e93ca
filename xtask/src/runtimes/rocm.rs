//! AMD's real runtimes, ROCr and HIP, over the simulated kernel driver in `tests/kfd-sim`.

use std::path::PathBuf;

use anyhow::Result;

use super::{Runtime, Setup, Tests};
use crate::cargo;
use crate::fetch::{self, DEBIAN_LIB};

/// The device filters that the suite runs on, over ROCm 6.3.3 and over ROCr 5.2.3.
const DEVICES: &[&str] = &["hip", "hsa"];
const OLD_DEVICES: &[&str] = &["hsa"];

/// Each target has one GPU and two, and runs with shared virtual memory and without.
#[rustfmt::skip]
const MACHINES: [(&str, &str, Machine); 6] = [
    ("rocm", "ROCm 6.3.3: two simulated gfx90a", Machine::new("gfx90a", 2, true)),
    ("rocm-gfx90a-1", "ROCm 6.3.3: one, without SVM", Machine::new("gfx90a", 1, false)),
    ("rocm-gfx942-1", "ROCm 6.3.3: one", Machine::new("gfx942", 1, true)),
    ("rocm-gfx942-2", "ROCm 6.3.3: two, without SVM", Machine::new("gfx942", 2, false)),
    ("rocm-gfx1100-1", "ROCm 6.3.3: one, without SVM", Machine::new("gfx1100", 1, false)),
    ("rocm-gfx1100-2", "ROCm 6.3.3: two", Machine::new("gfx1100", 2, true)),
];

pub(super) fn runtimes() -> Vec<Runtime> {
    let current = MACHINES.map(|(name, about, machine)| {
        Runtime::new(name, about, move || {
            // HIP's streams share the copy engines, where a stalled stream's copy can hold up another's.
            // So those of up to 16 KiB use kernels, as they do by default in later versions.
            let setup = simulated(rocm()?, DEVICES)?.env("GPU_FORCE_BLIT_COPY_SIZE", "16");
            Ok(machine.configure(setup))
        })
    });
    let old = Runtime::new("rocr5", "ROCr 5.2.3: two simulated gfx90a", || {
        Ok(Machine::new("gfx90a", 2, true).configure(simulated(old_rocr()?, OLD_DEVICES)?))
    });
    let hip = Runtime::new("hip", "the HIP backend's own tests", || {
        let mut setup = Machine::new("gfx90a", 2, true).configure(simulated(rocm()?, &["hip"])?);
        setup.tests = vec![Tests {
            package: "usm-hip",
            target: Some("hip_runtime"),
        }];
        Ok(setup)
    });
    let own = Runtime::new("kfd-sim", "the simulated AMD driver's own tests", || {
        direct("usm-kfd-sim", "runtimes")
    });
    let hsa = Runtime::new("hsa", "the HSA backend's own tests", || {
        direct("usm-hsa-tests", "backend")
    });
    [own, hip, hsa]
        .into_iter()
        .chain(current)
        .chain([old])
        .collect()
}

#[derive(Clone, Copy)]
struct Machine {
    target: &'static str,
    gpus: u8,
    svm: bool,
}

impl Machine {
    const fn new(target: &'static str, gpus: u8, svm: bool) -> Self {
        Self { target, gpus, svm }
    }

    fn configure(self, setup: Setup) -> Setup {
        let flag = |on| if on { "1" } else { "0" };
        setup
            .env("KFD_SIM_TARGET", self.target)
            .env("KFD_SIM_GPUS", self.gpus.to_string())
            .env("KFD_SIM_SVM", flag(self.svm))
            // Two GPUs test ROCr as users run it. One makes misuse of small allocations fault.
            .env("HSA_DISABLE_FRAGMENT_ALLOCATOR", flag(self.gpus == 1))
    }
}

fn rocm() -> Result<PathBuf> {
    let packages = ["hip-runtime-amd=6.3.3", "rocr-runtime=6.3.3"];
    Ok(fetch::conda("rocm", &packages)?.join("lib"))
}

fn old_rocr() -> Result<PathBuf> {
    let packages = ["libhsa-runtime64-1=5.2.3-*", "libhsakmt1=5.2.3*"];
    Ok(fetch::debian("rocr5", &packages)?.join(DEBIAN_LIB))
}

fn simulated(libraries: PathBuf, devices: &[&str]) -> Result<Setup> {
    Ok(Setup::on(devices.iter().copied())
        .libraries(libraries)
        .env("LD_PRELOAD", cargo::example("usm-kfd-sim")?)
        .env(
            "USM_TEST_NO_KERNELS",
            "the simulator runs no GPU instructions",
        )
        // On gfx942 HIP would write kernel arguments to device memory with the CPU.
        .env("HIP_FORCE_DEV_KERNARG", "0"))
}

/// These tests call the runtimes directly, and start a process for each machine that they need.
fn direct(package: &'static str, target: &'static str) -> Result<Setup> {
    let mut setup = simulated(rocm()?, &["gpu"])?.env("OLD_ROCR_LIBRARIES", old_rocr()?);
    setup.tests = vec![Tests {
        package,
        target: Some(target),
    }];
    Ok(setup)
}
