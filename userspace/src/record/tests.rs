//! Tests that the sinks bound their memory, by feeding batches directly to a [`Store`].

use std::sync::Arc;
use std::time::Duration;

use super::SinkKind;
use super::host::clock::SECOND;
use super::store::Store;
use crate::code::cache::IdleLimit;
use crate::pipeline::event::{Batch, Cause, EventData};
use crate::pipeline::testing::{map_code, pipeline, sample};
use crate::profile::Detail;

fn store(sink_kind: SinkKind) -> Store {
    let mut pipeline = pipeline();
    let sink = sink_kind.into_sink(&pipeline.profile().info).unwrap();
    let limit = IdleLimit {
        files: 8,
        nanoseconds: SECOND,
    };
    Store::new(pipeline, sink, Arc::default(), limit)
}

#[test]
fn totals_merge_equal_stacks_across_cpus() {
    let stream = SinkKind::Stream(Box::new(std::io::sink()));
    for sink_kind in [SinkKind::Memory(Detail::Totals), stream] {
        let mut store = store(sink_kind);
        for second in 1..=20 {
            let mut batch = Batch::default();
            if second == 1 {
                map_code(&mut batch, 0, 1);
            }
            for cpu in 0..500 {
                let chain = [1 + u64::from(cpu % 2)];
                sample(&mut batch, second * SECOND, 1, Cause::Count(1), &chain).cpu = cpu;
            }
            store.process(&mut batch, second * SECOND);
        }
        let samples = store.snapshot().profile.samples;
        let counts: Vec<_> = samples.iter().map(|sample| sample.count).collect();
        assert_eq!(counts, [5000, 5000]);
    }
}

#[test]
fn a_sliding_window_clips_losses_and_off_cpu_time() {
    let mut store = store(SinkKind::Window(Duration::from_secs(2)));
    let mut batch = Batch::default();
    sample(&mut batch, SECOND, 1, Cause::Switch, &[]);
    for (second, lost) in [(1, 100), (5, 0), (9, 7), (10, 0)] {
        batch.losses.overrun = lost;
        store.process(&mut batch, second * SECOND);
        batch.clear();
    }
    let profile = store.snapshot().profile;
    assert_eq!(profile.info.losses.overrun, 7);
    assert_eq!(store.counts.lost, 107);
    let waits = profile.samples.iter().map(|it| (it.time, it.weight));
    assert_eq!(waits.collect::<Vec<_>>(), [(0, 2_000_000)]);
}

#[test]
fn a_sliding_window_releases_old_files_and_processes() {
    let mut store = store(SinkKind::Window(Duration::from_secs(1)));
    let mut batch = Batch::default();
    for second in 1..=100 {
        for pid in (0..200).map(|number| 200 * second as u32 + number) {
            map_code(&mut batch, second * SECOND, pid);
            sample(&mut batch, second * SECOND, pid, Cause::Count(1), &[1]);
            batch.push(second * SECOND, pid, pid, EventData::Exit);
        }
        store.process(&mut batch, second * SECOND);
        batch.clear();
    }
    let (profile, open_files) = store.file_counts();
    assert!(profile < 3000 && open_files <= 8, "{profile} {open_files}");
}
