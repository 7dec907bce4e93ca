//! OpenCL runtimes for the CPU.

use std::path::Path;

use anyhow::Result;

use super::{Runtime, Setup};
use crate::fetch::{self, DEBIAN_LIB};

pub(super) fn runtimes() -> Vec<Runtime> {
    vec![
        Runtime::new("pocl", "PoCL 3.1: fine-grained SVM", pocl),
        Runtime::new(
            "pocl-coarse",
            "PoCL 3.1, held to coarse-grained SVM",
            || Ok(pocl()?.env("USM_OPENCL_MECHANISM", "coarse")),
        ),
        Runtime::new("pocl7", "PoCL 7.1: Intel's USM extension", pocl7),
        Runtime::new("intel-cpu", "Intel's CPU runtime 2026.2", intel_cpu),
    ]
}

/// Makes `driver`, in `libraries` beside a loader, the only OpenCL platform.
fn only(libraries: &Path, driver: &str) -> Result<Setup> {
    let driver = libraries.join(driver);
    let vendors = fetch::cached("icd", &driver, |folder| {
        let line = format!("{}\n", driver.display());
        Ok(std::fs::write(folder.join("driver.icd"), line)?)
    })?;
    Ok(Setup::on(["opencl"])
        .libraries(libraries.into())
        .env("OCL_ICD_VENDORS", vendors)
        .env("OCL_ICD_FILENAMES", ""))
}

fn pocl() -> Result<Setup> {
    let packages = [
        "libpocl2=3.1-*",
        "libpocl2-common=3.1-*",
        "ocl-icd-libopencl1",
    ];
    let root = fetch::debian("pocl", &packages)?;
    only(&root.join(DEBIAN_LIB), "libpocl.so.2")
}

fn pocl7() -> Result<Setup> {
    let root = fetch::conda("pocl7", &["pocl-cpu=7.1", "ocl-icd=2.3"])?;
    only(&root.join("lib"), "libpocl.so.2")
}

fn intel_cpu() -> Result<Setup> {
    let packages = [
        "intel-opencl-rt==2026.2.1",
        "intel-cmplr-lib-rt==2026.2.1",
        "tbb==2023.2.0",
        "tcmlib==1.6.0",
    ];
    let root = fetch::pip("intel-cpu", &packages)?;
    only(&root.join("lib"), "libintelocl.so")
}
