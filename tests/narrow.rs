//! The heap compiles for a 32-bit device, with Intel's offline compiler at `USM_TEST_OCLOC`.

use std::process::Command;

const SOURCE: &str = "
    typedef char pointers_have_32_bits[sizeof(usm_heap) == 4 ? 1 : -1];
    typedef char the_header_is_the_same[sizeof(*(usm_heap)0) == 16 ? 1 : -1];

    USM_KERNEL void replace(usm_heap heap, USM_GLOBAL usm_u64* block, usm_u64 bytes) {
        usm_free(heap, (USM_GLOBAL void*)(size_t)*block);
        *block = (size_t)usm_malloc(heap, bytes);
    }
";

#[test]
fn the_heap_compiles_for_32_bits() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("heap.cl"), usm::kernel_source(SOURCE)).unwrap();
    let output = Command::new(std::env::var_os("USM_TEST_OCLOC").unwrap())
        .args(["compile", "-file", "heap.cl", "-device", "tgllp", "-32"])
        .args(["-spv_only", "-options", "-cl-std=CL1.2 -Werror"])
        .current_dir(&folder)
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{log}");
}
