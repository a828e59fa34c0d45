//! Prints the waits report: a table of wait sites, then each site's longest wait and its wakers.
//!
//! A *wait* is an off-CPU interval, and a *wait site* is the call stack at which threads blocked. A
//! *stall* is a wait far longer than the median of its site.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use unicode_width::UnicodeWidthStr;

use super::numbers::{duration, percent, pluralize, with_commas};
use super::table::NumberColumns;
use super::{Report, call_path};
use crate::analysis::{Kind, Selection, Symbol, WaitSite, wait_sites};
use crate::profile::{FunctionId, ThreadId, Unit};

/// The number of sites listed by total time. Sites with a stall are listed in addition.
const MAX_SITES: usize = 8;
const MAX_STALLS: usize = 4;
const MAX_WAKERS: usize = 3;
/// The width of the label column (`Stack`, `Longest`) in a site's details.
const LABEL_COLUMNS: usize = 12;

pub fn ensure_has_waits(selection: &Selection) -> Result<()> {
    let info = &selection.profile.info;
    ensure!(
        info.duration > 0 && info.events.iter().any(|it| it.is_interval()),
        "this profile holds no waits: record with -e wall, or -e off-cpu"
    );
    ensure!(
        selection.measure.unit == Unit::Microseconds,
        "{} has no waits: pick wall or off-cpu",
        selection.measure.name
    );
    Ok(())
}

/// Returns the wait sites to show, and how many there were before limiting the list.
pub fn sites_to_show(report: &Report, default_limit: usize) -> (Vec<WaitSite>, usize) {
    let mut sites = wait_sites(report.selection);
    if report.has_function_filter {
        let is_wanted = |id: &FunctionId| report.functions.iter().any(|it| it.symbol == id.0);
        sites.retain(|site| site.functions.iter().any(is_wanted));
    }
    let count = sites.len();
    if report.min_weight.is_some() || report.options.limit.is_some() {
        sites.retain(|site| site.total >= report.min_weight.unwrap_or(0));
        sites.truncate(report.options.limit.unwrap_or(usize::MAX));
        return (sites, count);
    }
    // Idle threads have the largest totals and must not push a stall off the list.
    let mut rest = sites.split_off(default_limit.min(count));
    rest.retain(WaitSite::has_stall);
    rest.sort_by_key(|site| std::cmp::Reverse(site.longest.length));
    sites.extend(rest.into_iter().take(MAX_STALLS));
    (sites, count)
}

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let style = report.options.style;
    let (sites, count) = sites_to_show(report, MAX_SITES);
    if sites.is_empty() {
        return writeln!(out, "No waits pass the filters.\n");
    }
    let headings = ["Total", "Waits", "Median", "Longest  "];
    let cells = |site: &WaitSite| {
        let mark = if site.has_stall() { " !" } else { "  " };
        let longest = duration(site.longest.length) + mark;
        vec![
            duration(site.total),
            with_commas(site.count),
            duration(site.median),
            longest,
        ]
    };
    let rows: Vec<_> = sites.iter().map(cells).collect();
    let columns = NumberColumns::new(&headings, rows.iter());
    let heading = format!("  #{}Wait site", columns.line(&headings));
    writeln!(out, "{}", style.bold(heading))?;
    for (number, (site, cells)) in (1..).zip(sites.iter().zip(&rows)) {
        let title = title(report, site, style.remaining(columns.width() + 3));
        let mut line = format!("{number:>3}{}{title}", columns.line(cells));
        if site.has_stall() {
            line = style.red(line);
        }
        writeln!(out, "{line}")?;
    }
    if sites.len() < count {
        let more = pluralize((count - sites.len()) as u64, "more wait site");
        writeln!(out, "     and {more}; --min-percent 0 shows all")?;
    }
    if sites.iter().any(WaitSite::has_stall) {
        let note = "! marks a stall: a wait far longer than the median of its wait site.";
        writeln!(out, "     {note}")?;
    }
    // If wakers could not be recorded at all, the recording's notes explain why.
    let has_no_waker = |site: &WaitSite| !site.preempted && site.longest.wake.is_none();
    if sites.iter().any(has_no_waker) {
        let note = "Where no waker is shown, none was recorded: it may have been a timer or a \
            thread outside the target.";
        writeln!(out, "{}", style.wrap(&format!("     {note}")))?;
    }
    writeln!(out)?;
    (1..)
        .zip(&sites)
        .try_for_each(|(number, site)| write_site(report, number, site, out))
}

/// Returns the symbols of a stack, without the `[sleeping]` leaf.
fn path<'a>(report: &Report<'a>, functions: &[FunctionId]) -> Vec<&'a Symbol> {
    let symbols = functions.iter().map(|id| report.call_tree.symbol(id.0));
    symbols.filter(|symbol| !symbol.kind.is_wait()).collect()
}

/// Names a site after its innermost application function, with the caller if it fits.
fn title(report: &Report, site: &WaitSite, width: usize) -> String {
    if site.preempted {
        return "[preempted]".into();
    }
    let path = path(report, &site.functions);
    if let Some(title) = runtime_title(&path, width) {
        return title;
    }
    let application = path.iter().rposition(|symbol| symbol.is_own);
    let user = path.iter().rposition(|symbol| symbol.kind.is_user_space());
    let Some(innermost) = application.or(user) else {
        return call_path::lines(&path, false, width.min(60), 1).concat();
    };
    let name = path[innermost].label(width);
    let caller = innermost.checked_sub(1).map(|it| path[it]);
    let caller = caller.filter(|it| it.is_own);
    let both = caller.map(|caller| format!("{} → {name}", caller.label(width)));
    both.filter(|it| it.width() <= width).unwrap_or(name)
}

/// Names a site after the program's own innermost function in a runtime, and the library function
/// that it waits in. Without the latter, its caller comes first.
fn runtime_title(path: &[&Symbol], width: usize) -> Option<String> {
    let mut functions = path.to_vec();
    functions.retain(|symbol| matches!(symbol.kind, Kind::Runtime(_)));
    let innermost = functions.len().checked_sub(1)?;
    let own = functions.iter().rposition(|symbol| symbol.is_own);
    let own = own.unwrap_or(innermost);
    let label = |index: usize| functions[index].label(width);
    let first = if own < innermost {
        Some(own)
    } else {
        own.checked_sub(1)
    };
    let both = first.map(|first| format!("{} → {}", label(first), label(innermost)));
    Some(
        both.filter(|it| it.width() <= width)
            .unwrap_or_else(|| label(own)),
    )
}

fn thread_name(report: &Report, thread: Option<ThreadId>) -> String {
    let thread = thread.map(|id| &report.selection.profile.threads[id]);
    thread.map_or("an interrupt".into(), |it| {
        format!("{} ({})", it.name, it.tid)
    })
}

fn write_site(
    report: &Report,
    number: usize,
    site: &WaitSite,
    out: &mut dyn Write,
) -> io::Result<()> {
    let style = report.options.style;
    let write_path = |out: &mut dyn Write, label: &str, functions: &[FunctionId]| {
        let width = style.wrap_width(LABEL_COLUMNS);
        let lines = call_path::lines(&path(report, functions), false, width, 3);
        let labels = std::iter::once(label).chain(std::iter::repeat(""));
        (labels.zip(lines)).try_for_each(|(label, line)| writeln!(out, "  {label:10}{line}"))
    };
    let heading = format!(
        ": {} {} in {}",
        duration(site.total),
        if site.preempted {
            "waiting for a CPU"
        } else {
            "asleep"
        },
        pluralize(site.count, "wait")
    );
    let title = title(report, site, style.remaining(heading.width() + 4));
    writeln!(out, "{}{heading}", style.bold(format!("{number}. {title}")))?;
    write_path(out, "Stack", &site.functions)?;
    let longest = &site.longest;
    let mut line = format!(
        "{} at {:.3} s in {}",
        duration(longest.length),
        longest.start as f64 / 1e6,
        thread_name(report, Some(longest.thread))
    );
    if site.has_stall() {
        let ratio = with_commas(longest.length / site.median.max(1));
        line = style.red(format!("{line}, {ratio} × the median"));
    }
    writeln!(out, "  {:10}{line}", "Longest")?;
    if let Some(wake) = longest.wake {
        let waker = thread_name(report, wake.waker);
        writeln!(out, "  {:10}{waker}", "Woken by")?;
        write_path(out, "", &report.selection.functions(wake.stack))?;
    }
    // If a single waker woke every wait, it has already been printed.
    if matches!(&site.wakers[..], [only] if only.count == site.count) {
        return writeln!(out);
    }
    for (rank, waker) in site.wakers.iter().take(MAX_WAKERS).enumerate() {
        let others = match waker.other_threads {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        writeln!(
            out,
            "  {:10}{} of the time, {}: {}{others}",
            if rank == 0 { "Wakers" } else { "" },
            percent(waker.total, site.total),
            pluralize(waker.count, "wait"),
            thread_name(report, waker.thread)
        )?;
        let mut path = path(report, &waker.functions);
        if path.iter().any(|symbol| symbol.kind != Kind::Kernel) {
            path.retain(|symbol| symbol.kind != Kind::Kernel);
        }
        let width = style.wrap_width(LABEL_COLUMNS + 2);
        for line in call_path::lines(&path, false, width, 1) {
            writeln!(out, "{:LABEL_COLUMNS$}  {}", "", style.dim(line))?;
        }
    }
    writeln!(out)
}
