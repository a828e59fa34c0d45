//! Prints a function's hot lines, with their source text if it is available.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::Report;
use super::numbers::{percent, percent_or_blank};
use super::sources::Sources;
use super::summary::function_heading;
use crate::analysis::{FunctionCost, Position, PositionCost, elide_scope, hot_lines};
use crate::profile::{FunctionId, Name};

/// The number of lines listed without `--min-percent`.
const MAX_LINES: usize = 20;

/// Returns a function's costs by line or address. Empty for a pseudo-frame such as a process.
pub fn positions(report: &Report, function: &FunctionCost) -> Vec<PositionCost> {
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
    let mut positions = positions(report, function);
    if positions
        .iter()
        .all(|cost| cost.position == Position::Offset(0))
    {
        return writeln!(out, "  The profile holds no lines or addresses for it.\n");
    }
    let has_lines = positions
        .iter()
        .any(|cost| matches!(cost.position, Position::Line(..)));
    positions.sort_by_key(|cost| Reverse((cost.total, cost.own)));
    positions.truncate(match floor {
        Some(floor) => positions.partition_point(|cost| cost.total >= floor),
        None => MAX_LINES,
    });
    positions.sort_by(|a, b| a.position.cmp(&b.position));

    writeln!(out, "{}", style.bold("   Self    Total  Line"))?;
    let mut sources = Sources::new(report, FunctionId(function.symbol));
    let mut last_path: Option<&Name> = None;
    for cost in &positions {
        let position = match &cost.position {
            Position::Offset(offset) => {
                let profile = report.selection.profile;
                let name = &profile.functions[FunctionId(function.symbol)].name;
                let in_file = || format!("{}+{offset:#x}", calls.symbol(function.symbol).file);
                profile
                    .info
                    .kernel_symbol(name, *offset)
                    .unwrap_or_else(in_file)
            }
            Position::Line(path, line) => {
                if last_path.replace(path) != Some(path) {
                    writeln!(
                        out,
                        "{:18}{}",
                        "",
                        style.dim(elide_scope(path, style.remaining(18)))
                    )?;
                }
                let text = sources.line(path, *line).unwrap_or_default();
                let name = path.rsplit('/').next().unwrap_or(path);
                style.fit(format!("{name}:{line:<5} {text}"), 18)
            }
        };
        let own = percent_or_blank(cost.own, calls.weight());
        let total = percent(cost.total, calls.weight());
        writeln!(out, " {own:>6}   {total:>6}  {}", position.trim_end())?;
    }
    if !has_lines {
        let advice = "No source lines: build with -g, or install the debug package.";
        writeln!(out, "  {advice}")?;
    }
    sources.write_warnings(style, out)?;
    writeln!(out)
}
