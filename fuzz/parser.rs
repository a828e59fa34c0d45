//! libFuzzer entry point. The environment variable `SYSPROF_FUZZ` selects the target.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use sysprof_rs::fuzzing::Target;

static TARGET: LazyLock<Target> =
    LazyLock::new(|| Target::named(&std::env::var("SYSPROF_FUZZ").expect("SYSPROF_FUZZ")));
static SEED: LazyLock<Vec<u8>> = LazyLock::new(|| (TARGET.seed)());

fuzz_target!(|bytes: &[u8]| {
    (TARGET.run)(bytes);
});

// Occasionally restart from the seed input, so that no corpus has to be stored.
fuzz_mutator!(|bytes: &mut [u8], size: usize, max_size: usize, random: u32| {
    if random % 64 == 0 && SEED.len() <= max_size {
        bytes[..SEED.len()].copy_from_slice(&SEED);
        return fuzzer_mutate(bytes, SEED.len(), max_size);
    }
    fuzzer_mutate(bytes, size, max_size)
});
