//! PyTorch's and RMM's allocators, through C++ shims that are compiled where the benchmark runs.
//!
//! That takes `c++` or `CXX`, and the CUDA toolkit in `CUDA_HOME` or `/usr/local/cuda`. PyTorch is the
//! one that `python3` has.

use std::env::var_os;
use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use tempfile::TempDir;

use super::cuda::{Block, Gpu, Usage};
use super::{Handle, Peers, functions};
use crate::allocator::Allocator;

const SOURCES: [(&str, &str); 3] = [
    ("peer.hpp", include_str!("../../shims/peer.hpp")),
    ("rmm.cpp", include_str!("../../shims/rmm.cpp")),
    ("torch.cpp", include_str!("../../shims/torch.cpp")),
];

/// The compiled libraries, or why each is missing.
pub(crate) struct Shims {
    pub(crate) torch: Result<PathBuf>,
    pub(crate) rmm: Result<PathBuf>,
    _folder: TempDir,
}

impl Shims {
    pub(super) fn compile(peers: &Peers) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        for (name, source) in SOURCES {
            std::fs::write(folder.path().join(name), source)?;
        }
        let (torch, rmm) = std::thread::scope(|scope| {
            let torch = scope.spawn(|| torch(folder.path()));
            let rmm = rmm(folder.path(), peers);
            (torch.join(), rmm)
        });
        Ok(Self {
            torch: torch.map_err(|_| anyhow!("a thread panicked"))?,
            rmm,
            _folder: folder,
        })
    }
}

fn torch(folder: &Path) -> Result<PathBuf> {
    let script = "import importlib.util as u; print(u.find_spec('torch').origin)";
    let found = output(Command::new("python3").args(["-c", script]));
    let found = PathBuf::from(found.ok().context("python3 has no PyTorch")?.trim());
    let libraries = ["lib/libc10_cuda.so", "lib/libc10.so"].map(|it| found.with_file_name(it));
    compile(
        &folder.join("torch.cpp"),
        &[found.with_file_name("include")],
        &libraries,
    )
}

fn rmm(folder: &Path, peers: &Peers) -> Result<PathBuf> {
    let (rmm, logger) = (peers.find("librmm")?, peers.find("rapids_logger")?);
    let headers = [
        rmm.join("include"),
        rmm.join("include/rapids"),
        logger.join("include"),
    ];
    let libraries = [
        rmm.join("lib64/librmm.so"),
        logger.join("lib64/librapids_logger.so"),
    ];
    compile(&folder.join("rmm.cpp"), &headers, &libraries)
}

fn compile(source: &Path, headers: &[PathBuf], libraries: &[PathBuf]) -> Result<PathBuf> {
    let cuda = PathBuf::from(var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
    let shim = source.with_extension("so");
    let mut compiler = Command::new(var_os("CXX").unwrap_or("c++".into()));
    compiler.args(["-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-w"]);
    compiler.args(["-Wl,--no-as-needed,--no-undefined", "-o"]);
    compiler.args([&shim, source]);
    for folder in headers.iter().chain([&cuda.join("include")]) {
        compiler.arg("-I").arg(folder);
    }
    for library in libraries.iter().chain([&cuda.join("lib64/libcudart.so")]) {
        compiler
            .arg(library)
            .args(["-Xlinker", "-rpath", "-Xlinker"]);
        compiler.arg(library.with_file_name(""));
    }
    output(&mut compiler).map(|_| shim)
}

/// What a command prints. If it fails, the error has the start of its complaint.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = (command.output()).with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{program} ended with {}: {complaint:.1000}",
        output.status
    );
    Ok(String::from_utf8(output.stdout)?)
}

functions!(Api {
    fn peer_error() -> *const c_char;
    fn peer_open(*const c_char, c_int, usize) -> Handle;
    fn peer_close(Handle);
    fn peer_allocate(Handle, Handle, usize) -> Handle;
    fn peer_free(Handle, Handle, Handle, usize);
});

functions!(UsageApi {
    fn peer_usage(Handle, &mut u64, &mut u64);
});

impl Api {
    #[cold]
    fn error(&self) -> anyhow::Error {
        // SAFETY: the text is a C string until this thread's next failure.
        let text = unsafe { CStr::from_ptr((self.peer_error)()) };
        anyhow!("{}", text.to_string_lossy())
    }
}

/// An allocator behind a shim.
pub(crate) struct Shim<'a> {
    gpu: &'a Gpu,
    path: &'a Path,
    api: Api,
    peer: Handle,
}

impl<'a> Shim<'a> {
    pub(crate) fn open(gpu: &'a Gpu, path: &'a Path, mode: &CStr) -> Result<Self> {
        let api = Api::load(path)?;
        // SAFETY: the mode is a C string.
        let peer = unsafe { (api.peer_open)(mode.as_ptr(), gpu.ordinal, gpu.memory_bytes) };
        let peer = peer.non_null().ok_or_else(|| api.error())?;
        Ok(Self {
            gpu,
            path,
            api,
            peer,
        })
    }

    /// Only PyTorch's shim tells.
    pub(crate) fn usage(&self) -> Result<Usage> {
        let (api, mut peak_bytes, mut calls) = (UsageApi::load(self.path)?, 0, 0);
        // SAFETY: the peer is open, and from the same library.
        unsafe { (api.peer_usage)(self.peer, &mut peak_bytes, &mut calls) };
        let calls = Some(calls);
        Ok(Usage { peak_bytes, calls })
    }
}

impl Allocator for Shim<'_> {
    type Stream = Handle;
    type Block = Block;

    fn stream(&self, number: usize) -> Result<Handle> {
        self.gpu.stream(number)
    }

    fn enter(&self) -> Result<()> {
        self.gpu.enter()
    }

    #[inline(always)]
    fn allocate(&self, stream: &Handle, bytes: usize) -> Result<Block> {
        // SAFETY: the peer is open, and streams are never destroyed.
        let block = unsafe { (self.api.peer_allocate)(self.peer, *stream, bytes) };
        let address = block.non_null().ok_or_else(|| self.api.error())?.0 as _;
        Ok(Block { address, bytes })
    }

    #[inline(always)]
    unsafe fn free(&self, stream: &Handle, Block { address, bytes }: Block) -> Result<()> {
        // SAFETY: the caller vouches for the block and its stream.
        unsafe { (self.api.peer_free)(self.peer, *stream, Handle(address as _), bytes) };
        Ok(())
    }

    fn address(block: &Block) -> *const u8 {
        block.address as _
    }
}

impl Drop for Shim<'_> {
    fn drop(&mut self) {
        // SAFETY: the peer is open, and not used again.
        unsafe { (self.api.peer_close)(self.peer) };
    }
}
