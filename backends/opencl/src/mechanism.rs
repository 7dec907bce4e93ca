//! The three ways in which OpenCL shares pointers with a device.

use cl3::ext::{
    CL_DEVICE_DEVICE_MEM_CAPABILITIES_INTEL, CL_DEVICE_HOST_MEM_CAPABILITIES_INTEL,
    CL_DEVICE_SVM_COARSE_GRAIN_BUFFER, CL_DEVICE_SVM_FINE_GRAIN_BUFFER,
    CL_UNIFIED_SHARED_MEMORY_ACCESS_INTEL,
};
use opencl3::device::Device;
use usm_core::{Error, Result};

use crate::intel;

const SETTING: &str = "USM_OPENCL_MECHANISM";

/// In order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mechanism {
    Usm,
    Fine,
    Coarse,
}

impl Mechanism {
    /// The best mechanism that the user allows.
    pub(crate) fn from_env() -> Result<Self> {
        Self::parse(
            &std::env::var_os(SETTING)
                .unwrap_or_default()
                .to_string_lossy(),
        )
    }

    fn parse(word: &str) -> Result<Self> {
        match word.trim().to_ascii_lowercase().as_str() {
            "" | "usm" => Ok(Self::Usm),
            "fine" => Ok(Self::Fine),
            "coarse" => Ok(Self::Coarse),
            _ => Err(Error::InvalidArgument(format!(
                "{SETTING} is {word:?}: use `usm`, `fine` or `coarse`"
            ))),
        }
    }

    /// The first mechanism from `best` on that the device has, or why it cannot be used.
    pub(crate) fn choose(
        device: Device,
        platform_has_usm: bool,
        best: Self,
    ) -> Result<Self, &'static str> {
        if device.available() != Ok(true) {
            return Err("the driver reports it as not available");
        }
        let svm = device.svm_mem_capability();
        let reaches =
            |kind| intel::capabilities(device, kind) & CL_UNIFIED_SHARED_MEMORY_ACCESS_INTEL != 0;
        let has = |mechanism: &Self| match mechanism {
            Self::Usm => {
                platform_has_usm
                    && reaches(CL_DEVICE_HOST_MEM_CAPABILITIES_INTEL)
                    && reaches(CL_DEVICE_DEVICE_MEM_CAPABILITIES_INTEL)
            }
            Self::Fine => svm & CL_DEVICE_SVM_FINE_GRAIN_BUFFER != 0,
            Self::Coarse => svm & CL_DEVICE_SVM_COARSE_GRAIN_BUFFER != 0,
        };
        [Self::Usm, Self::Fine, Self::Coarse]
            .into_iter()
            .filter(|&mechanism| mechanism >= best)
            .find(has)
            .ok_or("it has no shared virtual memory (SVM)")
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Usm => "Intel USM",
            Self::Fine => "fine-grained SVM",
            Self::Coarse => "coarse-grained SVM",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_is_one_of_three_words() {
        assert_eq!(Mechanism::parse(""), Ok(Mechanism::Usm));
        assert_eq!(Mechanism::parse(" Coarse "), Ok(Mechanism::Coarse));
        let error = Mechanism::parse("fin").unwrap_err().to_string();
        assert!(
            error.contains(SETTING) && error.contains("\"fin\""),
            "{error}"
        );
    }
}
