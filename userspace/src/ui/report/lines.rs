//! The hot lines of a function, with their source where it is at hand.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::Options;
use super::numbers::{percent, percent_or_blank};
use super::summary::function_heading;
use crate::analysis::{Calls, FunctionCost, Place, Selection, hot_lines};
use crate::profile::FunctionId;
use crate::profile::Name;

/// The lines listed when no least share is given.
const MOST: usize = 20;

pub fn write(
    selection: &Selection,
    calls: &Calls,
    function: &FunctionCost,
    floor: Option<u64>,
    options: &Options,
    out: &mut dyn Write,
) -> io::Result<()> {
    let style = options.style;
    writeln!(out, "{}", function_heading(calls, function, style))?;
    let mut places = hot_lines(selection, FunctionId(function.symbol));
    if places.iter().all(|cost| cost.place == Place::Offset(0)) {
        return writeln!(out, "  The profile holds no lines or addresses for it.\n");
    }
    let has_lines = places
        .iter()
        .any(|cost| matches!(cost.place, Place::Line(..)));
    places.sort_by_key(|cost| Reverse((cost.total, cost.own)));
    places.truncate(match floor {
        Some(floor) => places.partition_point(|cost| cost.total >= floor),
        None => MOST,
    });
    places.sort_by(|a, b| a.place.cmp(&b.place));

    writeln!(out, "{}", style.bold("   Self    Total  Line"))?;
    let mut source: Option<(&Name, Option<Vec<u8>>)> = None;
    for cost in &places {
        let place = match &cost.place {
            Place::Offset(offset) => format!("{}+{offset:#x}", calls.symbol(function.symbol).file),
            Place::Line(path, line) => {
                if source.as_ref().is_none_or(|(open, _)| *open != path) {
                    source = Some((path, (options.read_source)(path)));
                    writeln!(out, "{:18}{}", "", style.dim(path))?;
                }
                let text = source.as_ref().and_then(|(_, text)| text.as_deref());
                let text = text
                    .and_then(|text| line_of(text, *line))
                    .unwrap_or_default();
                let name = path.rsplit('/').next().unwrap_or(path);
                style.fit(format!("{name}:{line:<5} {text}"), 18)
            }
        };
        let own = percent_or_blank(cost.own, calls.weight());
        let total = percent(cost.total, calls.weight());
        writeln!(out, " {own:>6}   {total:>6}  {}", place.trim_end())?;
    }
    if !has_lines {
        let advice = "No source lines: build with -g, or install the debug package.";
        writeln!(out, "  {advice}")?;
    }
    writeln!(out)
}

/// Line `number`, counted from 1, made safe to print.
fn line_of(text: &[u8], number: u32) -> Option<Name> {
    let index = number.checked_sub(1)? as usize;
    let line = text.split(|&byte| byte == b'\n').nth(index)?;
    let pieces: Vec<_> = line.trim_ascii_end().split(|&byte| byte == b'\t').collect();
    Some(Name::new(pieces.join(&b"    "[..])))
}
