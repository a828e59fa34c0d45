//! Detects unmapped code, since perf has no record for `munmap`.
//!
//! Without this, a process that keeps loading and unloading code would accumulate mappings and open
//! files. So `/proc/PID/maps` is reread for processes that map anything after start-up, with
//! exponential backoff while they map nothing new.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::host::procfs;
use crate::pipeline::event::{Batch, EventData};

/// Mappings this soon after `exec` are assumed to be the program's libraries, and permanent.
const START_UP_NS: u64 = 200_000_000;
const MIN_INTERVAL_NS: u64 = 1_000_000_000;
const MAX_INTERVAL_NS: u64 = 32_000_000_000;
/// Minimum interval per line of `maps`. Reading a line takes about 1 µs and blocks the process's
/// `mmap` calls, so this limits the blocking to 0.1% of the time.
const INTERVAL_PER_LINE_NS: u64 = 1_000_000;
const START_UP_MAPPINGS: usize = 64;

#[derive(Default)]
struct WatchedProcess {
    exec_time: Option<u64>,
    /// Ranges mapped after start-up and not yet found to be unmapped.
    ranges: Vec<Range<u64>>,
    early_mappings: usize,
    next_check: u64,
    interval: u64,
}

#[derive(Default)]
pub struct UnmapWatcher {
    processes: FxHashMap<u32, WatchedProcess>,
    /// Results not yet added to a batch: the pid, the unmapped range, and the check's timestamp.
    pending: Vec<(u32, Range<u64>, u64)>,
}

impl UnmapWatcher {
    /// Tracks the batch's events from index `first` on, and returns the number of mappings among
    /// them. Adds the pending `Unmap` events up to `now`, the time up to which rings are drained.
    pub fn observe(&mut self, batch: &mut Batch, first: usize, now: u64) -> usize {
        let mut mappings = 0;
        let first = if batch.only_counter_samples() {
            batch.events.len()
        } else {
            first
        };
        for event in &batch.events[first..] {
            match &event.data {
                EventData::Map(mapping) => {
                    mappings += 1;
                    self.note_mapping(event.pid, event.time, mapping.range.clone());
                }
                EventData::Exec(_) => {
                    let watched = WatchedProcess {
                        exec_time: Some(event.time),
                        ..WatchedProcess::default()
                    };
                    self.processes.insert(event.pid, watched);
                }
                EventData::Exit if event.pid == event.tid => {
                    self.processes.remove(&event.pid);
                }
                _ => {}
            }
        }
        // Delay each `Unmap` until the earlier samples, which still need the mapping, are drained.
        for (pid, range, time) in self.pending.extract_if(.., |pending| pending.2 <= now) {
            batch.push(time, pid, pid, EventData::Unmap(range));
        }
        mappings
    }

    fn note_mapping(&mut self, pid: u32, time: u64, range: Range<u64>) {
        // Synthetic events for pre-existing mappings have timestamp 0.
        if time == 0 {
            return;
        }
        let watched = self.processes.entry(pid).or_default();
        let is_early = watched.exec_time.is_some_and(|it| time < it + START_UP_NS);
        if is_early && watched.early_mappings < START_UP_MAPPINGS {
            watched.early_mappings += 1;
            return;
        }
        if watched.ranges.is_empty() || watched.next_check > time + MIN_INTERVAL_NS {
            watched.next_check = time + MIN_INTERVAL_NS;
        }
        watched.interval = MIN_INTERVAL_NS;
        watched.ranges.push(range);
    }

    /// Checks the processes that are due. `now` must be read just before the call, so that any new
    /// mapping of the same range has a later timestamp than the `Unmap`.
    pub fn check(&mut self, now: u64) {
        self.check_with(now, |pid| {
            let lines = procfs::maps(pid).into_iter();
            lines.map(|line| line.start..line.end).collect()
        });
    }

    fn check_with(&mut self, now: u64, maps: impl Fn(u32) -> Vec<Range<u64>>) {
        self.processes.retain(|&pid, watched| {
            if watched.ranges.is_empty() {
                return watched.exec_time.is_some_and(|it| now < it + START_UP_NS);
            }
            if now < watched.next_check {
                return true;
            }
            let mapped = maps(pid);
            // The process has exited, or its maps are not readable.
            if mapped.is_empty() {
                return false;
            }
            watched.ranges.sort_unstable_by_key(|it| (it.start, it.end));
            watched.ranges.dedup();
            let is_unmapped = |range: &mut Range<u64>| {
                let next = mapped.partition_point(|it| it.end <= range.start);
                mapped.get(next).is_none_or(|it| it.start >= range.end)
            };
            let unmapped = watched.ranges.extract_if(.., is_unmapped);
            self.pending.extend(unmapped.map(|range| (pid, range, now)));
            watched.interval = (2 * watched.interval).min(MAX_INTERVAL_NS);
            let min_interval = mapped.len() as u64 * INTERVAL_PER_LINE_NS;
            watched.next_check = now + watched.interval.max(min_interval);
            true
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::event::{Backing, Mapping};
    use crate::profile::Name;
    use crate::record::host::clock::SECOND;

    fn map(batch: &mut Batch, time: u64, range: Range<u64>) {
        let mapping = Mapping {
            range,
            offset: 0,
            backing: Backing::Anonymous,
        };
        batch.push(time, 1, 1, EventData::Map(mapping));
    }

    #[test]
    fn unmapping_a_late_mapping_emits_an_event() {
        let mut watcher = UnmapWatcher::default();
        let mut batch = Batch::default();
        batch.push(SECOND, 1, 1, EventData::Exec(Name::new("app")));
        map(&mut batch, SECOND + 1, 10..20);
        watcher.observe(&mut batch, 0, SECOND + 1);
        watcher.check_with(SECOND + 2, |_| {
            panic!("start-up mappings must not be checked")
        });

        batch.clear();
        map(&mut batch, 2 * SECOND, 30..40);
        map(&mut batch, 2 * SECOND, 50..60);
        assert_eq!(watcher.observe(&mut batch, 0, 2 * SECOND), 2);
        watcher.check_with(4 * SECOND, |_| vec![0..30, 55..56]);

        batch.clear();
        watcher.observe(&mut batch, 0, 5 * SECOND);
        let [event] = &batch.events[..] else {
            panic!("{} events", batch.events.len());
        };
        assert!(matches!(&event.data, EventData::Unmap(range) if *range == (30..40)));
        assert_eq!(event.time, 4 * SECOND);

        watcher.check_with(60 * SECOND, |_| Vec::new());
        assert!(watcher.processes.is_empty());
    }
}
