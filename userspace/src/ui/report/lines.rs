//! Prints a function's hot lines, with their source text if it is available.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::numbers::{percent, percent_or_blank};
use super::sources::Sources;
use super::summary::function_heading;
use super::{NO_SOURCE_LINES, Report};
use crate::analysis::{FunctionCost, Kind, Position, PositionCost, elide_scope, hot_lines};
use crate::profile::{FunctionId, Name};

/// The number of lines listed unless `--min-percent` is given.
const MAX_LINES: usize = 20;

pub fn write(report: &Report, function: &FunctionCost, out: &mut dyn Write) -> io::Result<()> {
    let (call_tree, style) = (report.call_tree, report.options.style);
    let (profile, id) = (report.selection.profile, FunctionId(function.symbol));
    writeln!(out, "{}", function_heading(call_tree, function, style))?;
    let mut positions = hot_lines(report.selection, id);
    let is_unknown = |cost: &PositionCost| cost.position == Position::Address(0);
    let is_line = |cost: &PositionCost| matches!(cost.position, Position::Line(..));
    let has_lines = positions.iter().any(is_line);
    // Without lines, a runtime's function has only the addresses of its perf trampoline.
    if !has_lines && let Kind::Runtime(language) = call_tree.symbol(id.0).kind {
        let name = language.name();
        return writeln!(
            out,
            "  The profile holds only this {name} function's name.\n"
        );
    }
    if positions.iter().all(is_unknown) {
        return writeln!(out, "  The profile holds no lines or addresses for it.\n");
    }
    if matches!(call_tree.symbol(id.0).kind, Kind::Runtime(_)) {
        positions.retain(is_line);
    }
    positions.sort_by_key(|cost| Reverse((cost.total, cost.self_weight)));
    positions.truncate(match report.min_weight {
        Some(min_weight) => positions.partition_point(|cost| cost.total >= min_weight),
        None => MAX_LINES,
    });
    positions.sort_by(|a, b| a.position.cmp(&b.position));

    writeln!(out, "{}", style.bold("   Self    Total  Line"))?;
    let mut sources = Sources::new(report, id);
    let mut last_path: Option<&Name> = None;
    for cost in &positions {
        let position = match &cost.position {
            Position::Address(offset) => {
                let name = &profile.functions[id].name;
                let in_kernel = profile.info.kernel_symbol(name, *offset);
                in_kernel.unwrap_or_else(|| format!("{}+{offset:#x}", call_tree.symbol(id.0).file))
            }
            Position::Line(path, line) => {
                if last_path.replace(path) != Some(path) {
                    let path = elide_scope(path, style.remaining(18));
                    writeln!(out, "{:18}{}", "", style.dim(path))?;
                }
                let text = sources.line(path, *line).unwrap_or_default();
                let name = path.rsplit('/').next().unwrap_or(path);
                style.fit(format!("{name}:{line:<5} {text}"), 18)
            }
        };
        let self_percent = percent_or_blank(cost.self_weight, call_tree.total_weight());
        let total_percent = percent(cost.total, call_tree.total_weight());
        writeln!(
            out,
            " {self_percent:>6}   {total_percent:>6}  {}",
            position.trim_end()
        )?;
    }
    if !has_lines {
        writeln!(out, "  {NO_SOURCE_LINES}")?;
    }
    sources.write_warnings(style, out)?;
    writeln!(out)
}
