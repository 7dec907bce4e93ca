//! Building the workspace, and finding what was built.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The workspace's folder.
pub(crate) fn root() -> &'static Path {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    here.parent().unwrap_or(here)
}

/// The cargo that started us, in the workspace's folder.
pub(crate) fn command() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(root());
    cargo
}

/// A test program, program or shared library of the workspace.
#[derive(Clone, Debug)]
pub(crate) struct Artifact {
    pub(crate) package: String,
    pub(crate) target: String,
    pub(crate) is_test: bool,
    pub(crate) path: PathBuf,
    /// The package's folder, where its tests expect to run.
    pub(crate) folder: PathBuf,
}

impl Artifact {
    fn from_message(message: &Value) -> Option<Self> {
        // `path+file:///folder#name@version`, with no name where the folder has the same.
        let (url, fragment) = message["package_id"].as_str()?.rsplit_once('#')?;
        let package = match fragment.split_once('@') {
            Some((name, _)) => name,
            None => url.rsplit('/').next()?,
        };
        let library = || {
            let mut files = message["filenames"]
                .as_array()?
                .iter()
                .flat_map(Value::as_str);
            files.find(|file| file.ends_with(std::env::consts::DLL_SUFFIX))
        };
        Some(Self {
            package: package.into(),
            target: message["target"]["name"].as_str()?.into(),
            is_test: message["profile"]["test"] == true,
            path: message["executable"].as_str().or_else(library)?.into(),
            folder: Path::new(message["manifest_path"].as_str()?)
                .parent()?
                .into(),
        })
    }
}

/// Runs a cargo command that builds, such as `["test", "--no-run"]`, and lists what it made.
pub(crate) fn build(args: &[&str]) -> Result<Vec<Artifact>> {
    let output = command()
        .args(args)
        .args(["--quiet", "--message-format=json-render-diagnostics"])
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "`cargo {}` failed", args.join(" "));
    Ok(String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(|line| Artifact::from_message(&serde_json::from_str(line).ok()?))
        .collect())
}

/// Builds a package, and returns its program or its `cdylib`.
pub(crate) fn product(package: &str) -> Result<PathBuf> {
    last_built(package, &[])
}

/// Like [`product`], for a package whose only product is an example.
pub(crate) fn example(package: &str) -> Result<PathBuf> {
    last_built(package, &["--examples"])
}

fn last_built(package: &str, targets: &[&str]) -> Result<PathBuf> {
    let built = build(&[&["build", "--package", package], targets].concat())?;
    let product = built.into_iter().rfind(|built| built.package == package);
    Ok(product
        .with_context(|| format!("{package} has no program or shared library"))?
        .path)
}
