//! Prints a function's direct callers, like the lower left pane of sysprof 1.x, or a caller tree.

use std::io::{self, Write};

use super::numbers::{counted, percent};
use super::summary::function_heading;
use super::table::Table;
use super::{Report, tree};
use crate::analysis::{Cost, FunctionCost};

/// The number of callers listed without `--min-percent`.
const MAX_CALLERS: usize = 10;

pub fn write(report: &Report, function: &FunctionCost, out: &mut dyn Write) -> io::Result<()> {
    let (calls, style) = (report.calls, report.options.style);
    let mut heading = function_heading(calls, function, style);
    if report.options.depth > 1 {
        writeln!(out, "{heading}")?;
        return tree::write_ancestors(report, function.symbol, out);
    }
    let callers = calls.callers(function.symbol);
    let shown = match report.floor {
        Some(floor) => callers.partition_point(|cost| cost.total >= floor),
        None => callers.len().min(MAX_CALLERS),
    };
    if shown < callers.len() {
        heading += &format!("; {shown} of {}", counted(callers.len() as u64, "caller"));
    }
    writeln!(out, "{heading}")?;
    let row = |cost: &Cost| {
        let cells = [cost.own, cost.total].map(|part| percent(part, calls.weight()));
        (cells.to_vec(), calls.symbol(cost.symbol))
    };
    let table = Table {
        headings: vec!["Self", "Total"],
        subject: "Called from",
        rows: callers[..shown].iter().map(row).collect(),
    };
    table.write(style, out)
}
