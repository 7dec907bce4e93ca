//! `cargo xtask package`: the crates as users get them, used from outside the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cargo;
use crate::fetch::{self, output};

/// What every package that is published has.
const FILES: [&str; 3] = ["README.md", "LICENSE-APACHE", "LICENSE-MIT"];
const FIELDS: [&str; 5] = [
    "description",
    "license",
    "rust_version",
    "keywords",
    "categories",
];

/// The workspace's profile, with which the dependencies that it has built are not built again.
const PROFILE: &str = r#"
[profile.dev]
debug = "line-tables-only"
package."*".debug = false
"#;

/// An application that calls the driver through its own cudarc, in `usm`'s context.
const BESIDE_CUDARC: &str = r#"
fn main() -> usm::Result<()> {
    let device = usm::Device::select("cuda")?;
    let queue = device.queue()?;
    let buffer: usm::DeviceBuffer<u8> = queue.alloc_from(&[1, 2, 3])?;
    assert_eq!(queue.to_vec(&buffer)?, [1, 2, 3]);
    let mut context = std::ptr::null_mut();
    unsafe { cudarc::driver::sys::cuDevicePrimaryCtxRetain(&mut context, device.raw().handle() as _) };
    assert_eq!(context.cast(), device.context()?);
    println!("CUDA {}", cudarc::driver::sys::CUDA_VERSION);
    Ok(())
}
"#;

/// A folder outside the checkout, whose builds share the checkout's target folder.
struct Outside {
    folder: PathBuf,
    target: PathBuf,
}

pub(crate) fn run() -> Result<()> {
    let metadata = ["metadata", "--no-deps", "--format-version=1"];
    let metadata: Value = serde_json::from_str(&output(cargo::command().args(metadata))?)?;
    let outside = Outside::new(&metadata)?;
    let readme = fs::read_to_string(cargo::root().join("README.md"))?;
    let example = (readme.split_once("```rust\n"))
        .and_then(|(_, rest)| Some(rest.split_once("```")?.0))
        .context("the README has no example")?;

    let command = step("the packages", || outside.package(&metadata))?;
    step("the README's example, from the packages", || {
        outside.run_example("from-packages", r#"usm = "*""#, example)
    })?;
    step("the README's example, from git", || {
        let dependency = format!("usm = {{ git = {:?} }}", outside.repository()?);
        outside.run_example("from-git", &dependency, example)
    })?;
    step("cargo install", || outside.install(&command))?;
    let driver = outside.fake_driver()?;
    step("beside a cudarc that is pinned to CUDA 11.8", || {
        outside.run_beside_cudarc(&driver, "cuda-11080", "dynamic-loading", "CUDA 11080")
    })?;
    step("beside a cudarc that links the driver", || {
        outside.run_beside_cudarc(&driver, "cuda-12080", "dynamic-linking", "CUDA 12080")
    })
}

fn step<T>(name: &str, check: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let value = check().with_context(|| format!("FAILED  {name}"))?;
    println!("ok      {name} in {:.1?}", start.elapsed());
    Ok(value)
}

impl Outside {
    fn new(metadata: &Value) -> Result<Self> {
        // The same folder each time, so that old builds are replaced and do not pile up.
        let folder = fetch::cached("outside", cargo::root(), |_| Ok(()))?;
        fs::remove_dir_all(&folder)?;
        fs::create_dir_all(folder.join(".cargo"))?;
        let target = metadata["target_directory"].as_str();
        let target = target.context("no target folder")?.into();
        Ok(Self { folder, target })
    }

    /// Unpacks the packages that are published, in place of the registry's. Returns `usm-cli`'s folder.
    fn package(&self, metadata: &Value) -> Result<PathBuf> {
        // Building from them, as the later steps do, is quicker than having each one verified.
        let package = ["package", "--workspace", "--allow-dirty", "--no-verify"];
        output(cargo::command().args(package))?;
        let mut config = format!("{PROFILE}\n[patch.crates-io]\n");
        let packages = metadata["packages"].as_array().context("no packages")?;
        for package in packages.iter().filter(|it| it["publish"].is_null()) {
            let [name, version] = ["name", "version"].map(|key| package[key].as_str());
            let (name, version) = name.zip(version).context("a package has no name")?;
            let folder = self.folder.join(name);
            fs::create_dir(&folder)?;
            let archive = self.target.join(format!("package/{name}-{version}.crate"));
            // The archive's own dates would make every earlier build look fresh.
            let mut tar = Command::new("tar");
            tar.args(["-m", "--strip-components=1", "-xzf"])
                .arg(archive);
            output(tar.current_dir(&folder))?;
            for file in FILES {
                let text = fs::read(folder.join(file)).ok();
                let is_whole = text == Some(fs::read(cargo::root().join(file))?);
                ensure!(is_whole, "{name} has no {file}");
            }
            for field in FIELDS {
                let is_empty = package[field].is_null() || package[field] == Value::Array(vec![]);
                ensure!(!is_empty, "{name} has no {field}");
            }
            config += &format!("{name} = {{ path = {name:?} }}\n");
        }
        fs::write(self.folder.join(".cargo/config.toml"), config)?;
        Ok(self.folder.join("usm-cli"))
    }

    /// The URL of a new repository with the files of the checkout.
    fn repository(&self) -> Result<String> {
        let repository = self.folder.join("usm.git");
        let commit = [
            "-c",
            "user.name=usm",
            "-c",
            "user.email=",
            "commit",
            "--no-gpg-sign",
            "-m.",
        ];
        for args in [&["init"][..], &["add", "--all"], &commit] {
            let mut git = Command::new("git");
            git.current_dir(cargo::root())
                .arg("--git-dir")
                .arg(&repository);
            output(git.arg("--work-tree=.").args(args))?;
        }
        Ok(format!("file://{}", repository.display()))
    }

    fn cargo(&self, folder: &Path) -> Result<Command> {
        fs::copy(cargo::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
        let mut cargo = cargo::command();
        cargo
            .current_dir(folder)
            .env("CARGO_TARGET_DIR", &self.target);
        cargo.env("CARGO_INCREMENTAL", "0").env_remove("USM_DEVICE");
        Ok(cargo)
    }

    /// Cargo, in a new application.
    fn application(&self, name: &str, dependencies: &str, main: &str) -> Result<Command> {
        let folder = self.folder.join(name);
        fs::create_dir_all(folder.join("src"))?;
        fs::write(folder.join("src/main.rs"), main)?;
        let package = format!("[workspace]\n[package]\nname = {name:?}\nedition = \"2024\"");
        fs::write(
            folder.join("Cargo.toml"),
            format!("{package}\n[dependencies]\n{dependencies}"),
        )?;
        self.cargo(&folder)
    }

    fn run_example(&self, name: &str, dependency: &str, example: &str) -> Result<()> {
        let printed = output(self.application(name, dependency, example)?.arg("run"))?;
        ensure!(
            printed.contains("[1.0, 2.0, 3.0]"),
            "it printed {printed:?}"
        );
        Ok(())
    }

    fn install(&self, package: &Path) -> Result<()> {
        let mut cargo = self.cargo(package)?;
        cargo.args(["install", "--debug", "--path", ".", "--root"]);
        output(cargo.arg(&self.folder))?;
        let mut usm = Command::new(self.folder.join("bin/usm"));
        let info = output(usm.args(["info", "--json", "--device", "native"]))?;
        let backend = &serde_json::from_str::<Value>(&info)?["devices"][0]["backend"];
        ensure!(backend == "native", "`usm info` printed {info}");
        Ok(())
    }

    /// A toolkit's folder, whose driver is the one that the CUDA backend's tests run on.
    fn fake_driver(&self) -> Result<PathBuf> {
        let libraries = self.folder.join("cuda/lib");
        fs::create_dir_all(&libraries)?;
        let mut rustc = Command::new("rustc");
        rustc.args(["--edition=2024", "--crate-type=cdylib", "-o"]);
        rustc.arg(libraries.join("libcuda.so.1"));
        output(rustc.arg(cargo::root().join("backends/cuda/tests/fake/libcuda.rs")))?;
        fs::hard_link(libraries.join("libcuda.so.1"), libraries.join("libcuda.so"))?;
        Ok(self.folder.join("cuda"))
    }

    fn run_beside_cudarc(
        &self,
        cuda: &Path,
        version: &str,
        linking: &str,
        expected: &str,
    ) -> Result<()> {
        let features = ["std", "driver", version, linking];
        let dependencies = format!(
            "usm = {{ version = \"*\", default-features = false, features = [\"cuda\"] }}\n\
             cudarc = {{ version = \"0.19\", default-features = false, features = {features:?} }}"
        );
        let mut cargo = self.application(linking, &dependencies, BESIDE_CUDARC)?;
        cargo
            .env("CUDA_HOME", cuda)
            .env("LD_LIBRARY_PATH", cuda.join("lib"));
        let printed = output(cargo.env_remove("CUDARC_CUDA_VERSION").arg("run"))?;
        ensure!(printed.trim() == expected, "it printed {printed:?}");
        Ok(())
    }
}
