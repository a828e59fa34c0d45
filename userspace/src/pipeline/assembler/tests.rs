//! Tests how the assembler, which builds a profile from samples, adds those of VM guests and of
//! waits (off-CPU intervals).

use crate::pipeline::Pipeline;
use crate::pipeline::event::{Batch, Cause, EventData, GUEST_FRAME};
use crate::pipeline::testing::{map_code, pipeline, sample, weights};
use crate::profile::{File, FileKind, GUEST, Info, KERNEL, Name, Sample, UNREAD};

const MICROSECOND: u64 = 1000;
const PERIOD: u64 = 1000;

#[test]
fn guest_code_is_a_single_leaf_frame_on_the_vcpu_stack() {
    let mut pipeline = pipeline();
    let mut batch = Batch::default();
    map_code(&mut batch, 0, 1);
    let raw = sample(&mut batch, 1, 1, Cause::Count(1), &[GUEST_FRAME, 0x10]);
    raw.in_kernel = true;
    raw.n_kernel_frames = 1;
    raw.n_user_fp_frames = 1;
    pipeline.feed(&mut batch);
    let (_, _, _, frames) = weights([&*pipeline.profile()]).into_keys().next().unwrap();
    assert_eq!(frames[0].0.as_os_str(), GUEST);
    assert_eq!(frames[1].1, 0x10);
}

/// Builds one thread's events. Times are in microseconds.
struct Thread {
    batch: Batch,
    now: u64,
}

impl Thread {
    fn new() -> Self {
        let mut batch = Batch::default();
        map_code(&mut batch, 0, 1);
        Self { batch, now: 1 }
    }

    fn run(&mut self, time: u64, samples: u64) {
        self.now += time;
        for _ in 0..samples {
            let time = self.now * MICROSECOND;
            sample(&mut self.batch, time, 1, Cause::Count(1), &[0x10]);
        }
    }

    fn wait(&mut self, length: u64) {
        let time = self.now * MICROSECOND;
        sample(&mut self.batch, time, 1, Cause::Switch, &[0x20]);
        let out = EventData::SwitchOut {
            preempted: false,
            cpu: 0,
        };
        self.batch.push(time, 1, 1, out);
        self.now += length;
        (self.batch).push(self.now * MICROSECOND, 1, 1, EventData::SwitchIn);
    }

    /// Returns the thread's CPU time and the durations of its waits.
    fn profile(&mut self) -> (u64, Vec<u64>) {
        let mut info: Info = pipeline().profile().info.clone();
        info.events[0].period_ns = Some(PERIOD * MICROSECOND);
        let mut pipeline = Pipeline::new(info, 0, File::new(FileKind::KERNEL, KERNEL));
        pipeline.feed(&mut self.batch);
        let samples = &pipeline.profile().samples;
        let of = |event| samples.iter().filter(move |it| it.event == event);
        let waits = of(1).map(|wait| wait.weight).collect();
        (PERIOD * of(0).count() as u64, waits)
    }
}

#[test]
fn context_switch_time_is_not_counted_twice() {
    let mut thread = Thread::new();
    // One sample per 40 iterations is 25 µs each: 20 running, plus 5 also counted as off-CPU.
    for turn in 1..=4000 {
        thread.run(20, u64::from(turn % 40 == 0));
        thread.wait(30);
    }
    let (cpu, waits) = thread.profile();
    let wall = cpu + waits.iter().sum::<u64>();
    assert!(
        (thread.now - 3 * PERIOD..=thread.now).contains(&wall),
        "{wall}"
    );
}

#[test]
fn excess_cpu_samples_barely_shorten_a_long_wait() {
    let mut thread = Thread::new();
    thread.wait(5000);
    thread.run(100_000, 130);
    thread.wait(80_000);
    assert_eq!(thread.profile().1, [5000, 80_000 - PERIOD / 4]);
}

#[test]
fn a_wait_gets_its_stack_and_its_threads_name_while_it_lasts() {
    let (mut pipeline, mut batch) = (pipeline(), Batch::default());
    map_code(&mut batch, 0, 1);
    for start in [1000, 11_000] {
        sample(&mut batch, start, 1, Cause::Switch, &[]);
        batch.push(start + 5000, 1, 1, EventData::SwitchIn);
    }
    sample(&mut batch, 12_000, 1, Cause::Asleep, &[0x20]);
    batch.push(13_000, 1, 1, EventData::Comm(Name::new("pool-1")));
    pipeline.feed(&mut batch);
    let profile = &*pipeline.profile();
    let describe = |it: &Sample| {
        let root = &profile.locations[profile.walk(it.stack).last().unwrap()];
        let is_unread = &*profile.files[root.file].name() == UNREAD;
        (it.weight, is_unread, &*profile.threads[it.thread].name)
    };
    let waits: Vec<_> = profile.samples.iter().map(describe).collect();
    assert_eq!(waits, [(5, true, "pid 1"), (5, false, "pool-1")]);
}

#[test]
fn a_later_cut_records_the_exit_of_a_sampled_process_only() {
    let (mut pipeline, mut batch) = (pipeline(), Batch::default());
    map_code(&mut batch, 0, 1);
    map_code(&mut batch, 0, 2);
    sample(&mut batch, 1000, 1, Cause::Count(1), &[0x20]);
    pipeline.feed(&mut batch);
    pipeline.cut(2000);
    batch.clear();
    for pid in [1, 2] {
        batch.push(5000, pid, pid, EventData::Exit);
    }
    pipeline.feed(&mut batch);
    let ends = pipeline
        .profile()
        .processes
        .iter()
        .map(|it| (it.pid, it.end));
    assert_eq!(ends.collect::<Vec<_>>(), [(1, Some(3))]);
}
