//! `cargo xtask bindings`: writes the generated part of each `-sys` crate and the C header,
//! or with `--check` compares them. Runs in the workspace's folder.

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

    let mut files = vec![("crates/usm-capi/include/usm.h", c_header()?)];
    for api in apis::ALL {
        let includes = [(api.headers)()?, builtin.trim().into()];
        let module = generate::module(api, &includes).context(api.output)?;
        files.push((api.output, module));
    }
    let mut stale = Vec::new();
    for (path, text) in files {
        if fs::read_to_string(path).is_ok_and(|committed| committed == text) {
            println!("{path} is up to date");
        } else if check {
            stale.push(path);
        } else {
            fs::write(path, text).context(path)?;
            println!("wrote {path}");
        }
    }
    ensure!(
        stale.is_empty(),
        "out of date: {}; run `cargo xtask bindings`",
        stale.join(", ")
    );
    Ok(())
}

fn c_header() -> Result<String> {
    let config = cbindgen::Config::from_file("crates/usm-capi/cbindgen.toml");
    let builder = cbindgen::Builder::new()
        .with_config(config.map_err(anyhow::Error::msg)?)
        .with_src("crates/usm-capi/src/lib.rs");
    let mut header = Vec::new();
    builder.generate()?.write(&mut header);
    Ok(String::from_utf8(header)?)
}

/// Finds `path` among the modules that [`fetch::pip`] installed in `prefix`.
fn in_wheel(prefix: &Path, path: &str) -> Result<PathBuf> {
    let prefix = glob::Pattern::escape(&prefix.to_string_lossy());
    let found = glob::glob(&format!("{prefix}/lib*/python*/*-packages/{path}"))?.next();
    Ok(found.with_context(|| format!("the wheel has no {path}"))??)
}
