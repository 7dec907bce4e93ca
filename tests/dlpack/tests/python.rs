//! Runs `exchange.py`: with a pinned NumPy on `native`, and with PyTorch where it has a GPU.

use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use xtask::fetch;

fn exchange(mut python: Command, class: &str, device: &str) -> Result<Completion, Failed> {
    let name = format!(
        "{}usm_dlpack_tests{}",
        std::env::consts::DLL_PREFIX,
        std::env::consts::DLL_SUFFIX
    );
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/exchange.py"));
    python
        .arg(class)
        .arg(std::env::current_exe()?.with_file_name(name));
    fetch::output(python.env("USM_DEVICE", device))?;
    Ok(Completion::Completed)
}

fn numpy() -> Result<Completion, Failed> {
    let prefix = match fetch::pip("numpy", &["numpy==2.2.6"]) {
        Err(error) if error.is::<fetch::Unavailable>() => {
            return Ok(Completion::ignored_with(format!("{error:#}")));
        }
        prefix => glob::Pattern::escape(&prefix?.to_string_lossy()),
    };
    let modules = glob::glob(&format!("{prefix}/lib*/python*/*-packages"))?.next();
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", modules.ok_or("pip installed nothing")??);
    exchange(python, "NumPy", "native")
}

fn pytorch() -> Result<Completion, Failed> {
    let probe = "import numpy, torch; assert torch.cuda.is_available()";
    if fetch::output(Command::new("python3").args(["-c", probe])).is_err() {
        return Ok(Completion::ignored_with("there is no PyTorch with a GPU"));
    }
    exchange(Command::new("python3"), "PyTorch", "cuda:0")
}

fn main() -> ExitCode {
    let trials = vec![
        Trial::ignorable_test("dlpack_with_numpy", numpy),
        Trial::ignorable_test("dlpack_with_pytorch", pytorch),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
