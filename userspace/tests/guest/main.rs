//! Tests that need the kernel module or a whole machine. `scripts/test-guest` runs them serially in
//! the guest (the QEMU test VM).

#[path = "../support/mod.rs"]
mod support;

#[path = "../both_backends/mod.rs"]
mod both_backends;

mod abi_check;
mod agent;
mod classic; // The sysprof 1.x ABI.
// Hardware counters. QEMU emulates a PMU only on arm64.
#[cfg(target_arch = "aarch64")]
mod counters;
mod cpu_isolation;
mod disk_and_off_cpu;
mod doctor;
mod dump;
mod kernel; // Loads the module, and finds the test programs.
mod memory_limits_and_hotplug;
mod python;
mod record;
mod sessions;
mod unwind_tables;

use kernel::program;

/// Backend for the `both_backends` tests. `record` loads the module itself.
const BACKEND: &str = "module";
