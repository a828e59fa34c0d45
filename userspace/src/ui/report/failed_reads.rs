//! Explains why samples have a pseudo-frame in place of their runtime's frames, with a remedy.

use std::cmp::Reverse;

use itertools::Itertools;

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
        .map(|(&cause, _)| format!(" {}.", explain(cause)))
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

fn explain(cause: ReadFailure) -> &'static str {
    match cause {
        ReadFailure::Crowded => {
            "Threads ran on before they could be read, as happens on crowded CPUs and at the end of \
             a time slice: record as root, which has real-time priority, or use the module"
        }
        ReadFailure::OldScheduler => {
            "Before Linux 6.12, an ordinary user cannot reliably preempt a thread to read it: \
             record as root, or use the module"
        }
        ReadFailure::RealTime => {
            "Real-time threads are never preempted to read them: use the module"
        }
        ReadFailure::InKernel => {
            "Without real-time priority, a thread in a long system call cannot be proved to have \
             stayed in it: record as root, or use the module"
        }
        ReadFailure::ShortWait => "Waits ended before their thread was read: use the module",
        ReadFailure::Tracepoint => {
            "Of the tracepoints, only system calls and sched:sched_switch get such frames"
        }
        ReadFailure::Starting => {
            "The first samples of each process, and on each CPU, come before frames are read: \
             record for longer, pick processes with -p instead of -a, or use the module"
        }
        ReadFailure::Cpuset => {
            "The recorder's cpuset excludes CPUs that the target ran on: record from a cgroup that \
             has them, or use the module"
        }
        ReadFailure::Resources => {
            "The recorder ran out of open files, locked memory, threads or room for \
             context-switch records: raise `ulimit -Hn` and `ulimit -l`, or use the module"
        }
        ReadFailure::Yama => {
            "Yama (kernel.yama.ptrace_scope) forbids reading the process: record as root, or have \
             `record` start the command"
        }
        ReadFailure::Denied => {
            "This user may not read the process's memory: record as root, or with CAP_SYS_PTRACE"
        }
        ReadFailure::Inconsistent => {
            "The interpreter's frames were being changed, or did not fit the native stack"
        }
    }
}
