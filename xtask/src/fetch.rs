//! Fetching pinned packages into the user's cache, without root.
//!
//! Each fetcher takes a short label and the packages, and returns the folder that holds them. Any
//! failure is [`Unavailable`].

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Marks an error as "this machine cannot have that runtime", which skips its tests.
#[derive(Debug)]
pub struct Unavailable(pub String);

impl std::fmt::Display for Unavailable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unavailable {}

/// The cache: `USM_CACHE_DIR`, else `usm` in the user's cache folder.
fn cache() -> Result<PathBuf> {
    let chosen = std::env::var_os("USM_CACHE_DIR").filter(|folder| !folder.is_empty());
    let folder = chosen
        .map(PathBuf::from)
        .or_else(|| Some(dirs::cache_dir()?.join("usm")))
        .context("there is no cache folder: set USM_CACHE_DIR")?;
    Ok(std::path::absolute(folder)?)
}

/// A folder of the cache that `fill` has filled, now or earlier, for this `key`.
pub fn cached(
    label: &str,
    key: impl Hash,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    let entry = cache()?.join(format!("{label}-{:08x}", hasher.finish() as u32));
    fill_once(&entry, fill)
}

/// Fills in place, since conda's packages record their prefix. A marker, written last, tells a
/// complete entry from an interrupted one.
fn fill_once(entry: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let (folder, complete) = (entry.join("root"), entry.join("complete"));
    if !complete.exists() {
        fs::create_dir_all(entry).with_context(|| format!("cannot create {}", entry.display()))?;
        let lock = File::create(entry.join("lock"))?;
        lock.lock()?;
        if !complete.exists() {
            if folder.exists() {
                fs::remove_dir_all(&folder)?;
            }
            fs::create_dir(&folder)?;
            fill(&folder)?;
            File::create(complete)?;
        }
    }
    Ok(folder)
}

fn fetch(
    label: &str,
    source: &str,
    packages: &[&str],
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let what = format!("{} from {source}", packages.join(" "));
    cached(label, &what, |folder| {
        ensure!(
            cfg!(all(target_os = "linux", target_arch = "x86_64")),
            "it is pinned for x86-64 Linux"
        );
        eprintln!("fetching {what}");
        fill(folder)
    })
    .context(Unavailable(format!("cannot fetch {what}")))
}

/// The first of these programs on `PATH`.
fn tool(names: &[&str]) -> Result<Command> {
    let found = names.iter().find_map(|name| which::which(name).ok());
    let found = found.with_context(|| format!("install {}", names.join(" or ")))?;
    Ok(Command::new(found))
}

/// Runs a command and returns what it printed. A failure carries the end of its complaint.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = complaint.trim().lines().collect();
    ensure!(
        output.status.success(),
        "{program} ended with {}: {}",
        output.status,
        lines[lines.len().saturating_sub(10)..].join("\n")
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Unpacks Debian packages, such as `libpocl2=3.1-*`, with those dependencies that the system
/// lacks. Name every package whose files you look for: libraries are in [`DEBIAN_LIB`].
pub fn debian(label: &str, packages: &[&str]) -> Result<PathBuf> {
    fetch(label, "Debian", packages, |folder| {
        // Lists of our own, since the system's may be empty, stale or read-only.
        let work = folder.join("apt");
        fs::create_dir_all(work.join("lists/partial"))?;
        let settings = format!(
            "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n\
             Dir::State::Lists \"{0}/lists\";\nDir::Cache \"{0}\";\n\
             Debug::NoLocking true;\nAcquire::Retries 3;\n",
            work.display()
        );
        fs::write(work.join("apt.conf"), settings)?;
        let apt = |args: &[&str], packages: &[&str]| {
            let mut apt = tool(&["apt-get"])?;
            apt.current_dir(&work).env("LC_ALL", "C");
            output(apt.args(["-c", "apt.conf"]).args(args).args(packages))
        };
        // An unrelated source may fail to update: that matters only if a package is then missing.
        let updated = apt(&["update"], &[]);
        let simulate = ["install", "--simulate", "--no-install-recommends"];
        let plan = apt(&simulate, packages).or_else(|error| updated.and(Err(error)))?;
        let named: Vec<_> = packages.iter().flat_map(|p| p.split('=').next()).collect();
        let mut wanted = packages.to_vec();
        wanted.extend(new_packages(&plan).filter(|name| !named.contains(name)));
        apt(&["download"], &wanted)?;
        for file in fs::read_dir(&work)? {
            let file = file?.path();
            if file.extension().is_some_and(|extension| extension == "deb") {
                output(tool(&["dpkg-deb"])?.arg("-x").arg(file).arg(folder))?;
            }
        }
        Ok(fs::remove_dir_all(work)?)
    })
}

/// Where [`debian`] puts libraries.
pub const DEBIAN_LIB: &str = "usr/lib/x86_64-linux-gnu";

/// The packages that a simulated installation adds. Upgrades, which show the old version in
/// brackets, are left out: a second C library would not match the system's loader.
fn new_packages(plan: &str) -> impl Iterator<Item = &str> {
    plan.lines().filter_map(|line| {
        let (name, versions) = line.strip_prefix("Inst ")?.split_once(' ')?;
        versions.starts_with('(').then_some(name)
    })
}

/// Installs wheels, such as `umf==1.2.0`, without their dependencies. The folder is a prefix:
/// libraries that a wheel ships as data are in `lib`, modules in `lib/python*/site-packages`.
pub fn pip(label: &str, packages: &[&str]) -> Result<PathBuf> {
    fetch(label, "PyPI", packages, |folder| {
        let mut pip = tool(&["pip3", "pip"])?;
        // Debian's Python would otherwise put everything under `local`.
        pip.env("DEB_PYTHON_INSTALL_LAYOUT", "deb")
            .args(["install", "--quiet", "--no-deps", "--ignore-installed"])
            .args(["--only-binary=:all:", "--no-compile", "--prefix"]);
        output(pip.arg(folder).args(packages)).map(drop)
    })
}

/// Makes an environment of conda-forge packages, such as `pocl-cpu=7.1`, and their dependencies.
pub fn conda(label: &str, packages: &[&str]) -> Result<PathBuf> {
    fetch(label, "conda-forge", packages, |folder| {
        // These tools refuse a folder that exists, and share a package cache that they lock badly.
        fs::remove_dir(folder)?;
        let lock = File::create(cache()?.join("conda.lock"))?;
        lock.lock()?;
        let mut conda = tool(&["micromamba", "mamba", "conda"])?;
        conda
            .args(["create", "--yes", "--quiet", "--override-channels"])
            .args(["--channel", "conda-forge", "--prefix"]);
        output(conda.arg(folder).args(packages)).map(drop)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;

    #[test]
    fn upgrades_are_not_fetched() {
        let plan = "Reading package lists...\n\
                    Inst libc6 [2.36-9] (2.36-10 Debian:12 [amd64]) []\n\
                    Inst libhwloc15 (2.9.0-1 Debian:12 [amd64])\n\
                    Conf libhwloc15 (2.9.0-1 Debian:12 [amd64])\n";
        assert_eq!(new_packages(plan).collect::<Vec<_>>(), ["libhwloc15"]);
    }

    #[test]
    fn an_interrupted_entry_is_filled_afresh_and_once() {
        let entry = std::env::temp_dir().join(format!("usm-xtask-{}", std::process::id()));
        fill_once(&entry, |folder| {
            fs::write(folder.join("half"), "")?;
            anyhow::bail!("interrupted")
        })
        .unwrap_err();
        let fills = AtomicU32::new(0);
        let fill = |folder: &Path| {
            fills.fetch_add(1, Relaxed);
            std::thread::sleep(std::time::Duration::from_millis(50));
            Ok(fs::write(folder.join("whole"), "")?)
        };
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let folder = fill_once(&entry, fill).unwrap();
                    assert!(folder.join("whole").exists() && !folder.join("half").exists());
                });
            }
        });
        assert_eq!(fills.into_inner(), 1);
        fs::remove_dir_all(entry).unwrap();
    }
}
