//! Prints a function's hot lines, with their source text if it is available.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::Report;
use super::numbers::{percent, percent_or_blank};
use super::sources::Sources;
use super::summary::function_heading;
use crate::analysis::{FunctionCost, Place, PlaceCost, cut_scope, hot_lines};
use crate::profile::{FunctionId, Name};

/// The number of lines listed without `--min-percent`.
const MOST: usize = 20;

/// Returns a function's costs by line or address. Empty for a pseudo-frame such as a process.
pub fn places(report: &Report, function: &FunctionCost) -> Vec<PlaceCost> {
    hot_lines(report.selection, FunctionId(function.symbol))
}

pub fn write(report: &Report, function: &FunctionCost, out: &mut dyn Write) -> io::Result<()> {
    let Report {
        calls,
        options,
        floor,
        ..
    } = *report;
    let style = options.style;
    writeln!(out, "{}", function_heading(calls, function, style))?;
    let mut places = places(report, function);
    if places.iter().all(|cost| cost.place == Place::Offset(0)) {
        return writeln!(out, "  The profile holds no lines or addresses for it.\n");
    }
    let has_lines = places
        .iter()
        .any(|cost| matches!(cost.place, Place::Line(..)));
    places.sort_by_key(|cost| Reverse((cost.total, cost.own)));
    places.truncate(match floor {
        Some(floor) => places.partition_point(|cost| cost.total >= floor),
        None => MOST,
    });
    places.sort_by(|a, b| a.place.cmp(&b.place));

    writeln!(out, "{}", style.bold("   Self    Total  Line"))?;
    let mut sources = Sources::new(report, FunctionId(function.symbol));
    let mut last_path: Option<&Name> = None;
    for cost in &places {
        let place = match &cost.place {
            Place::Offset(offset) => {
                let profile = report.selection.profile;
                let name = &profile.functions[FunctionId(function.symbol)].name;
                let in_file = || format!("{}+{offset:#x}", calls.symbol(function.symbol).file);
                profile
                    .info
                    .kernel_place(name, *offset)
                    .unwrap_or_else(in_file)
            }
            Place::Line(path, line) => {
                if last_path.replace(path) != Some(path) {
                    writeln!(
                        out,
                        "{:18}{}",
                        "",
                        style.dim(cut_scope(path, style.room(18)))
                    )?;
                }
                let text = sources.line(path, *line).unwrap_or_default();
                let name = path.rsplit('/').next().unwrap_or(path);
                style.fit(format!("{name}:{line:<5} {text}"), 18)
            }
        };
        let own = percent_or_blank(cost.own, calls.weight());
        let total = percent(cost.total, calls.weight());
        writeln!(out, " {own:>6}   {total:>6}  {}", place.trim_end())?;
    }
    if !has_lines {
        let advice = "No source lines: build with -g, or install the debug package.";
        writeln!(out, "  {advice}")?;
    }
    sources.write_warnings(style, out)?;
    writeln!(out)
}
