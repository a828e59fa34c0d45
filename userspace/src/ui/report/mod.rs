//! Renders the text and JSON output of `report`, `diff` and `compare` from finished profiles.

mod annotate;
mod call_path;
mod callers;
pub mod compare;
pub mod diff;
#[cfg(test)]
mod diff_tests;
mod groups;
mod json;
mod json_parts;
mod lines;
mod loss_advice;
pub mod numbers;
mod quality;
mod runtime_advice;
mod sources;
mod style;
mod summary;
mod table;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod timeline_tests;
mod tree;
mod waits;

use std::io::{self, Write};

pub use annotate::{HOTTEST_MARK, why_no_code};
use anyhow::{Context, Result, ensure};
pub use quality::quality_lines;
use regex_lite::Regex;
pub use sources::{SourceReader, Sources, read_source};
pub use style::{Style, padded, truncated};
pub use summary::{headline, other_events, recorded};

use crate::analysis::{
    By, Calls, Filter, FunctionCost, Grouping, Kind, Quality, Selection, SymbolId,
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
    /// Where threads block, for how long, and who woke them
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
    /// Emits the format's data as part of the JSON report.
    pub json: bool,
    pub by: Option<By>,
    pub by_label: Option<String>,
    /// The name or regex of the function to report on.
    pub function: Option<String>,
    /// Rows below this percentage of the selection are omitted.
    pub min_percent: Option<f64>,
    /// The maximum number of functions, groups or wait sites to list.
    pub limit: Option<usize>,
    /// The number of caller levels to show.
    pub depth: usize,
    pub style: Style,
    pub read_source: SourceReader,
    /// The search paths for binaries and debug files, used by `annotate`.
    pub search: SearchOptions,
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
        }
    }
}

/// The number of functions listed above the default call tree.
const HOTTEST: usize = 15;
/// The number of functions whose callers or lines are shown.
const DETAILED: usize = 5;
const NO_SOURCE_LINES: &str = "No source lines: build with -g, or install the debug package.";

pub struct Report<'a> {
    selection: &'a Selection<'a>,
    calls: &'a Calls,
    options: &'a Options,
    /// The requested functions, or else all functions, hottest first.
    functions: Vec<FunctionCost>,
    /// Whether `functions` holds only the functions that the user requested.
    is_narrowed: bool,
    /// The minimum weight to show, from `--min-percent`.
    floor: Option<u64>,
}

pub fn write(selection: &Selection, options: &Options, out: &mut dyn Write) -> Result<()> {
    if options.format == Format::Folded {
        let calls = Calls::new(selection, Grouping::Name);
        let floor = options.min_percent.map_or(0, |share| floor(&calls, share));
        folded::check_size(&calls, floor, &selection.profile.info)?;
        return Ok(folded::write(&calls, floor, out)?);
    }
    let is_json = options.json || options.format == Format::Json;
    // JSON uses full names, but `--function` must also match short names.
    let calls = if is_json && options.function.is_none() {
        Calls::new(selection, Grouping::Function)
    } else {
        Calls::for_display(selection, Grouping::Function)
    };
    let report = Report::new(selection, &calls, options)?;
    let quality = Quality::new(selection);
    if is_json {
        return json::write(&report, &quality, out);
    }
    report.write_heading(out)?;
    report.write_body(out)?;
    write_quality(selection.profile, &quality, options.style, out)
}

impl<'a> Report<'a> {
    pub fn new(selection: &'a Selection, calls: &'a Calls, options: &'a Options) -> Result<Self> {
        if options.format == Format::Waits {
            waits::check(selection)?;
        }
        let floor = options.min_percent.map(|share| floor(calls, share));
        let mut functions = match &options.function {
            Some(wanted) => find(calls, wanted)?,
            None => calls.functions(),
        };
        functions.retain(|cost| cost.total >= floor.unwrap_or(0));
        Ok(Self {
            selection,
            calls,
            options,
            functions,
            is_narrowed: options.function.is_some(),
            floor,
        })
    }

    /// Restricts the report to one function.
    pub fn only(mut self, symbol: SymbolId) -> Self {
        self.functions = self.calls.costs();
        self.functions.retain(|cost| cost.symbol == symbol);
        self.is_narrowed = true;
        self
    }

    /// Returns the first `--limit` functions, or the first `default` if there is no limit.
    fn first(&self, default: usize) -> &[FunctionCost] {
        let count = self.options.limit.unwrap_or(default);
        &self.functions[..self.functions.len().min(count)]
    }

    /// Like [`Self::first_functions`], but omits functions without self weight unless they were
    /// requested.
    fn hot(&self, default: usize) -> Vec<FunctionCost> {
        let is_hot = |cost: &&FunctionCost| cost.own > 0 || self.is_narrowed;
        self.first(default).iter().filter(is_hot).copied().collect()
    }

    fn write_heading(&self, out: &mut dyn Write) -> io::Result<()> {
        let (selection, options, style) = (self.selection, self.options, self.options.style);
        let headline = headline(selection, self.calls);
        writeln!(out, "{}", style.bold(style.wrap(&headline)))?;
        let is_overview = options.format == Format::Tree && options.by.is_none();
        let busiest = is_overview.then(|| summary::busiest_line(selection, self.calls.weight()));
        let lines = [
            recorded(&selection.profile.info),
            other_events(selection),
            busiest.flatten(),
        ];
        for line in lines.into_iter().flatten() {
            writeln!(out, "{}", style.wrap(&line))?;
        }
        writeln!(out)
    }

    /// Writes everything between the heading and the Quality section.
    pub fn write_body(&self, out: &mut dyn Write) -> io::Result<()> {
        let (calls, options, style) = (self.calls, self.options, self.options.style);
        if calls.weight() == 0 && calls.bytes.is_empty() {
            return writeln!(out, "{}\n", summary::why_empty(self.selection));
        }
        if let Some(by) = options.by {
            return groups::write(self, by, out);
        }
        match options.format {
            Format::Tree => {
                table::write_functions(calls, &self.hot(HOTTEST), style, out)?;
                table::write_files(calls, options.limit.unwrap_or(HOTTEST), style, out)?;
                let roots: Vec<SymbolId> = match options.function {
                    Some(_) => self.hot(DETAILED).iter().map(|cost| cost.symbol).collect(),
                    None => vec![calls.everything()],
                };
                let write = |root| tree::write_descendants(self, root, out);
                roots.into_iter().try_for_each(write)
            }
            Format::Callers => {
                (self.hot(DETAILED).iter()).try_for_each(|cost| callers::write(self, cost, out))
            }
            Format::Lines => {
                (self.hot(DETAILED).iter()).try_for_each(|cost| lines::write(self, cost, out))
            }
            Format::Annotate => annotate::write(self, out),
            Format::Waits => waits::write(self, out),
            Format::Flat | Format::Folded | Format::Json => {
                table::write_functions(calls, self.first(usize::MAX), style, out)?;
                table::write_files(calls, options.limit.unwrap_or(usize::MAX), style, out)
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
    let calls = Calls::for_display(&selection, Grouping::Function);
    let mut functions = calls.functions();
    functions.retain(|cost| cost.own > 0);
    functions.truncate(count);
    table::write_functions(&calls, &functions, style, out)?;
    table::write_files(&calls, count, style, out)?;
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
fn floor(calls: &Calls, percent: f64) -> u64 {
    (calls.weight() as f64 * percent / 100.0).ceil() as u64
}

/// Finds functions by full name, else by short name, else by treating `wanted` as a regex.
fn find(calls: &Calls, wanted: &str) -> Result<Vec<FunctionCost>> {
    let mut found = calls.costs();
    found.retain(|cost| calls.symbol(cost.symbol).kind != Kind::Everything);
    found.sort_by_key(|cost| std::cmp::Reverse(cost.total));
    let name = |cost: &FunctionCost| calls.symbol(cost.symbol).full_name();
    if found.iter().any(|cost| name(cost) == wanted) {
        found.retain(|cost| name(cost) == wanted);
        return Ok(found);
    }
    let has_name = |cost: &FunctionCost| calls.symbol(cost.symbol).has_name(wanted);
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
    let label = |cost: &FunctionCost| calls.symbol(cost.symbol).label(usize::MAX);
    found.retain(|cost| pattern.is_match(&name(cost)) || pattern.is_match(&label(cost)));
    ensure!(!found.is_empty(), missing());
    Ok(found)
}
