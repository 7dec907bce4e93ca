//! As much of HIP as the tests need.

use libloading::Library;

use crate::{load, ok};

const COPY_DEFAULT: u32 = 4;
const STREAM_NON_BLOCKING: u32 = 1;

pub(crate) struct Hip {
    pub(crate) library: &'static Library,
    pub(crate) stream: u64,
}

impl Hip {
    /// A new stream on the current device.
    pub(crate) fn open() -> Self {
        let (library, mut stream) = (load("libamdhip64.so.6"), 0);
        ok!(
            library,
            hipStreamCreateWithFlags(&raw mut stream, STREAM_NON_BLOCKING)
        );
        Self { library, stream }
    }

    pub(crate) fn device(&self, len: usize) -> u64 {
        let mut address = 0;
        ok!(self.library, hipMalloc(&raw mut address, len));
        address
    }

    pub(crate) fn host(&self, len: usize) -> u64 {
        let mut address = 0;
        ok!(self.library, hipHostMalloc(&raw mut address, len, 0));
        address
    }

    pub(crate) fn copy(&self, to: u64, from: u64, len: usize) {
        ok!(
            self.library,
            hipMemcpyAsync(to, from, len, COPY_DEFAULT, self.stream)
        );
    }

    pub(crate) fn finish(&self) {
        ok!(self.library, hipStreamSynchronize(self.stream));
    }

    /// Downloads to pageable memory.
    pub(crate) fn to_vec(&self, from: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0_u8; len];
        self.copy(bytes.as_mut_ptr() as u64, from, len);
        self.finish();
        bytes
    }
}

/// Compiles a code object with hiprtc.
pub(crate) fn compile(source: &std::ffi::CStr, target: &str) -> Vec<u8> {
    let (library, mut program, mut len) = (load("libhiprtc.so.6"), 0_u64, 0_usize);
    let option = format!("--offload-arch={target}\0");
    let options = [option.as_ptr()];
    ok!(
        library,
        hiprtcCreateProgram(
            &raw mut program,
            source.as_ptr(),
            c"test.hip".as_ptr(),
            0,
            0,
            0
        )
    );
    ok!(library, hiprtcCompileProgram(program, 1, options.as_ptr()));
    ok!(library, hiprtcGetCodeSize(program, &raw mut len));
    let mut code = vec![0; len];
    ok!(library, hiprtcGetCode(program, code.as_mut_ptr()));
    code
}
