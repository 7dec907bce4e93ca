//! Programs in C and C++, built by `pkg-config`'s flags against an installed copy of the library,
//! and PyTorch where it has a GPU.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

const HERE: &str = env!("CARGO_MANIFEST_DIR");
const SHARED: &str = "libusm_capi.so";
const STATIC: &str = "libusm_capi.a";

fn output(command: &mut Command) -> Result<String, Failed> {
    let ended = command.output()?;
    if !ended.status.success() {
        let said = String::from_utf8_lossy(&ended.stderr);
        return Err(format!("{command:?}: {}\n{said}", ended.status).into());
    }
    Ok(String::from_utf8(ended.stdout)?)
}

/// Cargo puts the libraries beside this program.
fn built(library: &str) -> Result<PathBuf, Failed> {
    Ok(std::env::current_exe()?.with_file_name(library))
}

fn run(source: &str, library: &str) -> Result<Completion, Failed> {
    let (compiler, standard) = match source.ends_with(".c") {
        true => ("cc", "-std=c99"),
        false => ("c++", "-std=c++17"),
    };
    if !cfg!(target_os = "linux") {
        return Ok(Completion::ignored_with("it is written for Linux"));
    }
    let is_missing = |tool: &&str| output(Command::new(tool).arg("--version")).is_err();
    if let Some(tool) = [compiler, "pkg-config"].into_iter().find(is_missing) {
        return Ok(Completion::ignored_with(format!("there is no `{tool}`")));
    }
    let prefix = tempfile::tempdir()?;
    let (prefix, here) = (prefix.path(), Path::new(HERE));
    for (file, folder) in [
        (here.join("include/usm.h"), "include"),
        (here.join("usm.pc"), "lib/pkgconfig"),
        (built(library)?, "lib"),
    ] {
        let mut install = Command::new("install");
        output(install.arg("-Dt").arg(prefix.join(folder)).arg(file))?;
    }
    let flags = output(
        Command::new("pkg-config")
            .args([
                "--cflags",
                "--libs",
                concat!("usm = ", env!("CARGO_PKG_VERSION")),
            ])
            .args((library == STATIC).then_some("--static"))
            .env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig")),
    )?;
    let program = prefix.join("program");
    output(
        Command::new(compiler)
            .args([
                standard,
                "-Wall",
                "-Wextra",
                "-Wpedantic",
                "-Werror",
                "-pthread",
            ])
            .arg(here.join("tests").join(source))
            .args(flags.split_whitespace())
            .arg("-o")
            .arg(&program),
    )?;
    let mut program = Command::new(program);
    program.env("LD_LIBRARY_PATH", library_path(prefix));
    program.env("USM_DEBUG", if source == "guards.c" { "1" } else { "0" });
    output(&mut program).map(|_| Completion::Completed)
}

/// The prefix's libraries, and then those of the runtime under test.
fn library_path(prefix: &Path) -> std::ffi::OsString {
    let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    [prefix.join("lib").into(), inherited].join(":".as_ref())
}

fn pytorch() -> Result<Completion, Failed> {
    let probe = "import torch; assert torch.cuda.is_available()";
    if output(Command::new("python3").args(["-c", probe])).is_err() {
        return Ok(Completion::ignored_with("there is no PyTorch with a GPU"));
    }
    let script = Path::new(HERE).join("tests/torch_pool.py");
    output(Command::new("python3").arg(script).arg(built(SHARED)?)).map(|_| Completion::Completed)
}

fn main() -> ExitCode {
    let trials = vec![
        Trial::ignorable_test("c_with_the_shared_library", || run("api.c", SHARED)),
        Trial::ignorable_test("c_with_the_static_library", || run("api.c", STATIC)),
        Trial::ignorable_test("cpp_with_threads", || run("threads.cpp", SHARED)),
        Trial::ignorable_test("a_panic_is_a_status", || run("guards.c", SHARED)),
        Trial::ignorable_test("pytorch_on_the_pool", pytorch),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
