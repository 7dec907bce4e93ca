//! What only this backend can get wrong, under a runtime that `cargo xtask` has set up.

use usm_core::{Backend, Found, Kind};
use usm_opencl::OpenCl;

/// Without this, a runtime could pass the suite on another mechanism than it is there to test.
#[test]
fn the_device_has_the_expected_mechanism_or_is_listed_as_unusable() {
    let expected = std::env::var("USM_TEST_MECHANISM").expect("run this with `cargo xtask test`");
    let found = OpenCl.open().unwrap();
    let info = match found.last().expect("the runtime has no device") {
        Found::Usable(device) => {
            let maps = Kind::ALL.map(|kind| device.needs_mapping(kind));
            let coarse = expected == "coarse-grained SVM";
            assert_eq!(maps, [coarse, false, coarse]);
            assert!(device.info().pools[0].allocates);
            device.info()
        }
        Found::Unusable { info, reason } => {
            assert_eq!(expected, "none", "{reason}");
            assert!(reason.contains("no shared virtual memory"), "{reason}");
            info
        }
    };
    assert_eq!(info.mechanism, expected);
    assert_eq!((info.platform, info.ordinal as usize), (0, found.len() - 1));
    assert!(!info.name.is_empty() && !info.name.contains('\0'));
    assert!((1..=info.memory_bytes).contains(&info.max_allocation_bytes));
    assert!(info.details.version.as_ref().unwrap().starts_with("OpenCL"));
    assert!(info.details.max_workgroup_dims.unwrap()[0] > 0);
}
