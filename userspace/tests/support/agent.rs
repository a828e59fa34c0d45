//! Helpers that run the agent and read the cuts (per-interval profiles) and metrics it writes.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;

use super::Scratch;
use super::recording::{CAPTURE, Running, wait_until};

/// File that collects the agent's stderr across runs.
const LOG: &str = "log";

impl Scratch {
    /// Builds an `agent` command from whitespace-separated arguments. It writes to the directory
    /// [`CAPTURE`], which [`Scratch::stacks`] reads.
    pub fn agent(&self, arguments: &str) -> Command {
        let mut command = self.sysprof(&["agent", "--dir", CAPTURE]);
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

    /// Returns the paths of the cuts, oldest first, excluding those that the server rejected.
    pub fn cuts(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path(CAPTURE)).into_iter().flatten();
        let mut cuts: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        cuts.retain(|path| path.extension().is_some_and(|it| it == "sysprof"));
        cuts.sort();
        cuts
    }

    /// Returns a metric's value, or 0 if the agent has not written it yet.
    pub fn metric(&self, name: &str) -> f64 {
        let text = fs::read_to_string(self.path(CAPTURE).join("metrics.prom")).unwrap_or_default();
        let prefix = format!("sysprof_agent_{name} ");
        let value = text.lines().find_map(|line| line.strip_prefix(&prefix));
        value.map_or(0.0, |value| value.parse().unwrap())
    }

    /// Waits until a metric has increased by `rise`.
    #[track_caller]
    pub fn wait_for_more(&self, name: &str, rise: u32) {
        let goal = self.metric(name) + f64::from(rise);
        wait_until(|| self.metric(name) >= goal);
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
    pub fn end(&mut self) {
        self.signal(Signal::SIGTERM);
        assert!(self.0.wait().unwrap().success());
    }
}
