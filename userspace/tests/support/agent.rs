//! Helpers that run the agent and read its metrics and captures. It writes one capture per
//! interval, which the metrics' names call a "cut".

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;

use super::Scratch;
use super::recording::{CAPTURE, Running, wait_until};

/// The agent's output directory. It has the name of `record`'s output file, so that
/// [`Scratch::stacks`] and the like read either.
pub const AGENT_DIR: &str = CAPTURE;
/// File that collects the agent's stderr across runs.
const LOG: &str = "log";

impl Scratch {
    /// Builds an `agent` command from whitespace-separated arguments. It writes to [`AGENT_DIR`].
    pub fn agent(&self, arguments: &str) -> Command {
        let mut command = self.sysprof(&["agent", "--dir", AGENT_DIR]);
        for default in [["-b", crate::BACKEND], ["--every", "0.2"], ["-F", "500"]] {
            if !arguments.split(' ').any(|word| word == default[0]) {
                command.args(default);
            }
        }
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.path(LOG));
        command
            .args(arguments.split_whitespace())
            .stderr(log.unwrap());
        command
    }

    pub fn log(&self) -> String {
        self.read(LOG)
    }

    /// Returns the paths of the captures, oldest first, except those that the server rejected.
    pub fn agent_captures(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path(AGENT_DIR)).into_iter().flatten();
        let mut captures: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        captures.retain(|path| path.extension().is_some_and(|it| it == "sysprof"));
        captures.sort();
        captures
    }

    /// Returns a metric's value, or 0 if the agent has not written it yet.
    pub fn metric(&self, name: &str) -> f64 {
        let text =
            fs::read_to_string(self.path(AGENT_DIR).join("metrics.prom")).unwrap_or_default();
        let prefix = format!("sysprof_agent_{name} ");
        let value = text.lines().find_map(|line| line.strip_prefix(&prefix));
        value.map_or(0.0, |value| value.parse().unwrap())
    }

    #[track_caller]
    pub fn wait_for_increase(&self, name: &str, increase: u32) {
        let goal = self.metric(name) + f64::from(increase);
        wait_until(|| self.metric(name) >= goal);
    }

    /// Waits until the agent has written `count` more captures.
    #[track_caller]
    pub fn wait_for_captures(&self, count: u32) {
        self.wait_for_increase("cuts_total", count);
    }

    /// Returns the group names and weights from `report --by`, heaviest first.
    pub fn groups(&self, arguments: &[&str]) -> Vec<(String, u64)> {
        let report = self.run_json(&[&["report", "--json"], arguments].concat());
        let group =
            |it: &serde_json::Value| Some((it["name"].as_str()?.into(), it["weight"].as_u64()?));
        let groups = report["groups"].as_array().unwrap().iter();
        groups.map(|it| group(it).unwrap()).collect()
    }
}

impl Running {
    /// Sends SIGTERM, as systemd would, and asserts a successful exit.
    pub fn terminate(&mut self) {
        self.signal(Signal::SIGTERM);
        assert!(self.0.wait().unwrap().success());
    }
}
