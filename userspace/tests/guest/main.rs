//! Tests that need the module or the whole machine. `scripts/test-guest` runs them, one at a time.

#[path = "../support/mod.rs"]
mod support;

#[path = "../either/mod.rs"]
mod either;

mod abi_check;
mod agent;
mod classic;
// QEMU emulates the counters of arm64 alone.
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

/// The backend that `either` is run with. `record` loads the module itself.
const BACKEND: &str = "module";
