//! libFuzzer entry point. The environment variable `SYSPROF_FUZZ` selects the target.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use sysprof_rs::fuzzing::{Target, target};

static TARGET: LazyLock<Target> =
    LazyLock::new(|| target(&std::env::var("SYSPROF_FUZZ").expect("SYSPROF_FUZZ")));

fuzz_target!(|bytes: &[u8]| {
    TARGET(bytes);
});
