//! The direct callers of a function, as in classic sysprof's lower left pane.

use std::io::{self, Write};

use super::Style;
use super::numbers::{counted, percent};
use super::summary::function_heading;
use super::table::Table;
use crate::analysis::{Calls, Cost, FunctionCost};

/// The callers listed when no least share is given.
const MOST: usize = 10;

pub fn write(
    calls: &Calls,
    function: &FunctionCost,
    floor: Option<u64>,
    style: Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let callers = calls.callers(function.symbol);
    let shown = match floor {
        Some(floor) => callers.partition_point(|cost| cost.total >= floor),
        None => callers.len().min(MOST),
    };
    write!(out, "{}", function_heading(calls, function, style))?;
    if shown < callers.len() {
        write!(
            out,
            "; {shown} of {}",
            counted(callers.len() as u64, "caller")
        )?;
    }
    writeln!(out)?;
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
