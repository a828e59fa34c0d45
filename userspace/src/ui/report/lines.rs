//! Prints a function's hot lines, with their source text if it is available.

use std::cmp::Reverse;
use std::io::{self, Write};

use rustc_hash::FxHashSet;

use super::numbers::{percent, percent_or_blank};
use super::sources::Sources;
use super::summary::function_heading;
use super::{NO_SOURCE_LINES, Report};
use crate::analysis::{FunctionCost, Kind, Position, PositionCost, elide_scope, hot_lines};
use crate::profile::{FunctionId, Name, Profile, SymbolStatus};

/// The number of lines listed unless `--min-percent` is given.
const MAX_LINES: usize = 20;

pub fn write(report: &Report, function: &FunctionCost, out: &mut dyn Write) -> io::Result<()> {
    let (call_tree, style) = (report.call_tree, report.options.style);
    let (profile, id) = (report.selection.profile, FunctionId(function.symbol));
    writeln!(out, "{}", function_heading(call_tree, function, style))?;
    let mut positions = hot_lines(report.selection, id);
    let is_unknown = |cost: &PositionCost| cost.position == Position::Address(0);
    let is_line = |cost: &PositionCost| matches!(cost.position, Position::Line(..));
    let has_lines = positions.iter().any(is_line);
    // Without lines, a runtime's function has only the addresses of its perf trampoline.
    if !has_lines && matches!(call_tree.symbol(id.0).kind, Kind::Runtime(_)) {
        return writeln!(out, "  {}\n", why_no_lines(profile)(id));
    }
    if positions.iter().all(is_unknown) {
        return writeln!(out, "  The profile holds no lines or addresses for it.\n");
    }
    if matches!(call_tree.symbol(id.0).kind, Kind::Runtime(_)) {
        positions.retain(is_line);
    }
    positions.sort_by_key(|cost| Reverse((cost.total, cost.self_weight)));
    positions.truncate(match report.min_weight {
        Some(min_weight) => positions.partition_point(|cost| cost.total >= min_weight),
        None => MAX_LINES,
    });
    positions.sort_by(|a, b| a.position.cmp(&b.position));

    writeln!(out, "{}", style.bold("   Self    Total  Line"))?;
    let mut sources = Sources::new(report, id);
    let mut last_path: Option<&Name> = None;
    for cost in &positions {
        let position = match &cost.position {
            Position::Address(offset) => {
                let name = &profile.functions[id].name;
                let in_kernel = profile.info.kernel_symbol(name, *offset);
                in_kernel.unwrap_or_else(|| format!("{}+{offset:#x}", call_tree.symbol(id.0).file))
            }
            Position::Line(path, line) => {
                if last_path.replace(path) != Some(path) {
                    let path = elide_scope(path, style.remaining(18));
                    writeln!(out, "{:18}{}", "", style.dim(path))?;
                }
                let text = sources.line(path, *line).unwrap_or_default();
                let name = path.rsplit('/').next().unwrap_or(path);
                style.fit(format!("{name}:{line:<5} {text}"), 18)
            }
        };
        let self_percent = percent_or_blank(cost.self_weight, call_tree.total_weight());
        let total_percent = percent(cost.total, call_tree.total_weight());
        writeln!(
            out,
            " {self_percent:>6}   {total_percent:>6}  {}",
            position.trim_end()
        )?;
    }
    if !has_lines {
        let why = why_no_lines(profile)(id);
        writeln!(out, "{}", style.wrap(&format!("  {why}")))?;
    }
    sources.write_warnings(style, out)?;
    writeln!(out)
}

/// Returns a function that explains why a function, or a pseudo-frame, has no source lines.
pub fn why_no_lines(profile: &Profile) -> impl Fn(FunctionId) -> String {
    const NO_CODE: &str = "This is a pseudo-frame, which has no code.";
    let frames = profile.locations.iter().flat_map(|it| &it.frames);
    let with_lines = frames.filter(|it| it.source.is_some());
    let files_with_lines =
        FxHashSet::from_iter(with_lines.map(|it| profile.functions[it.function].file));
    move |id| {
        let Some(function) = profile.functions.get(id.index()) else {
            return NO_CODE.into();
        };
        let file = &profile.files[function.file];
        let name = file.short_name();
        let cause = match (Kind::of(profile, function), file.symbol_status) {
            (Kind::Runtime(language), _) => {
                return format!(
                    "The profile holds only this {} function's name.",
                    language.name()
                );
            }
            (kind, _) if !kind.is_user_space() && kind != Kind::Kernel => return NO_CODE.into(),
            _ if !profile.info.has_read_binaries() => "the imported file holds none for it".into(),
            (Kind::Jit, _) => "the runtime recorded none for this JIT code".into(),
            _ if files_with_lines.contains(&function.file) => {
                format!("the debug info of {name} does not cover it")
            }
            (Kind::Kernel, _) => "the kernel's need a vmlinux with debug info (--vmlinux)".into(),
            (_, SymbolStatus::Missing) => format!("{name} is missing"),
            (_, SymbolStatus::Changed) => format!("{name} has changed since it ran"),
            (_, SymbolStatus::Damaged) => format!("{name} is damaged"),
            _ => return NO_SOURCE_LINES.into(),
        };
        format!("No source lines: {cause}.")
    }
}
