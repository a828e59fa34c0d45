//! Tests how the assembler, which builds a profile from samples, adds those of VM guests and of
//! waits (off-CPU intervals).

use crate::pipeline::Pipeline;
use crate::pipeline::event::{Batch, Cause, EventData, GUEST_FRAME};
use crate::pipeline::testing::{map_code, pipeline, sample, weights};
use crate::profile::{File, FileKind, GUEST, Info, KERNEL};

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
