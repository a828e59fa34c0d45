//! Explains why samples have a pseudo-frame in place of their runtime's frames, with a remedy.

use std::cmp::Reverse;

use itertools::Itertools;

use super::loss_advice;
use super::numbers::percent;
use crate::analysis::Quality;
use crate::profile::{Info, Language, ReadFailure};

/// Causes with a smaller part of the failed reads are not named.
const MIN_CAUSE_SHARE: f64 = 0.2;

/// Returns a line for each language whose frames are unknown in at least `min_share` of the weight.
pub fn advice(info: &Info, quality: &Quality, min_share: f64) -> Vec<String> {
    let total: f64 = info.failed_reads.values().map(|&count| count as f64).sum();
    let causes = info
        .failed_reads
        .iter()
        .sorted_by_key(|&(_, &count)| Reverse(count));
    let causes = causes.take_while(|&(_, &count)| count as f64 >= MIN_CAUSE_SHARE * total);
    let causes: String = causes
        .map(|(&cause, _)| format!(" {}.", explain(cause, info)))
        .collect();
    let notable = (quality.unknown_frames.iter())
        .filter(|&&(_, weight)| weight as f64 >= min_share * quality.weight as f64);
    let line = |&(language, weight): &(Language, u64)| {
        let share = percent(weight, quality.weight);
        format!(
            "{share} of the profile is under {}.{causes}",
            language.unknown_frames()
        )
    };
    notable.map(line).collect()
}

fn explain(cause: ReadFailure, info: &Info) -> String {
    const ROOT: &str = "record as root";
    let module = loss_advice::module_remedy(info);
    let (why, remedies) = match cause {
        ReadFailure::Crowded => (
            "Threads ran on before they could be read, as happens on crowded CPUs and at the end of \
             a time slice",
            [Some("record as root, which has real-time priority"), module],
        ),
        ReadFailure::OldScheduler => (
            "Before Linux 6.12, an ordinary user cannot reliably preempt a thread to read it",
            [Some(ROOT), module],
        ),
        ReadFailure::RealTime => (
            "Real-time threads are never preempted to read them",
            [None, module],
        ),
        ReadFailure::InKernel => (
            "Without real-time priority, a thread in a long system call cannot be proved to have \
             stayed in it",
            [Some(ROOT), module],
        ),
        ReadFailure::ShortWait => ("Waits ended before their thread was read", [None, module]),
        ReadFailure::Tracepoint => (
            "Of the tracepoints, only system calls and sched:sched_switch get such frames",
            [None, None],
        ),
        ReadFailure::Starting => (
            "The first samples of each process, and on each CPU, come before frames are read",
            [
                Some(match info.is_system_wide() {
                    true => "record for longer, pick processes with -p instead of -a",
                    false => "record for longer",
                }),
                module,
            ],
        ),
        ReadFailure::Cpuset => (
            "The recorder's cpuset excludes CPUs that the target ran on",
            [Some("record from a cgroup that has them"), module],
        ),
        ReadFailure::Resources => (
            "The recorder ran out of open files, locked memory, threads or room for \
             context-switch records",
            [Some("raise `ulimit -Hn` and `ulimit -l`"), module],
        ),
        ReadFailure::Yama => (
            "Yama (kernel.yama.ptrace_scope) forbids reading the process",
            [Some(ROOT), Some("have `record` start the command")],
        ),
        ReadFailure::Denied => (
            "This user may not read the process's memory",
            [Some(ROOT), Some("with CAP_SYS_PTRACE")],
        ),
        ReadFailure::Inconsistent => (
            "The interpreter's frames were being changed, or did not fit the native stack",
            [None, None],
        ),
    };
    loss_advice::with_remedies(why, remedies)
}
