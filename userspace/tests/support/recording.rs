//! Helpers that record the programs in `tests/programs` and assert on the resulting stacks.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use regex_lite::Regex;

use super::{Scratch, TIMEOUT, succeed};

/// Name of the capture (profile file) that [`Scratch::recorder`] writes.
pub const CAPTURE: &str = "capture";

/// Folded stacks and their weights. Each stack ends in `;`.
pub struct Stacks(pub Vec<(String, u64)>);

impl Stacks {
    pub fn total(&self) -> u64 {
        self.count("")
    }

    /// Sums the weights of the stacks that match a regex.
    pub fn count(&self, pattern: &str) -> u64 {
        let pattern = Regex::new(pattern).unwrap();
        let found = self.0.iter().filter(|(stack, _)| pattern.is_match(stack));
        found.map(|(_, weight)| weight).sum()
    }

    #[track_caller]
    pub fn assert_count(&self, pattern: &str, weight: u64) {
        assert_eq!(self.count(pattern), weight, "{pattern}:\n{self}");
    }

    #[track_caller]
    pub fn assert_never(&self, pattern: &str) {
        self.assert_count(pattern, 0);
    }

    /// Asserts that at least one sample matches the regex `filter`, and that all such samples match
    /// `expected`. This suits timer-based sampling, where the counts vary.
    #[track_caller]
    pub fn assert_all_match(&self, filter: &str, expected: &str) {
        self.assert_count(expected, self.count(filter).max(1));
    }
}

impl std::fmt::Display for Stacks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut stacks: Vec<_> = self.0.iter().collect();
        stacks.sort_by_key(|(_, weight)| std::cmp::Reverse(*weight));
        (stacks.iter().take(40))
            .try_for_each(|(stack, weight)| writeln!(f, "{weight} {stack:.600}"))
    }
}

impl Scratch {
    /// Creates a scratch directory with a test program installed as `app`.
    pub fn with_app(program: &str) -> Self {
        let scratch = Self::new();
        scratch.install(program, "app");
        scratch
    }

    /// Installs a build of `known_stacks.c` as `app`, and starts it spinning forever in `spin`.
    pub fn spinning(program: &str) -> (Self, Running) {
        let scratch = Self::with_app(program);
        let app = Running::ready(scratch.command("./app").arg("forever"));
        (scratch, app)
    }

    /// Sets `LD_PRELOAD` to the mock kernel `programs/machine.c`, with fake `files` (path, text).
    pub fn fake_machine(&self, command: &mut Command, files: &[(&str, &str)]) {
        for (name, text) in files {
            self.write(&format!("root/{name}"), text);
        }
        command.env("LD_PRELOAD", crate::program("machine.so"));
        command.env("FAKE_ROOT", self.path("root"));
    }

    pub fn install(&self, program: &str, name: impl AsRef<std::ffi::OsStr>) {
        // Use `cp`: another test's fork could inherit a write descriptor and cause ETXTBSY.
        succeed(self.command("cp").arg(crate::program(program)).arg(name));
    }

    /// Builds a `record` command that writes [`CAPTURE`], by default with [`crate::BACKEND`].
    pub fn recorder(&self, arguments: &[&str]) -> Command {
        let mut command = self.sysprof(&["record", "-o", CAPTURE]);
        if !arguments.contains(&"-b") {
            command.args(["-b", crate::BACKEND]);
        }
        command.args(arguments);
        command
    }

    pub fn stacks(&self, filters: &[&str]) -> Stacks {
        let text = self.run(&[&["report", CAPTURE, "--format", "folded"], filters].concat());
        let line = |line: &str| {
            assert!(!line.contains(char::is_control), "{line:?}");
            let (stack, weight) = line.rsplit_once(' ').unwrap();
            (format!("{stack};"), weight.parse().unwrap())
        };
        Stacks(text.split_terminator('\n').map(line).collect())
    }

    pub fn json(&self) -> serde_json::Value {
        self.run_json(&["report", CAPTURE, "--format", "json"])
    }

    /// Returns the report's advice and notes, one per line.
    pub fn notes(&self) -> String {
        let notes: Vec<String> = serde_json::from_value(self.json()["notes"].take()).unwrap();
        notes.join("\n")
    }

    /// Runs `top` until `function` is the first row, and returns that table split into words.
    #[track_caller]
    pub fn top_table(&self, options: &[&str], function: &str) -> Vec<Vec<String>> {
        let mut top = self.sysprof(&["top", "-n", &TIMEOUT.as_secs().to_string()]);
        let mut top = Running::start(top.args(options).stdout(Stdio::piped()));
        let (mut table, mut last) = (Vec::<Vec<String>>::new(), Vec::new());
        for line in BufReader::new(top.0.stdout.take().unwrap()).lines() {
            let line = line.unwrap();
            if line.is_empty() {
                if (table.get(2)).is_some_and(|row| row.iter().any(|word| word == function)) {
                    return table;
                }
                last = std::mem::take(&mut table);
            } else if !line.starts_with("Not keeping up") {
                table.push(line.split_whitespace().map(String::from).collect());
            }
        }
        panic!("{last:?}");
    }

    /// Waits until the running recorder has written a matching sample.
    #[track_caller]
    pub fn wait_for_sample(&self, pattern: &str) {
        wait_until(|| self.path(CAPTURE).exists() && self.stacks(&[]).count(pattern) > 0);
    }
}

/// A child process that is killed on drop.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    /// Starts a program and waits until it prints `ready`.
    pub fn ready(command: &mut Command) -> Self {
        let mut running = Self::start(command.stdout(Stdio::piped()));
        let mut line = String::new();
        BufReader::new(running.0.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        assert_eq!(line, "ready\n");
        running
    }

    pub fn pid(&self) -> String {
        self.0.id().to_string()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }

    /// Waits until the process has used `seconds` more CPU time.
    pub fn wait_for_cpu_time(&self, seconds: f64) {
        let used = || {
            let clock = nix::time::ClockId::pid_cpu_clock_id(Pid::from_raw(self.0.id() as i32));
            Duration::from(clock.unwrap().now().unwrap()).as_secs_f64()
        };
        let end = used() + seconds;
        wait_until(|| used() >= end);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[track_caller]
pub fn wait_until(condition: impl FnMut() -> bool) {
    poll_until(Duration::from_millis(20), condition);
}

#[track_caller]
pub fn poll_until(interval: Duration, condition: impl FnMut() -> bool) {
    assert!(try_poll_until(interval, condition), "timed out");
}

/// Returns whether `condition` became true within [`TIMEOUT`].
pub fn try_poll_until(interval: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(interval);
    }
    true
}
