//! Merges profiles. They are added one at a time, so only the result has to fit in memory.

use std::sync::Arc;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use super::rounding::WeightRounder;
use crate::profile::{
    Builder, Copier, EventKind, Info, Name, Origin, Process, ProcessId, Profile, Sample, Thread,
    ThreadId, Unit, Wakeup,
};

const MAX_EVENTS: usize = 255;

#[derive(Default)]
pub(super) struct Merger {
    pub builder: Builder,
    /// Processes with no recorded exit, by boot id and origin (host and labels), and then by pid.
    running: FxHashMap<(Name, Origin), FxHashMap<u32, ProcessId>>,
    /// Whether the profiles differ in host or labels, so that each process must store its own.
    has_origins: bool,
}

/// Concatenates profiles by start time. Symbolize them first, as their binaries may differ.
pub fn merge(mut profiles: Vec<Profile>) -> Result<Profile> {
    if profiles.len() == 1 {
        return Ok(profiles.remove(0));
    }
    profiles.sort_by_key(|profile| profile.info.start_time());
    let infos: Vec<&Info> = profiles.iter().map(|profile| &profile.info).collect();
    let has_timestamps = infos.iter().all(|info| info.duration > 0);
    let mut merger = Merger::new(&infos)?;
    let times = if has_timestamps {
        ", with their timelines concatenated"
    } else {
        ""
    };
    let note = format!("Merged from {} files{times}.", profiles.len());
    let mut start = 0u64;
    for profile in profiles {
        merger.add(&profile, start)?;
        start = start.saturating_add(profile.info.duration);
    }
    let mut merged = merger.builder.profile;
    merged.info.duration = if has_timestamps { start } else { 0 };
    merged.info.note(&note);
    Ok(merged)
}

/// Returns whether `event` comes from a format that names no event, such as folded stacks.
fn is_unnamed(event: &EventKind) -> bool {
    &*event.name == "samples"
}

/// Compares events. All clocks (`cpu-clock`, `cpu` and unnamed events) are equal, at any rate.
fn is_same_event(a: &EventKind, b: &EventKind) -> bool {
    let may_be_clock = |event: &EventKind| event.period_ns.is_some() || is_unnamed(event);
    (a.semantics, a.unit) == (b.semantics, b.unit)
        && (a.name == b.name || may_be_clock(a) && may_be_clock(b))
}

/// Returns the index in `all` of each of `events`, appending those that are missing. No two of
/// `events` get the same index, or their samples would count twice.
fn merge_events(all: &mut Vec<EventKind>, events: &[EventKind]) -> Vec<usize> {
    let mut indices = Vec::new();
    for event in events {
        let is_free =
            |&index: &usize| is_same_event(&all[index], event) && !indices.contains(&index);
        let index = (0..all.len()).find(is_free).unwrap_or_else(|| {
            all.push(event.clone());
            all.len() - 1
        });
        match (all[index].period_ns, event.period_ns) {
            (Some(known), Some(new)) => all[index].period_ns = Some(known.min(new)),
            (None, Some(_)) => all[index] = event.clone(),
            (_, None) => {}
        }
        indices.push(index);
    }
    indices
}

/// Returns the metadata common to all profiles, with the union of their events.
fn common_info(infos: &[&Info]) -> Result<Info> {
    let first = infos[0];
    let if_common = |field: fn(&Info) -> &Name| {
        let is_common = infos.iter().all(|info| field(info) == field(first));
        is_common.then(|| field(first).clone())
    };
    let file_count = || Name::new(format!("{} files", infos.len()));
    let mut merged = Info {
        backend: if_common(|it| &it.backend).unwrap_or_else(|| Name::new("merged")),
        unwind: if_common(|it| &it.unwind).unwrap_or_default(),
        target: if_common(|it| &it.target).unwrap_or_else(file_count),
        host: if_common(|it| &it.host).unwrap_or_default(),
        labels: first.labels.clone(),
        kernel: if_common(|it| &it.kernel).unwrap_or_default(),
        machine: if_common(|it| &it.machine).unwrap_or_default(),
        boot_id: if_common(|it| &it.boot_id).unwrap_or_default(),
        is_trusted: infos.iter().all(|info| info.is_trusted),
        started: first.started,
        started_fraction: first.started_fraction,
        cpus: infos.iter().map(|info| info.cpus).max().unwrap_or(0),
        ..Info::default()
    };
    if infos.iter().all(|info| info.setup == first.setup) {
        merged.setup = first.setup;
    }
    for info in infos {
        (merged.labels).retain(|key, value| info.labels.get(key) == Some(value));
        merge_events(&mut merged.events, &info.events);
        check_events(&merged)?;
    }
    Ok(merged)
}

fn check_events(merged: &Info) -> Result<()> {
    ensure!(
        merged.events.len() <= MAX_EVENTS,
        "together the files have more than the limit of {MAX_EVENTS} events"
    );
    Ok(())
}

impl Merger {
    /// Creates a merger. `infos` must describe every profile to be added, and must not be empty.
    pub fn new(infos: &[&Info]) -> Result<Self> {
        let differs = |info: &&Info| info.host != infos[0].host || info.labels != infos[0].labels;
        Ok(Self {
            builder: Builder::new(common_info(infos)?),
            has_origins: infos.iter().any(differs),
            ..Self::default()
        })
    }

    fn add_info(&mut self, from: &Info) {
        let info = &mut self.builder.profile.info;
        let sizes = [info.file_bytes, from.file_bytes].into_iter().flatten();
        info.file_bytes = sizes.reduce(u64::saturating_add);
        info.losses.add(&from.losses);
        info.usage.add(&from.usage);
        info.unwinding.add(&from.unwinding);
        info.add_failed_reads(&from.failed_reads);
        info.kernel_starts
            .extend(from.kernel_starts.iter().cloned());
        from.notes.iter().for_each(|note| info.note(note));
        if info.incomplete.is_empty() {
            info.incomplete = from.incomplete.clone();
        }
    }

    /// Adds a profile, shifting its timestamps by `start`. The caller sets the merged duration.
    pub fn add(&mut self, from: &Profile, start: u64) -> Result<()> {
        self.add_info(&from.info);
        let profile = &mut self.builder.profile;
        let indices = merge_events(&mut profile.info.events, &from.info.events);
        check_events(&profile.info)?;
        let mut events = Vec::new();
        for (source, index) in from.info.events.iter().zip(indices) {
            let merged_period = profile.info.events[index].period_ns;
            if source.period_ns.is_none() && merged_period.is_some() {
                let note = "A file does not state its rate, so the rate of the others is assumed.";
                profile.info.note(note);
            }
            let periods = source.period_ns.zip(merged_period);
            let (source, target) = periods.unwrap_or((1, 1));
            // The perf backend offsets its period at random, by up to 2.5%.
            if source.abs_diff(target) > target / 16 {
                let note =
                    "The files' rates differ: a sample taken at a lower rate counts as several.";
                profile.info.note(note);
            }
            events.push((
                index as u8,
                source,
                WeightRounder::new(Unit::Samples, 0, target, 1),
            ));
        }
        let threads = self.threads(from, start);
        let mut copier =
            Copier::onto(std::mem::take(&mut self.builder), from).with_all_stacks(threads);
        for sample in &from.samples {
            let (event, period, rounder) = &mut events[usize::from(sample.event)];
            let sample = Sample {
                time: sample.time.saturating_add(start),
                weight: rounder.round(sample.weight.saturating_mul(*period)),
                event: *event,
                ..copier.sample(sample)
            };
            copier.builder.profile.samples.push(sample);
        }
        for wakeup in &from.wakeups {
            let time = wakeup.time.saturating_add(start);
            let wakeup = Wakeup {
                time,
                ..copier.wakeup(wakeup)
            };
            copier.builder.profile.wakeups.push(wakeup);
        }
        self.builder = copier.builder;
        Ok(())
    }

    /// Merges processes and threads. Returns the merged thread ids, indexed by the ids in `from`.
    fn threads(&mut self, from: &Profile, start: u64) -> Vec<ThreadId> {
        let origin = Origin {
            host: from.info.host.clone(),
            labels: from.info.labels.clone(),
        };
        let running = self
            .running
            .entry((from.info.boot_id.clone(), origin.clone()));
        let running = running.or_default();
        let origin = self.has_origins.then(|| Arc::new(origin));
        let all = &mut self.builder.profile.processes;
        let mut add = |process: &Process| {
            let shift = |time: Option<u64>| time.map(|time| time.saturating_add(start));
            let origin = process.origin.clone().or(origin.clone());
            // A long-lived process appears in consecutive captures of one continuous recording.
            let is_same = |&id: &ProcessId| {
                let known: &Process = &all[id];
                process.start.is_none()
                    && known.command_line == process.command_line
                    && known.cgroup == process.cgroup
                    && known.origin == origin
            };
            let known = running.remove(&process.pid).filter(is_same);
            let id = known.unwrap_or_else(|| {
                all.push(Process {
                    start: shift(process.start),
                    origin,
                    ..process.clone()
                });
                ProcessId::new(all.len() - 1)
            });
            all[id].end = shift(process.end);
            if process.end.is_none() {
                running.insert(process.pid, id);
            }
            id
        };
        let processes: Vec<ProcessId> = from.processes.iter().map(&mut add).collect();
        // Origins are stored per process, so synthesise a process for threads that have none.
        let keeps_origins = self.has_origins && !from.info.host.is_empty();
        let mut synthetic = FxHashMap::default();
        let mut process_of = |thread: &Thread| match thread.process_id {
            Some(id) => Some(processes[id.index()]),
            None if !keeps_origins => None,
            None => Some(
                *synthetic
                    .entry((thread.pid, thread.process.clone()))
                    .or_insert_with(|| {
                        add(&Process {
                            pid: thread.pid,
                            command_line: thread.process.clone(),
                            ..Process::default()
                        })
                    }),
            ),
        };
        let ids: Vec<_> = from.threads.iter().map(&mut process_of).collect();
        let copy = |(thread, process_id): (&Thread, _)| {
            self.builder.thread(Thread {
                process_id,
                ..thread.clone()
            })
        };
        from.threads.iter().zip(ids).map(copy).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::folded;
    use crate::formats::testing::as_folded;

    fn clock_profile(text: &str, name: &str, period_ns: u64, started: u64) -> Profile {
        let mut profile = folded::read(text.as_bytes()).unwrap();
        profile.info.events[0].name = Name::new(name);
        profile.info.events[0].period_ns = Some(period_ns);
        profile.info.started = started;
        profile.info.duration = 1_000_000;
        profile.info.losses.overrun = 2;
        profile
    }

    #[test]
    fn cpu_time_is_preserved_across_different_rates() {
        let later = clock_profile("main;a 10\nmain;b 1\n", "cpu-clock", 1_000_000, 9);
        let earlier = clock_profile("main;c 3\nmain;a 8\n", "cpu", 250_000, 5);
        let merged = merge(vec![later, earlier]).unwrap();
        assert_eq!(as_folded(&merged), "main;a 48\nmain;b 4\nmain;c 3\n");
        let times: Vec<_> = merged.samples.iter().map(|it| it.time).collect();
        assert_eq!(times, [0, 0, 1_000_000, 1_000_000]);
        let info = merged.info;
        assert_eq!(
            (info.started, info.duration, info.losses.samples()),
            (5, 2_000_000, 4)
        );
        assert_eq!(info.events[0].period_ns, Some(250_000));
    }

    #[test]
    fn samples_of_unknown_rate_merge_into_a_clock_with_a_note() {
        let folded = folded::read(&b"main;a 2\n"[..]).unwrap();
        let merged = merge(vec![clock_profile("main;a 5\n", "cpu", 1000, 9), folded]).unwrap();
        assert_eq!(as_folded(&merged), "main;a 7\n");
        assert_eq!(
            (&*merged.info.events[0].name, merged.info.duration),
            ("cpu", 0)
        );
        assert!(
            merged
                .info
                .notes
                .iter()
                .any(|it| it.contains("does not state its rate"))
        );
    }

    #[test]
    fn samples_keep_their_origin_and_common_labels_are_kept() {
        let on_host = |host: &str| {
            let mut profile = clock_profile("main 1\n", "cpu", 1, 0);
            profile.info.host = Name::new(host);
            let labels = [("env", "prod"), ("rack", host)];
            profile.info.labels = labels.map(|(k, v)| (Name::new(k), Name::new(v))).into();
            profile
        };
        let merged = merge(vec![on_host("a"), on_host("b"), on_host("a")]).unwrap();
        let labels = |it: &Sample| merged.labels_of(&merged.threads[it.thread]);
        let origins = merged
            .samples
            .iter()
            .map(labels)
            .map(|it| (it.host, it.get("rack")));
        assert!(origins.eq([("a", "a"), ("b", "b"), ("a", "a")]));
        assert_eq!((merged.info.labels.len(), merged.processes.len()), (1, 2));
    }

    #[test]
    fn a_process_spanning_two_files_is_merged() {
        let part = |start, end| {
            let mut profile = clock_profile("main 1\n", "cpu", 1, 0);
            profile.processes.push(Process {
                pid: 7,
                start,
                end,
                ..Process::default()
            });
            profile
        };
        let parts = vec![
            part(Some(5), None),
            part(None, Some(6)),
            part(Some(7), None),
        ];
        let processes = merge(parts).unwrap().processes;
        let lifetimes: Vec<_> = processes.iter().map(|it| (it.start, it.end)).collect();
        assert_eq!(
            lifetimes,
            [(Some(5), Some(1_000_006)), (Some(2_000_007), None)]
        );
    }
}
