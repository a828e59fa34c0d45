//! Implements `--by`: breaks a selection down by process, thread, library and so on. Each sample
//! belongs to exactly one group, so the groups sum to the selection.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Kind, Selection};
use crate::profile::{
    FileKind, Frame, FunctionId, KERNEL, Name, Process, ProcessId, Profile, Sample, StackId,
    UNKNOWN, labels_as_text,
};

/// The group for samples with no unit, container or label.
const NONE: &str = "[none]";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum GroupBy {
    /// The process, with its command line and its start and end times
    Process,
    Thread,
    /// The thread's name without its number, which merges a pool
    ThreadName,
    /// Stretches of time, with the CPUs busy and any spikes
    Time,
    /// The program, library or kernel module that a sample was taken in
    Library,
    /// The source file that a sample was taken in
    Source,
    Cpu,
    Cgroup,
    /// The systemd service or scope
    Unit,
    /// The container's id
    Container,
    Host,
    /// The agent's labels: all together, or a single one with label=KEY
    Label,
}

#[derive(Clone, Debug, Default)]
pub struct Group<'a> {
    /// For a process, its command line if known.
    pub name: Name,
    pub weight: u64,
    pub samples: u64,
    /// The function with the highest self weight in the group, and that weight.
    pub hottest: Option<(FunctionId, u64)>,
    /// The process fields are set only when grouping by process or thread.
    pub pid: Option<u32>,
    pub process_name: Option<Name>,
    pub process: Option<&'a Process>,
    pub tid: Option<u32>,
    /// The number of threads, when grouping by their name.
    pub threads: Option<usize>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Key {
    Process(u32, Result<ProcessId, Name>),
    Thread(u32, u32, Name),
    Cpu(u16),
    Named(Name),
}

/// Returns the groups, heaviest first. `label` restricts [`GroupBy::Label`] to that key.
/// [`GroupBy::Time`] gives a single group, which [`super::stretches`] divides.
pub fn groups<'a>(selection: &Selection<'a>, by: GroupBy, label: Option<&str>) -> Vec<Group<'a>> {
    // Merge samples first, so that the slower work runs once per distinct stack.
    let mut merged: FxHashMap<(u32, StackId), (&Sample, u64, u64)> = FxHashMap::default();
    for (sample, weight) in selection.samples() {
        let group_id = match by {
            GroupBy::Cpu => sample.cpu.into(),
            GroupBy::Library | GroupBy::Source => 0,
            _ => sample.thread.0,
        };
        let sums = merged
            .entry((group_id, sample.stack))
            .or_insert((sample, 0, 0));
        sums.1 += weight;
        sums.2 = sums.2.saturating_add(selection.count(sample));
    }
    let mut groups: FxHashMap<Key, (Group, FxHashMap<FunctionId, u64>)> = FxHashMap::default();
    let mut members: FxHashMap<Key, FxHashSet<(u32, &Name)>> = FxHashMap::default();
    for (sample, weight, count) in merged.into_values().filter(|sums| sums.1 > 0) {
        let frame = selection.self_frame(sample.stack).map(|(_, it)| it);
        let key = key(selection.profile, by, label, sample, frame);
        if by == GroupBy::ThreadName {
            let thread = &selection.profile.threads[sample.thread];
            (members.entry(key.clone()).or_default()).insert((thread.tid, &thread.name));
        }
        let (group, functions) = groups.entry(key).or_insert_with_key(|key| {
            (
                empty_group(selection.profile, key, sample),
                Default::default(),
            )
        });
        group.weight += weight;
        group.samples = group.samples.saturating_add(count);
        if let Some(frame) = frame {
            *functions.entry(frame.function).or_default() += weight;
        }
    }
    for (key, threads) in members {
        groups.entry(key).and_modify(|(group, _)| {
            group.threads = Some(threads.iter().unique_by(|it| it.0).count());
            if let Ok(name) = threads.iter().map(|it| it.1).all_equal_value() {
                group.name = or_unknown(Some(name.clone()));
            }
        });
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by(|(a_key, (a, _)), (b_key, (b, _))| (b.weight, a_key).cmp(&(a.weight, b_key)));
    let finish = |(_, (group, functions)): (Key, (Group<'a>, FxHashMap<FunctionId, u64>))| Group {
        hottest: (functions.into_iter()).max_by_key(|&(id, weight)| (weight, Reverse(id))),
        ..group
    };
    groups.into_iter().map(finish).collect()
}

/// A cheaper [`groups`] for processes or threads that omits sample counts and hottest functions.
pub fn busiest<'a>(selection: &Selection<'a>, by: GroupBy) -> Vec<Group<'a>> {
    let mut threads: Vec<Option<(&Sample, u64)>> = vec![None; selection.profile.threads.len()];
    for (sample, weight) in selection.samples() {
        threads[sample.thread.index()].get_or_insert((sample, 0)).1 += weight;
    }
    let mut groups: std::collections::BTreeMap<Key, Group> = Default::default();
    for (sample, weight) in threads.into_iter().flatten() {
        let entry = groups.entry(key(selection.profile, by, None, sample, None));
        let group = entry.or_insert_with_key(|key| empty_group(selection.profile, key, sample));
        group.weight += weight;
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| Reverse(group.weight));
    groups
}

fn key(
    profile: &Profile,
    by: GroupBy,
    label: Option<&str>,
    sample: &Sample,
    frame: Option<&Frame>,
) -> Key {
    let thread = &profile.threads[sample.thread];
    let labels = profile.labels_of(thread);
    let name_or = |name: &str, otherwise| {
        Key::Named(Name::new(if name.is_empty() { otherwise } else { name }))
    };
    // If the cgroup is unknown, so are the unit and the container.
    let fallback = if labels.cgroup.is_empty() {
        UNKNOWN
    } else {
        NONE
    };
    match by {
        // If the profile has no record of the process, only its comm distinguishes the program
        // before an `exec` from the one after it.
        GroupBy::Process => Key::Process(
            thread.pid,
            thread.process_id.ok_or_else(|| thread.process.clone()),
        ),
        GroupBy::Thread => Key::Thread(thread.pid, thread.tid, thread.name.clone()),
        GroupBy::ThreadName => Key::Named(pool_name(&thread.name)),
        GroupBy::Time => Key::Named(Name::default()),
        GroupBy::Cpu => Key::Cpu(sample.cpu),
        GroupBy::Cgroup => name_or(labels.cgroup, UNKNOWN),
        GroupBy::Unit => name_or(labels.unit(), fallback),
        GroupBy::Container => name_or(labels.container(), fallback),
        GroupBy::Host => name_or(labels.host, UNKNOWN),
        GroupBy::Label => match label {
            Some(key) => name_or(labels.get(key), NONE),
            None => name_or(&labels_as_text(labels.labels), NONE),
        },
        GroupBy::Library => Key::Named(or_unknown(frame.map(|frame| library(profile, frame)))),
        GroupBy::Source => Key::Named(or_unknown(frame.map(|frame| source(profile, frame)))),
    }
}

/// Replaces the last number in a thread's name by `*`: `pool-2-thread-*`.
fn pool_name(name: &Name) -> Name {
    let Some((before, after)) = name.rsplit_once(|c: char| c.is_ascii_digit()) else {
        return name.clone();
    };
    let before = before.trim_end_matches(|c: char| c.is_ascii_digit());
    Name::new(format!("{before}*{after}"))
}

fn or_unknown(name: Option<Name>) -> Name {
    let known = name.filter(|name| !name.is_empty());
    known.unwrap_or_else(|| Name::new(UNKNOWN))
}

fn library(profile: &Profile, frame: &Frame) -> Name {
    let function = &profile.functions[frame.function];
    let file = &profile.files[function.file];
    match &file.kind {
        FileKind::Kernel { .. } if file.path.as_os_str().is_empty() => Name::new(KERNEL),
        // Each process has its own perf map. Merge them into one row.
        FileKind::Jit { .. } => Name::new("[generated code]"),
        _ => file.name(),
    }
}

fn source(profile: &Profile, frame: &Frame) -> Name {
    if let Some((path, _)) = &frame.source {
        return path.clone();
    }
    let function = &profile.functions[frame.function];
    let binary = match Kind::of(profile, function) {
        Kind::Kernel => Name::new("the kernel"),
        Kind::Jit => Name::new("generated code"),
        Kind::Runtime(_) => return profile.files[function.file].name(),
        Kind::User => profile.files[function.file].short_name(),
        _ => Name::default(),
    };
    match &*binary {
        "" => Name::new("[no source]"),
        binary => Name::new(format!("[no source: {binary}]")),
    }
}

/// Returns the empty group for `key`, taking its process details from `sample`.
fn empty_group<'a>(profile: &'a Profile, key: &Key, sample: &Sample) -> Group<'a> {
    let thread = &profile.threads[sample.thread];
    let process = thread.process_id.map(|id| &profile.processes[id]);
    let of_process = Group {
        pid: Some(thread.pid).filter(|_| thread.pid != 0 || !thread.name.is_empty()),
        process_name: Some(thread.process.clone()).filter(|name| !name.is_empty()),
        process,
        ..Group::default()
    };
    match key {
        Key::Process(..) => {
            let line = process.map(|it| it.command_line.clone());
            let line = line.filter(|line| !line.is_empty());
            Group {
                name: or_unknown(line.or(of_process.process_name.clone())),
                ..of_process
            }
        }
        Key::Thread(_, tid, name) => Group {
            name: or_unknown(Some(name.clone())),
            tid: of_process.pid.map(|_| *tid),
            ..of_process
        },
        Key::Cpu(cpu) => Group {
            name: Name::new(cpu.to_string()),
            ..Group::default()
        },
        Key::Named(name) => Group {
            name: name.clone(),
            ..Group::default()
        },
    }
}
