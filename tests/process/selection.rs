//! Choosing a device, among backends that are registered from outside.

use std::process::Command;

use libtest_mimic::{Completion, Failed};
use usm::DeviceType::{Accelerator, Cpu, Gpu};
use usm::{Device, Error, Kind, Result};
use usm_conformance::{Outcome, Runner};

use crate::fake::{Driver, register};

crate::tests! {
    gpus_come_first_and_native_last: crate::once,
    the_first_term_that_matches_wins: crate::once,
    exclusions_leave_the_rest: crate::once,
    a_devices_name_selects_it: crate::once,
    no_match_lists_what_is_there: crate::once,
    a_bad_filter_is_an_error: crate::once,
    only_needed_drivers_are_opened: crate::once,
    a_broken_backend_stops_no_other: with_broken_libraries,
    a_backends_name_must_be_new: crate::once,
    two_devices_pass_the_suites_tests_for_two: crate::once,
    the_environment_selects_and_limits: with_each_environment,
}

/// Leaves out whatever real drivers this machine has.
const NO_VENDOR: &str = "!cuda,!hip,!level_zero,!hsa,!opencl";

fn register_two() -> Result<()> {
    register("red", Driver::Has(&[Cpu, Gpu, Gpu])).map(drop)?;
    register("blue", Driver::Has(&[Gpu, Accelerator])).map(drop)
}

/// Checks the product name of the device that each filter selects, or that it selects none.
fn selects(cases: &[(&str, Option<&str>)]) -> Result<()> {
    register_two()?;
    for (filter, expected) in cases {
        let found = match Device::select(&format!("{filter},{NO_VENDOR}")) {
            Ok(device) if device.backend() == "native" => Some("native".into()),
            Ok(device) => Some(device.info().name),
            Err(Error::NoDevice(_)) => None,
            Err(error) => return Err(error),
        };
        assert_eq!(found.as_deref(), *expected, "{filter}");
    }
    Ok(())
}

fn gpus_come_first_and_native_last() -> Result<()> {
    selects(&[
        ("*", Some("red gpu 1")),
        ("1", Some("red gpu 2")),
        ("2", Some("blue gpu 0")),
        ("3", Some("blue accelerator 1")),
        ("4", Some("red cpu 0")),
        ("5", Some("native")),
        ("6", None),
        ("red", Some("red gpu 1")),
    ])?;
    let devices = usm::devices()?;
    assert!(devices.is_sorted_by_key(|device| device.raw().info().device_type));
    assert_eq!(devices.first(), Some(&Device::select("")?));
    assert_eq!(devices.last(), Some(&Device::select("native")?));
    Ok(())
}

fn the_first_term_that_matches_wins() -> Result<()> {
    selects(&[
        ("native,red", Some("native")),
        ("blue:cpu,red:cpu,blue", Some("red cpu 0")),
        ("red:3,blue", Some("blue gpu 0")),
        ("red:gpu:1", Some("red gpu 2")),
        ("red:gpu:2", None),
        ("gpu:2", Some("blue gpu 0")),
        ("cpu:1", Some("native")),
        (" BLUE : Accelerator ", Some("blue accelerator 1")),
        ("native:gpu", None),
        ("native:1", None),
    ])
}

fn exclusions_leave_the_rest() -> Result<()> {
    selects(&[
        ("!red", Some("blue gpu 0")),
        ("!gpu", Some("blue accelerator 1")),
        ("!red:gpu:0", Some("red gpu 2")),
        ("red,!red:gpu", Some("red cpu 0")),
        ("!red,!blue", Some("native")),
        ("red:gpu:1,!red:gpu:0", Some("red gpu 2")),
        ("blue,!blue", None),
        ("!*", None),
    ])
}

/// Errors name a device by this filter, and `red` does not list its best device first.
fn a_devices_name_selects_it() -> Result<()> {
    register_two()?;
    for device in usm::devices()? {
        assert_eq!(Device::select(&device.to_string())?, device);
    }
    Ok(())
}

fn no_match_lists_what_is_there() -> Result<()> {
    register_two()?;
    register("old", Driver::Fails).map(drop)?;
    let Err(Error::NoDevice(text)) = Device::select("old") else {
        panic!("a backend with no device was selected");
    };
    for part in [
        "no device matches \"old\"",
        "\n  blue:0: gpu, blue gpu 0",
        "\n  native:0: cpu, ",
        "\n  red: Relic is unusable: it has no shared memory",
        "\n  old: its driver is too old",
        "\n  cuda:",
        "\n  level_zero:",
    ] {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
    Ok(())
}

fn a_bad_filter_is_an_error() -> Result<()> {
    let opened = register("red", Driver::Has(&[Gpu]))?;
    for (filter, cause) in [
        ("re", "\"re\""),
        ("red,reddish", "\"reddish\""),
        ("!nativ", "\"nativ\""),
        ("red:0,1", "two ways"),
        ("red,,native", "empty"),
    ] {
        let result = Device::select(filter);
        let names_it = matches!(&result, Err(Error::InvalidFilter(text)) if text.contains(cause));
        assert!(names_it, "{filter}: {result:?}");
    }
    assert_eq!(opened(), 0);
    Ok(())
}

fn only_needed_drivers_are_opened() -> Result<()> {
    let red = register("red", Driver::Has(&[Gpu]))?;
    let blue = register("blue", Driver::Has(&[Gpu]))?;
    for (filter, opened) in [
        ("native,red", (0, 0)),
        ("cpu", (0, 0)),
        ("gpu", (1, 0)),
        ("red,blue", (1, 0)),
        ("gpu:1", (1, 1)),
        ("blue", (1, 1)),
    ] {
        Device::select(&format!("{filter},{NO_VENDOR}"))?.queue()?;
        assert_eq!((red(), blue()), opened, "{filter}");
    }
    #[cfg(target_os = "linux")]
    {
        let maps = std::fs::read_to_string("/proc/self/maps").expect("the process's mappings");
        for library in LIBRARIES {
            let stem = library.split('.').next().unwrap_or(library);
            assert!(!maps.contains(&format!("/{stem}.so")), "{stem} is loaded");
        }
    }
    Ok(())
}

const LIBRARIES: [&str; 5] = [
    "libcuda.so.1",
    "libamdhip64.so.6",
    "libze_loader.so.1",
    "libhsa-runtime64.so.1",
    "libOpenCL.so.1",
];

/// Puts files that are not libraries in the drivers' places, and checks that nothing is printed.
fn with_broken_libraries(mut child: Command) -> Result<Completion, Failed> {
    let folder = tempfile::tempdir()?;
    for library in LIBRARIES {
        std::fs::write(folder.path().join(library), "not a library")?;
    }
    child.env("LD_LIBRARY_PATH", folder.path());
    let output = crate::succeeds(child.env_remove("LD_PRELOAD"))?;
    let printed = [output.stdout, output.stderr].concat();
    match printed.is_empty() {
        true => Ok(Completion::Completed),
        false => Err(format!("it printed {:?}", String::from_utf8_lossy(&printed)).into()),
    }
}

fn a_broken_backend_stops_no_other() -> Result<()> {
    let old = register("old", Driver::Fails)?;
    let wild = register("wild", Driver::Panics)?;
    register("red", Driver::Has(&[Gpu])).map(drop)?;
    assert_eq!(Device::select(NO_VENDOR)?.backend(), "red");
    assert_eq!(Device::select("wild,old,native")?.backend(), "native");
    assert!(matches!(Device::select("wild"), Err(Error::NoDevice(_))));
    for backend in usm::backends()? {
        let has_failed = backend.error.is_some() && backend.devices.is_empty();
        match backend.name {
            "old" | "wild" => assert!(has_failed, "{backend:?}"),
            "red" | "native" => assert_eq!((backend.error, backend.devices.len()), (None, 1)),
            _ => {}
        }
    }
    assert_eq!((old(), wild()), (1, 1));
    Ok(())
}

fn a_backends_name_must_be_new() -> Result<()> {
    register("red_2", Driver::Fails).map(drop)?;
    for name in [
        "red_2", "native", "cuda", "gpu", "", "2", "Red", "a-b", "a:b",
    ] {
        let error = register(name, Driver::Fails).err();
        assert!(matches!(error, Some(Error::InvalidArgument(_))), "{name:?}");
    }
    Ok(())
}

/// `native` has one device, so without this they would run only under a vendor's runtime.
fn two_devices_pass_the_suites_tests_for_two() -> Result<()> {
    register("red", Driver::Has(&[Gpu, Gpu])).map(drop)?;
    let device = Device::select("red:1")?;
    assert_eq!(device.peers(), [Device::select("red:0")?]);
    let tests = usm_conformance::tests().filter(|test| test.name().starts_with("devices::"));
    assert_ne!(tests.clone().count(), 0);
    for test in tests {
        let outcome = Runner::new(&device).run(test);
        assert_eq!(outcome, Outcome::Passed, "{}", test.name());
    }
    Ok(())
}

fn with_each_environment(mut child: Command) -> Result<Completion, Failed> {
    for (device, limit, expected) in [
        ("native", "", "native:0 None"),
        (" Blue:1 \r\n", "4 MiB", "blue:1 Some(4194304)"),
        ("blue:7,native", "0%", "native:0 Some(0)"),
        ("", "", "the best"),
        (" ", " ", "the best"),
        ("blue:7", "", "no device matches \"blue:7\""),
        ("bleu", "", "\"bleu\" is not a backend"),
        ("native", "lots", "USM_DEVICE_LIMIT is \"lots\""),
    ] {
        child
            .env("USM_DEVICE", device)
            .env("USM_DEVICE_LIMIT", limit);
        let printed = String::from_utf8(crate::succeeds(&mut child)?.stdout)?;
        if !printed.contains(expected) {
            return Err(format!("{device:?} and {limit:?} gave: {printed}").into());
        }
    }
    Ok(Completion::Completed)
}

/// Prints what the environment gave.
fn the_environment_selects_and_limits() -> Result<()> {
    register_two()?;
    match Device::from_env() {
        Ok(device) if Some(&device) == usm::devices()?.first() => println!("the best"),
        Ok(device) => println!("{device} {:?}", device.stats(Kind::Device).limit_bytes),
        Err(error) => println!("{error}"),
    }
    Ok(())
}
