//! Tests the perf backend against the host kernel, using events whose count is known.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};

use memmap2::MmapMut;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::{Pid, gettid};

use super::{EventSource, Source};
use crate::pipeline::Pipeline;
use crate::pipeline::event::Batch;
use crate::pipeline::testing::weights;
use crate::profile::{File, FileKind, Info, KERNEL, UnwindStatus};
use crate::record::host::clock::now;
use crate::record::settings::{Backend, EventSpec, Settings, Target};
use crate::sys::page_size;

/// A thread pinned to one CPU that takes page faults on request.
struct Worker {
    tid: u32,
    requests: Sender<usize>,
    answers: Receiver<u32>,
}

impl Worker {
    fn start() -> Self {
        let (requests, inbox) = mpsc::channel();
        let (outbox, answers) = mpsc::channel();
        std::thread::spawn(move || {
            let mut cpus = CpuSet::new();
            cpus.set(sched_getcpu().unwrap()).unwrap();
            sched_setaffinity(Pid::from_raw(0), &cpus).unwrap();
            touch_stack();
            for pages in inbox {
                fault(pages % 5, pages);
                outbox.send(gettid().as_raw() as u32).unwrap();
            }
        });
        let mut worker = Self {
            tid: 0,
            requests,
            answers,
        };
        worker.tid = worker.fault(4);
        worker
    }

    fn fault(&self, pages: usize) -> u32 {
        self.requests.send(pages).unwrap();
        self.answers.recv().unwrap()
    }

    /// Returns the kernel's `minflt + majflt`, which may include a few faults from the channels.
    fn fault_count(&self) -> u64 {
        let stat = std::fs::read_to_string(format!("/proc/self/task/{}/stat", self.tid)).unwrap();
        let fields: Vec<_> = stat.rsplit_once(')').unwrap().1.split(' ').collect();
        fields[8].parse::<u64>().unwrap() + fields[10].parse::<u64>().unwrap()
    }

    fn record(&self, period: u64, batch: &mut Batch) -> Source {
        let mut settings = Settings::new(Target::Threads(vec![self.tid])).backend(Backend::Perf);
        settings.events = vec!["page-faults:u".parse().unwrap()];
        settings.period = Some(period);
        Source::start(&settings, batch).unwrap().0
    }
}

/// Pre-faults the stack, because the kernel cannot copy it during a fault on the stack itself.
#[inline(never)]
fn touch_stack() {
    std::hint::black_box(&mut [1u8; 128 << 10]);
}

/// Faults in `pages` new pages from libc's `memset`, `depth` calls deep.
#[inline(never)]
fn fault(depth: usize, pages: usize) {
    if depth > 0 {
        fault(depth - 1, pages);
    } else {
        // Map one page at a time, as a larger mapping might get a huge page.
        (0..pages).for_each(|_| MmapMut::map_anon(page_size()).unwrap().fill(1));
    }
    std::hint::black_box(depth);
}

fn pipeline() -> Pipeline {
    Pipeline::new(Info::default(), 0, File::new(FileKind::KERNEL, KERNEL))
}

/// A cut is the profile of one interval of a continuous recording.
#[test]
fn cuts_add_up_and_share_cached_unwind_rules() {
    let worker = Worker::start();
    let mut batch = Batch::default();
    let mut source = worker.record(1, &mut batch);
    let [mut uncut_pipeline, mut cut_pipeline] = [pipeline(), pipeline()];
    let mut cuts = Vec::new();
    for pages in (1..=5).cycle().take(100) {
        worker.fault(pages);
        let time = now();
        source.drain(time, &mut batch);
        uncut_pipeline.feed(&mut batch);
        cut_pipeline.feed(&mut batch);
        batch.clear();
        cuts.push(cut_pipeline.cut(time).profile);
    }
    let uncut = uncut_pipeline.cut(now()).profile;
    assert_eq!(weights(&cuts), weights([&uncut]));
    assert!(uncut.sample_count() + uncut.info.losses.samples() >= 300);
    assert!(
        uncut
            .samples
            .iter()
            .all(|it| it.status == UnwindStatus::Complete)
    );
    assert!(uncut_pipeline.rule_lookups() >= 5);
    assert_eq!(cut_pipeline.rule_lookups(), uncut_pipeline.rule_lookups());
}

#[test]
fn each_period_yields_a_sample_or_a_counted_loss() {
    // 3,000 stack copies overrun any ring. `PERF_RECORD_LOST` reports the loss if another record
    // follows; otherwise only the counter's lost count does.
    for (period, rounds) in [(7, &[28][..]), (1, &[3000, 1]), (1, &[3000, 1, 3000])] {
        let worker = Worker::start();
        let mut batch = Batch::default();
        let before = worker.fault_count();
        let mut source = worker.record(period, &mut batch);
        for &pages in rounds {
            source.drain(now(), &mut batch);
            worker.fault(pages);
        }
        source.stop(&mut batch, |_, _| {});
        let max_samples = (worker.fault_count() - before) / period;
        let min_samples = rounds.iter().sum::<usize>() as u64 / period;
        let mut pipeline = pipeline();
        pipeline.feed(&mut batch);
        let profile = pipeline.profile();
        let losses = profile.info.losses;
        let found = profile.sample_count() + losses.samples();
        assert!(
            (min_samples..=max_samples).contains(&found),
            "{found} of {min_samples}..={max_samples}: {losses:?}"
        );
        assert!(profile.samples.iter().all(|it| it.weight == period));
        assert_eq!(losses.overrun > 0, period == 1, "{losses:?}");
    }
}

#[test]
fn a_delayed_recording_counts_only_later_forks() {
    let mut shell = Command::new("sh");
    shell.args(["-c", "while read line; do (:); echo; done"]);
    let piped = shell.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut shell = piped.spawn().unwrap();
    let settings = Settings::new(Target::Processes(vec![shell.id()])).backend(Backend::Perf);
    let mut input = shell.stdin.take().unwrap();
    let mut output = BufReader::new(shell.stdout.take().unwrap()).lines();
    let mut fork = |times| {
        input.write_all(&b"\n".repeat(times)).unwrap();
        assert_eq!(output.by_ref().take(times).count(), times);
    };
    let mut batch = Batch::default();
    let (mut source, _) = Source::start(&settings, &mut batch).unwrap();
    let an_hour_later = now() + 3_600_000_000_000;
    source.begin_at(an_hour_later);
    fork(5);
    source.drain(an_hour_later, &mut batch);
    fork(3);
    source.stop(&mut batch, |_, _| {});
    drop(input);
    shell.wait().unwrap();
    assert_eq!(batch.usage.threads_started, 3);
}

/// Returns settings for 500 Hz, and their sampling period with the random offset that avoids
/// lockstep with periodic work. `stream` selects the seed.
fn scaled_period(stream: u64) -> (Settings, u64) {
    fastrand::seed(crate::testing::random(stream).u64(..));
    let settings = Settings::new(Target::Threads(vec![gettid().as_raw() as u32])).rate(500);
    let period = settings
        .counter(&EventSpec::cpu(), settings.period_scale)
        .period;
    (settings, period)
}

#[test]
fn periodic_work_is_sampled_in_all_phases() {
    const CYCLE: u64 = 2_000_000;
    // Counts how many of 600 samples fall into each fifth of the cycle.
    let fifths = |period: u64| {
        let mut counts = [0; 5];
        (0..600).for_each(|tick| counts[(tick * period % CYCLE * 5 / CYCLE) as usize] += 1);
        counts
    };
    assert_eq!(fifths(CYCLE), [600, 0, 0, 0, 0]);
    let periods: Vec<u64> = (0..1000).map(|stream| scaled_period(stream).1).collect();
    for &period in &periods {
        assert!(
            (29_999..=50_001).contains(&period.abs_diff(CYCLE)),
            "{period}"
        );
        // Samples drift through the cycle once per 40 to 67 samples. The last pass is partial.
        let counts = fifths(period);
        assert!(
            counts.iter().all(|it| (100..=140).contains(it)),
            "{period}: {counts:?}"
        );
    }
    assert!(periods.iter().any(|&it| it < CYCLE) && periods.iter().any(|&it| it > CYCLE));
}

#[test]
fn the_profile_reports_the_scaled_period() {
    let (settings, period) = scaled_period(0);
    let settings = settings.backend(Backend::Perf);
    let (_, info) = Source::start(&settings, &mut Batch::default()).unwrap();
    assert_eq!(info.events[0].period_ns, Some(period));
}
