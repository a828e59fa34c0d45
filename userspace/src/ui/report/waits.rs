//! Prints the waits report: a table of wait sites, then each site's longest wait, the thread
//! that held it up, and its wakers.
//!
//! A *wait* is an off-CPU interval, and a *wait site* is the call stack at which threads blocked. A
//! *stall* is a wait far longer than the median of its site.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use itertools::Itertools;
use unicode_width::UnicodeWidthStr;

use super::numbers::{duration, percent, pluralize, with_commas};
use super::table::NumberColumns;
use super::{Report, call_path, truncated};
use crate::analysis::{
    Blame, GO_SCHEDULER, Kind, Selection, Symbol, WaitSite, WakerGraph, idle_threads, merged_waits,
    wait_sites,
};
use crate::profile::{FunctionId, ThreadId, Unit};

/// The number of sites listed by total time. Sites with a stall are listed in addition.
const MAX_SITES: usize = 8;
const MAX_STALLS: usize = 4;
const MAX_WAKERS: usize = 3;
/// The width of the label column (`Stack`, `Longest`) in a site's details.
const LABEL_COLUMNS: usize = 12;
const MIN_NAME_COLUMNS: usize = 8;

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

pub struct ShownSites {
    /// Each with the thread that held up its longest wait.
    pub sites: Vec<(WaitSite, Option<Blame>)>,
    /// How many more were cut off.
    omitted: usize,
    /// The sites of the threads that did nothing for the whole time.
    pub idle: Vec<WaitSite>,
    pub idle_threads: usize,
}

pub fn sites_to_show(report: &Report, default_limit: usize) -> ShownSites {
    let selection = report.selection;
    let (waits, graph) = (merged_waits(selection), WakerGraph::new(selection));
    let idle_tasks = match report.has_function_filter {
        true => Default::default(),
        false => idle_threads(selection, &waits, &graph),
    };
    let mut sites = wait_sites(selection, waits, &idle_tasks);
    let idle = sites.split_off(sites.partition_point(|it| it.idle_threads == 0));
    if report.has_function_filter {
        let is_wanted = |id: &FunctionId| report.functions.iter().any(|it| it.symbol == id.0);
        sites.retain(|site| site.functions.iter().any(is_wanted));
    }
    let count = sites.len();
    if report.min_weight.is_some() || report.options.limit.is_some() {
        sites.retain(|site| site.total >= report.min_weight.unwrap_or(0));
        sites.truncate(report.options.limit.unwrap_or(usize::MAX));
    } else {
        // Threads that mostly sleep have the largest totals and must not push a stall off the list.
        let mut rest = sites.split_off(default_limit.min(count));
        rest.retain(WaitSite::has_stall);
        rest.sort_by_key(|site| std::cmp::Reverse(site.longest.length));
        sites.extend(rest.into_iter().take(MAX_STALLS));
    }
    let with_blame = |site: WaitSite| {
        let blame = graph.held_by(&site.longest);
        (site, blame)
    };
    ShownSites {
        omitted: count - sites.len(),
        sites: sites.into_iter().map(with_blame).collect(),
        idle,
        idle_threads: idle_tasks.len(),
    }
}

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let shown = sites_to_show(report, MAX_SITES);
    match (&shown.sites[..], shown.idle_threads) {
        ([], 0) => return writeln!(out, "No waits pass the filters.\n"),
        ([], _) => {}
        _ => write_table(report, &shown, out)?,
    }
    for (number, (site, blame)) in (1..).zip(&shown.sites) {
        write_site(report, &shown, number, (site, blame.as_ref()), out)?;
    }
    if shown.idle_threads > 0 {
        writeln!(out, "{}\n", idle_line(report, &shown))?;
    }
    Ok(())
}

/// Counts the idle threads, and names as many of their sites as fit.
fn idle_line(report: &Report, shown: &ShownSites) -> String {
    let threads = pluralize(shown.idle_threads as u64, "thread");
    let start = format!("{threads} idle for the whole time: ");
    let width = report.options.style.wrap_width(start.width());
    let range = report.selection.time_range();
    let is_long =
        |it: &&WaitSite| it.total / it.idle_threads as u64 >= (range.end - range.start) / 4;
    let part = |it: &WaitSite| {
        format!(
            "{} in {}",
            it.idle_threads,
            title(report, it, width / 2, false)
        )
    };
    let parts = shown.idle.iter().filter(is_long).map(part).join(", ");
    start + &truncated(parts, width)
}

fn write_table(report: &Report, shown: &ShownSites, out: &mut dyn Write) -> io::Result<()> {
    let style = report.options.style;
    let sites: Vec<&WaitSite> = shown.sites.iter().map(|(site, _)| site).collect();
    let headings = ["Total", "Waits", "Median", "Longest  "];
    let cells = |site: &&WaitSite| {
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
        let title = distinct_title(report, shown, site, style.remaining(columns.width() + 3));
        let mut line = format!("{number:>3}{}{title}", columns.line(cells));
        if site.has_stall() {
            line = style.red(line);
        }
        writeln!(out, "{line}")?;
    }
    if shown.omitted > 0 {
        let more = pluralize(shown.omitted as u64, "more wait site");
        writeln!(out, "     and {more}; --min-percent 0 shows all")?;
    }
    if sites.iter().any(|site| site.has_stall()) {
        let note = "! marks a stall: a wait far longer than the median of its wait site.";
        writeln!(out, "     {note}")?;
    }
    let is_go = |id: &FunctionId| report.call_tree.symbol(id.0).name.starts_with(GO_SCHEDULER);
    if sites.iter().any(|site| site.functions.iter().any(is_go)) {
        let note = "These are the waits of Go's threads. A goroutine's wait for a lock, a channel \
            or the network is not among them: Go's block and mutex profiles show those.";
        writeln!(out, "{}", style.wrap(&format!("     {note}")))?;
    }
    // If wakers could not be recorded at all, the recording's notes explain why.
    let has_no_waker = |site: &&WaitSite| !site.preempted && site.longest.wake.is_none();
    if sites.iter().any(has_no_waker) && !report.selection.profile.info.setup.user_only {
        let note = "Where no waker is shown, none was recorded: it may have been a timer or a \
            thread outside the target.";
        writeln!(out, "{}", style.wrap(&format!("     {note}")))?;
    }
    writeln!(out)
}

/// Returns the symbols of a stack, without the `[sleeping]` leaf.
fn path<'a>(report: &Report<'a>, functions: &[FunctionId]) -> Vec<&'a Symbol> {
    let symbols = functions.iter().map(|id| report.call_tree.symbol(id.0));
    symbols.filter(|symbol| !symbol.kind.is_wait()).collect()
}

fn distinct_title(report: &Report, shown: &ShownSites, site: &WaitSite, width: usize) -> String {
    let own = |site: &WaitSite| {
        let mut ids = site.functions.iter().copied().filter(|_| !site.preempted);
        ids.rfind(|id| report.call_tree.symbol(id.0).is_own)
    };
    let alike = shown.sites.iter().filter(|(it, _)| own(it) == own(site));
    title(report, site, width, alike.count() > 1)
}

/// Names a site after its innermost own function and, if that fits, its caller. `with_callee`
/// prefers the function that it calls.
fn title(report: &Report, site: &WaitSite, width: usize, with_callee: bool) -> String {
    if site.preempted {
        return "[preempted]".into();
    }
    let path = path(report, &site.functions);
    if path.is_empty() {
        return "[no matching function]".into();
    }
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
    let both = match path
        .get(innermost + 1)
        .filter(|it| with_callee && it.kind.is_user_space())
    {
        Some(callee) => Some(format!(
            "{name} → {}",
            callee.label(width.saturating_sub(name.width() + 3).max(MIN_NAME_COLUMNS))
        )),
        None => caller.map(|caller| format!("{} → {name}", caller.label(width))),
    };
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
    shown: &ShownSites,
    number: usize,
    (site, blame): (&WaitSite, Option<&Blame>),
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
    let title = distinct_title(report, shown, site, style.remaining(heading.width() + 4));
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
    if let Some(blame) = blame {
        let leaf = blame
            .functions
            .last()
            .map(|id| report.call_tree.symbol(id.0).kind);
        let line = format!(
            "{} for {} of it, mostly {}in",
            thread_name(report, Some(blame.thread)),
            duration(blame.duration),
            if leaf == Some(Kind::Sleeping) {
                "asleep "
            } else {
                ""
            }
        );
        writeln!(out, "  {:10}{}", "Held by", style.bold(line))?;
        write_path(out, "", &blame.functions)?;
    }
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
