// SPDX-License-Identifier: GPL-2.0

//! The seed of the property tests. It is 0 unless `SYSPROF_TEST_SEED` gives another number.

use proptest::test_runner::{Config, RngSeed};

/// For every `proptest!` block.
pub fn seeded() -> Config {
    let seed = std::env::var("SYSPROF_TEST_SEED").map_or(0, |text| text.parse().unwrap());
    Config {
        rng_seed: RngSeed::Fixed(seed),
        ..Config::default()
    }
}
