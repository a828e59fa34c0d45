//! Tests that need the module or a whole machine. `scripts/test-guest` runs them serially in QEMU.

#[path = "../support/mod.rs"]
mod support;

#[path = "../either/mod.rs"]
mod either;

mod abi_check;
mod agent;
mod classic;
// QEMU emulates a PMU only on arm64.
#[cfg(target_arch = "aarch64")]
mod counters;
mod doctor;
mod dump;
mod isolation;
mod kernel;
mod machines;
mod python;
mod record;
mod sessions;
mod tables;
mod waits;

use kernel::program;

/// Backend for the `either` tests. `record` loads the module itself.
const BACKEND: &str = "module";
