//! Helpers that run the `sysprof-rs` binary in a per-test temporary directory.

#![allow(dead_code, reason = "each test target uses a part")]

pub mod agent;
pub mod python;
pub mod recording;
pub mod sync;
pub mod tmux;

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

pub const BINARY: &str = env!("CARGO_BIN_EXE_sysprof-rs");
pub const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");

/// Timeout for hung tests. No assertion depends on its value.
pub const TIMEOUT: Duration = Duration::from_secs(300);

/// A test's temporary directory, in which its commands run.
pub struct Scratch {
    dir: tempfile::TempDir,
    cleanup: Option<String>,
}

impl Scratch {
    pub fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { dir, cleanup: None }
    }

    /// Sets a shell script to run on drop, even if the test fails.
    pub fn with_cleanup(mut self, script: &str) -> Self {
        self.cleanup = Some(script.into());
        self
    }

    pub fn path(&self, name: impl AsRef<OsStr>) -> PathBuf {
        self.dir.path().join(name.as_ref())
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Writes a file, creating its parent directories.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.dir.path())
            .stdin(Stdio::null())
            .env_remove("COLUMNS")
            .env_remove("DEBUGINFOD_URLS");
        command
    }

    /// Builds a shell command that stops at the first error. `$0` is the path of `sysprof-rs`.
    pub fn sh(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-ec", script, BINARY]);
        command
    }

    /// Runs [`Self::sh`], asserts success and returns its stdout. `$SOURCES` is [`SOURCES`], and
    /// `$HOME` is this directory, so that perf's build ID cache is private.
    pub fn shell(&self, script: &str) -> String {
        let mut command = self.sh(script);
        stdout(command.env("SOURCES", SOURCES).env("HOME", self.path("")))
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

    pub fn run_json(&self, arguments: &[&str]) -> serde_json::Value {
        serde_json::from_str(&self.run(arguments)).unwrap()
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

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(script) = &self.cleanup {
            let _ = self.command("sh").args(["-c", script]).status();
        }
    }
}

pub fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// Yields the 64-bit value and, on x86-64 only, the 32-bit one.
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

pub fn stderr(command: &mut Command) -> String {
    String::from_utf8(succeed(command).stderr).unwrap()
}

/// Runs a command, asserts that it exits with status 1 and returns its stderr.
#[track_caller]
pub fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}
