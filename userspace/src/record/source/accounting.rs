//! Reads the target's CPU time from the kernel about once a second, to compare it with the samples.
//!
//! | Target | Source of CPU time |
//! |---|---|
//! | Threads, processes, a command | [`TaskCpuTime`] |
//! | A cgroup | Its `cpu.stat` |
//! | The whole system, or some of its CPUs | `/proc/stat` |

use std::fs::File;

use super::clock::{SECOND, now};
use super::scope::Scope;
use super::task_account::TaskAccount;
use super::{Settings, SourceInfo, cgroup, procfs};
use crate::pipeline::event::{Event, EventData};
use crate::profile::Usage;

/// Inverse of the maximum share of time spent on readings, which are slow with many threads.
const READING_SHARE: u64 = 200;

enum Account {
    Tasks(TaskAccount),
    Cgroup(File),
    /// The CPUs to read from `/proc/stat`. Empty means all.
    Cpus(Vec<u16>),
}

/// The event whose samples represent CPU time.
#[derive(Clone, Copy)]
struct Clock {
    event: u8,
    period_ns: u64,
    is_alone: bool,
}

/// Counts since the last reading.
#[derive(Default)]
struct Tally {
    of_clock: u64,
    of_all_events: u64,
    lost: u64,
    threads_started: u64,
}

#[derive(Default)]
pub struct Accounting {
    /// `None` if no event is a clock, or the target's CPU time cannot be read.
    subject: Option<(Clock, Account)>,
    tally: Tally,
    /// The highest totals so far. `None` if the next reading only sets the baseline.
    totals: Option<Usage>,
    due: u64,
    /// Start timestamp of a delayed recording, until that time is reached.
    beginning: Option<u64>,
}

impl Accounting {
    /// The first [`Self::read`] sets the baseline.
    pub fn open(settings: &Settings, scope: &Scope, facts: &mut SourceInfo) -> Self {
        let mut events = (0..).zip(&settings.events).zip(&facts.events);
        let clock = events.find_map(|((event, spec), kind)| {
            Some(Clock {
                event,
                period_ns: kind.period_ns.filter(|_| spec.in_user && spec.in_kernel)?,
                is_alone: settings.events.len() == 1,
            })
        });
        let subject = clock.and_then(|clock| Some((clock, Account::open(settings, scope)?)));
        facts.setup.accounted_by_ticks = matches!(subject, Some((_, Account::Cpus(_))));
        Self {
            subject,
            ..Self::default()
        }
    }

    pub fn begin_at(&mut self, time: u64, now: u64) {
        if time > now {
            self.totals = None;
            self.due = time;
            self.beginning = Some(time);
        }
    }

    /// Switches to a recreated cgroup, whose CPU time is counted from zero.
    pub fn replace_cgroup(&mut self, folder: &File) {
        if let Some((_, Account::Cgroup(old))) = &mut self.subject
            && let Ok(new) = folder.try_clone()
        {
            *old = new;
            // The old cgroup's final CPU time is unreadable, so ignore its samples since then.
            self.tally = Tally::default();
            self.totals = self.beginning.is_none().then(Usage::default);
        }
    }

    pub fn count_samples(&mut self, samples: &[Event], lost: u64) {
        let Some((clock, _)) = &self.subject else {
            return;
        };
        for event in samples {
            if let EventData::Sample(sample) = &event.data {
                self.tally.of_clock += u64::from(sample.event == clock.event);
                self.tally.of_all_events += 1;
            }
        }
        self.tally.lost += lost;
    }

    /// Tracks forks in a drain's side-band events, which must be sorted by timestamp.
    pub fn observe(&mut self, events: &[Event]) {
        let Some((_, Account::Tasks(tasks))) = &mut self.subject else {
            return;
        };
        for event in events {
            if matches!(event.data, EventData::Fork { .. }) && tasks.inherits {
                self.tally.threads_started += 1;
                if event.pid == event.tid {
                    tasks.add_process(event.pid);
                }
            }
        }
    }

    pub fn due(&self) -> u64 {
        self.due
    }

    /// Returns the start of a delayed recording, at which the drain thread must wake for a reading.
    pub fn beginning(&self) -> Option<u64> {
        self.beginning
    }

    /// Returns the usage since the last reading. `began` is when the work for this reading started.
    pub fn read(&mut self, began: u64) -> Usage {
        let reading = self.totals();
        self.schedule(began, now());
        self.increment(reading)
    }

    fn schedule(&mut self, began: u64, end: u64) {
        self.due = end + SECOND.max(end.saturating_sub(began) * READING_SHARE);
        self.beginning = None;
    }

    /// Reads the kernel's current totals. This is the first half of [`Self::read`].
    pub fn totals(&mut self) -> Option<Usage> {
        self.subject.as_mut()?.1.read()
    }

    /// Combines `reading` with the samples counted since the last one. This is the second half.
    pub fn increment(&mut self, reading: Option<Usage>) -> Usage {
        let tally = std::mem::take(&mut self.tally);
        let Some((&(clock, _), reading)) = self.subject.as_ref().zip(reading) else {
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
            sampled_ns: tally.ticks(clock).saturating_mul(clock.period_ns),
            threads_started: tally.threads_started,
        };
        totals.add(&increment);
        increment
    }
}

impl Tally {
    /// Returns the clock's samples, delivered or lost. A shared ring does not report losses per
    /// event, so they are split in proportion to the delivered samples.
    fn ticks(&self, clock: Clock) -> u64 {
        if clock.is_alone {
            return self.of_clock + self.lost;
        }
        self.of_clock + self.lost.saturating_mul(self.of_clock) / self.of_all_events.max(1)
    }
}

impl Account {
    fn open(settings: &Settings, scope: &Scope) -> Option<Self> {
        if !scope.is_wide() {
            return TaskAccount::open(settings, scope).map(Self::Tasks);
        }
        // `cpu.stat` and `/proc/stat` also count unsampled tasks outside this pid namespace.
        match &scope.cgroup {
            Some(folder) if settings.cpus.is_empty() => folder.try_clone().ok().map(Self::Cgroup),
            None if procfs::is_in_first_pid_namespace() => Some(Self::Cpus(settings.cpus.clone())),
            _ => None,
        }
    }

    /// Returns cumulative totals from an arbitrary origin.
    fn read(&mut self) -> Option<Usage> {
        let (cpu_ns, kernel_ns) = match self {
            Self::Tasks(tasks) => return tasks.read(),
            Self::Cgroup(folder) => cgroup::cpu_time(folder)?,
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
    fn accounting(is_alone: bool) -> Accounting {
        let clock = Clock {
            event: 0,
            period_ns: PERIOD,
            is_alone,
        };
        let mut tasks = TaskAccount::default();
        tasks.inherits = true;
        let mut accounting = Accounting {
            subject: Some((clock, Account::Tasks(tasks))),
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
    fn each_sample_and_each_loss_stands_for_a_period_in_one_reading() {
        let mut accounting = accounting(true);
        drain(&mut accounting, &[30], 0, 2);
        drain(&mut accounting, &[40], 7, 3);
        assert_eq!(accounting.increment(cpu(600)), usage(100, 77, 5));
        drain(&mut accounting, &[0], 9, 0);
        assert_eq!(accounting.increment(cpu(610)), usage(10, 9, 0));
    }

    #[test]
    fn a_clock_among_other_events_has_its_share_of_the_losses() {
        let mut accounting = accounting(false);
        drain(&mut accounting, &[30, 90], 20, 0);
        assert_eq!(accounting.increment(cpu(540)), usage(40, 35, 0));
    }

    #[test]
    fn a_new_cgroup_counts_from_its_start_although_the_removed_one_could_not_be_read() {
        let folder = || File::open("/").unwrap();
        let mut accounting = accounting(true);
        accounting.subject.as_mut().unwrap().1 = Account::Cgroup(folder());
        assert_eq!(accounting.increment(None), Usage::default());
        accounting.replace_cgroup(&folder());
        assert_eq!(accounting.increment(cpu(40)), usage(40, 0, 0));

        accounting.begin_at(SECOND, 0);
        accounting.replace_cgroup(&folder());
        assert_eq!(accounting.increment(cpu(40)), Usage::default());
    }

    #[test]
    fn a_total_that_dips_and_recovers_counts_once() {
        let mut accounting = accounting(true);
        let increments = [600, 550, 620].map(|total| accounting.increment(cpu(total)));
        assert_eq!(increments, [100, 0, 20].map(|it| usage(it, 0, 0)));
    }

    #[test]
    fn the_samples_around_a_failed_reading_are_compared_with_nothing() {
        let mut accounting = accounting(true);
        let increments = [None, cpu(700), cpu(710)].map(|reading| {
            drain(&mut accounting, &[10], 0, 0);
            accounting.increment(reading)
        });
        assert_eq!(
            increments,
            [usage(0, 0, 0), usage(0, 0, 0), usage(10, 10, 0)]
        );
    }

    #[test]
    fn what_happened_during_the_delay_does_not_count() {
        let mut accounting = accounting(true);
        accounting.begin_at(5 * SECOND, 5 * SECOND);
        assert_eq!(accounting.beginning(), None);
        accounting.begin_at(5 * SECOND, SECOND);
        assert_eq!(accounting.beginning(), Some(5 * SECOND));
        assert_eq!(accounting.due(), 5 * SECOND);
        drain(&mut accounting, &[3], 4, 2500);
        accounting.schedule(5 * SECOND, 5 * SECOND);
        assert_eq!(accounting.increment(cpu(900)), Usage::default());
        assert_eq!(accounting.beginning(), None);
        drain(&mut accounting, &[100], 0, 1);
        assert_eq!(accounting.increment(cpu(1000)), usage(100, 100, 1));
    }

    #[test]
    fn readings_come_each_second_unless_they_would_take_too_much_of_it() {
        let mut accounting = accounting(true);
        let pauses = [0, 5, 30].map(|milliseconds| {
            let end = SECOND + milliseconds * MS;
            accounting.schedule(SECOND, end);
            accounting.due() - end
        });
        assert_eq!(pauses, [SECOND, SECOND, 6 * SECOND]);
    }
}
