//! The sentences that say what a report shows.

use super::numbers::{counted, duration, percent, quantity, size};
use super::{Style, shortened};
use crate::analysis::{Calls, FunctionCost, Measure, Selection};
use crate::profile::Unit;

/// What was recorded, how, and how much of it is shown.
pub fn headline(selection: &Selection, calls: &Calls) -> String {
    let info = &selection.profile.info;
    let Measure { name, unit, .. } = &calls.measure;
    let mut line = match &*info.target {
        "" => String::new(),
        target => format!("{}: ", shortened(target.into(), 60)),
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

/// Names the events that are not shown.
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
    let file = match &*symbol.file {
        "" => String::new(),
        file => format!(" in {file}"),
    };
    format!(
        "{}{file}: self {}, total {}",
        style.bold(symbol.title()),
        percent(function.own, calls.weight()),
        percent(function.total, calls.weight()),
    )
}
