//! The scenarios. Each returns its figures, and leaves the module loaded and unused.

mod access;
mod arguments;
mod failures;
mod hotplug;
mod lifecycle;
mod load;
mod readers;
mod recorder;
mod stacks;

use crate::Run;

type Scenario = fn(&Run) -> String;

/// In the order in which they run. Lockdown cannot be undone, so it is last.
pub const ALL: &[(&str, Scenario)] = &[
    ("pinned", lifecycle::pinned),
    ("unload", lifecycle::unload),
    ("kill", lifecycle::kill),
    ("shared", lifecycle::shared),
    ("cpus", hotplug::cpus),
    ("hotplug", hotplug::hotplug),
    ("stacks", stacks::forged),
    ("garbage", stacks::garbage),
    ("32-bit", stacks::thirty_two_bit),
    ("storms", load::storms),
    ("file-reads", load::file_reads),
    ("overload", load::overload),
    ("idle", load::idle),
    ("short-task", load::short_task),
    ("readers", readers::slow_and_stopped),
    ("arguments", arguments::random),
    ("allocations", failures::allocations),
    ("low-memory", failures::low_memory),
    ("side-band", recorder::side_band),
    ("hostile-files", recorder::hostile_files),
    ("impostor", recorder::impostor),
    ("processes", recorder::processes),
    ("uninitialised", access::uninitialised),
    ("users", access::users),
    ("lockdown", access::lockdown),
];
