//! Lays out the report's tables of functions and of files read from disk.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use super::numbers::{percent, size, unit_name, weight_cell};
use super::{Style, truncated};
use crate::analysis::{CallTree, FunctionCost, Kind, Symbol, SymbolId};
use crate::profile::KERNEL;

/// The name column's width if the output has no width limit. A longer name is printed in full, and
/// shifts the File column on its own row only.
const MAX_NAME_WIDTH: usize = 60;
/// The File column shrinks to leave names this width. Below [`MIN_FILE_WIDTH`] it is omitted.
const MIN_NAME_WIDTH: usize = 32;
const MIN_FILE_WIDTH: usize = 9;

/// The most own functions that the overview adds, and their least share.
const MAX_OWN: usize = 5;
const MIN_OWN_ONE_IN: u64 = 100;
/// The overview must show every own function above this share.
const MAJOR_OWN_ONE_IN: u64 = 10;

/// The widths of a table's right-aligned numeric columns.
pub struct NumberColumns(Vec<usize>);

impl NumberColumns {
    pub fn new<'a>(headings: &[&str], rows: impl Iterator<Item = &'a Vec<String>>) -> Self {
        let mut widths: Vec<usize> = headings.iter().map(|it| it.width().max(6)).collect();
        for cells in rows {
            for (width, cell) in widths.iter_mut().zip(cells) {
                *width = cell.width().max(*width);
            }
        }
        Self(widths)
    }

    pub fn width(&self) -> usize {
        self.0.iter().map(|width| width + 2).sum::<usize>() + 1
    }

    /// Formats a row's numbers, including the padding before the following text.
    pub fn line(&self, cells: &[impl AsRef<str>]) -> String {
        let cells = cells.iter().map(AsRef::as_ref).zip(&self.0);
        let padded = cells.map(|(cell, width)| format!(" {cell:>width$} "));
        padded.chain([" ".into()]).collect()
    }
}

pub struct Table<'a> {
    pub headings: Vec<&'static str>,
    pub name_heading: &'static str,
    pub rows: Vec<(Vec<String>, &'a Symbol)>,
}

impl Table<'_> {
    /// Writes the table and a blank line, or nothing if it has no rows.
    pub fn write(&self, style: Style, out: &mut dyn Write) -> io::Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let columns = NumberColumns::new(&self.headings, self.rows.iter().map(|(cells, _)| cells));
        let (name_width, file_width) = self.widths(style.remaining(columns.width()));
        let available =
            style.remaining(columns.width() + if file_width > 0 { file_width + 2 } else { 0 });
        let heading = format!(
            "{}{:name_width$}  {}",
            columns.line(&self.headings),
            self.name_heading,
            if file_width > 0 { "File" } else { "" }
        );
        writeln!(out, "{}", style.bold(heading.trim_end()))?;
        for (cells, symbol) in &self.rows {
            let name = symbol.label(available);
            let coloured = style.symbol(symbol, &name);
            write!(out, "{}{coloured}", columns.line(cells))?;
            let file = file_of(symbol);
            if file_width > 0 && !file.is_empty() {
                let gap = name_width.saturating_sub(name.width());
                write!(
                    out,
                    "{:gap$}  {}",
                    "",
                    style.dim(truncated(file, file_width))
                )?;
            }
            writeln!(out)?;
        }
        writeln!(out)
    }

    /// Splits `available` columns into the widths of the name and the file.
    fn widths(&self, available: usize) -> (usize, usize) {
        let symbols = || self.rows.iter().map(|&(_, symbol)| symbol);
        let names = symbols().map(|symbol| symbol.label(available).width());
        let names = names.fold(self.name_heading.width(), usize::max);
        let file_widths = symbols().map(|it| file_of(it).width());
        let widest_file = file_widths.max().filter(|&width| width > 0);
        let wanted = widest_file.map_or(0, |width| width.max("File".len()));
        let files = wanted.min(available.saturating_sub(names.min(MIN_NAME_WIDTH) + 2));
        if files < wanted.min(MIN_FILE_WIDTH) {
            return (0, 0);
        }
        let widest = match available {
            usize::MAX => MAX_NAME_WIDTH,
            _ => available - files - 2,
        };
        (names.min(widest), files)
    }
}

fn file_of(symbol: &Symbol) -> String {
    match symbol.kind {
        Kind::Kernel if symbol.file.is_empty() => KERNEL.into(),
        _ => symbol.file.to_string(),
    }
}

pub fn write_functions(
    call_tree: &CallTree,
    functions: &[FunctionCost],
    style: Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (whole, unit) = (call_tree.total_weight(), call_tree.measure.unit);
    let has_waits = (functions.iter()).any(|cost| cost.sleeping > 0 || cost.preempted > 0);
    let has_reads = !call_tree.bytes.is_empty();
    let mut headings = vec!["Self", "Total", unit_name(unit)];
    headings.extend(
        has_waits
            .then_some(["Sleeping", "Preempted"])
            .iter()
            .flatten(),
    );
    headings.extend(has_reads.then_some("Read"));
    let row = |cost: &FunctionCost| {
        let mut cells = vec![
            percent(cost.self_weight, whole),
            percent(cost.total, whole),
            weight_cell(cost.self_weight, unit),
        ];
        if has_waits {
            cells.extend([cost.sleeping, cost.preempted].map(|time| match time {
                0 => String::new(),
                _ => weight_cell(time, unit),
            }));
        }
        cells.extend(has_reads.then(|| size(cost.bytes)));
        (cells, call_tree.symbol(cost.symbol))
    };
    let is_file = |cost: &FunctionCost| call_tree.symbol(cost.symbol).kind == Kind::Disk;
    let table = Table {
        headings,
        name_heading: "Function",
        rows: functions.iter().filter(|c| !is_file(c)).map(row).collect(),
    };
    table.write(style, out)
}

/// Writes the user's hottest own functions, unless they are on top of `hottest` already.
pub fn write_own_functions(
    call_tree: &CallTree,
    hottest: &[FunctionCost],
    style: Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (whole, unit) = (call_tree.total_weight(), call_tree.measure.unit);
    let mut own = call_tree.own_weights();
    own.truncate(MAX_OWN);
    own.retain(|&(_, weight)| weight >= whole / MIN_OWN_ONE_IN);
    // A function is not on top if its library calls are most of its time.
    let is_on_top = |(rank, &(symbol, weight)): (usize, &(SymbolId, u64))| {
        let rows = if rank == 0 { 1 } else { hottest.len() };
        let shows = |it: &FunctionCost| it.symbol == symbol && it.self_weight >= weight / 2;
        hottest.iter().take(rows).any(shows) || rank > 0 && weight <= whole / MAJOR_OWN_ONE_IN
    };
    let is_named = |&(symbol, _): &(SymbolId, u64)| call_tree.symbol(symbol).has_symbol;
    if !own.first().is_some_and(is_named) || own.iter().enumerate().all(is_on_top) {
        return Ok(());
    }
    let row = |&(symbol, weight): &(SymbolId, u64)| {
        let cells = vec![percent(weight, whole), weight_cell(weight, unit)];
        (cells, call_tree.symbol(symbol))
    };
    let title = "Your own functions, with their library calls (--mine):";
    writeln!(out, "{}", style.wrap(title))?;
    let table = Table {
        headings: vec!["Self", unit_name(unit)],
        name_heading: "Function",
        rows: own.iter().map(row).collect(),
    };
    table.write(style, out)
}

pub fn files(call_tree: &CallTree) -> Vec<FunctionCost> {
    if !call_tree
        .symbols
        .iter()
        .any(|symbol| symbol.kind == Kind::Disk)
    {
        return Vec::new();
    }
    let mut files = call_tree.costs();
    files.retain(|cost| call_tree.symbol(cost.symbol).kind == Kind::Disk);
    files.sort_by_key(|cost| std::cmp::Reverse((cost.bytes, cost.total)));
    files
}

pub fn write_files(
    call_tree: &CallTree,
    limit: usize,
    style: Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let has_reads = !call_tree.bytes.is_empty();
    let mut headings = vec!["Share", unit_name(call_tree.measure.unit)];
    headings.extend(has_reads.then_some("Read"));
    let row = |cost: &FunctionCost| {
        let mut cells = vec![
            percent(cost.total, call_tree.total_weight()),
            weight_cell(cost.total, call_tree.measure.unit),
        ];
        cells.extend(has_reads.then(|| size(cost.bytes)));
        (cells, call_tree.symbol(cost.symbol))
    };
    let table = Table {
        headings,
        name_heading: "File read",
        rows: files(call_tree).iter().take(limit).map(row).collect(),
    };
    table.write(style, out)
}
