//! Tests the pushing of cuts (the profile of each interval) against a mock server, with synthetic
//! profiles and a manual clock.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::cut_dir::{Clocks, CutDir};
use super::metrics::Counts;
use super::push::{Pusher, Sleep};
use super::schedule::MAX_FAILURES;
use super::state::Shared;
use super::testing::{BURST_BYTES, MAX_SAMPLES, MockServer, Reply, Totals};
use super::{Limits, Log, Protocol, Server};
use crate::profile::{
    Builder, EMPTY_STACK, EventKind, File, FileKind, Function, Info, LocationId, Name, Process,
    Profile, Sample, Thread, Unit, capture,
};

const PROTOCOLS: [Protocol; 2] = [Protocol::Pyroscope, Protocol::Otlp];
const MINUTE: Duration = Duration::from_secs(60);
/// The first cut's start time, in Unix seconds.
const START: u64 = 1_800_000_000;
const PERIOD_NS: u64 = 1_000_000_000 / 19;
/// Samples per cut from one busy CPU: 19 Hz for a minute.
const BUSY: usize = 19 * 60;
/// The services in a cut, each with its number of CPU samples.
type Load<'a> = &'a [(&'a str, usize)];

/// Builds a cut with 30-frame stacks that rarely repeat.
fn profile(started: u64, load: Load) -> Profile {
    profile_of_shape(started, load, 30, 2000)
}

/// Builds a cut in which each service has 32 threads, random stacks and one off-CPU sample.
fn profile_of_shape(started: u64, load: Load, depth: usize, functions: usize) -> Profile {
    let mut builder = Builder::new(Info {
        events: vec![
            EventKind::count("cpu", Unit::Samples, Some(PERIOD_NS)),
            EventKind::interval("off-cpu"),
        ],
        started,
        duration: MINUTE.as_micros() as u64,
        ..Info::default()
    });
    let file = builder.file(File::new(FileKind::ELF, "/bin/app"));
    let location = |index| {
        let name = Name::new(format!("app::handler_{index}"));
        let has_symbol = true;
        builder.symbolic_location(
            Function {
                name,
                file,
                has_symbol,
            },
            false,
        )
    };
    let locations: Vec<_> = (0..functions).map(location).collect();
    let mut random = fastrand::Rng::with_seed(started);
    for (pid, &(service, samples)) in (1..).zip(load) {
        let process_id = Some(builder.process(Process {
            pid,
            cgroup: Name::new(format!("/system.slice/{service}.service")),
            ..Process::default()
        }));
        for index in 0..=samples {
            let thread = builder.thread(Thread {
                pid,
                tid: pid * 100 + index as u32 % 32,
                process: Name::new(service),
                name: Name::new("worker"),
                process_id,
            });
            let stack = (0..depth).fold(EMPTY_STACK, |stack, _| {
                builder.stack(stack, locations[random.usize(..functions)])
            });
            builder.profile.samples.push(Sample {
                event: u8::from(index == samples),
                ..Sample::new(thread, stack)
            });
        }
    }
    builder.profile
}

/// An agent's directory and pusher, connected to a mock server.
struct Rig {
    directory: tempfile::TempDir,
    agent: Option<(Shared, Pusher)>,
    server: Server,
    mock: Arc<Mutex<MockServer>>,
    cut_end: Duration,
    written: Totals,
}

impl Rig {
    fn new(protocol: Protocol) -> Self {
        let (mock, url) = MockServer::start();
        let mut rig = Self {
            directory: tempfile::tempdir().unwrap(),
            agent: None,
            server: Server::new(protocol, &url, None, 10 * MINUTE).unwrap(),
            mock,
            cut_end: Duration::ZERO,
            written: Totals::new(),
        };
        rig.restart();
        rig
    }

    /// Simulates a restart after SIGKILL.
    fn restart(&mut self) {
        self.agent = None;
        let limits = Limits {
            bytes: u64::MAX,
            age: Duration::MAX,
        };
        let (path, log) = (self.directory.path(), Log { is_quiet: true });
        let dir = CutDir::open(path, limits, true, log, Clocks::ZERO).unwrap();
        let shared = Shared::new(dir, path.join("metrics"), log);
        self.agent = Some((shared, Pusher::default()));
    }

    fn mock(&self) -> MutexGuard<'_, MockServer> {
        self.mock.lock().unwrap()
    }

    fn set_fault(&self, fault: impl FnMut(&str) -> Option<Reply> + Send + 'static) {
        self.mock().fault = Some(Box::new(fault));
    }

    fn shared(&self) -> &Shared {
        &self.agent.as_ref().unwrap().0
    }

    fn counts(&self) -> Counts {
        self.shared().lock().counts
    }

    fn queued(&self) -> usize {
        self.shared().lock().dir.queue().count()
    }

    /// Counts the cuts in `refused/`, which holds those that are corrupt or partly abandoned.
    fn refused(&self) -> usize {
        let refused = self.directory.path().join("refused").read_dir();
        refused.map_or(0, Iterator::count)
    }

    fn write(&mut self, profile: &Profile) {
        for sample in &profile.samples {
            let function = |id: LocationId| profile.locations[id].frames[0].function;
            let name = |id| &*profile.functions[function(id)].name;
            let stack: Vec<_> = profile.walk(sample.stack).map(name).collect();
            let process = profile.threads[sample.thread].process.to_string();
            let (kind, weight) = [("cpu", PERIOD_NS), ("off_cpu", 1000)][usize::from(sample.event)];
            let key = (process.clone(), kind.into(), process, stack.join(";"));
            *self.written.entry(key).or_default() += weight;
        }
        let mut bytes = Vec::new();
        capture::Writer::save(&mut bytes, profile).unwrap();
        let dir = &mut self.shared().lock().dir;
        dir.add(profile.info.started, &bytes, Clocks::ZERO).unwrap();
    }

    fn add(&mut self, load: Load) {
        self.cut_end += MINUTE;
        self.write(&profile(START + self.cut_end.as_secs(), load));
    }

    fn step(&mut self) {
        let (shared, pusher) = self.agent.as_mut().unwrap();
        let (Sleep::Pace(time) | Sleep::BackOff { delay: time, .. }) =
            pusher.step(shared, &self.server);
        self.mock().now += time;
    }

    fn run_until(&mut self, time: Duration) {
        while self.queued() > 0 && self.mock().now < time {
            self.step();
        }
        let mut mock = self.mock();
        mock.now = mock.now.max(time);
    }

    /// Simulates `minutes` minutes. Each writes a cut with `load`, and then pushes the queue.
    fn run(&mut self, minutes: u32, load: Load) {
        for _ in 0..minutes {
            self.add(load);
            self.run_until(self.cut_end);
        }
    }

    /// Asserts that the server stored every sample exactly once, except those of the service `bad`.
    #[track_caller]
    fn assert_delivered(&self) {
        let mock = self.mock();
        let expected = self.written.iter().filter(|(key, _)| key.0 != "bad");
        let sum = |totals: &Totals| totals.values().sum::<u64>();
        assert!(
            expected.eq(&mock.totals),
            "{} ns of {}",
            sum(&mock.totals),
            sum(&self.written)
        );
        assert_eq!(mock.n_duplicates, 0);
    }
}

const GOOD: Load = &[("good", 3)];
const BAD: Load = &[("bad", 3)];
/// Minutes until an always-failing request is abandoned. The first minute may pass in back-off.
const GIVE_UP_MINUTES: u32 = MAX_FAILURES + 2;

/// Returns replies with these HTTP statuses, then the failures that have no error status.
fn failures(statuses: &[u16]) -> impl Iterator<Item = Reply> {
    let errors = statuses.iter().copied().map(Reply::Status);
    errors.chain([Reply::LoginPage, Reply::HangUp])
}

fn only_bad(reply: Reply) -> impl FnMut(&str) -> Option<Reply> {
    move |service| (service == "bad").then_some(reply)
}

#[test]
fn the_cuts_of_busy_hosts_fit_the_default_limits() {
    for protocol in PROTOCOLS {
        for cpus in [16, 64] {
            let mut rig = Rig::new(protocol);
            rig.run(1, &[("shop", cpus * BUSY), ("cron", 5)]);
            rig.assert_delivered();
            let counts = rig.counts();
            assert_eq!((counts.pushed_cuts, counts.push_failures), (1, 0));
            let mock = rig.mock();
            // The server would reject this many samples in one request, and would answer 429 to
            // this many bytes if the requests were not paced.
            assert!(mock.stored_samples > MAX_SAMPLES + 100);
            assert!(cpus == 16 || mock.stored_bytes as f64 > 2.0 * BURST_BYTES);
            // Two services times two events, regardless of the number of threads.
            assert_eq!(mock.series.len(), 4);
            println!(
                "{protocol:?}, {cpus} CPUs: {} requests, {} bytes, {} as pprof",
                counts.pushed_requests, counts.pushed_bytes, mock.stored_bytes
            );
        }
    }
}

#[test]
fn a_small_profile_with_too_many_samples_is_split() {
    let mut rig = Rig::new(Protocol::Pyroscope);
    rig.write(&profile_of_shape(START, &[("shop", 16 * BUSY)], 3, 100));
    rig.run_until(MINUTE);
    rig.assert_delivered();
    assert!(rig.mock().stored_samples > MAX_SAMPLES + 100);
}

#[test]
fn a_cut_that_fails_in_the_middle_resumes_there_even_after_a_restart() {
    for protocol in PROTOCOLS {
        let mut rig = Rig::new(protocol);
        let mut count = 0;
        rig.set_fault(move |_| {
            count += 1;
            (count % 4 >= 2).then_some(Reply::Status(503))
        });
        rig.add(&[("shop", 16 * BUSY), ("cron", 5), ("db", BUSY)]);
        let mut restarts = 0;
        while rig.queued() > 0 {
            rig.step();
            if rig.counts().pushed_requests == 2 {
                rig.restart();
                restarts += 1;
            }
        }
        rig.assert_delivered();
        assert!(restarts >= 3 && rig.refused() == 0);
    }
}

#[test]
fn an_exhausted_rate_limit_loses_nothing() {
    let mut rig = Rig::new(Protocol::Pyroscope);
    rig.mock().refilled_at = 2 * MINUTE;
    rig.run(4, &[("shop", BUSY), ("cron", 5)]);
    rig.assert_delivered();
    assert!(rig.mock().rate_limited > 0 && rig.refused() == 0);
}

#[test]
fn a_cut_that_always_fails_blocks_no_other_and_moves_to_refused() {
    for reply in failures(&[500, 503, 429, 403]) {
        let mut rig = Rig::new(Protocol::Otlp);
        rig.set_fault(only_bad(reply));
        rig.run(1, BAD);
        rig.run(2, GOOD);
        rig.assert_delivered();
        assert_eq!((rig.queued(), rig.refused()), (1, 0));
        rig.run(GIVE_UP_MINUTES, GOOD);
        rig.assert_delivered();
        assert_eq!((rig.queued(), rig.refused()), (0, 1));
        assert_eq!(rig.counts().pushed_cuts, u64::from(2 + GIVE_UP_MINUTES));
    }
}

#[test]
fn a_413_before_the_body_is_read_moves_the_cut_to_refused() {
    let mut rig = Rig::new(Protocol::Pyroscope);
    rig.mock().max_body = Some(50_000);
    rig.run(1, &[("bad", 4 * BUSY)]);
    rig.run(GIVE_UP_MINUTES, GOOD);
    // The service's off-CPU sample is a separate, small request.
    (rig.mock().totals).retain(|key, _| (&*key.0, &*key.1) != ("bad", "off_cpu"));
    rig.assert_delivered();
    assert_eq!((rig.queued(), rig.refused()), (0, 1));
}

#[test]
fn consecutive_bad_cuts_are_skipped_and_a_restart_sends_nothing_twice() {
    let mut rig = Rig::new(Protocol::Pyroscope);
    rig.set_fault(only_bad(Reply::Status(500)));
    rig.run(12, BAD);
    assert_eq!(rig.refused(), 0);
    rig.run(3, GOOD);
    rig.assert_delivered();
    rig.restart();
    rig.run(12 + GIVE_UP_MINUTES, GOOD);
    rig.assert_delivered();
    assert_eq!((rig.queued(), rig.refused()), (0, 12));
}

#[test]
fn a_series_that_always_fails_blocks_no_other() {
    for status in [500, 400] {
        let mut rig = Rig::new(Protocol::Pyroscope);
        rig.set_fault(only_bad(Reply::Status(status)));
        rig.run(10, &[("bad", 3), ("good", 3)]);
        rig.run(GIVE_UP_MINUTES, GOOD);
        rig.assert_delivered();
        let counts = rig.counts();
        assert_eq!((rig.queued(), rig.refused()), (0, 10));
        assert_eq!((counts.refused_cuts, counts.refused_requests), (10, 20));
        assert_eq!(counts.pushed_cuts, u64::from(GIVE_UP_MINUTES));
    }
}

#[test]
fn a_long_outage_drops_nothing() {
    for reply in failures(&[500, 401]) {
        let mut rig = Rig::new(Protocol::Otlp);
        rig.run(1, GOOD);
        rig.set_fault(move |_| Some(reply));
        rig.run(20, GOOD);
        rig.restart();
        rig.run(20, GOOD);
        assert_eq!((rig.queued(), rig.counts().pushed_cuts), (40, 0));
        // After the first few, back-off limits attempts to one per minute.
        assert!(rig.counts().push_failures < 30);
        rig.set_fault(|_| None);
        rig.run(2, GOOD);
        rig.assert_delivered();
        assert_eq!((rig.queued(), rig.refused()), (0, 0));
    }
}

/// Varies which attempt first succeeds, and how often the outage recurs.
#[test]
fn intermittent_outages_drop_nothing() {
    for down in 1..=7 {
        for up in [1, 2, 3, 1000] {
            let mut rig = Rig::new(Protocol::Otlp);
            let mut attempts = 0..;
            rig.set_fault(move |_| {
                (attempts.next().unwrap() % (down + up) < down).then_some(Reply::Status(500))
            });
            for _ in 0..10 {
                rig.add(GOOD);
                (0..6).for_each(|_| rig.step());
            }
            rig.run_until(10_000 * MINUTE);
            assert_eq!((rig.queued(), rig.refused()), (0, 0), "{down} {up}");
            rig.assert_delivered();
        }
    }
}

#[test]
fn shutdown_waits_for_a_request_in_flight() {
    let mut rig = Rig::new(Protocol::Otlp);
    rig.add(GOOD);
    // The first step encodes the cut, and sends nothing.
    rig.step();
    let (shared, pusher) = rig.agent.as_mut().unwrap();
    let shared = &*shared;
    std::thread::scope(|scope| {
        shared.with_next_queued(|| {
            // Makes `shut_down` skip waiting for the queue to empty.
            shared.lock().is_backing_off = true;
            scope.spawn(|| shared.shut_down(10 * MINUTE));
            while !shared.lock().is_stopping {
                std::thread::yield_now();
            }
            pusher.step(shared, &rig.server)
        });
    });
    assert_eq!(rig.counts().pushed_requests, 1);
    rig.restart();
    rig.run_until(MINUTE);
    rig.assert_delivered();
}

#[test]
fn a_corrupt_cut_moves_to_refused() {
    let mut rig = Rig::new(Protocol::Otlp);
    let added = rig.shared().lock().dir.add(0, b"no capture", Clocks::ZERO);
    added.unwrap();
    rig.run(1, GOOD);
    rig.assert_delivered();
    assert_eq!((rig.queued(), rig.refused()), (0, 1));
}

#[test]
fn requests_do_not_leak_command_lines() {
    for protocol in PROTOCOLS {
        let bodies = ["app", "app --password=hunter2"].map(|line| {
            let mut profile = profile(START, GOOD);
            profile.info.target = Name::new(line);
            profile.info.note(line);
            profile.processes[0].command_line = Name::new(line);
            let mut rig = Rig::new(protocol);
            rig.write(&profile);
            rig.run_until(MINUTE);
            rig.assert_delivered();
            rig.mock().bodies.clone()
        });
        assert!(bodies[0] == bodies[1]);
    }
}
