//! Refuses runtimes whose built-in kernels have no twins here.
//!
//! Releases change those kernels' arguments and keep their names, so an unknown release would
//! copy the wrong bytes in silence.

use crate::stop;

/// The versions in each library's file name. ROCr 5.2 is 1.5, and ROCr 6.3 is 1.14.
const KNOWN: [(&str, &[&str]); 2] = [
    ("/libhsa-runtime64.so", &[".1.5.", ".1.14."]),
    ("/libamdhip64.so", &[".6.3."]),
];

/// Stops the process if it has loaded a runtime of an unknown version.
pub(crate) fn check() {
    let maps = std::fs::read("/proc/self/maps")
        .unwrap_or_else(|error| stop(format!("/proc/self/maps: {error}")));
    let maps = String::from_utf8_lossy(&maps);
    for (library, known) in KNOWN {
        for rest in maps.split(library).skip(1) {
            if !known.iter().any(|version| rest.starts_with(version)) {
                let (name, version) = (&library[1..], rest.lines().next().unwrap_or_default());
                stop(format!(
                    "the built-in kernels of {name}{version} are unknown: use ROCr 5.2 or 6.3, \
                     and HIP 6.3"
                ));
            }
        }
    }
}
