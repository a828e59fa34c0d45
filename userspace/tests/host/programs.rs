//! Builds the programs in `tests/programs` on first use.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::support::{SOURCES, succeed};

/// Backend for the `both_backends` tests.
pub const BACKEND: &str = "perf";

pub fn program(name: &str) -> PathBuf {
    static DIR: LazyLock<PathBuf> = LazyLock::new(|| {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("programs");
        let out = format!("OUT={}", dir.display());
        succeed(Command::new("make").args(["-s", "-j2", "-C", SOURCES, &out]));
        dir
    });
    DIR.join(name)
}
