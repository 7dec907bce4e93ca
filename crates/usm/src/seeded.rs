//! How the property tests run.

use proptest::test_runner::{Config, RngSeed};

/// The same cases every time.
pub(crate) fn config() -> Config {
    Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
