//! The tables of functions and of files read.

use std::io::{self, Write};

use super::Style;
use super::numbers::{amount, percent, size, unit_name};
use crate::analysis::{Calls, FunctionCost, Kind, Symbol};
use crate::profile::KERNEL;

/// A name longer than this pushes its own file to the right, not everyone's.
const WIDEST_NAME: usize = 48;

/// Right-aligned figures, then a symbol and its file.
pub struct Table<'a> {
    pub headings: Vec<&'static str>,
    pub subject: &'static str,
    pub rows: Vec<(Vec<String>, &'a Symbol)>,
}

impl Table<'_> {
    /// Writes the table and a blank line, or nothing if it has no rows.
    pub fn write(&self, style: Style, out: &mut dyn Write) -> io::Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let length = |text: &str| text.chars().count();
        let widths: Vec<usize> = (self.headings.iter().enumerate())
            .map(|(column, heading)| {
                let cells = self.rows.iter().map(|(cells, _)| length(&cells[column]));
                cells.fold(length(heading).max(6), usize::max)
            })
            .collect();
        let figures = |cells: &mut dyn Iterator<Item = &str>| -> String {
            (cells.zip(&widths))
                .map(|(cell, width)| format!(" {cell:>width$} "))
                .collect()
        };
        let symbols = || self.rows.iter().map(|&(_, symbol)| symbol);
        let files = symbols().map(|s| length(&file_of(s))).max().unwrap_or(0);
        let taken = widths.iter().map(|width| width + 2).sum::<usize>() + files + 3;
        let title = |symbol: &Symbol| style.fit(symbol.title(), taken);
        let names = symbols().map(|symbol| length(&title(symbol)));
        let names = names.fold(length(self.subject), usize::max);
        let names = names.min(WIDEST_NAME);

        let heading = format!(
            "{} {:names$}  {}",
            figures(&mut self.headings.iter().copied()),
            self.subject,
            if files > 0 { "File" } else { "" }
        );
        writeln!(out, "{}", style.bold(heading.trim_end()))?;
        for (cells, symbol) in &self.rows {
            let (name, file) = (title(symbol), file_of(symbol));
            let cells = figures(&mut cells.iter().map(String::as_str));
            write!(out, "{cells} {}", style.symbol(symbol, &name))?;
            if !file.is_empty() {
                let gap = names.saturating_sub(length(&name));
                write!(out, "{:gap$}  {}", "", style.dim(file))?;
            }
            writeln!(out)?;
        }
        writeln!(out)
    }
}

fn file_of(symbol: &Symbol) -> String {
    match symbol.kind {
        Kind::Kernel if symbol.file.is_empty() => KERNEL.into(),
        _ => symbol.file.to_string(),
    }
}

pub fn write_functions(
    calls: &Calls,
    functions: &[FunctionCost],
    style: Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (whole, unit) = (calls.weight(), calls.measure.unit);
    let waits = (functions.iter()).any(|cost| cost.sleeping > 0 || cost.preempted > 0);
    let reads = !calls.bytes.is_empty();
    let mut headings = vec!["Self", "Total", unit_name(unit)];
    headings.extend(waits.then_some(["Sleeping", "Preempted"]).iter().flatten());
    headings.extend(reads.then_some("Read"));
    let row = |cost: &FunctionCost| {
        let mut cells = vec![
            percent(cost.own, whole),
            percent(cost.total, whole),
            amount(cost.own, unit),
        ];
        if waits {
            cells.extend([cost.sleeping, cost.preempted].map(|time| match time {
                0 => String::new(),
                _ => amount(time, unit),
            }));
        }
        cells.extend(reads.then(|| size(cost.bytes)));
        (cells, calls.symbol(cost.symbol))
    };
    let is_file = |cost: &FunctionCost| calls.symbol(cost.symbol).kind == Kind::Disk;
    let table = Table {
        headings,
        subject: "Function",
        rows: functions.iter().filter(|c| !is_file(c)).map(row).collect(),
    };
    table.write(style, out)
}

/// The files that were read from disk, most read first.
pub fn files(calls: &Calls) -> Vec<FunctionCost> {
    if !calls.symbols.iter().any(|symbol| symbol.kind == Kind::Disk) {
        return Vec::new();
    }
    let mut files = calls.costs();
    files.retain(|cost| calls.symbol(cost.symbol).kind == Kind::Disk);
    files.sort_by_key(|cost| std::cmp::Reverse((cost.bytes, cost.total)));
    files
}

pub fn write_files(
    calls: &Calls,
    most: usize,
    style: Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let reads = !calls.bytes.is_empty();
    let mut headings = vec!["Share", unit_name(calls.measure.unit)];
    headings.extend(reads.then_some("Read"));
    let row = |cost: &FunctionCost| {
        let mut cells = vec![
            percent(cost.total, calls.weight()),
            amount(cost.total, calls.measure.unit),
        ];
        cells.extend(reads.then(|| size(cost.bytes)));
        (cells, calls.symbol(cost.symbol))
    };
    let table = Table {
        headings,
        subject: "File read",
        rows: files(calls).iter().take(most).map(row).collect(),
    };
    table.write(style, out)
}
