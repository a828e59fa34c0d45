//! A run of calls on a few lines: `main → commit → XactLockTableWait → … → __x64_sys_futex [k]`.
//!
//! The program's own functions say the most, and then how it entered a runtime and the kernel. The
//! inner functions of those are shown only where there is nothing else.

use super::style::fill;
use crate::analysis::{Kind, Symbol};
use crate::profile::KERNEL;

/// How little a name says; the highest are left out first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Program,
    /// What the program called in a runtime, or the system call that this made.
    Entry,
    /// The kernel's innermost function, which tells a fault on a file from one on swap, say.
    Cause,
    Inner,
    /// The start of a thread, and the scheduler: every stack has them, so they go unmarked.
    Everywhere,
}

/// How the kernel's functions begin that are on the way into it, or into the scheduler.
const KERNEL_PLUMBING: [&str; 12] = [
    "entry_",
    "do_syscall",
    "x64_sys_call",
    "ret_from_fork",
    "asm_",
    "schedule",
    "__schedule",
    "perf_",
    "__perf_",
    "__traceiter_",
    "trace_",
    "try_to_wake_up",
];

/// The name with the mark of its kind, in at most `room` characters.
pub fn marked(symbol: &Symbol, inlined: bool, room: usize) -> String {
    let mark = match symbol.kind {
        Kind::Kernel if &*symbol.name != KERNEL => " [k]",
        _ if inlined => " (inlined)",
        _ => "",
    };
    symbol.label(room.saturating_sub(mark.len())) + mark
}

fn starts_thread(symbol: &Symbol) -> bool {
    let name = symbol.name.trim_start_matches("__GI_");
    let name = name.trim_start_matches('_');
    symbol.kind == Kind::User
        && !symbol.is_program_code()
        && (matches!(name, "start" | "start_thread" | "clone" | "clone3")
            || name.starts_with("libc_start_"))
}

fn ranks(path: &[&Symbol]) -> Vec<Rank> {
    let is_plumbing =
        |symbol: &Symbol| KERNEL_PLUMBING.iter().any(|it| symbol.name.starts_with(it));
    let is_kernel_work = |symbol: &&Symbol| symbol.kind == Kind::Kernel && !is_plumbing(symbol);
    let kernel_entry = path.iter().position(is_kernel_work);
    let kernel_end = path.iter().rposition(is_kernel_work);
    let rank = |(place, symbol): (usize, &&Symbol)| match symbol.kind {
        _ if starts_thread(symbol) => Rank::Everywhere,
        _ if symbol.is_program_code() => Rank::Program,
        Kind::Kernel if is_plumbing(symbol) => Rank::Everywhere,
        Kind::Kernel if Some(place) == kernel_entry => Rank::Entry,
        Kind::Kernel if Some(place) == kernel_end => Rank::Cause,
        _ if place > 0 && path[place - 1].is_program_code() => Rank::Entry,
        _ => Rank::Inner,
    };
    path.iter().enumerate().map(rank).collect()
}

/// `path` on at most `most` lines of `room` characters, with `…` for the names that are left out.
/// It starts with the outermost function or, if it `is_inverted`, the innermost.
pub fn lines(path: &[&Symbol], is_inverted: bool, room: usize, most: usize) -> Vec<String> {
    /// No line holds more names, which bounds the work on a very deep stack.
    const NAMES_A_LINE: usize = 40;
    let mut path = path.to_vec();
    if is_inverted {
        path.reverse();
    }
    let ranks = ranks(&path);
    // Within a rank the outer names go first: the inner ones are nearer to what happened.
    let mut kept: Vec<usize> = (0..path.len()).collect();
    kept.sort_by_key(|&place| (ranks[place], std::cmp::Reverse(place)));
    let has_own = ranks.contains(&Rank::Program);
    let too_little = if has_own {
        Rank::Inner
    } else {
        Rank::Everywhere
    };
    let telling = kept.partition_point(|&place| ranks[place] < too_little);
    kept.truncate(telling.max(1).min(most * NAMES_A_LINE));
    loop {
        let mut places = kept.clone();
        places.sort_unstable();
        let says_something = |left_out: &[Rank]| left_out.iter().any(|&it| it != Rank::Everywhere);
        let mut items = Vec::new();
        let mut next = 0;
        for place in places {
            if says_something(&ranks[next..place]) {
                items.push("…".into());
            }
            items.push(marked(path[place], false, room.saturating_sub(2)));
            next = place + 1;
        }
        if says_something(&ranks[next..]) {
            items.push("…".into());
        }
        if is_inverted {
            items.reverse();
        }
        let lines = fill(items, if is_inverted { " ← " } else { " → " }, room);
        if lines.len() <= most || kept.len() <= 1 {
            return lines;
        }
        kept.pop();
    }
}
