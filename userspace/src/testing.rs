//! The seed of the tests' random input. It is 0 unless `SYSPROF_TEST_SEED` gives another number.

use proptest::test_runner::{Config, RngSeed};

fn seed() -> u64 {
    std::env::var("SYSPROF_TEST_SEED").map_or(0, |text| text.parse().unwrap())
}

/// For every `proptest!` block.
pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(seed()),
        ..Config::default()
    }
}

/// One of many independent generators.
pub fn random(stream: u64) -> fastrand::Rng {
    fastrand::Rng::with_seed(seed().rotate_left(32) ^ stream)
}
