//! Abbreviates a call chain to a few lines: `main → commit → LockWait → … → __x64_sys_futex [k]`.
//!
//! Application functions have priority, then the entry points into a runtime and into the kernel.
//! Inner runtime and kernel functions are shown only if there are no application functions.

use super::style::fill;
use crate::analysis::{Kind, Symbol};
use crate::profile::KERNEL;

/// A frame's priority. The last variants are elided first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Program,
    /// The runtime function that the application called, or the resulting system call.
    Entry,
    /// The innermost kernel function. It distinguishes a file fault from a swap fault, say.
    Cause,
    Inner,
    /// Thread start-up and scheduler frames. Every stack has them, so they are elided without `…`.
    Everywhere,
}

/// Name prefixes of the kernel's entry, scheduler and tracing functions.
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

/// Returns the name with a `[k]` or `(inlined)` suffix, in at most `width` characters.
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

/// Formats `path` in up to `max_lines` lines of `width` characters, with `…` for elided frames.
/// `path` starts at the outermost function, or at the innermost if `is_inverted`.
pub fn lines(path: &[&Symbol], is_inverted: bool, room: usize, most: usize) -> Vec<String> {
    /// An upper bound that limits the work on very deep stacks.
    const NAMES_A_LINE: usize = 40;
    let mut path = path.to_vec();
    if is_inverted {
        path.reverse();
    }
    let ranks = ranks(&path);
    // Within a rank, elide outer frames first: inner frames are more specific.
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
