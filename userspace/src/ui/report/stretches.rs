//! Prints `--by time`: a row for each stretch of time, and how to look into a spike.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use chrono::{DateTime, FixedOffset, TimeDelta};
use itertools::Itertools;
use serde_json::{Value, json};

use super::Report;
use super::numbers::{unit_name, weight_cell};
use super::table::NumberColumns;
use crate::analysis::{Absence, Selection, Stretch, Stretches, stretches};
use crate::profile::Info;

/// The number of stretches without `--limit`.
const MAX_STRETCHES: usize = 24;
const BAR_COLUMNS: usize = 10;

pub fn ensure_has_timestamps(selection: &Selection) -> Result<()> {
    let has_timestamps = selection.profile.info.duration > 0;
    ensure!(
        has_timestamps,
        "this profile has no timestamps, so it cannot be shown by time"
    );
    Ok(())
}

/// Formats times: by the clock for recordings merged by wall-clock time, else from the start.
struct Clock(Option<DateTime<FixedOffset>>);

impl Clock {
    fn new(report: &Report) -> Self {
        let info = &report.selection.profile.info;
        let start = info.gaps.as_ref().map(|_| info.start_time() as i64);
        let start = start.and_then(DateTime::from_timestamp_micros);
        Self(start.map(report.options.local_time))
    }

    fn date(&self, time: u64) -> Option<DateTime<FixedOffset>> {
        (self.0?).checked_add_signed(TimeDelta::microseconds(time as i64))
    }

    fn format(&self, time: u64, pattern: &str) -> String {
        let from_start = || format!("{:.2} s", time as f64 / 1e6);
        (self.date(time)).map_or_else(from_start, |it| it.format(pattern).to_string())
    }

    /// Formats a time as `--since` reads it.
    fn argument(&self, time: u64) -> String {
        self.format(time, "%Y-%m-%dT%H:%M:%S%:z")
            .replace("+00:00", "Z")
    }
}

fn stretches_to_show(report: &Report, clock: &Clock) -> Stretches {
    let origin = (clock.0).map(|it| it.naive_local().and_utc().timestamp_micros() as u64);
    let count = report
        .options
        .limit
        .unwrap_or(MAX_STRETCHES)
        .min(u16::MAX.into());
    let mut found = stretches(report.selection, count, origin);
    (found.all).retain(|it| it.weight >= report.min_weight.unwrap_or(0));
    found
}

/// Returns a row's text and its legend.
fn describe(absence: Absence) -> (&'static str, Option<&'static str>) {
    match absence {
        Absence::Idle => ("[idle]", None),
        Absence::NotRecorded => ("[not recorded]", None),
        Absence::NoMatch => ("[no matching samples]", None),
        Absence::Gone => ("[gone]", Some("none of the sampled processes was running")),
        Absence::IdleOrGone => (
            "[idle or gone]",
            Some("a start or an exit was not recorded"),
        ),
    }
}

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let (call_tree, style) = (report.call_tree, report.options.style);
    let (info, unit) = (&report.selection.profile.info, call_tree.measure.unit);
    let clock = Clock::new(report);
    let found = stretches_to_show(report, &clock);
    let has_cpus = call_tree.measure.has_cpu_time();
    let mut headings = vec!["From", "To", unit_name(unit)];
    headings.extend(has_cpus.then_some("CPUs"));
    let day = |time| clock.date(time).map(|it| it.date_naive());
    let from = match day(0) == day(info.duration) {
        true => "%H:%M:%S",
        false => "%m-%d %H:%M:%S",
    };
    let cells = |it: &Stretch| {
        let mut cells = vec![
            clock.format(it.time.start, from),
            clock.format(it.time.end, "%H:%M:%S"),
            weight_cell(it.weight, unit),
        ];
        cells.extend(has_cpus.then(|| it.cpus.map_or("-".into(), |it| format!("{it:.2}"))));
        cells
    };
    let rows: Vec<_> = found.all.iter().map(cells).collect();
    let columns = NumberColumns::new(&headings, rows.iter());
    let load = |it: &Stretch| {
        let recorded = info.recorded_time(it.time.clone()).max(1);
        it.cpus.unwrap_or(it.weight as f64 / recorded as f64)
    };
    let peak = found.all.iter().map(load).fold(f64::MIN_POSITIVE, f64::max);
    let heading = format!(
        "{}{:BAR_COLUMNS$}   Hottest function",
        columns.line(&headings),
        ""
    );
    writeln!(out, "{}", style.bold(heading))?;
    let width = style.remaining(columns.width() + BAR_COLUMNS + 3);
    for (stretch, cells) in found.all.iter().zip(&rows) {
        let bar = "█".repeat((BAR_COLUMNS as f64 * load(stretch) / peak).round() as usize);
        let text = match (stretch.absence, stretch.hottest) {
            (Some(absence), _) => style.dim(describe(absence).0),
            (_, Some(function)) => call_tree.symbol(function.0).label(width),
            _ => String::new(),
        };
        let mark = if stretch.is_spike { '!' } else { ' ' };
        let line = format!("{}{bar:BAR_COLUMNS$} {mark} {text}", columns.line(cells));
        let line = line.trim_end().to_owned();
        writeln!(
            out,
            "{}",
            if stretch.is_spike {
                style.red(line)
            } else {
                line
            }
        )?;
    }
    let absences = found.all.iter().filter_map(|it| it.absence).unique();
    let legends =
        (absences.map(describe)).filter_map(|(text, legend)| Some(format!("{text}: {}.", legend?)));
    let zone =
        (clock.0).map(|it| format!("Times are in UTC{}.", it.offset()).replace("+00:00", ""));
    for note in legends.chain(zone) {
        writeln!(out, "{}", style.wrap(&format!("  {note}")))?;
    }
    if let Some(spike) = found.largest_spike {
        write_spike_advice(info, &clock, spike, out)?;
    }
    writeln!(out)
}

fn write_spike_advice(
    info: &Info,
    clock: &Clock,
    spike: std::ops::Range<u64>,
    out: &mut dyn Write,
) -> io::Result<()> {
    writeln!(
        out,
        "  ! marks a spike. For a report of the largest, replace `--by time` with"
    )?;
    if clock.0.is_none() {
        let [start, end] = [spike.start, spike.end].map(|it| it as f64 / 1e6);
        return writeln!(out, "    --time {start}..{end}");
    }
    // Round the end up, since the argument has whole seconds.
    let end = spike.end
        + if spike.end == info.duration {
            999_999
        } else {
            0
        };
    let (since, until) = (clock.argument(spike.start), clock.argument(end));
    writeln!(out, "    --since {since} --until {until}")?;
    if spike.start > 0 {
        let before = clock.argument(spike.start.saturating_sub(10 * (spike.end - spike.start)));
        writeln!(
            out,
            "  To compare it with the time before, run `diff` with those and"
        )?;
        writeln!(out, "    --before-since {before}")?;
    }
    Ok(())
}

pub fn json(report: &Report) -> Vec<Value> {
    let clock = Clock::new(report);
    let encode = |it: &Stretch| {
        json!({
            "name": clock.argument(it.time.start),
            "start_us": it.time.start,
            "end_us": it.time.end,
            "weight": it.weight,
            "samples": it.samples,
            "cpus": it.cpus,
            "hottest": it.hottest.map(|id| report.call_tree.symbol(id.0).full_name()),
            "spike": it.is_spike,
            "state": it.absence,
        })
    };
    let found = stretches_to_show(report, &clock);
    found.all.iter().map(encode).collect()
}
