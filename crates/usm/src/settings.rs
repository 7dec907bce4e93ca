//! What the environment says about pools.

use std::env::VarError;

use bytesize::ByteSize;

use crate::insight::trace::{self, Trace};
use crate::{Error, Kind, Result};

/// A bound on the reserved memory of one kind.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Limit {
    Bytes(u64),
    /// Of the device's memory.
    Percent(f64),
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// Whether device memory is built from pages where the device can.
    pub(crate) pages: bool,
    pub(crate) debug: bool,
    pub(crate) trace: Option<&'static Trace>,
    limits: [Option<Limit>; 3],
}

/// A variable's value without surrounding space, unless it is unset or empty.
pub(crate) fn variable(name: &str) -> Result<Option<String>> {
    match std::env::var(name) {
        Ok(value) => Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty())),
        Err(VarError::NotPresent) => Ok(None),
        Err(error) => Err(Error::InvalidArgument(format!("{name}: {error}"))),
    }
}

fn parsed<T>(
    name: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    let refuse = |value: &str| {
        Error::InvalidArgument(format!("{name} is {value:?}, but should be {expected}"))
    };
    variable(name)?
        .map(|value| parse(&value.to_lowercase()).ok_or_else(|| refuse(&value)))
        .transpose()
}

fn parse_switch(text: &str) -> Option<bool> {
    match text {
        "1" | "true" | "on" | "yes" => Some(true),
        "0" | "false" | "off" | "no" => Some(false),
        _ => None,
    }
}

fn parse_limit(text: &str) -> Option<Limit> {
    match text.strip_suffix('%') {
        Some(percent) => percent
            .trim()
            .parse()
            .ok()
            .filter(|percent| (0.0..=100.0).contains(percent))
            .map(Limit::Percent),
        None => text.parse().ok().map(|ByteSize(bytes)| Limit::Bytes(bytes)),
    }
}

/// The most copy threads that the environment allows.
pub(crate) fn copy_threads() -> Result<Option<usize>> {
    parsed(
        "USM_COPY_THREADS",
        "a number such as 4, or 0 for none",
        |text| text.parse().ok(),
    )
}

impl Settings {
    pub(crate) fn from_env() -> Result<Self> {
        let limit = |name| {
            parsed(
                name,
                "a size such as 8GiB or a share such as 80%",
                parse_limit,
            )
        };
        let is_pages = |value: &str| {
            ["slabs", "pages"]
                .contains(&value)
                .then(|| value == "pages")
        };
        copy_threads()?;
        Ok(Self {
            pages: parsed("USM_POOL", "`pages` or `slabs`", is_pages)?.unwrap_or(true),
            debug: parsed("USM_DEBUG", "1 or 0", parse_switch)?.unwrap_or(false),
            trace: std::env::var_os("USM_TRACE")
                .filter(|path| !path.is_empty())
                .map(|path| trace::open(path.as_ref()))
                .transpose()?,
            limits: [
                limit("USM_HOST_LIMIT")?,
                limit("USM_DEVICE_LIMIT")?,
                limit("USM_SHARED_LIMIT")?,
            ],
        })
    }

    /// The limit for a kind on a device with `total` bytes.
    pub(crate) fn limit(&self, kind: Kind, total: u64) -> u64 {
        match self.limits[kind as usize] {
            Some(Limit::Bytes(bytes)) => bytes,
            Some(Limit::Percent(percent)) => (total as f64 * percent / 100.0) as u64,
            None => u64::MAX,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_sizes_or_shares() {
        assert_eq!(parse_limit("8gib"), Some(Limit::Bytes(8 << 30)));
        assert_eq!(parse_limit("1.5 gb"), Some(Limit::Bytes(1_500_000_000)));
        assert_eq!(parse_limit("80 %"), Some(Limit::Percent(80.0)));
        for bad in ["101%", "-1", "nan%", "1,5gib", "lots", "%"] {
            assert_eq!(parse_limit(bad), None, "{bad}");
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded::config())]

        #[test]
        fn a_size_is_exact_or_else_no_bound(count in 0..=u64::MAX, shift in 0..64_u32, unit in 0..7_usize) {
            let count = count >> shift;
            let text = format!("{count}{}", ["", "kib", " mib", "gib", "tib", "pib", "eib"][unit]);
            let bytes = count.saturating_mul(1 << (10 * unit));
            assert_eq!(parse_limit(&text), Some(Limit::Bytes(bytes)));
        }

        #[test]
        fn only_a_number_starts_a_limit(text in r"([0-9]{1,3}|[-+.e %]|gib|kb|inf|nan|(?s:.)){0,5}") {
            match parse_limit(&text) {
                Some(Limit::Percent(percent)) => assert!((0.0..=100.0).contains(&percent)),
                Some(Limit::Bytes(_)) => {
                    let number = text.trim().trim_start_matches(['+', '.']);
                    assert!(number.starts_with(|c: char| c.is_ascii_digit()) && !text.contains('-'));
                }
                None => assert!(text.parse::<u64>().is_err()),
            }
        }
    }
}
