//! Small jobs that most backends have: finding a library, and wording a driver's answers.

use std::ffi::c_char;
use std::path::Path;

/// Where AMD's packages put their libraries. They do not always tell the dynamic linker.
pub const ROCM_DIR: &str = "/opt/rocm/lib";

/// What `open` makes of the first of `names` that the dynamic linker finds, or that is in
/// `install_dir`. The error lists why the linker found none.
pub fn open_library<T, E: std::error::Error>(
    names: &[&str],
    install_dir: Option<&str>,
    open: impl Fn(&Path) -> Result<T, E>,
) -> Result<T, String> {
    let mut causes = Vec::new();
    for name in names {
        let installed = || open(&Path::new(install_dir?).join(name)).ok();
        match open(name.as_ref()).or_else(|error| installed().ok_or(error)) {
            Ok(library) => return Ok(library),
            Err(error) => causes.push(
                error
                    .source()
                    .map_or(error.to_string(), |it| it.to_string()),
            ),
        }
    }
    Err(causes.join("; "))
}

/// A driver's string, trimmed, up to its terminator or, if it lost that, the end of its buffer.
pub fn text(buffer: &[c_char]) -> String {
    let bytes = buffer.iter().flat_map(|c| c.to_ne_bytes());
    let bytes = Vec::from_iter(bytes.take_while(|&byte| byte != 0));
    String::from_utf8_lossy(&bytes).trim().into()
}

/// A UUID in its usual five groups.
pub fn uuid(bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32];
    groups.map(|group| &hex[group]).join("-")
}

/// A [`DeviceInfo::pci_address`](crate::DeviceInfo::pci_address).
pub fn pci_address([domain, bus, device, function]: [u32; 4]) -> String {
    format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
}

/// The names whose bits are set in `flags`.
pub fn flag_names<T: Copy + Into<u64>>(flags: T, names: &[(T, &str)]) -> Vec<String> {
    let set = names
        .iter()
        .filter(|&&(bit, _)| flags.into() & bit.into() != 0);
    set.map(|&(_, name)| name.into()).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Error;

    use super::*;

    #[test]
    fn a_name_may_fill_its_array() {
        assert_eq!(text(&[b'x' as c_char; 64]), "x".repeat(64));
        assert_eq!(text(&b" a \0b".map(|byte| byte as c_char)), "a");
    }

    #[test]
    fn each_name_is_tried_in_both_places_before_the_next() {
        let find = |present: &[&str], dir| {
            open_library(&["new", "old"], dir, |path| {
                let found = present.iter().find(|it| path == Path::new(it));
                found
                    .map(ToString::to_string)
                    .ok_or(Error::other(format!("no {}", path.display())))
            })
        };
        assert_eq!(find(&["old", "/d/new"], Some("/d")), Ok("/d/new".into()));
        assert_eq!(find(&["old", "/d/new"], None), Ok("old".into()));
        assert_eq!(find(&[], Some("/d")), Err("no new; no old".into()));
    }
}
