//! Opening the runtime.

use std::ffi::c_int;

use usm_core::support::{ROCM_DIR, open_library};
use usm_core::{Error, Result};
use usm_cuda_common::{Driver, Failure, Outcome, check};
use usm_hip_sys::{Api, LIBRARIES, hipError_t};

use crate::prefetch::SideStreams;

/// HIP 5, which is opened only to say why it is refused.
const OLD_LIBRARY: &str = if cfg!(windows) {
    "amdhip64.dll"
} else {
    "libamdhip64.so.5"
};

/// A runtime of a known version that has a device.
#[derive(Default)]
pub(crate) struct Runtime {
    pub(crate) api: Api,
    /// The major, minor and patch numbers.
    pub(crate) version: [c_int; 3],
    pub(crate) side_streams: SideStreams,
}

fn unavailable(why: &str) -> Error {
    Error::Unavailable(format!("hip: {why}; install ROCm 6 or 7"))
}

impl Runtime {
    pub(crate) fn open() -> Result<Self> {
        // SAFETY: a library of such a name is HIP. Of an old one, only its version is asked.
        let open = |names| open_library(names, Some(ROCM_DIR), |path| unsafe { Api::open(path) });
        let api = open(&LIBRARIES).or_else(|causes| open(&[OLD_LIBRARY]).map_err(|_| causes));
        Self::start(api.map_err(|causes| unavailable(&causes))?)
    }

    fn start(api: Api) -> Result<Self> {
        let mut hip = Self {
            api,
            ..Self::default()
        };
        let mut version = 0;
        // SAFETY: in every version of HIP, the call writes one integer.
        let asked = unsafe { call!(hip.hipRuntimeGetVersion(&mut version)) };
        asked.map_err(|failure| hip.refusal(failure))?;
        hip.version = [
            version / 10_000_000,
            version / 100_000 % 100,
            version % 100_000,
        ];
        if let [major @ ..6, minor, _] = hip.version {
            let why =
                format!("HIP {major}.{minor} is too old, as its structures and constants differ");
            return Err(unavailable(&why));
        }
        hip.device_count().map_err(|failure| hip.refusal(failure))?;
        Ok(hip)
    }

    fn refusal(&self, failure: Failure) -> Error {
        failure.refusal(self, "check that `rocminfo` shows a GPU, that this user may open /dev/kfd, and HIP_VISIBLE_DEVICES")
    }

    /// The outcome of `call`, given its status, or `None` if the runtime lacks it.
    #[inline]
    pub(crate) fn check(&self, call: &'static str, status: Option<hipError_t>) -> Outcome {
        let status = status.unwrap_or(hipError_t::hipErrorSharedObjectSymbolNotFound);
        if status != hipError_t::hipSuccess && status != hipError_t::hipErrorNotReady {
            // SAFETY: the call has no preconditions. It clears the thread's last error, which the
            // application would otherwise blame on its own next kernel.
            self.api.hipGetLastError.map(|clear| unsafe { clear() });
        }
        check(call, status.0.cast_signed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    unsafe extern "C" fn gives<const VALUE: c_int>(out: *mut c_int) -> hipError_t {
        // SAFETY: callers pass room for an integer.
        unsafe { out.write(VALUE) };
        hipError_t::hipSuccess
    }

    extern "C" fn no_device(_: *mut c_int) -> hipError_t {
        hipError_t::hipErrorNoDevice
    }

    fn of_version<const VERSION: c_int>() -> Api {
        Api {
            hipRuntimeGetVersion: Some(gives::<VERSION>),
            hipGetDeviceCount: Some(gives::<1>),
            ..Api::default()
        }
    }

    fn assert_unavailable(api: Api, cause: &str) {
        match Runtime::start(api).map(|hip| hip.version) {
            Err(Error::Unavailable(text)) => assert!(text.contains(cause), "{text}"),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn hip_6_and_7_are_taken_and_5_is_refused() {
        let version = |api| Runtime::start(api).unwrap().version;
        assert_eq!(version(of_version::<60_342_134>()), [6, 3, 42134]);
        assert_eq!(version(of_version::<70_152_802>()), [7, 1, 52802]);
        assert_unavailable(of_version::<50_731_921>(), "HIP 5.7 is too old");
    }

    #[test]
    fn a_library_that_is_not_hip_is_unavailable() {
        assert_unavailable(Api::default(), "hipRuntimeGetVersion");
    }

    #[test]
    fn a_runtime_without_a_gpu_is_unavailable() {
        let mut api = of_version::<60_000_000>();
        api.hipGetDeviceCount = Some(no_device);
        assert_unavailable(api, "hipGetDeviceCount failed with hipErrorNoDevice (100)");
    }

    #[test]
    fn a_device_that_cannot_be_described_is_unusable() {
        let hip = Runtime::start(of_version::<60_000_000>()).unwrap();
        let found = usm_cuda_common::devices(hip).unwrap();
        assert!(
            matches!(&found[..], [usm_core::Found::Unusable { reason, .. }] if reason.contains("hipDeviceGetAttribute"))
        );
    }
}
