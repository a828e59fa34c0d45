//! Formats the header lines of a report.

use itertools::Itertools;
use unicode_width::UnicodeWidthStr;

use super::numbers::{duration, percent, pluralize, size, with_commas, with_unit};
use super::{Style, truncated};
use crate::analysis::{CallTree, FunctionCost, Group, GroupBy, Measure, Selection, busiest};
use crate::formats::iso_date;
use crate::profile::{Info, Unit, labels_as_text};

/// Summarises the target, the selected weight, the duration and the backend.
pub fn headline(selection: &Selection, call_tree: &CallTree) -> String {
    let info = &selection.profile.info;
    let Measure { name, unit, .. } = &call_tree.measure;
    let mut line = match &*info.target {
        "" => String::new(),
        target => format!("{}: ", truncated(target.into(), 60)),
    };
    line += &with_unit(call_tree.total_weight(), *unit);
    if &**name != "samples" {
        line += &format!(" of {name}");
    }
    if *unit != Unit::Samples && call_tree.samples != call_tree.total_weight() {
        line += &format!(" in {}", pluralize(call_tree.samples, "sample"));
    }
    let unfiltered = selection.unfiltered_weight();
    if call_tree.total_weight() < unfiltered {
        line += &format!(
            " ({} of all)",
            percent(call_tree.total_weight(), unfiltered)
        );
    }
    if !call_tree.bytes.is_empty() {
        let bytes = call_tree
            .bytes
            .values()
            .copied()
            .fold(0, u64::saturating_add);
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
pub fn recorded_line(info: &Info) -> Option<String> {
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
pub fn busiest_line(selection: &Selection, total: u64) -> Option<String> {
    const DOMINANT_PERCENT: u64 = 90;
    const MAX_LISTED: usize = 3;
    if selection.profile.threads.len() < 2 {
        return None;
    }
    let line = |(by, noun, plural): (GroupBy, &str, &str)| {
        let groups = busiest(selection, by);
        if u128::from(groups.first()?.weight) * 100
            >= u128::from(total) * u128::from(DOMINANT_PERCENT)
        {
            return None;
        }
        let share = |group: &Group| {
            let name = match by {
                GroupBy::Process => group.process_name.as_ref().unwrap_or(&group.name),
                _ => &group.name,
            };
            format!("{name} {}", percent(group.weight, total))
        };
        let listed = groups.iter().take(MAX_LISTED).map(share);
        let ellipsis = (groups.len() > MAX_LISTED).then(|| "…".into());
        let shares = listed.chain(ellipsis).join(", ");
        let count = with_commas(groups.len() as u64);
        Some(format!("{count} {plural}, for --by {noun}: {shares}"))
    };
    let kinds = [
        (GroupBy::Process, "process", "processes"),
        (GroupBy::Thread, "thread", "threads"),
    ];
    kinds.into_iter().find_map(line)
}

/// With `--mine`, says where the stacks without an own function went, if they matter.
pub fn unowned_line(selection: &Selection, call_tree: &CallTree) -> Option<String> {
    const MIN_ONE_IN: u64 = 50;
    let whole = call_tree.total_weight();
    let own = selection.filter().mine.then(|| call_tree.own_weights())?;
    let rest = whole - own.iter().map(|(_, weight)| weight).sum::<u64>();
    (rest > whole / MIN_ONE_IN).then(|| {
        let share = percent(rest, whole);
        format!("{share} has no function of yours on its stack: see the rows in [brackets].")
    })
}

/// Names the view that suits a folder of cuts, or a recording of waits.
pub fn next_line(selection: &Selection) -> Option<String> {
    let info = &selection.profile.info;
    if info.gaps.is_some() {
        return Some("`--by time` shows when the time was spent, and any spikes.".into());
    }
    let has_waits = info.duration > 0 && selection.measure.unit == Unit::Microseconds;
    (has_waits && info.events.iter().any(|it| it.is_interval()))
        .then(|| "`-f waits` shows where threads waited, and who held them up.".into())
}

pub fn other_events(selection: &Selection) -> Option<String> {
    let profile = selection.profile;
    let mut counts = [0u64; 256];
    for sample in profile.samples.iter().filter(|sample| sample.weight > 0) {
        counts[usize::from(sample.event)] += u64::from(sample.count);
    }
    let others: Vec<_> = (profile.info.events.iter().zip(counts))
        .filter(|(event, _)| event.name != selection.measure.name)
        .map(|(event, count)| format!("{} ({})", event.name, pluralize(count, "sample")))
        .collect();
    (!others.is_empty()).then(|| format!("Other events, for -e: {}", others.join(", ")))
}

pub fn why_empty(selection: &Selection) -> &'static str {
    match selection.unfiltered_weight() {
        0 => "No samples were recorded for this event.",
        _ => "No samples pass the filters.",
    }
}

pub fn function_heading(call_tree: &CallTree, function: &FunctionCost, style: Style) -> String {
    let symbol = call_tree.symbol(function.symbol);
    let stats = format!(
        "{}: self {}, total {}",
        symbol.file_suffix(),
        percent(function.self_weight, call_tree.total_weight()),
        percent(function.total, call_tree.total_weight()),
    );
    style.bold(symbol.label(style.remaining(stats.width()))) + &stats
}
