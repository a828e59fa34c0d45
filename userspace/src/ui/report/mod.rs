//! Renders the text and JSON output of `report`, `diff`, `bench` and `compare` from finished profiles.

#[cfg(test)]
mod advice_tests;
mod annotate;
pub mod bench;
#[cfg(test)]
mod blame_tests;
mod call_path;
mod callers;
pub mod compare;
pub mod diff;
#[cfg(test)]
mod diff_tests;
mod failed_reads;
mod groups;
mod json;
mod json_parts;
mod lines;
mod loss_advice;
pub mod numbers;
mod quality;
mod runtime_advice;
mod sources;
#[cfg(test)]
mod stretch_tests;
mod stretches;
mod style;
mod summary;
mod table;
#[cfg(test)]
mod tests;
#[cfg(test)]
pub(super) mod timeline_tests;
mod tree;
mod waits;

use std::io::{self, Write};

pub use annotate::{HOTTEST_MARK, why_no_code};
use anyhow::{Context, Result, ensure};
use chrono::{DateTime, FixedOffset, Local, Utc};
pub use groups::fit_command_lines;
pub use lines::why_no_lines;
pub use quality::{is_sound, quality_lines};
use regex_lite::Regex;
pub use sources::{SourceReader, Sources, read_source};
pub use style::{Style, padded, truncated};
pub use summary::{headline, other_events, recorded_line};

use crate::analysis::{
    CallTree, Filter, FunctionCost, GroupBy, Grouping, Kind, Quality, Selection, SymbolId,
};
use crate::code::symbols::SearchOptions;
use crate::formats::folded;
use crate::profile::{Detail, Profile};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// The hottest functions, then a pruned call tree
    #[default]
    Tree,
    /// Every function, with self and total
    Flat,
    /// The callers of the hottest functions, or of --function
    Callers,
    /// The hot source lines of the hottest functions, or of --function
    Lines,
    /// The instructions of the hottest functions, or of --function, with their source
    Annotate,
    /// Where threads block, for how long, and who held them up
    Waits,
    /// One line per stack, for flame graph tools
    Folded,
    /// Totals, quality and every function, for scripts
    Json,
}

impl Format {
    pub fn detail(self) -> Detail {
        match self {
            Self::Waits => Detail::Timeline,
            _ => Detail::Totals,
        }
    }
}

#[derive(Clone)]
pub struct Options {
    pub format: Format,
    /// Whether to print JSON, with the data of `format` as extra keys.
    pub json: bool,
    pub by: Option<GroupBy>,
    pub by_label: Option<String>,
    /// The name or regex of the function to report on.
    pub function: Option<String>,
    /// Rows below this percentage of the selection are omitted.
    pub min_percent: Option<f64>,
    /// The maximum number of functions, groups or wait sites to list.
    pub limit: Option<usize>,
    pub depth: usize,
    pub style: Style,
    pub read_source: SourceReader,
    /// The search paths for binaries and debug files, used by `annotate`.
    pub search: SearchOptions,
    pub local_time: fn(DateTime<Utc>) -> DateTime<FixedOffset>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            format: Format::default(),
            json: false,
            by: None,
            by_label: None,
            function: None,
            min_percent: None,
            limit: None,
            depth: 1,
            style: Style::default(),
            read_source: |_| None,
            search: SearchOptions::default(),
            local_time: |time| time.with_timezone(&Local).fixed_offset(),
        }
    }
}

/// The number of functions listed above the default call tree.
const MAX_HOTTEST: usize = 15;
/// The number of functions whose callers or lines are shown.
const MAX_DETAILED: usize = 5;
const NO_SOURCE_LINES: &str = "No source lines: build with -g, or install the debug package.";

pub struct Report<'a> {
    selection: &'a Selection<'a>,
    call_tree: &'a CallTree,
    options: &'a Options,
    /// The requested functions, or else all functions, hottest first.
    functions: Vec<FunctionCost>,
    /// Whether `functions` holds only the functions that the user requested.
    has_function_filter: bool,
    /// The minimum weight to show, from `--min-percent`.
    min_weight: Option<u64>,
}

pub fn write(selection: &Selection, options: &Options, out: &mut dyn Write) -> Result<()> {
    if options.format == Format::Folded {
        let call_tree = CallTree::new(selection, Grouping::Name);
        let min_weight = options
            .min_percent
            .map_or(0, |share| min_weight(&call_tree, share));
        folded::check_size(&call_tree, min_weight, &selection.profile.info)?;
        return Ok(folded::write(&call_tree, min_weight, out)?);
    }
    let is_json = options.json || options.format == Format::Json;
    // JSON uses full names, but `--function` must also match short names.
    let call_tree = if is_json && options.function.is_none() {
        CallTree::new(selection, Grouping::Function)
    } else {
        CallTree::for_display(selection, Grouping::Function)
    };
    let report = Report::new(selection, &call_tree, options)?;
    let quality = Quality::new(selection);
    if is_json {
        return json::write(&report, &quality, out);
    }
    report.write_heading(out)?;
    report.write_body(out)?;
    write_quality(selection.profile, &quality, options.style, out)
}

impl<'a> Report<'a> {
    pub fn new(
        selection: &'a Selection,
        call_tree: &'a CallTree,
        options: &'a Options,
    ) -> Result<Self> {
        if options.format == Format::Waits {
            waits::ensure_has_waits(selection)?;
        }
        if options.by == Some(GroupBy::Time) {
            stretches::ensure_has_timestamps(selection)?;
        }
        let min_weight = options
            .min_percent
            .map(|share| min_weight(call_tree, share));
        let mut functions = match &options.function {
            Some(wanted) => find_functions(call_tree, wanted)?,
            None => call_tree.functions(),
        };
        functions.retain(|cost| cost.total >= min_weight.unwrap_or(0));
        Ok(Self {
            selection,
            call_tree,
            options,
            functions,
            has_function_filter: options.function.is_some(),
            min_weight,
        })
    }

    /// Restricts the report to one function.
    pub fn for_symbol(mut self, symbol: SymbolId) -> Self {
        self.functions = self.call_tree.costs();
        self.functions.retain(|cost| cost.symbol == symbol);
        self.has_function_filter = true;
        self
    }

    /// Returns the first `--limit` functions, or the first `default` if there is no limit.
    fn first_functions(&self, default: usize) -> &[FunctionCost] {
        let count = self.options.limit.unwrap_or(default);
        &self.functions[..self.functions.len().min(count)]
    }

    /// Like [`Self::first_functions`], but omits unrequested functions that have no self weight.
    fn hot_functions(&self, default: usize) -> Vec<FunctionCost> {
        let is_hot = |cost: &&FunctionCost| cost.self_weight > 0 || self.has_function_filter;
        self.first_functions(default)
            .iter()
            .filter(is_hot)
            .copied()
            .collect()
    }

    fn write_heading(&self, out: &mut dyn Write) -> io::Result<()> {
        let (selection, options, style) = (self.selection, self.options, self.options.style);
        let headline = headline(selection, self.call_tree);
        writeln!(out, "{}", style.bold(style.wrap(&headline)))?;
        let is_overview = options.format == Format::Tree && options.by.is_none();
        let busiest =
            is_overview.then(|| summary::busiest_line(selection, self.call_tree.total_weight()));
        let lines = [
            recorded_line(&selection.profile.info),
            other_events(selection),
            busiest.flatten(),
            is_overview.then(|| summary::next_line(selection)).flatten(),
            summary::unowned_line(selection, self.call_tree),
        ];
        for line in lines.into_iter().flatten() {
            writeln!(out, "{}", style.wrap(&line))?;
        }
        writeln!(out)
    }

    /// Writes everything between the heading and the Quality section.
    pub fn write_body(&self, out: &mut dyn Write) -> io::Result<()> {
        let (call_tree, options, style) = (self.call_tree, self.options, self.options.style);
        if call_tree.total_weight() == 0 && call_tree.bytes.is_empty() {
            return writeln!(out, "{}\n", summary::why_empty(self.selection));
        }
        match options.by {
            Some(GroupBy::Time) => return stretches::write(self, out),
            Some(by) => return groups::write(self, by, out),
            None => {}
        }
        match options.format {
            Format::Tree => {
                let hottest = self.hot_functions(MAX_HOTTEST);
                table::write_functions(call_tree, &hottest, style, out)?;
                if !self.has_function_filter && !self.selection.filter().mine {
                    table::write_own_functions(call_tree, &hottest, style, out)?;
                }
                table::write_files(call_tree, options.limit.unwrap_or(MAX_HOTTEST), style, out)?;
                let roots: Vec<SymbolId> = match options.function {
                    Some(_) => self
                        .hot_functions(MAX_DETAILED)
                        .iter()
                        .map(|cost| cost.symbol)
                        .collect(),
                    None => vec![call_tree.root_symbol()],
                };
                let write = |root| tree::write_descendants(self, root, out);
                roots.into_iter().try_for_each(write)
            }
            Format::Callers => (self.hot_functions(MAX_DETAILED).iter())
                .try_for_each(|cost| callers::write(self, cost, out)),
            Format::Lines => (self.hot_functions(MAX_DETAILED).iter())
                .try_for_each(|cost| lines::write(self, cost, out)),
            Format::Annotate => annotate::write(self, out),
            Format::Waits => waits::write(self, out),
            Format::Flat | Format::Folded | Format::Json => {
                table::write_functions(call_tree, self.first_functions(usize::MAX), style, out)?;
                table::write_files(call_tree, options.limit.unwrap_or(usize::MAX), style, out)
            }
        }
    }
}

/// Writes the `count` hottest functions of a profile's default event, and the Quality section.
pub fn write_hottest(
    profile: &Profile,
    count: usize,
    style: Style,
    out: &mut dyn Write,
) -> Result<()> {
    let selection = Selection::new(profile, &Filter::default())?;
    let call_tree = CallTree::for_display(&selection, Grouping::Function);
    let mut functions = call_tree.functions();
    functions.retain(|cost| cost.self_weight > 0);
    functions.truncate(count);
    table::write_functions(&call_tree, &functions, style, out)?;
    table::write_own_functions(&call_tree, &functions, style, out)?;
    table::write_files(&call_tree, count, style, out)?;
    write_quality(profile, &Quality::new(&selection), style, out)
}

/// Writes the known reasons why a profile has no samples.
pub fn write_advice(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let lines = quality::advice(profile, &Quality::default());
    lines.iter().try_for_each(|line| writeln!(out, "  {line}"))
}

fn write_quality(
    profile: &Profile,
    quality: &Quality,
    style: Style,
    out: &mut dyn Write,
) -> Result<()> {
    let write = |line: &String| writeln!(out, "{}", style.wrap(line));
    Ok(quality_lines(profile, quality).iter().try_for_each(write)?)
}

/// Converts `percent` of the selection to a weight, rounding up.
fn min_weight(call_tree: &CallTree, percent: f64) -> u64 {
    (call_tree.total_weight() as f64 * percent / 100.0).ceil() as u64
}

/// Finds functions by full name, else by short name, else by treating `wanted` as a regex.
fn find_functions(call_tree: &CallTree, wanted: &str) -> Result<Vec<FunctionCost>> {
    let mut found = call_tree.costs();
    found.retain(|cost| call_tree.symbol(cost.symbol).kind != Kind::Everything);
    found.sort_by_key(|cost| std::cmp::Reverse(cost.total));
    let name = |cost: &FunctionCost| call_tree.symbol(cost.symbol).full_name();
    if found.iter().any(|cost| name(cost) == wanted) {
        found.retain(|cost| name(cost) == wanted);
        return Ok(found);
    }
    let has_name = |cost: &FunctionCost| call_tree.symbol(cost.symbol).has_name(wanted);
    if found.iter().any(has_name) {
        found.retain(has_name);
        return Ok(found);
    }
    let missing = || {
        format!(
            "no sampled function is called `{wanted}` or matches it; `--format flat` lists them"
        )
    };
    let pattern = Regex::new(wanted).with_context(missing)?;
    let label = |cost: &FunctionCost| call_tree.symbol(cost.symbol).label(usize::MAX);
    found.retain(|cost| pattern.is_match(&name(cost)) || pattern.is_match(&label(cost)));
    ensure!(!found.is_empty(), missing());
    Ok(found)
}
