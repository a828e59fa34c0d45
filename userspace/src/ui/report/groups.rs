//! Prints the `--by` table: processes with their command lines, threads, libraries and so on.

use std::io::{self, Write};

use itertools::Itertools;
use rustc_hash::FxHashMap;
use unicode_truncate::UnicodeTruncateStr;
use unicode_width::UnicodeWidthStr;

use super::numbers::{duration, percent, unit_name, weight_cell, with_commas};
use super::table::NumberColumns;
use super::{NO_SOURCE_LINES, Report, padded, truncated};
use crate::analysis::{Group, GroupBy, elide_scope, groups};
use crate::profile::{Info, UNKNOWN};

/// The number of groups listed without `--limit` or `--min-percent`.
const MAX_GROUPS: usize = 30;
/// The minimum width of the "Hottest function" column. With less space, it is omitted.
const FUNCTION_COLUMNS: usize = 18;
/// The length of a container id as container runtimes abbreviate it.
const SHORT_ID: usize = 12;
/// Compiler options whose next argument names an output.
const OUTPUT_OPTIONS: [&str; 5] = ["-o", "-MF", "-MT", "-MD", "-dumpbase-ext"];

/// Returns the groups to show, and how many there were before `--limit` and `--min-percent`.
pub fn groups_to_show<'a>(
    report: &Report<'a>,
    by: GroupBy,
    default: usize,
) -> (Vec<Group<'a>>, usize) {
    let mut groups = groups(report.selection, by, report.options.by_label.as_deref());
    let count = groups.len();
    groups.retain(|group| group.weight >= report.min_weight.unwrap_or(0));
    let default = report.min_weight.map_or(default, |_| usize::MAX);
    groups.truncate(report.options.limit.unwrap_or(default));
    (groups, count)
}

pub fn write(report: &Report, by: GroupBy, out: &mut dyn Write) -> io::Result<()> {
    let Report {
        call_tree, options, ..
    } = *report;
    let style = options.style;
    let (groups, count) = groups_to_show(report, by, MAX_GROUPS);
    let has_lifetimes =
        by == GroupBy::Process && groups.iter().any(|group| group.process.is_some());
    let (id_heading, subject) = match by {
        GroupBy::Process => (Some("PID"), "Process"),
        GroupBy::Thread => (Some("TID"), "Thread"),
        GroupBy::ThreadName => (Some("Threads"), "Name"),
        GroupBy::Time => (None, "Time"),
        GroupBy::Library => (None, "Library"),
        GroupBy::Source => (None, "Source file"),
        GroupBy::Cpu => (None, "CPU"),
        GroupBy::Cgroup => (None, "Cgroup"),
        GroupBy::Unit => (None, "Unit"),
        GroupBy::Container => (None, "Container"),
        GroupBy::Host => (None, "Host"),
        GroupBy::Label => (None, options.by_label.as_deref().unwrap_or("Labels")),
    };
    let mut headings = vec!["Share", unit_name(call_tree.measure.unit)];
    headings.extend(id_heading);
    if has_lifetimes {
        headings.extend(["From", "To"]);
    }
    let cells = |group: &Group| {
        let share = percent(group.weight, call_tree.total_weight());
        let mut cells = vec![share, weight_cell(group.weight, call_tree.measure.unit)];
        let id = group.tid.or(group.pid).map(|id| id.to_string());
        let id = id.or(group.threads.map(|count| with_commas(count as u64)));
        cells.extend(id_heading.map(|_| id.unwrap_or_default()));
        if has_lifetimes {
            let lifetime = group.process.map_or([None; 2], |it| [it.start, it.end]);
            cells.extend(lifetime.map(|time| time.map_or("-".into(), duration)));
        }
        cells
    };
    let rows: Vec<Vec<String>> = groups.iter().map(cells).collect();
    let columns = NumberColumns::new(&headings, rows.iter());
    let max_width = style.wrap_width(columns.width());
    let names = names(&groups, by, max_width);
    let width = names.iter().map(|name| name.width());
    let width = width.fold(subject.width(), usize::max);
    // Without a width limit, the last column always fits.
    let free_width = style.remaining(columns.width()).saturating_sub(width + 2);
    let last_heading = if free_width >= FUNCTION_COLUMNS {
        "Hottest function"
    } else {
        ""
    };

    let subject = padded(subject, width);
    let heading = format!("{}{subject}  {last_heading}", columns.line(&headings));
    writeln!(out, "{}", style.bold(heading.trim_end()))?;
    for ((group, cells), name) in groups.iter().zip(&rows).zip(&names) {
        match group.hottest.filter(|_| free_width >= FUNCTION_COLUMNS) {
            Some((function, _)) => {
                let function = style.dim(call_tree.symbol(function.0).label(free_width));
                let name = padded(name, width);
                writeln!(out, "{}{name}  {function}", columns.line(cells))?;
            }
            None => writeln!(out, "{}{name}", columns.line(cells))?,
        }
    }
    if groups.len() < count {
        let rest = call_tree.total_weight() - groups.iter().map(|group| group.weight).sum::<u64>();
        let more = with_commas((count - groups.len()) as u64);
        let share = percent(rest, call_tree.total_weight());
        writeln!(
            out,
            " {share:>6}  in {more} more; --min-percent 0 shows all"
        )?;
    }
    if let Some(note) = note(&report.selection.profile.info, by, &groups) {
        writeln!(out, "{}", style.wrap(&format!("  {note}")))?;
    }
    writeln!(out)
}

/// Returns a note if the profile is missing data that this breakdown needs.
pub fn note(info: &Info, by: GroupBy, groups: &[Group]) -> Option<&'static str> {
    let is_only = |name: &str| matches!(groups, [only] if *only.name == *name);
    let is_imported = !matches!(&*info.backend, "module" | "perf");
    let has_command = |group: &Group| group.process.is_some_and(|it| !it.command_line.is_empty());
    let has_no_source = |group: &Group| group.name.starts_with("[no source");
    Some(match by {
        GroupBy::Process | GroupBy::Thread | GroupBy::ThreadName if is_only(UNKNOWN) => {
            "The profile identifies no processes or threads."
        }
        GroupBy::Process if !groups.iter().any(has_command) => {
            "The profile holds no command lines."
        }
        GroupBy::Cgroup | GroupBy::Unit | GroupBy::Container if is_only(UNKNOWN) => {
            "The profile holds no cgroups."
        }
        GroupBy::Library if is_only(UNKNOWN) => "The profile identifies no binaries.",
        GroupBy::Cpu if is_imported && is_only("0") => {
            "Without CPU numbers, all samples appear on CPU 0. perf records them with --sample-cpu."
        }
        GroupBy::Source if groups.iter().all(has_no_source) => NO_SOURCE_LINES,
        _ => return None,
    })
}

/// Maps (program, word) to the number of that program's command lines that contain the word.
type WordCounts<'a> = FxHashMap<(&'a str, &'a str), usize>;

fn first_word(line: &str) -> &str {
    line.split(' ').next().unwrap_or(line)
}

fn word_counts<'a>(lines: impl Iterator<Item = &'a str>) -> WordCounts<'a> {
    let mut counts = WordCounts::default();
    for line in lines {
        for word in line.split(' ').unique() {
            *counts.entry((first_word(line), word)).or_default() += 1;
        }
    }
    counts
}

/// Abbreviates each of `lines` to what sets it apart from the others.
pub fn fit_command_lines(lines: &[&str], max_width: usize) -> Vec<String> {
    let counts = word_counts(lines.iter().copied());
    let fit = |line: &&str| fit_command_line(line, &counts, max_width);
    lines.iter().map(fit).collect()
}

fn names(groups: &[Group], by: GroupBy, max_width: usize) -> Vec<String> {
    let processes = groups.iter().filter(|_| by == GroupBy::Process);
    let counts = word_counts(processes.map(|it| &*it.name));
    let name = |group: &Group| match by {
        GroupBy::Process if group.process.is_some() => {
            fit_command_line(&group.name, &counts, max_width)
        }
        GroupBy::Thread => match &group.process_name {
            Some(process) if *process != group.name => {
                truncated(format!("{} ({process})", group.name), max_width)
            }
            _ => truncated(group.name.to_string(), max_width),
        },
        // `--container` accepts an id prefix.
        GroupBy::Container => group.name.unicode_truncate(SHORT_ID).0.into(),
        // Leave about half of the width for the hottest function.
        _ => elide_scope(&group.name, (max_width * 3 / 5).max(32).min(max_width)),
    };
    groups.iter().map(name).collect()
}

/// Abbreviates a command line to the program name and its most distinctive arguments, in order.
fn fit_command_line(line: &str, counts: &WordCounts, max_width: usize) -> String {
    if line.width() <= max_width {
        return line.into();
    }
    let words: Vec<&str> = line.split(' ').filter(|word| !word.is_empty()).collect();
    let Some((program, arguments)) = words.split_first() else {
        return String::new();
    };
    let program = program.rsplit('/').next().unwrap_or(program);
    let program = truncated(program.into(), max_width - 2);
    // Prefer inputs to options, outputs and compiler temporaries.
    let is_generic = |index: usize| {
        let word = arguments[index];
        let is_output = index > 0 && OUTPUT_OPTIONS.contains(&arguments[index - 1]);
        is_output || word.starts_with('-') || word.starts_with("/tmp/cc")
    };
    let count_of = |index: usize| {
        let key = (first_word(line), arguments[index]);
        counts.get(&key).copied().unwrap_or(0)
    };
    let mut order: Vec<usize> = (0..arguments.len()).collect();
    order.sort_by_key(|&it| (is_generic(it), count_of(it), !arguments[it].contains('.')));
    // If some arguments are unique to this command line, show only those.
    let is_unique = |&index: &usize| !is_generic(index) && count_of(index) == 1;
    if order.iter().any(is_unique) {
        order.retain(is_unique);
    }
    let mut shown: Vec<Option<String>> = vec![None; arguments.len()];
    let join = |shown: &[Option<String>]| {
        let parts = shown.iter().map(|it| it.as_deref().unwrap_or("…"));
        let parts = parts.dedup_by(|a, b| *a == "…" && *b == "…").join(" ");
        format!("{program} {parts}").trim_end().to_string()
    };
    // Leave space for a `…` on each side of a single long argument.
    let max_argument_width =
        max_width.saturating_sub(program.width() + " … ".width() + " …".width());
    let base_name = |&index: &usize| arguments[index].rsplit('/').next();
    for index in order.into_iter().unique_by(base_name) {
        shown[index] = Some(elide_scope(arguments[index], max_argument_width));
        if join(&shown).width() > max_width {
            shown[index] = None;
            break;
        }
    }
    join(&shown)
}
