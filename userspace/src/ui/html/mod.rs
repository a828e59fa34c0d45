//! Writes the HTML report: a profile and its viewer in one file that works offline.
//!
//! Rust filters the samples and precomputes whatever needs file access or heuristics: symbols,
//! quality notes, wakers, code and comparisons. The scripts in `web/` aggregate the samples for the
//! time range and threads that the user selects. `web/data.js` documents the data format.

mod code;
mod columns;
mod comparison;
mod document;
mod recording;
mod rows;
mod symbols;
mod tables;
mod tasks;
#[cfg(test)]
mod tests;

use std::io::Write;

use anyhow::Result;
use columns::Columns;
use recording::Encoded;
use serde::Serialize;
use serde_json::Value;
use symbols::Numbering;

use crate::analysis::{Run, Selection};
use crate::code::symbols::SearchOptions;
use crate::ui::report::diff::Diff;

#[derive(Clone, Default)]
pub struct Options {
    /// Omits source text and disassembly.
    pub no_source: bool,
    pub search: SearchOptions,
}

#[derive(Serialize)]
struct Data<'a> {
    recordings: &'a [&'a Value],
    comparison: Option<comparison::Encoded>,
}

/// Writes the report of one profile. Returns any warning that the user should read before sharing
/// the file.
pub fn write(
    selection: &Selection,
    options: &Options,
    out: &mut dyn Write,
) -> Result<Option<String>> {
    let mut columns = Columns::default();
    let recording = recording::encode(selection, options, &mut Numbering::default(), &mut columns)?;
    let data = Data {
        recordings: &[&recording.data],
        comparison: None,
    };
    document::write(&data, &columns, out)?;
    Ok(warning(&[recording]))
}

/// Writes the report of a comparison. `runs` are the compared runs, and `sides` are the merged
/// "before" and "after" profiles.
pub fn write_difference(
    diff: &Diff,
    runs: &[Run],
    sides: [&Selection; 2],
    options: &Options,
    out: &mut dyn Write,
) -> Result<Option<String>> {
    let mut columns = Columns::default();
    let mut numbering = Numbering::of_sides(sides.map(|it| it.profile));
    let before = recording::encode(sides[0], options, &mut numbering, &mut columns)?;
    let after = recording::encode(sides[1], options, &mut numbering, &mut columns)?;
    let compared = sides.map(Selection::without_preemption);
    let symbols = comparison::Symbols::new(numbering, before.symbols.iter().chain(&after.symbols));
    let data = Data {
        recordings: &[&before.data, &after.data],
        comparison: Some(comparison::encode(diff, runs, compared.each_ref(), symbols)),
    };
    document::write(&data, &columns, out)?;
    Ok(warning(&[before, after]))
}

fn warning(recordings: &[Encoded]) -> Option<String> {
    let mut warnings = Vec::new();
    if recordings.iter().any(|it| it.has_code) {
        warnings.push(
            "the HTML report contains source or disassembly of the hottest functions, which \
             --no-source leaves out",
        );
    }
    if recordings.iter().any(|it| it.is_downsampled) {
        warnings.push(
            "the profile is too large for an HTML report, so it was downsampled and its numbers \
             are estimates: for exact numbers, select a part with --time or -p",
        );
    }
    (!warnings.is_empty()).then(|| warnings.join("; "))
}
