//! Reads the target's CPU time from the kernel about once per second, to compare with the samples.
//!
//! | Target | Source of CPU time |
//! |---|---|
//! | Threads, processes, a command | [`TaskCpuTime`] |
//! | A cgroup | Its `cpu.stat` |
//! | The whole system, or some of its CPUs | `/proc/stat` |

mod task_cpu_time;

use std::fs::File;

use task_cpu_time::TaskCpuTime;

use super::SourceInfo;
use super::target_scope::TargetScope;
use crate::pipeline::event::{Event, EventData};
use crate::profile::Usage;
use crate::record::host::clock::{SECOND, now};
use crate::record::host::{cgroup, procfs};
use crate::record::settings::Settings;

/// Readings are at least this many times their own duration apart. Many threads make them slow.
const INTERVAL_FACTOR: u64 = 200;

enum CpuTimeSource {
    Tasks(TaskCpuTime),
    Cgroup(File),
    /// The CPUs to read from `/proc/stat`. Empty means all.
    Cpus(Vec<u16>),
}

/// The event whose samples represent CPU time.
#[derive(Clone, Copy)]
struct ClockEvent {
    event: u8,
    period_ns: u64,
    is_only_event: bool,
}

/// Counts since the last reading.
#[derive(Default)]
struct Counts {
    clock_samples: u64,
    all_samples: u64,
    lost: u64,
    threads_started: u64,
}

#[derive(Default)]
pub struct Accounting {
    /// `None` if no event is a clock, or the target's CPU time cannot be read.
    source: Option<(ClockEvent, CpuTimeSource)>,
    counts: Counts,
    /// The highest totals so far. `None` if the next reading only sets the baseline.
    totals: Option<Usage>,
    /// Timestamp at which the next reading is due.
    pub due: u64,
    /// When a delayed recording starts, if that is still ahead. The baseline must be read then.
    pub delayed_start: Option<u64>,
}

impl Accounting {
    /// The first [`Self::read`] sets the baseline.
    pub fn open(settings: &Settings, scope: &TargetScope, info: &mut SourceInfo) -> Self {
        let mut events = (0..).zip(&settings.events).zip(&info.events);
        let clock = events.find_map(|((event, spec), kind)| {
            Some(ClockEvent {
                event,
                period_ns: kind.period_ns.filter(|_| spec.in_user && spec.in_kernel)?,
                is_only_event: settings.events.len() == 1,
            })
        });
        let source = clock.and_then(|clock| Some((clock, CpuTimeSource::open(settings, scope)?)));
        info.setup.accounted_by_ticks = matches!(source, Some((_, CpuTimeSource::Cpus(_))));
        Self {
            source,
            ..Self::default()
        }
    }

    pub fn begin_at(&mut self, time: u64, now: u64) {
        if time > now {
            self.totals = None;
            self.due = time;
            self.delayed_start = Some(time);
        }
    }

    /// Switches to a recreated cgroup, whose CPU time is counted from zero.
    pub fn replace_cgroup(&mut self, dir: &File) {
        if let Some((_, CpuTimeSource::Cgroup(old))) = &mut self.source
            && let Ok(new) = dir.try_clone()
        {
            *old = new;
            // The old cgroup's final CPU time is unreadable, so ignore its most recent samples.
            self.counts = Counts::default();
            self.totals = self.delayed_start.is_none().then(Usage::default);
        }
    }

    pub fn count_samples(&mut self, samples: &[Event], lost: u64) {
        let Some((clock, _)) = &self.source else {
            return;
        };
        for event in samples {
            if let EventData::Sample(sample) = &event.data {
                self.counts.clock_samples += u64::from(sample.event == clock.event);
                self.counts.all_samples += 1;
            }
        }
        self.counts.lost += lost;
    }

    /// Tracks forks in a drain's side-band events, which must be sorted by timestamp.
    pub fn observe(&mut self, events: &[Event]) {
        let Some((_, CpuTimeSource::Tasks(tasks))) = &mut self.source else {
            return;
        };
        for event in events {
            if matches!(event.data, EventData::Fork { .. }) && tasks.inherits {
                self.counts.threads_started += 1;
                if event.pid == event.tid {
                    tasks.add_process(event.pid);
                }
            }
        }
    }

    /// Returns the usage since the last reading. `began` is when the work for this reading started.
    pub fn read(&mut self, began: u64) -> Usage {
        let reading = self.totals();
        self.schedule(began, now());
        self.increment(reading)
    }

    fn schedule(&mut self, began: u64, end: u64) {
        self.due = end + SECOND.max(end.saturating_sub(began) * INTERVAL_FACTOR);
        self.delayed_start = None;
    }

    /// Reads the kernel's current totals. [`Self::read`] passes them to [`Self::increment`].
    pub fn totals(&mut self) -> Option<Usage> {
        self.source.as_mut()?.1.read()
    }

    /// Returns the CPU time between the previous reading and `reading`, and how much was sampled.
    pub fn increment(&mut self, reading: Option<Usage>) -> Usage {
        let counts = std::mem::take(&mut self.counts);
        let Some((&(clock, _), reading)) = self.source.as_ref().zip(reading) else {
            self.totals = None;
            return Usage::default();
        };
        let Some(totals) = &mut self.totals else {
            self.totals = Some(reading);
            return Usage::default();
        };
        // A total can decrease when a process exits and its time is not added to its parent's.
        let increment = Usage {
            cpu_ns: reading.cpu_ns.saturating_sub(totals.cpu_ns),
            kernel_ns: reading.kernel_ns.saturating_sub(totals.kernel_ns),
            detached_ns: reading.detached_ns.saturating_sub(totals.detached_ns),
            children_ns: reading.children_ns.saturating_sub(totals.children_ns),
            sampled_ns: counts.clock_periods(clock).saturating_mul(clock.period_ns),
            threads_started: counts.threads_started,
        };
        totals.add(&increment);
        increment
    }
}

impl Counts {
    /// Returns the clock's samples, delivered or lost. A shared ring does not report losses per
    /// event, so they are split in proportion to the delivered samples.
    fn clock_periods(&self, clock: ClockEvent) -> u64 {
        if clock.is_only_event {
            return self.clock_samples + self.lost;
        }
        self.clock_samples + self.lost.saturating_mul(self.clock_samples) / self.all_samples.max(1)
    }
}

impl CpuTimeSource {
    fn open(settings: &Settings, scope: &TargetScope) -> Option<Self> {
        if !scope.is_per_cpu() {
            return TaskCpuTime::open(settings, scope).map(Self::Tasks);
        }
        // `cpu.stat` and `/proc/stat` also count unsampled tasks outside this pid namespace.
        match &scope.cgroup {
            Some(dir) if settings.cpus.is_empty() => dir.try_clone().ok().map(Self::Cgroup),
            None if procfs::is_in_init_pid_ns() => Some(Self::Cpus(settings.cpus.clone())),
            _ => None,
        }
    }

    /// Returns cumulative totals from an arbitrary origin.
    fn read(&mut self) -> Option<Usage> {
        let (cpu_ns, kernel_ns) = match self {
            Self::Tasks(tasks) => return tasks.read(),
            Self::Cgroup(dir) => cgroup::cpu_time(dir)?,
            Self::Cpus(cpus) => procfs::busy_time(cpus)?,
        };
        Some(Usage {
            cpu_ns,
            kernel_ns,
            ..Usage::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::event::{Batch, Cause};
    use crate::pipeline::testing::sample;

    const MS: u64 = 1_000_000;
    const PERIOD: u64 = 980_000;

    /// Returns accounting for a process with 500 ms at the first reading. The clock is event 0.
    fn accounting(is_only_event: bool) -> Accounting {
        let clock = ClockEvent {
            event: 0,
            period_ns: PERIOD,
            is_only_event,
        };
        let mut tasks = TaskCpuTime::default();
        tasks.inherits = true;
        let mut accounting = Accounting {
            source: Some((clock, CpuTimeSource::Tasks(tasks))),
            ..Accounting::default()
        };
        assert_eq!(accounting.increment(cpu(500)), Usage::default());
        accounting
    }

    fn cpu(milliseconds: u64) -> Option<Usage> {
        Some(usage(milliseconds, 0, 0))
    }

    fn usage(milliseconds: u64, periods: u64, threads_started: u64) -> Usage {
        Usage {
            cpu_ns: milliseconds * MS,
            kernel_ns: milliseconds * MS / 2,
            detached_ns: milliseconds * MS / 4,
            children_ns: milliseconds * MS * 3,
            sampled_ns: periods * PERIOD,
            threads_started,
        }
    }

    /// Simulates a drain with `samples[i]` samples of event `i`.
    fn drain(accounting: &mut Accounting, samples: &[u64], lost: u64, forks: u32) {
        let mut batch = Batch::default();
        for (event, &count) in (0..).zip(samples) {
            for _ in 0..count {
                sample(&mut batch, 0, 1, Cause::Count(1), &[]).event = event;
            }
        }
        accounting.count_samples(&batch.events, lost);
        batch.clear();
        for tid in 2..2 + forks {
            let fork = EventData::Fork {
                parent_pid: 1,
                parent_tid: 1,
            };
            batch.push(0, 1, tid, fork);
            batch.push(0, 1, tid, EventData::Exit);
        }
        accounting.observe(&batch.events);
    }

    #[test]
    fn each_sample_or_loss_counts_as_one_period() {
        let mut accounting = accounting(true);
        drain(&mut accounting, &[30], 0, 2);
        drain(&mut accounting, &[40], 7, 3);
        assert_eq!(accounting.increment(cpu(600)), usage(100, 77, 5));
        drain(&mut accounting, &[0], 9, 0);
        assert_eq!(accounting.increment(cpu(610)), usage(10, 9, 0));
    }

    #[test]
    fn losses_are_split_in_proportion_to_samples() {
        let mut accounting = accounting(false);
        drain(&mut accounting, &[30, 90], 20, 0);
        assert_eq!(accounting.increment(cpu(540)), usage(40, 35, 0));
    }

    #[test]
    fn a_recreated_cgroup_counts_from_zero() {
        let dir = || File::open("/").unwrap();
        let mut accounting = accounting(true);
        accounting.source.as_mut().unwrap().1 = CpuTimeSource::Cgroup(dir());
        assert_eq!(accounting.increment(None), Usage::default());
        accounting.replace_cgroup(&dir());
        assert_eq!(accounting.increment(cpu(40)), usage(40, 0, 0));

        accounting.begin_at(SECOND, 0);
        accounting.replace_cgroup(&dir());
        assert_eq!(accounting.increment(cpu(40)), Usage::default());
    }

    #[test]
    fn a_total_that_dips_and_recovers_counts_once() {
        let mut accounting = accounting(true);
        let increments = [600, 550, 620].map(|total| accounting.increment(cpu(total)));
        assert_eq!(increments, [100, 0, 20].map(|it| usage(it, 0, 0)));
    }

    #[test]
    fn samples_around_a_failed_reading_are_ignored() {
        let mut accounting = accounting(true);
        let increments = [None, cpu(700), cpu(710)].map(|reading| {
            drain(&mut accounting, &[10], 0, 0);
            accounting.increment(reading)
        });
        assert_eq!(increments, [0, 0, 10].map(|it| usage(it, it, 0)));
    }

    #[test]
    fn usage_during_the_delay_is_ignored() {
        let mut accounting = accounting(true);
        accounting.begin_at(5 * SECOND, 5 * SECOND);
        assert_eq!(accounting.delayed_start, None);
        accounting.begin_at(5 * SECOND, SECOND);
        assert_eq!(accounting.delayed_start, Some(5 * SECOND));
        assert_eq!(accounting.due, 5 * SECOND);
        drain(&mut accounting, &[3], 4, 2500);
        accounting.schedule(5 * SECOND, 5 * SECOND);
        assert_eq!(accounting.increment(cpu(900)), Usage::default());
        assert_eq!(accounting.delayed_start, None);
        drain(&mut accounting, &[100], 0, 1);
        assert_eq!(accounting.increment(cpu(1000)), usage(100, 100, 1));
    }

    #[test]
    fn slow_readings_lengthen_the_interval() {
        let mut accounting = accounting(true);
        let intervals = [0, 5, 30].map(|milliseconds| {
            let end = SECOND + milliseconds * MS;
            accounting.schedule(SECOND, end);
            accounting.due - end
        });
        assert_eq!(intervals, [SECOND, SECOND, 6 * SECOND]);
    }
}
