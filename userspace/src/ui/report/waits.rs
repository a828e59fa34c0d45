//! Prints the waits report: a table of wait sites, then each site's longest wait and its wakers.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use unicode_width::UnicodeWidthStr;

use super::numbers::{counted, duration, grouped, percent};
use super::table::Figures;
use super::{Report, call_path};
use crate::analysis::{Kind, Selection, Symbol, WaitPlace, wait_places};
use crate::profile::{FunctionId, ThreadId, Unit};

/// The number of sites listed by total time. Sites with a stall are listed in addition.
const MOST: usize = 8;
const MOST_STALLS: usize = 4;
const MOST_WAKERS: usize = 3;
/// The width of the label column (`Stack`, `Longest`) in a site's details.
const LABEL_COLUMNS: usize = 12;

pub fn check(selection: &Selection) -> Result<()> {
    let info = &selection.profile.info;
    ensure!(
        info.duration > 0 && info.events.iter().any(|it| it.unit == Unit::Microseconds),
        "this profile holds no waits: record with -e wall, or -e off-cpu"
    );
    ensure!(
        selection.measure.unit == Unit::Microseconds,
        "{} has no waits: pick wall or off-cpu",
        selection.measure.name
    );
    Ok(())
}

/// Returns the wait sites to show, and their number before limits are applied.
pub fn chosen(report: &Report, usual: usize) -> (Vec<WaitPlace>, usize) {
    let mut places = wait_places(report.selection);
    if report.is_narrowed {
        let is_wanted = |id: &FunctionId| report.functions.iter().any(|it| it.symbol == id.0);
        places.retain(|place| place.functions.iter().any(is_wanted));
    }
    let count = places.len();
    if report.floor.is_some() || report.options.limit.is_some() {
        places.retain(|place| place.total >= report.floor.unwrap_or(0));
        places.truncate(report.options.limit.unwrap_or(usize::MAX));
        return (places, count);
    }
    // Idle threads have the largest totals and must not push a stall off the list.
    let mut rest = places.split_off(usual.min(count));
    rest.retain(WaitPlace::has_outlier);
    rest.sort_by_key(|place| std::cmp::Reverse(place.longest.length));
    places.extend(rest.into_iter().take(MOST_STALLS));
    (places, count)
}

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let style = report.options.style;
    let (places, count) = chosen(report, MOST);
    if places.is_empty() {
        return writeln!(out, "No waits pass the filters.\n");
    }
    let headings = ["Total", "Waits", "Median", "Longest  "];
    let cells = |place: &WaitPlace| {
        let mark = if place.has_outlier() { " !" } else { "  " };
        let longest = duration(place.longest.length) + mark;
        vec![
            duration(place.total),
            grouped(place.count),
            duration(place.median),
            longest,
        ]
    };
    let rows: Vec<_> = places.iter().map(cells).collect();
    let figures = Figures::new(&headings, rows.iter());
    writeln!(
        out,
        "{}",
        style.bold(format!("  #{}Place", figures.line(&headings)))
    )?;
    for (number, (place, cells)) in (1..).zip(places.iter().zip(&rows)) {
        let title = title(report, place, style.room(figures.width() + 3));
        let line = format!("{number:>3}{}{title}", figures.line(cells));
        writeln!(
            out,
            "{}",
            if place.has_outlier() {
                style.hot(line)
            } else {
                line
            }
        )?;
    }
    if places.len() < count {
        let more = counted((count - places.len()) as u64, "more wait site");
        writeln!(out, "     and {more}; --min-percent 0 shows all")?;
    }
    if places.iter().any(WaitPlace::has_outlier) {
        writeln!(
            out,
            "     ! marks a stall: a wait far longer than the median of its wait site."
        )?;
    }
    // If wakers could not be recorded at all, the recording's notes explain why.
    if places
        .iter()
        .any(|it| !it.preempted && it.longest.wake.is_none())
    {
        let remark = "Where no waker is shown, none was recorded: it may have been a timer or a \
            thread outside the target.";
        writeln!(out, "{}", style.wrap(&format!("     {remark}")))?;
    }
    writeln!(out)?;
    (1..)
        .zip(&places)
        .try_for_each(|(number, place)| write_place(report, number, place, out))
}

/// Returns the symbols of a stack, without the `[sleeping]` leaf.
fn path<'a>(report: &Report<'a>, functions: &[FunctionId]) -> Vec<&'a Symbol> {
    let symbols = functions.iter().map(|id| report.calls.symbol(id.0));
    symbols.filter(|symbol| !symbol.kind.is_wait()).collect()
}

/// Names a site after its innermost application function, with the caller if it fits.
fn title(report: &Report, place: &WaitPlace, room: usize) -> String {
    if place.preempted {
        return "[preempted]".into();
    }
    let path = path(report, &place.functions);
    let own = path.iter().rposition(|symbol| symbol.is_program_code());
    let user = path.iter().rposition(|symbol| symbol.kind.is_user_code());
    let Some(innermost) = own.or(user) else {
        return call_path::lines(&path, false, room.min(60), 1).concat();
    };
    let name = path[innermost].label(room);
    let caller = innermost.checked_sub(1).map(|it| path[it]);
    let caller = caller.filter(|it| it.is_program_code());
    let both = caller.map(|caller| format!("{} → {name}", caller.label(room)));
    both.filter(|it| it.width() <= room).unwrap_or(name)
}

fn thread_name(report: &Report, thread: Option<ThreadId>) -> String {
    let thread = thread.map(|id| &report.selection.profile.threads[id]);
    thread.map_or("an interrupt".into(), |it| {
        format!("{} ({})", it.name, it.tid)
    })
}

fn write_place(
    report: &Report,
    number: usize,
    place: &WaitPlace,
    out: &mut dyn Write,
) -> io::Result<()> {
    let style = report.options.style;
    let write_path = |out: &mut dyn Write, label: &str, functions: &[FunctionId], most: usize| {
        let room = style.room_to_fill(LABEL_COLUMNS);
        let lines = call_path::lines(&path(report, functions), false, room, most);
        let labels = std::iter::once(label).chain(std::iter::repeat(""));
        (labels.zip(lines)).try_for_each(|(label, line)| writeln!(out, "  {label:10}{line}"))
    };
    let heading = format!(
        ": {} {} in {}",
        duration(place.total),
        if place.preempted {
            "waiting for a CPU"
        } else {
            "asleep"
        },
        counted(place.count, "wait")
    );
    let title = title(report, place, style.room(heading.len() + 4));
    writeln!(out, "{}{heading}", style.bold(format!("{number}. {title}")))?;
    write_path(out, "Stack", &place.functions, 3)?;
    let longest = &place.longest;
    let mut line = format!(
        "{} at {:.3} s in {}",
        duration(longest.length),
        longest.start as f64 / 1e6,
        thread_name(report, Some(longest.thread))
    );
    if place.has_outlier() {
        let ratio = grouped(longest.length / place.median.max(1));
        line = style.hot(format!("{line}, {ratio} × the median"));
    }
    writeln!(out, "  {:10}{line}", "Longest")?;
    if let Some(wake) = longest.wake {
        writeln!(
            out,
            "  {:10}{}",
            "Woken by",
            thread_name(report, wake.waker)
        )?;
        write_path(out, "", &report.selection.functions(wake.stack), 3)?;
    }
    // If a single waker woke every wait, it has already been printed.
    if matches!(&place.wakers[..], [only] if only.count == place.count) {
        return writeln!(out);
    }
    for (rank, waker) in place.wakers.iter().take(MOST_WAKERS).enumerate() {
        let others = match waker.other_threads {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        writeln!(
            out,
            "  {:10}{} of the time, {}: {}{others}",
            if rank == 0 { "Wakers" } else { "" },
            percent(waker.total, place.total),
            counted(waker.count, "wait"),
            thread_name(report, waker.thread)
        )?;
        let mut path = path(report, &waker.functions);
        if path.iter().any(|symbol| symbol.kind != Kind::Kernel) {
            path.retain(|symbol| symbol.kind != Kind::Kernel);
        }
        let room = style.room_to_fill(LABEL_COLUMNS + 2);
        for line in call_path::lines(&path, false, room, 1) {
            writeln!(out, "{:LABEL_COLUMNS$}  {}", "", style.dim(line))?;
        }
    }
    writeln!(out)
}
