//! `cargo xtask bindings`: writes the generated part of each `-sys` crate, or with `--check`
//! compares it. Runs in the workspace's folder.

mod apis;
mod generate;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xtask::fetch;

fn main() -> Result<()> {
    let check = std::env::args().any(|argument| argument == "--check");
    // A pinned libclang, so that the output is the same on every machine.
    let wheel = fetch::pip("libclang", &["libclang==18.1.1"])?;
    let libclang = in_wheel(&wheel, "clang/native")?;
    // SAFETY: the process has one thread.
    unsafe { std::env::set_var("LIBCLANG_PATH", libclang) };
    // The wheel lacks a compiler's own headers, such as `stddef.h`.
    let builtin = fetch::output(Command::new("cc").arg("-print-file-name=include"))?;

    let mut stale = Vec::new();
    for api in apis::ALL {
        let includes = [(api.headers)()?, builtin.trim().into()];
        let module = generate::module(api, &includes).context(api.output)?;
        if fs::read_to_string(api.output).is_ok_and(|committed| committed == module) {
            println!("{} is up to date", api.output);
        } else if check {
            stale.push(api.output);
        } else {
            fs::write(api.output, module).context(api.output)?;
            println!("wrote {}", api.output);
        }
    }
    ensure!(
        stale.is_empty(),
        "out of date: {}; run `cargo xtask bindings`",
        stale.join(", ")
    );
    Ok(())
}

/// Finds `path` among the modules that [`fetch::pip`] installed in `prefix`.
fn in_wheel(prefix: &Path, path: &str) -> Result<PathBuf> {
    let prefix = glob::Pattern::escape(&prefix.to_string_lossy());
    let found = glob::glob(&format!("{prefix}/lib*/python*/*-packages/{path}"))?.next();
    Ok(found.with_context(|| format!("the wheel has no {path}"))??)
}
