// SPDX-License-Identifier: GPL-2.0

//! Seeds the property tests with `SYSPROF_TEST_SEED`, or 0 by default.

use proptest::test_runner::{Config, RngSeed};

pub fn seeded() -> Config {
    let seed = std::env::var("SYSPROF_TEST_SEED").map_or(0, |text| text.parse().unwrap());
    Config {
        rng_seed: RngSeed::Fixed(seed),
        ..Config::default()
    }
}
