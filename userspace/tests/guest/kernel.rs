//! Loads the kernel module and locates the test programs. `scripts/test-guest` builds both.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::succeed;

pub fn load_module() {
    succeed(Command::new("modprobe").arg("sysprof-module"));
}

pub fn program(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join("programs")
        .join(name)
}
