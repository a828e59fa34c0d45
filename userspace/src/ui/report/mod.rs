//! The text and JSON of `report`, `diff` and `compare`, made from finished profiles.

mod callers;
pub mod compare;
pub mod diff;
mod json;
mod lines;
mod loss_advice;
pub mod numbers;
mod quality;
mod style;
mod summary;
mod table;
#[cfg(test)]
mod tests;
mod tree;

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;

use crate::analysis::{Calls, Filter, FunctionCost, Grouping, Kind, Quality, Selection, SymbolId};
use crate::formats::folded;
use crate::profile::Profile;
pub use quality::quality_lines;
pub use style::{Style, shortened};
pub use summary::{headline, other_events};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// The hottest functions, then a pruned call tree
    #[default]
    Tree,
    /// Every function, with self and total
    Flat,
    /// Who calls the hottest functions, or --function
    Callers,
    /// The hot source lines of the hottest functions, or of --function
    Lines,
    /// One line per stack, for flame graph tools
    Folded,
    /// Totals, quality and every function, for scripts
    Json,
}

/// Gives the text of a source file, if it is there.
pub type SourceReader = fn(&str) -> Option<Vec<u8>>;

pub struct Options {
    pub format: Format,
    /// The name of the function to look at, or a pattern.
    pub function: Option<String>,
    /// Rows below this share of the selection are left out.
    pub min_percent: Option<f64>,
    /// The most functions to list.
    pub limit: Option<usize>,
    pub style: Style,
    pub read_source: SourceReader,
}

/// The functions above the default call tree.
const HOTTEST: usize = 15;
/// The functions whose callers or lines are shown.
const DETAILED: usize = 5;

pub fn write(selection: &Selection, options: &Options, out: &mut dyn Write) -> Result<()> {
    let grouping = match options.format {
        Format::Folded => Grouping::Name,
        _ => Grouping::Function,
    };
    let calls = Calls::new(selection, grouping);
    let floor = options.min_percent.map(|share| floor(&calls, share));
    if options.format == Format::Folded {
        return Ok(folded::write(&calls, floor.unwrap_or(0), out)?);
    }
    let quality = Quality::new(selection);
    let mut functions = calls.functions();
    if let Some(wanted) = &options.function {
        functions = find(&calls, wanted)?;
    }
    functions.retain(|cost| cost.total >= floor.unwrap_or(0));
    let first = |most: usize| &functions[..functions.len().min(options.limit.unwrap_or(most))];
    if options.format == Format::Json {
        return json::write(selection, &calls, first(usize::MAX), &quality, out);
    }

    let style = options.style;
    writeln!(out, "{}", style.bold(headline(selection, &calls)))?;
    if let Some(line) = other_events(selection) {
        writeln!(out, "{line}")?;
    }
    // Unless a function was asked for, one with no self weight is no hot spot.
    let hot = |most: usize| -> Vec<FunctionCost> {
        let is_hot = |cost: &&FunctionCost| cost.own > 0 || options.function.is_some();
        first(most).iter().filter(is_hot).copied().collect()
    };
    writeln!(out)?;
    match options.format {
        _ if calls.weight() == 0 && calls.bytes.is_empty() => {
            writeln!(out, "{}\n", summary::why_empty(selection))?;
        }
        Format::Tree => {
            table::write_functions(&calls, &hot(HOTTEST), style, out)?;
            table::write_files(&calls, options.limit.unwrap_or(HOTTEST), style, out)?;
            let roots: Vec<SymbolId> = match options.function {
                Some(_) => hot(DETAILED).iter().map(|cost| cost.symbol).collect(),
                None => vec![calls.everything()],
            };
            for root in roots {
                tree::write(&calls, root, floor, style, out)?;
            }
        }
        Format::Callers => {
            for cost in hot(DETAILED) {
                callers::write(&calls, &cost, floor, style, out)?;
            }
        }
        Format::Lines => {
            for cost in hot(DETAILED) {
                lines::write(selection, &calls, &cost, floor, options, out)?;
            }
        }
        _ => {
            table::write_functions(&calls, first(usize::MAX), style, out)?;
            table::write_files(&calls, options.limit.unwrap_or(usize::MAX), style, out)?;
        }
    }
    Ok(write_quality(selection.profile, &quality, out)?)
}

/// Writes the `count` hottest functions of a profile's default event, and how far to trust them.
pub fn write_hottest(
    profile: &Profile,
    count: usize,
    style: Style,
    out: &mut dyn Write,
) -> Result<()> {
    let selection = Selection::new(profile, &Filter::default())?;
    let calls = Calls::new(&selection, Grouping::Function);
    let mut functions = calls.functions();
    functions.retain(|cost| cost.own > 0);
    functions.truncate(count);
    table::write_functions(&calls, &functions, style, out)?;
    table::write_files(&calls, count, style, out)?;
    Ok(write_quality(profile, &Quality::new(&selection), out)?)
}

/// Writes why a profile has no samples, where that is known.
pub fn write_advice(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let lines = quality::advice(profile, &Quality::default());
    lines.iter().try_for_each(|line| writeln!(out, "  {line}"))
}

fn write_quality(profile: &Profile, quality: &Quality, out: &mut dyn Write) -> io::Result<()> {
    (quality_lines(profile, quality).iter()).try_for_each(|line| writeln!(out, "{line}"))
}

/// The least weight that makes up `percent` of the selection.
fn floor(calls: &Calls, percent: f64) -> u64 {
    (calls.weight() as f64 * percent / 100.0).ceil() as u64
}

/// The functions of that name or, if there is none, those that match it as a pattern.
fn find(calls: &Calls, wanted: &str) -> Result<Vec<FunctionCost>> {
    let mut found = calls.costs();
    found.retain(|cost| calls.symbol(cost.symbol).kind != Kind::Everything);
    found.sort_by_key(|cost| std::cmp::Reverse(cost.total));
    let name = |cost: &FunctionCost| calls.symbol(cost.symbol).title();
    if found.iter().any(|cost| name(cost) == wanted) {
        found.retain(|cost| name(cost) == wanted);
        return Ok(found);
    }
    let missing = || {
        format!(
            "no sampled function is called `{wanted}` or matches it; `--format flat` lists them"
        )
    };
    let pattern = Regex::new(wanted).with_context(missing)?;
    found.retain(|cost| pattern.is_match(&name(cost)));
    ensure!(!found.is_empty(), missing());
    Ok(found)
}
