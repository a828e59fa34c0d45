//! The stress scenarios. Each returns a summary line, and leaves the module loaded and unused.

mod access;
mod alloc_failures;
mod arguments;
mod device_memory;
mod heavy_load;
mod hotplug;
mod lifecycle;
mod nmi;
mod python;
mod recorder;
mod slow_consumers;
mod stacks;
mod syscall_entry;
mod tables;
mod uretprobes;

use crate::Run;

type Scenario = fn(&Run) -> String;

const RACES: &str = "races";
const MODULE: &str = "module";
const RECORDER: &str = "recorder";
/// Needs `scripts/vm --pmu` on x86-64.
const PMU: &str = "pmu";
pub const GROUPS: [&str; 4] = [RACES, MODULE, RECORDER, PMU];

/// Name, group and function, in execution order. Lockdown is irreversible, so it runs last.
pub const ALL: &[(&str, &str, Scenario)] = &[
    ("pinned", MODULE, lifecycle::pinned),
    ("unload", RACES, lifecycle::unload),
    ("kill", RACES, lifecycle::kill),
    ("shared", RACES, lifecycle::shared),
    ("cpus", MODULE, hotplug::cpus),
    ("hotplug", RACES, hotplug::hotplug),
    ("late-rings", RACES, hotplug::late_rings),
    ("stacks", MODULE, stacks::forged),
    ("garbage", MODULE, stacks::garbage),
    ("32-bit", MODULE, stacks::thirty_two_bit),
    ("random-tables", MODULE, tables::random),
    ("dropped-tables", RACES, tables::dropped),
    ("remapped", RACES, tables::remapped),
    ("python-garbage", MODULE, python::garbage),
    ("python-exits", RACES, python::exits),
    ("storms", RACES, heavy_load::storms),
    ("file-reads", MODULE, heavy_load::file_reads),
    ("overload", MODULE, heavy_load::overload),
    ("idle", MODULE, heavy_load::idle),
    ("short-task", MODULE, heavy_load::short_task),
    ("readers", RACES, slow_consumers::slow_and_stopped),
    ("arguments", MODULE, arguments::random),
    ("allocations", MODULE, alloc_failures::allocations),
    ("low-memory", MODULE, alloc_failures::low_memory),
    ("side-band", RECORDER, recorder::side_band),
    ("hostile-files", RECORDER, recorder::hostile_files),
    ("impostor", RECORDER, recorder::impostor),
    ("processes", RECORDER, recorder::processes),
    ("marathon", "marathon", recorder::marathon),
    ("nmi", PMU, nmi::nested),
    ("syscall-entry", PMU, syscall_entry::two_calls),
    ("device-memory", PMU, device_memory::never_read),
    ("multiplexing", PMU, recorder::multiplexing),
    ("vcpu", PMU, recorder::vcpu),
    ("uretprobes", "uretprobes", uretprobes::restored),
    ("uninitialised", MODULE, access::uninitialised),
    ("users", MODULE, access::users),
    ("lockdown", MODULE, access::lockdown),
];
