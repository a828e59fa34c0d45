//! Abbreviates a call chain to a few lines: `main → commit → LockWait → … → __x64_sys_futex [k]`.
//!
//! Application functions have priority, then the entry points into a runtime and into the kernel.
//! Inner runtime and kernel functions are shown only if there are no application functions.

use super::style::wrap_items;
use crate::analysis::{Kind, Symbol};
use crate::profile::KERNEL;

/// A frame's priority. Later variants are elided first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Application,
    /// The runtime function that the application called, or the resulting system call.
    Entry,
    /// The innermost kernel function. It distinguishes a file fault from a swap fault, say.
    KernelLeaf,
    Inner,
    /// Thread start-up and scheduler frames. Every stack has them, so they are dropped without
    /// leaving a `…`.
    Boilerplate,
}

/// Name prefixes of kernel [`Rank::Boilerplate`]: syscall and IRQ stubs, scheduler and tracing.
const KERNEL_INTERNAL: [&str; 12] = [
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

/// Returns the name with a `[k]` or `(inlined)` suffix, in at most `width` terminal cells.
pub fn with_suffix(symbol: &Symbol, inlined: bool, width: usize) -> String {
    let suffix = match symbol.kind {
        Kind::Kernel if &*symbol.name != KERNEL => " [k]",
        _ if inlined => " (inlined)",
        _ => "",
    };
    symbol.label(width.saturating_sub(suffix.len())) + suffix
}

fn starts_thread(symbol: &Symbol) -> bool {
    let name = symbol.name.trim_start_matches("__GI_");
    let name = name.trim_start_matches('_');
    symbol.kind == Kind::User
        && !symbol.is_own
        && (matches!(name, "start" | "start_thread" | "clone" | "clone3")
            || name.starts_with("libc_start_"))
}

fn ranks(path: &[&Symbol]) -> Vec<Rank> {
    let is_internal =
        |symbol: &Symbol| KERNEL_INTERNAL.iter().any(|it| symbol.name.starts_with(it));
    let is_kernel_work = |symbol: &&Symbol| symbol.kind == Kind::Kernel && !is_internal(symbol);
    // The first kernel function after the boilerplate, such as `__x64_sys_futex`.
    let kernel_entry = path.iter().position(is_kernel_work);
    let kernel_leaf = path.iter().rposition(is_kernel_work);
    let rank = |(index, symbol): (usize, &&Symbol)| match symbol.kind {
        _ if starts_thread(symbol) => Rank::Boilerplate,
        _ if symbol.is_own => Rank::Application,
        Kind::Kernel if is_internal(symbol) => Rank::Boilerplate,
        Kind::Kernel if Some(index) == kernel_entry => Rank::Entry,
        Kind::Kernel if Some(index) == kernel_leaf => Rank::KernelLeaf,
        _ if index > 0 && path[index - 1].is_own => Rank::Entry,
        _ => Rank::Inner,
    };
    path.iter().enumerate().map(rank).collect()
}

/// Formats `path` in up to `max_lines` lines of `width` cells, with `…` for elided frames. `path`
/// starts at the outermost function, or at the innermost if `is_inverted`.
pub fn lines(path: &[&Symbol], is_inverted: bool, width: usize, max_lines: usize) -> Vec<String> {
    const MAX_NAMES_PER_LINE: usize = 40;
    let mut path = path.to_vec();
    if is_inverted {
        path.reverse();
    }
    let ranks = ranks(&path);
    // Within a rank, elide outer frames first: inner frames are more specific.
    let mut kept: Vec<usize> = (0..path.len()).collect();
    kept.sort_by_key(|&index| (ranks[index], std::cmp::Reverse(index)));
    let has_application_code = ranks.contains(&Rank::Application);
    let first_elided = if has_application_code {
        Rank::Inner
    } else {
        Rank::Boilerplate
    };
    let shown_count = kept.partition_point(|&index| ranks[index] < first_elided);
    kept.truncate(shown_count.max(1).min(max_lines * MAX_NAMES_PER_LINE));
    loop {
        let mut indices = kept.clone();
        indices.sort_unstable();
        let needs_ellipsis = |elided: &[Rank]| elided.iter().any(|&it| it != Rank::Boilerplate);
        let mut items = Vec::new();
        let mut next = 0;
        for index in indices {
            if needs_ellipsis(&ranks[next..index]) {
                items.push("…".into());
            }
            items.push(with_suffix(path[index], false, width.saturating_sub(2)));
            next = index + 1;
        }
        if needs_ellipsis(&ranks[next..]) {
            items.push("…".into());
        }
        if is_inverted {
            items.reverse();
        }
        let lines = wrap_items(items, if is_inverted { " ← " } else { " → " }, width);
        if lines.len() <= max_lines || kept.len() <= 1 {
            return lines;
        }
        kept.pop();
    }
}
