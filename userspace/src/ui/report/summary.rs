//! Formats the header lines of a report.

use itertools::Itertools;
use unicode_width::UnicodeWidthStr;

use super::numbers::{counted, duration, grouped, percent, quantity, size};
use super::{Style, truncated};
use crate::analysis::{By, Calls, FunctionCost, Group, Measure, Selection, busiest};
use crate::formats::iso_date;
use crate::profile::{Info, Unit, labels_as_text};

/// Summarises the target, the selected weight, the duration and the backend.
pub fn headline(selection: &Selection, calls: &Calls) -> String {
    let info = &selection.profile.info;
    let Measure { name, unit, .. } = &calls.measure;
    let mut line = match &*info.target {
        "" => String::new(),
        target => format!("{}: ", truncated(target.into(), 60)),
    };
    line += &quantity(calls.weight(), *unit);
    if &**name != "samples" {
        line += &format!(" of {name}");
    }
    if *unit != Unit::Samples && calls.samples != calls.weight() {
        line += &format!(" in {}", counted(calls.samples, "sample"));
    }
    let unfiltered = selection.unfiltered_weight();
    if calls.weight() < unfiltered {
        line += &format!(" ({} of all)", percent(calls.weight(), unfiltered));
    }
    if !calls.bytes.is_empty() {
        let bytes = calls.bytes.values().copied().fold(0, u64::saturating_add);
        line += &format!(", {} read", size(bytes));
    }
    if info.duration > 0 {
        line += &format!(", recorded over {}", duration(info.duration));
    }
    match &*info.backend {
        backend @ ("module" | "perf") if info.duration == 0 => {
            line + &format!(" ({backend} backend)")
        }
        backend @ ("module" | "perf") => line + &format!(" by the {backend} backend"),
        format => line + &format!(" ({format})"),
    }
}

/// Returns the recording's date, host and labels, if the profile has a start time.
pub fn recorded(info: &Info) -> Option<String> {
    let date = (info.started > 0).then(|| iso_date(info.started))?;
    let date = date.replace('T', " ").replace('Z', " UTC");
    let mut line = format!("Recorded {date}");
    if !info.host.is_empty() {
        line += &format!(" on {}", info.host);
    }
    if !info.labels.is_empty() {
        line += &format!(" ({})", labels_as_text(&info.labels));
    }
    Some(line + ".")
}

/// Lists the busiest processes or threads, unless a single one dominates.
pub fn busiest_line(selection: &Selection, whole: u64) -> Option<String> {
    const DOMINANT_PERCENT: u64 = 90;
    const MAX_LISTED: usize = 3;
    if selection.profile.threads.len() < 2 {
        return None;
    }
    let line = |(by, noun, plural): (By, &str, &str)| {
        let groups = busiest(selection, by);
        if u128::from(groups.first()?.weight) * 100
            >= u128::from(whole) * u128::from(DOMINANT_PERCENT)
        {
            return None;
        }
        let share = |group: &Group| {
            let name = match by {
                By::Process => group.process_name.as_ref().unwrap_or(&group.name),
                _ => &group.name,
            };
            format!("{name} {}", percent(group.weight, whole))
        };
        let listed = groups.iter().take(MAX_LISTED).map(share);
        let ellipsis = (groups.len() > MAX_LISTED).then(|| "…".into());
        let shares = listed.chain(ellipsis).join(", ");
        let count = grouped(groups.len() as u64);
        Some(format!("{count} {plural}, for --by {noun}: {shares}"))
    };
    let kinds = [
        (By::Process, "process", "processes"),
        (By::Thread, "thread", "threads"),
    ];
    kinds.into_iter().find_map(line)
}

pub fn other_events(selection: &Selection) -> Option<String> {
    let profile = selection.profile;
    let mut counts = [0u64; 256];
    for sample in profile.samples.iter().filter(|sample| sample.weight > 0) {
        counts[usize::from(sample.event)] += u64::from(sample.count);
    }
    let others: Vec<_> = (profile.info.events.iter().zip(counts))
        .filter(|(event, _)| event.name != selection.measure.name)
        .map(|(event, count)| format!("{} ({})", event.name, counted(count, "sample")))
        .collect();
    (!others.is_empty()).then(|| format!("Other events, for -e: {}", others.join(", ")))
}

pub fn why_empty(selection: &Selection) -> &'static str {
    match selection.unfiltered_weight() {
        0 => "No samples were recorded for this event.",
        _ => "No samples pass the filters.",
    }
}

pub fn function_heading(calls: &Calls, function: &FunctionCost, style: Style) -> String {
    let symbol = calls.symbol(function.symbol);
    let stats = format!(
        "{}: self {}, total {}",
        symbol.file_suffix(),
        percent(function.own, calls.weight()),
        percent(function.total, calls.weight()),
    );
    style.bold(symbol.label(style.remaining(stats.width()))) + &stats
}
