//! Formats the agent's own metrics in the Prometheus text format.
//!
//! In their names, a "cut" is the capture (profile file) of one interval.

use std::fmt::{Display, Write};
use std::fs;
use std::time::Duration;

use nix::time::ClockId;

use super::cut_dir::{CutDir, Limit};
use crate::record::host::procfs;

/// Counters since the agent started.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    /// The number of cuts written. The next two fields are their total samples and size.
    pub cuts: u64,
    pub samples: u64,
    pub written_bytes: u64,
    /// Lost samples, including those in cuts that could not be written.
    pub lost: u64,
    pub unwritten_cuts: u64,
    /// The share of CPU time that the last cut's samples account for, if known.
    pub coverage: Option<f64>,
    /// End time of the last written cut, in Unix seconds.
    pub last_cut_end: u64,
    pub pushed_cuts: u64,
    pub pushed_requests: u64,
    pub pushed_bytes: u64,
    pub refused_cuts: u64,
    pub refused_requests: u64,
    pub push_failures: u64,
}

#[derive(Default)]
struct Text(String);

impl Text {
    /// Infers the type from the name: by convention, counters end in `_total`.
    fn heading(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        let _ = writeln!(self.0, "# HELP sysprof_agent_{name} {help}");
        let _ = writeln!(self.0, "# TYPE sysprof_agent_{name} {kind}");
    }

    fn add(&mut self, name: &str, help: &str, value: impl Display) {
        self.heading(name, help);
        let _ = writeln!(self.0, "sysprof_agent_{name} {value}");
    }

    fn add_by_limit(&mut self, name: &str, help: &str, values: [u64; 2]) {
        self.heading(name, help);
        for (limit, label) in [(Limit::Size, "size"), (Limit::Age, "age")] {
            let value = values[limit as usize];
            let _ = writeln!(self.0, "sysprof_agent_{name}{{limit=\"{label}\"}} {value}");
        }
    }
}

pub fn text(counts: &Counts, dir: &CutDir) -> String {
    let mut text = Text::default();
    let (queued_cuts, queued_bytes) = dir.queue_size();
    for (name, help, value) in [
        ("samples_total", "Samples written.", counts.samples),
        ("lost_samples_total", "Samples lost.", counts.lost),
        ("cuts_total", "Captures written.", counts.cuts),
        (
            "written_bytes_total",
            "Bytes written.",
            counts.written_bytes,
        ),
        (
            "unwritten_cuts_total",
            "Captures that could not be written.",
            counts.unwritten_cuts,
        ),
        (
            "last_cut_timestamp_seconds",
            "When the last capture ended.",
            counts.last_cut_end,
        ),
        ("folder_cuts", "Captures on disk.", dir.cuts() as u64),
        ("folder_bytes", "Size of the captures.", dir.bytes),
        ("queue_cuts", "Captures not yet pushed.", queued_cuts),
        ("queue_bytes", "Size of the push queue.", queued_bytes),
        (
            "pushed_cuts_total",
            "Captures that the server accepted in full.",
            counts.pushed_cuts,
        ),
        (
            "pushed_requests_total",
            "Requests that the server accepted.",
            counts.pushed_requests,
        ),
        (
            "pushed_bytes_total",
            "Size of the accepted request bodies.",
            counts.pushed_bytes,
        ),
        (
            "refused_cuts_total",
            "Captures moved to refused/.",
            counts.refused_cuts,
        ),
        (
            "refused_requests_total",
            "Requests rejected or abandoned.",
            counts.refused_requests,
        ),
        (
            "push_failures_total",
            "Failed attempts that will be retried.",
            counts.push_failures,
        ),
    ] {
        text.add(name, help, value);
    }
    text.add_by_limit(
        "removed_cuts_total",
        "Captures deleted by --max-size or --max-age.",
        dir.removed,
    );
    text.add_by_limit(
        "dropped_cuts_total",
        "Captures deleted before they were pushed.",
        dir.dropped,
    );
    if let Some(coverage) = counts.coverage {
        let help = "Share of CPU time that the last capture's samples and losses account for.";
        text.add("coverage_ratio", help, coverage);
    }
    add_process_metrics(&mut text);
    text.0
}

fn add_process_metrics(text: &mut Text) {
    if let Ok(time) = ClockId::CLOCK_PROCESS_CPUTIME_ID.now() {
        let seconds = Duration::from(time).as_secs_f64();
        text.add("cpu_seconds_total", "The agent's CPU time.", seconds);
    }
    if let Some((Some(resident), Some(peak))) =
        procfs::status("self").map(|it| (it.vmrss, it.vmhwm))
    {
        text.add(
            "resident_memory_bytes",
            "The agent's RSS, including ring buffers.",
            resident * 1024,
        );
        text.add("peak_memory_bytes", "The agent's peak RSS.", peak * 1024);
    }
    if let Ok(descriptors) = fs::read_dir("/proc/self/fd") {
        text.add(
            "open_fds",
            "The agent's open descriptors.",
            descriptors.count(),
        );
    }
}
