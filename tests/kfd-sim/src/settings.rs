//! The settings, read from the environment when the driver is first opened.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::stop;

/// A model of GPU.
pub(crate) struct Target {
    pub(crate) name: &'static str,
    pub(crate) version: u64,
    /// The PCI device id. The runtime believes it over `version`, so the two must agree.
    pub(crate) device_id: u64,
    pub(crate) family_id: u32,
    pub(crate) wavefront: u64,
}

#[rustfmt::skip]
static TARGETS: [Target; 3] = [
    Target { name: "gfx90a", version: 90010, device_id: 0x740f, family_id: 141, wavefront: 64 },
    Target { name: "gfx942", version: 90402, device_id: 0x74a1, family_id: 141, wavefront: 64 },
    Target { name: "gfx1100", version: 110000, device_id: 0x744c, family_id: 145, wavefront: 32 },
];

pub(crate) const MAX_GPUS: usize = 8;

/// A GPU, counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gpu(pub(crate) usize);

impl Gpu {
    /// Its name in ioctls, where 0 means the CPU.
    pub(crate) fn id(self) -> u32 {
        1000 + self.0 as u32
    }
}

pub(crate) struct Settings {
    pub(crate) target: &'static Target,
    pub(crate) gpus: usize,
    pub(crate) vram: u64,
    pub(crate) svm: bool,
    pub(crate) delay: Duration,
    pub(crate) trace: bool,
}

impl Settings {
    pub(crate) fn from_env() -> Self {
        let name = text("KFD_SIM_TARGET").unwrap_or_else(|| TARGETS[0].name.into());
        let Some(target) = TARGETS.iter().find(|target| target.name == name) else {
            let known = TARGETS.each_ref().map(|target| target.name).join(", ");
            stop(format!("KFD_SIM_TARGET={name}: expected one of {known}"));
        };
        Self {
            target,
            gpus: number("KFD_SIM_GPUS", 1, 1..=MAX_GPUS as u64) as usize,
            vram: number("KFD_SIM_VRAM_MIB", 4096, 64..=1 << 20) << 20,
            svm: number("KFD_SIM_SVM", 1, 0..=1) == 1,
            delay: Duration::from_micros(number("KFD_SIM_DELAY_US", 50, 0..=10_000_000)),
            trace: number("KFD_SIM_TRACE", 0, 0..=1) == 1,
        }
    }

    pub(crate) fn gpus(&self) -> impl Iterator<Item = Gpu> + use<> {
        (0..self.gpus).map(Gpu)
    }

    /// The GPU that an ioctl names.
    pub(crate) fn gpu(&self, id: u32) -> crate::Result<Gpu> {
        self.gpus().find(|gpu| gpu.id() == id).ok_or(libc::EINVAL)
    }
}

/// The value of a variable. Empty means unset.
pub(crate) fn text(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

fn number(name: &str, default: u64, range: RangeInclusive<u64>) -> u64 {
    text(name).map_or(default, |value| match value.parse() {
        Ok(number) if range.contains(&number) => number,
        _ => stop(format!("{name}={value}: expected a number in {range:?}")),
    })
}
