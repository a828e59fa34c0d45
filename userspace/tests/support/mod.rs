//! Helpers that run the `sysprof-rs` binary in a per-test temporary directory.

#[allow(dead_code, reason = "each test target uses a part")]
pub mod agent;
#[allow(dead_code, reason = "each test target uses a part")]
pub mod gate;
#[allow(dead_code, reason = "each test target uses a part")]
pub mod python;
#[allow(dead_code, reason = "each test target uses a part")]
pub mod recording;
#[allow(dead_code, reason = "each test target uses a part")]
pub mod tmux;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

pub const BINARY: &str = env!("CARGO_BIN_EXE_sysprof-rs");

/// Timeout for hung tests. No assertion depends on its value.
pub const TIMEOUT: Duration = Duration::from_secs(300);

pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: impl AsRef<OsStr>) -> PathBuf {
        self.0.path().join(name.as_ref())
    }

    /// Builds a command that runs in this directory.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.0.path())
            .stdin(Stdio::null())
            .env_remove("COLUMNS")
            .env_remove("DEBUGINFOD_URLS");
        command
    }

    pub fn sysprof(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(BINARY);
        command.args(arguments);
        command
    }

    /// Runs `sysprof-rs`, asserts success and returns its stdout.
    pub fn run(&self, arguments: &[&str]) -> String {
        stdout(&mut self.sysprof(arguments))
    }

    /// Runs `sysprof-rs`, asserts that it fails without panicking and returns its stderr.
    pub fn fail(&self, arguments: &[&str]) -> String {
        let output = self.sysprof(arguments).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            matches!(output.status.code(), Some(1 | 2)),
            "{}: {message}",
            output.status
        );
        message
    }
}

/// Yields the 64-bit value and, on x86-64 only, the 32-bit one.
#[allow(dead_code, reason = "each test target uses a part")]
pub fn with_32_bit<T>(for_64_bit: T, for_32_bit: T) -> impl Iterator<Item = T> {
    let count = if cfg!(target_arch = "x86_64") { 2 } else { 1 };
    [for_64_bit, for_32_bit].into_iter().take(count)
}

pub fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|error| {
        panic!(
            "cannot run {:?} ({error}); `make setup` installs the tests' tools",
            command.get_program()
        )
    });
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{command:?}: {}\n{message}",
        output.status
    );
    output
}

pub fn stdout(command: &mut Command) -> String {
    String::from_utf8(succeed(command).stdout).unwrap()
}
