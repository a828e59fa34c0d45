//! Prints a function's direct callers, like the lower left pane of sysprof 1.x, or a caller tree.

use std::io::{self, Write};

use super::numbers::{percent, pluralize};
use super::summary::function_heading;
use super::table::Table;
use super::{Report, tree};
use crate::analysis::{CallerCost, FunctionCost};

/// The number of callers listed without `--min-percent`.
const MAX_CALLERS: usize = 10;

pub fn write(report: &Report, function: &FunctionCost, out: &mut dyn Write) -> io::Result<()> {
    let (call_tree, style) = (report.call_tree, report.options.style);
    let mut heading = function_heading(call_tree, function, style);
    if report.options.depth > 1 {
        writeln!(out, "{heading}")?;
        return tree::write_ancestors(report, function.symbol, out);
    }
    let callers = call_tree.callers(function.symbol);
    let shown = match report.min_weight {
        Some(min_weight) => callers.partition_point(|cost| cost.total >= min_weight),
        None => callers.len().min(MAX_CALLERS),
    };
    if shown < callers.len() {
        heading += &format!("; {shown} of {}", pluralize(callers.len() as u64, "caller"));
    }
    writeln!(out, "{heading}")?;
    let row = |cost: &CallerCost| {
        let cells =
            [cost.self_weight, cost.total].map(|part| percent(part, call_tree.total_weight()));
        (cells.to_vec(), call_tree.symbol(cost.symbol))
    };
    let table = Table {
        headings: vec!["Self", "Total"],
        name_heading: "Called from",
        rows: callers[..shown].iter().map(row).collect(),
    };
    table.write(style, out)
}
