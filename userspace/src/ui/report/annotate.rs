//! Prints a function's disassembly interleaved with its source, with each instruction's share.

use std::io::{self, Write};

use itertools::Itertools;
use unicode_width::UnicodeWidthStr;

use super::numbers::{percent, percent_or_blank, pluralize, with_unit};
use super::sources::Sources;
use super::{Report, why_no_lines};
use crate::analysis::{
    Annotation, Annotator, FunctionCost, InstructionCost, bare_name, elide_scope,
    physical_functions,
};
use crate::code::symbols::listing::{Instruction, ListingError};
use crate::profile::{File, FunctionId, Name, SymbolStatus};

/// The number of functions shown without `--limit`.
const MAX_FUNCTIONS: usize = 3;
/// Instruction count above which only those near one with [`NOTABLE_PERCENT`] are shown.
const MAX_UNABRIDGED: usize = 60;
const NOTABLE_PERCENT: f64 = 1.0;
const CONTEXT_LINES: usize = 5;
const SHARE_COLUMNS: usize = 16;

/// Annotates the requested functions, or else the hottest.
pub fn annotations_to_show(report: &Report) -> Vec<Annotation> {
    let (selection, options) = (report.selection, report.options);
    let functions = if report.has_function_filter {
        let requested = report.first_functions(MAX_FUNCTIONS).iter();
        let containing =
            |it: &FunctionCost| physical_functions(selection, Some(FunctionId(it.symbol)));
        requested.flat_map(containing).unique().collect()
    } else {
        physical_functions(selection, None)
    };
    let limit = options.limit.unwrap_or(MAX_FUNCTIONS);
    let mut annotator = Annotator::new(&options.search);
    let annotate = |function| annotator.annotate(selection, function);
    let mut annotations: Vec<_> = functions.into_iter().take(limit).map(annotate).collect();
    if !report.has_function_filter && options.limit.is_none() {
        let threshold = report.call_tree.total_weight() / 100;
        let notable = annotations
            .iter()
            .take_while(|it| it.self_weight >= threshold);
        annotations.truncate(notable.count().max(1));
    }
    annotations
}

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let annotations = annotations_to_show(report);
    if annotations.is_empty() {
        return writeln!(out, "That is not a function, so it has no instructions.\n");
    }
    (annotations.iter()).try_for_each(|annotation| write_function(report, annotation, out))
}

fn write_function(report: &Report, annotation: &Annotation, out: &mut dyn Write) -> io::Result<()> {
    let (call_tree, style) = (report.call_tree, report.options.style);
    let symbol = call_tree.symbol(annotation.function.0);
    // Here self weight includes inlined code, unlike in the function table, so point that out.
    let mut costs = annotation.instructions.iter().flatten();
    let has_inlined_weight = costs.any(|it| it.self_weight > 0 && it.instruction.inlined.is_some());
    let stats = format!(
        "{}: self {}{} ({}), total {}",
        symbol.file_suffix(),
        percent(annotation.self_weight, call_tree.total_weight()),
        if has_inlined_weight {
            " with inlined code"
        } else {
            ""
        },
        with_unit(annotation.self_weight, call_tree.measure.unit),
        percent(annotation.total, call_tree.total_weight()),
    );
    let name = symbol.label(style.remaining(stats.width()));
    writeln!(out, "{}{stats}", style.bold(name))?;
    let costs = match &annotation.instructions {
        Ok(costs) => costs,
        Err(why) => {
            let why = why_no_code(report, annotation.function, *why);
            return writeln!(out, "{}\n", style.wrap(&format!("  {why}")));
        }
    };
    let heading = style.bold("   Self   Calls  Instruction");
    let legend = style.dim(" (shares of this function's self, and total)");
    writeln!(out, "{heading}{legend}")?;
    let hottest = annotation.hottest().map(|cost| cost.instruction.address);
    let mut sources = Sources::new(report, annotation.function);
    let mut last_source = None;
    let mut skipped = 0;
    for (cost, is_shown) in costs.iter().zip(shown(report, annotation, costs)) {
        if !is_shown {
            skipped += 1;
            continue;
        }
        if skipped > 0 {
            write_gap(report, std::mem::take(&mut skipped), out)?;
            last_source = None;
        }
        let instruction = &cost.instruction;
        let source = (&instruction.source, &instruction.inlined);
        if last_source.replace(source) != Some(source) {
            write_source(report, instruction, &mut sources, out)?;
        }
        let is_hottest = Some(instruction.address) == hottest;
        let line = instruction_line(report, annotation, cost, is_hottest);
        let is_hot = cost.self_weight > 0 && cost.self_weight >= annotation.self_weight / 20;
        writeln!(out, "{}", if is_hot { style.red(line) } else { line })?;
    }
    if skipped > 0 {
        write_gap(report, skipped, out)?;
    }
    if costs.iter().all(|cost| cost.instruction.source.is_none()) {
        let why = why_no_lines(report.selection.profile)(annotation.function);
        writeln!(out, "{}", style.wrap(&format!("  {why}")))?;
    }
    sources.write_warnings(style, out)?;
    writeln!(out)
}

/// Returns, per instruction, whether it is printed.
fn shown(report: &Report, annotation: &Annotation, costs: &[InstructionCost]) -> Vec<bool> {
    let threshold = report.options.min_percent;
    if threshold == Some(0.0) || threshold.is_none() && costs.len() <= MAX_UNABRIDGED {
        return vec![true; costs.len()];
    }
    let threshold = threshold.unwrap_or(NOTABLE_PERCENT) / 100.0;
    let is_notable = |part: u64, whole: u64| part > 0 && part as f64 >= threshold * whole as f64;
    let hottest = annotation.hottest().map(|cost| cost.instruction.address);
    let mut shown = vec![false; costs.len()];
    for (index, cost) in costs.iter().enumerate() {
        if is_notable(cost.self_weight, annotation.self_weight)
            || is_notable(cost.total, annotation.total)
            || Some(cost.instruction.address) == hottest
        {
            let end = (index + CONTEXT_LINES + 1).min(costs.len());
            shown[index.saturating_sub(CONTEXT_LINES)..end].fill(true);
        }
    }
    shown
}

fn write_gap(report: &Report, count: u64, out: &mut dyn Write) -> io::Result<()> {
    let (style, count) = (report.options.style, pluralize(count, "instruction"));
    let text = style.dim(format!("… {count}; --min-percent 0 shows all"));
    writeln!(out, "{:SHARE_COLUMNS$} {text}", "")
}

fn label(report: &Report, name: &Name) -> Name {
    if report.selection.filter().full_names {
        return name.clone();
    }
    bare_name(name)
}

/// Writes `file.c:12 in inlined_fn  text` above the instructions generated from that line.
fn write_source(
    report: &Report,
    instruction: &Instruction,
    sources: &mut Sources,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Some((path, line)) = &instruction.source else {
        return Ok(());
    };
    let style = report.options.style;
    let mut position = format!("{}:{line}", path.rsplit('/').next().unwrap_or(path));
    if let Some(inlined) = &instruction.inlined {
        let width = style.remaining(SHARE_COLUMNS) / 3;
        position += &format!(" in {}", elide_scope(&label(report, inlined), width));
    }
    let text = sources.line(path, *line).unwrap_or_default();
    let line = style.fit(
        format!("{position}  {}", text.trim_start()),
        SHARE_COLUMNS + 1,
    );
    writeln!(out, "{:SHARE_COLUMNS$} {}", "", style.blue(line.trim_end()))
}

pub const HOTTEST_MARK: char = '▶';

fn instruction_line(
    report: &Report,
    annotation: &Annotation,
    cost: &InstructionCost,
    is_hottest: bool,
) -> String {
    let instruction = &cost.instruction;
    let mut line = format!(
        " {:>6}  {:>6}  {} {:x}  {}",
        percent_or_blank(cost.self_weight, annotation.self_weight),
        percent_or_blank(
            cost.total.saturating_sub(cost.self_weight),
            annotation.total
        ),
        if is_hottest { HOTTEST_MARK } else { ' ' },
        instruction.address.0,
        instruction.text,
    );
    if let Some(target) = &instruction.target {
        let width = report.options.style.remaining(line.width() + 3);
        line += &format!(" <{}>", elide_scope(&label(report, target), width));
    }
    line
}

/// Explains why a function cannot be disassembled, with a remedy if there is one.
pub fn why_no_code(report: &Report, function: FunctionId, why: ListingError) -> String {
    let profile = report.selection.profile;
    let file: &File = &profile.files[profile.functions[function].file];
    let path = file.name();
    match why {
        ListingError::NoAddresses => "The profile holds no addresses for it.".into(),
        ListingError::NoFile => "Its code was not file-backed, and profiles store no code.".into(),
        ListingError::Bytecode(language) => format!(
            "A {} function has no machine code: -f lines shows its hot lines.",
            language.name()
        ),
        ListingError::File(SymbolStatus::Missing) => format!("{path} is missing: restore it."),
        ListingError::File(SymbolStatus::Changed) => {
            format!("{path} has changed since it ran: restore that build, or record again.")
        }
        ListingError::File(SymbolStatus::Pending) => format!(
            "Cannot verify that {path} is the file that ran: link with --build-id and record again."
        ),
        ListingError::File(_) => format!("{path} is damaged."),
        ListingError::UnsupportedArch => "Only x86 and arm64 code is disassembled.".into(),
        ListingError::NeedsVmlinux => {
            "To disassemble kernel code, pass the recorded kernel with --vmlinux.".into()
        }
        ListingError::BadVmlinux(why) => format!("The file given with --vmlinux {why}."),
        ListingError::KernelModule => "Kernel modules are not disassembled.".into(),
        ListingError::NoExtent => {
            "No symbol or FDE gives its start address; -f lines shows its hot addresses.".into()
        }
    }
}
