//! The scenarios. Each returns its figures, and leaves the module loaded and unused.

mod access;
mod arguments;
mod failures;
mod hotplug;
mod lifecycle;
mod load;
mod nmi;
mod python;
mod readers;
mod recorder;
mod stacks;
mod tables;

use crate::Run;

type Scenario = fn(&Run) -> String;

const RACES: &str = "races";
const MODULE: &str = "module";
const RECORDER: &str = "recorder";
pub const GROUPS: [&str; 3] = [RACES, MODULE, RECORDER];

/// With their groups, in the order in which they run. Lockdown cannot be undone, so it is last.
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
    ("storms", RACES, load::storms),
    ("file-reads", MODULE, load::file_reads),
    ("overload", MODULE, load::overload),
    ("idle", MODULE, load::idle),
    ("short-task", MODULE, load::short_task),
    ("readers", RACES, readers::slow_and_stopped),
    ("arguments", MODULE, arguments::random),
    ("allocations", MODULE, failures::allocations),
    ("low-memory", MODULE, failures::low_memory),
    ("side-band", RECORDER, recorder::side_band),
    ("hostile-files", RECORDER, recorder::hostile_files),
    ("impostor", RECORDER, recorder::impostor),
    ("processes", RECORDER, recorder::processes),
    ("marathon", "marathon", recorder::marathon),
    ("nmi", "nmi", nmi::nested),
    ("uninitialised", MODULE, access::uninitialised),
    ("users", MODULE, access::users),
    ("lockdown", MODULE, access::lockdown),
];
