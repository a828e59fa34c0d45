//! Runs scripted recordings through the collector's threads and each sink, and checks the reports.

use std::io::Seek;
use std::time::Duration;

use serde_json::{Value, json};

use super::settings::{EventSpec, Settings, Target};
use super::source::SourceInfo;
use super::testing::{MS, ScriptedSource};
use super::{Collector, SinkKind, drain};
use crate::analysis::{Filter, Selection};
use crate::pipeline::event::{Batch, Cause, EventData};
use crate::pipeline::testing::{counter_sample, map_code, sample, weights};
use crate::profile::{Detail, Losses, Profile, Usage, capture};
use crate::ui::report::{self, Format, Options};

/// Above the kernel's maximum pid, so that no real process is read from `/proc`.
const PID: u32 = 1 << 23;
/// Number of drains, [`STEP`] apart, with 100 samples each. Every four drains form a batch.
const N_DRAINS: u64 = 200;
const STEP: u64 = 50 * MS;
const END: u64 = N_DRAINS * STEP;

/// Event 0 is a 2 kHz clock, and event 1 is `cycles`.
fn settings() -> Settings {
    let mut settings = Settings::new(Target::Processes(vec![PID])).rate(2000);
    settings.events.push("cycles".parse().unwrap());
    settings
}

fn start(mut collector: Collector, settings: &Settings, script: ScriptedSource) -> Collector {
    let describe = |event: &EventSpec| event.describe(&settings.counter(event, 1.0));
    let info = SourceInfo {
        events: settings.events.iter().map(describe).collect(),
        ..SourceInfo::default()
    };
    let started = collector.start_with(info, |stop, sender| {
        drain::run(
            script,
            Batch::default(),
            stop,
            sender,
            drain::BATCH_INTERVAL,
        );
    });
    started.unwrap();
    collector
}

fn finish(collector: Collector, settings: &Settings, script: ScriptedSource) -> Profile {
    start(collector, settings, script).finish().unwrap().profile
}

fn record(sink_kind: SinkKind, delay: Duration, script: ScriptedSource) -> Profile {
    let collector = Collector::with_sink(settings(), sink_kind, delay);
    finish(collector, &settings(), script)
}

/// Records the script with each sink. Returns the profiles from the timeline, the totals, a sliding
/// window that covers everything, a stream's summary, and that stream's capture.
fn in_every_sink(script: fn() -> ScriptedSource) -> Vec<Profile> {
    let mut file = tempfile::tempfile().unwrap();
    let sink_kinds = [
        SinkKind::Memory(Detail::Timeline),
        SinkKind::Memory(Detail::Totals),
        SinkKind::Window(Duration::from_nanos(END)),
        SinkKind::Stream(Box::new(file.try_clone().unwrap())),
    ];
    let mut profiles =
        Vec::from(sink_kinds.map(|sink_kind| record(sink_kind, Duration::ZERO, script())));
    file.rewind().unwrap();
    profiles.push(capture::read(file, Detail::Timeline).unwrap());
    profiles
}

/// Calls `fill` with each drain's number and start timestamp. The last drain happens in `stop`.
fn drains(fill: fn(&mut Batch, u64, u64)) -> ScriptedSource {
    let mut script = ScriptedSource::ending_at(END);
    script.at(0, |batch| map_code(batch, 0, PID));
    for number in 0..N_DRAINS {
        let start = number * STEP;
        script.at(start + STEP, move |batch| fill(batch, number, start));
    }
    script
}

/// Builds a script in which the leaf addresses 10, 20 and 30 get 60, 30 and 10 samples per drain,
/// on 4 CPUs. In odd seconds, samples are added as by the kernel module backend's fast path. Each
/// drain loses 10 samples and uses 62.5 ms of CPU.
fn three_leaf_script() -> ScriptedSource {
    drains(|batch, number, start| {
        for tick in 0..100 {
            let time = start + tick * STEP / 100;
            let leaf = [10, 20, 10, 10, 30, 10, 20, 10, 20, 10][tick as usize % 10];
            let add = [sample, counter_sample][number as usize / 20 % 2];
            add(batch, time, PID, Cause::Count(1), &[leaf, 90]).cpu = tick as u16 % 4;
        }
        batch.losses.add(&losses(1));
        batch.usage.add(&usage(1));
    })
}

fn losses(drains: u64) -> Losses {
    Losses {
        overrun: 4 * drains,
        dropped: 3 * drains,
        nested: 2 * drains,
        backlog: drains,
        side_band: 5 * drains,
        wakes: 6 * drains,
        throttles: 7 * drains,
    }
}

fn usage(drains: u64) -> Usage {
    Usage {
        cpu_ns: 62_500_000 * drains,
        sampled_ns: 55 * MS * drains,
        kernel_ns: 11 * drains,
        detached_ns: 12 * drains,
        threads_started: 13 * drains,
        children_ns: 14 * drains,
    }
}

fn by_leaf<'a>(profiles: impl IntoIterator<Item = &'a Profile>) -> Vec<(u64, u64)> {
    let stacks = weights(profiles).into_iter();
    stacks.map(|(key, weight)| (key.3[0].1, weight)).collect()
}

#[track_caller]
fn assert_three_leaves(profile: &Profile, drains: u64) {
    let expected = [(10, 60 * drains), (20, 30 * drains), (30, 10 * drains)];
    assert_eq!(by_leaf([profile]), expected);
    assert_eq!(profile.sample_count(), 100 * drains);
    assert_eq!(profile.info.duration, drains * STEP / 1000);
}

fn json(profile: &Profile, event: &str) -> Value {
    let filter = Filter {
        event: Some(event.into()),
        ..Filter::default()
    };
    let options = Options {
        format: Format::Json,
        ..Options::default()
    };
    let mut text = Vec::new();
    let selection = Selection::new(profile, &filter).unwrap();
    report::write(&selection, &options, &mut text).unwrap();
    serde_json::from_slice(&text).unwrap()
}

#[test]
fn every_sink_has_the_exact_shares_losses_and_coverage() {
    for profile in in_every_sink(three_leaf_script) {
        assert_three_leaves(&profile, N_DRAINS);
        assert_eq!(profile.info.losses, losses(N_DRAINS));
        assert_eq!(profile.info.usage, usage(N_DRAINS));
        let report = json(&profile, "cpu");
        let values = ["samples", "weight", "period_ns", "lost", "coverage"].map(|it| &report[it]);
        assert_eq!(json!(values), json!([20_000, 20_000, 500_000, 2000, 0.88]));
        assert_eq!(report["losses"], json!(losses(N_DRAINS)));
    }
}

#[test]
fn every_sample_arrives_once_with_timestamp_and_cpu() {
    let profiles = in_every_sink(three_leaf_script);
    let expected: Vec<_> = (0..20_000).map(|it| (it * 500, it as u16 % 4)).collect();
    for timeline_index in [0, 2, 4] {
        let samples = profiles[timeline_index].samples.iter();
        let mut found: Vec<_> = samples.map(|it| (it.time, it.cpu)).collect();
        found.sort();
        assert!(found == expected, "sink {timeline_index}");
    }
}

#[test]
fn running_counts_match_the_profile() {
    let mut collector = start(Collector::new(settings()), &settings(), three_leaf_script());
    collector.stop();
    assert_eq!((collector.sample_count(), collector.lost()), (20_000, 2000));
    assert_eq!(collector.progress().duration, Duration::from_nanos(END));
    assert_three_leaves(&collector.snapshot().unwrap(), N_DRAINS);
}

#[test]
fn weight_is_the_period_for_counters_and_one_for_clocks() {
    let script = || {
        drains(|batch, number, start| {
            let settings = settings();
            // Leaf 20 has half as many `cycles` samples as leaf 10, but most of the weight.
            let samples = [
                (1, 10, 1),
                (1, 10, number + 1),
                (1, 20, 1 << 32),
                (0, 30, 999),
            ];
            for (event, leaf, period) in samples {
                let spec = &settings.events[event];
                let cause = spec.cause(&settings.counter(spec, 1.0), period, 0);
                sample(batch, start, PID, cause, &[leaf]).event = event as u8;
            }
        })
    };
    let (light, heavy) = (200 + 200 * 201 / 2, 200 << 32);
    for profile in in_every_sink(script) {
        assert_eq!(by_leaf([&profile]), [(30, 200), (10, light), (20, heavy)]);
        let report = json(&profile, "cycles");
        let values = ["samples", "weight", "unit"].map(|key| &report[key]);
        assert_eq!(json!(values), json!([600, light + heavy, "events"]));
    }
}

#[test]
fn wall_time_is_cpu_time_plus_waits() {
    let mut settings = settings().rate(1000);
    settings.events[1] = "off-cpu".parse().unwrap();
    // Each 50 ms step has 30 ms on the CPU and 20 ms asleep.
    let script = drains(|batch, _, start| {
        for tick in 0..30 {
            sample(batch, start + tick * MS, PID, Cause::Count(1), &[10]);
        }
        sample(batch, start + 30 * MS, PID, Cause::Switch, &[20]);
        batch.push(start + STEP, PID, PID, EventData::SwitchIn);
    });
    let profile = finish(Collector::new(settings.clone()), &settings, script);
    let weights = ["cpu", "off-cpu", "wall"].map(|event| json(&profile, event)["weight"].take());
    assert_eq!(json!(weights), json!([6000, 4_000_000, END / 1000]));
}

#[test]
fn a_delay_discards_earlier_samples_and_losses() {
    let sink_kind = SinkKind::Memory(Detail::Timeline);
    let profile = record(
        sink_kind,
        Duration::from_nanos(40 * STEP),
        three_leaf_script(),
    );
    assert_three_leaves(&profile, N_DRAINS - 40);
    assert_eq!(profile.info.losses, losses(N_DRAINS - 40));
}

#[test]
fn a_window_has_the_samples_of_its_length() {
    let sink_kind = SinkKind::Window(Duration::from_nanos(30 * STEP));
    assert_three_leaves(&record(sink_kind, Duration::ZERO, three_leaf_script()), 30);
}

/// The number of cuts (per-interval profiles) depends on how quickly the consumer takes them.
#[test]
fn cuts_add_up_to_the_recording() {
    let (collector, cuts) = Collector::continuous(settings(), Duration::from_secs(1));
    let consumer = std::thread::spawn(|| cuts.map(|cut| cut.profile).collect::<Vec<_>>());
    finish(collector, &settings(), three_leaf_script());
    let cuts = consumer.join().unwrap();
    assert_eq!(cuts[0].info.duration, 1_000_000);
    let mut total_drains = 0;
    for cut in cuts.iter().filter(|cut| cut.info.duration > 0) {
        let drains = cut.info.duration * 1000 / STEP;
        assert_three_leaves(cut, drains);
        assert_eq!(cut.info.losses, losses(drains));
        assert_eq!(cut.info.usage, usage(drains));
        total_drains += drains;
    }
    assert_eq!(total_drains, N_DRAINS);
    assert_eq!(by_leaf(&cuts), [(10, 12_000), (20, 6000), (30, 2000)]);
}
