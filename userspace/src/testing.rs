//! Seeds the tests' random input. The seed is `SYSPROF_TEST_SEED`, or 0 by default.

use proptest::test_runner::{Config, RngSeed};

fn seed() -> u64 {
    std::env::var("SYSPROF_TEST_SEED").map_or(0, |text| text.parse().unwrap())
}

pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(seed()),
        ..Config::default()
    }
}

/// Returns a seeded generator. Each `stream` gives an independent sequence.
pub fn random(stream: u64) -> fastrand::Rng {
    fastrand::Rng::with_seed(seed().rotate_left(32) ^ stream)
}
