//! Tests the proof of a read on scripted context switches. Times are in microseconds.

use ReadFailure::*;

use super::proof::{Hold, Sampled, Verdict, judge};
use super::switch_log::{Direction, Switch, Switches};
use super::*;
use crate::record::source::interpreters::Frames;
use crate::sys::sched::Preemption;

const US: u64 = 1000;
const TID: u32 = 7;

/// A thread is sampled at 1000 and preempted at 1015. It is read from 1020 to 1040.
struct Scene {
    sample: Sampled,
    hold: Result<Hold, ReadFailure>,
    switches: Vec<(u32, u64, Direction)>,
    lost_until: u64,
    read: Read,
    is_real_time: bool,
}

impl Scene {
    fn preemption(&mut self, preemption: Preemption) {
        self.hold = Ok(Hold {
            preemption,
            since: 0,
        });
    }

    /// Lets the thread run for another millisecond before its switch-out.
    fn delay(&mut self) {
        self.switches.iter_mut().for_each(|it| it.1 += 1000);
        self.read.interval = 2020 * US..2040 * US;
    }
}

/// Returns whether the changed scene's sample is kept, or why its read is refused.
fn verdict(change: impl FnOnce(&mut Scene)) -> Result<bool, ReadFailure> {
    let mut scene = Scene {
        sample: Sampled {
            tid: TID,
            time: 1000 * US,
            is_wait: false,
            in_kernel: false,
            is_periodic: true,
            is_covered: true,
        },
        hold: Ok(Hold {
            preemption: Preemption::Likely,
            since: 0,
        }),
        switches: vec![
            (TID, 1015, Direction::Preempted),
            (TID, 1045, Direction::In),
        ],
        lost_until: 0,
        read: Read {
            tid: TID,
            interval: 1020 * US..1040 * US,
            frames: Frames {
                words: Vec::new(),
                end: RuntimeEnd::Outermost,
            },
            same_stack_from: 1000 * US,
            listening_from: 0,
            woken_at: 1000 * US,
        },
        is_real_time: false,
    };
    change(&mut scene);
    let switch = |&(tid, time, direction): &(u32, u64, _)| Switch {
        tid,
        time: time * US,
        direction,
    };
    let mut records: Vec<_> = scene.switches.iter().map(switch).collect();
    records.sort();
    let switches = Switches {
        records,
        lost_until: scene.lost_until * US,
    };
    match judge(scene.sample, scene.hold, (&[scene.read], &switches), |_| {
        Some(scene.is_real_time)
    }) {
        Verdict::Exact(_) => Ok(true),
        Verdict::OwnPreemption => Ok(false),
        Verdict::Refused(cause) => Err(cause),
    }
}

#[test]
fn a_read_is_exact_only_if_the_thread_did_not_run() {
    assert_eq!(verdict(|_| {}), Ok(true));
    assert_eq!(verdict(|it| it.switches.truncate(1)), Ok(true));
    assert_eq!(verdict(|it| it.switches.extend_from_within(..)), Ok(true));
    assert_eq!(
        verdict(|it| it.switches.push((TID + 1, 1030, Direction::In))),
        Ok(true)
    );
    // It came in on another CPU, before or during the read.
    for time in [1018, 1030, 1040] {
        assert_eq!(verdict(|it| it.switches[1].1 = time), Err(Crowded));
    }
    assert_eq!(verdict(|it| it.switches[0].1 = 1025), Err(Crowded));
    assert_eq!(verdict(|it| it.switches.clear()), Err(Crowded));
    assert_eq!(verdict(|it| it.read.tid += 1), Err(Crowded));
    assert_eq!(verdict(|it| it.read.same_stack_from += 1), Err(Crowded));
    assert_eq!(verdict(|it| it.read.woken_at = 0), Err(Crowded));
    assert_eq!(
        verdict(|it| it.switches[0].2 = Direction::Blocked),
        Err(Crowded)
    );
    assert_eq!(verdict(|it| it.sample.is_covered = false), Err(Starting));
    assert_eq!(verdict(|it| it.lost_until = 1030), Err(Resources));
}

#[test]
fn a_late_switch_out_needs_a_real_time_holder_that_was_waiting() {
    let late = |preemption, change: fn(&mut Scene)| {
        verdict(|it| {
            it.delay();
            it.preemption(preemption);
            change(it);
        })
    };
    let in_kernel =
        |it: &mut Scene| (it.sample.in_kernel, it.read.same_stack_from) = (true, u64::MAX);
    assert_eq!(late(Preemption::Likely, |_| {}), Err(Crowded));
    assert_eq!(late(Preemption::Likely, in_kernel), Err(InKernel));
    assert_eq!(late(Preemption::Default, |_| {}), Err(OldScheduler));
    assert_eq!(late(Preemption::Certain, |_| {}), Ok(true));
    assert_eq!(late(Preemption::Certain, in_kernel), Ok(true));
    assert_eq!(
        late(Preemption::Certain, |it| it.is_real_time = true),
        Err(RealTime)
    );
    assert_eq!(
        late(Preemption::Certain, |it| it.read.listening_from = 1001 * US),
        Err(Crowded)
    );
    assert_eq!(
        late(Preemption::Certain, |it| it.read.same_stack_from = u64::MAX),
        Err(Crowded)
    );
    assert_eq!(
        late(Preemption::Certain, |it| it.hold.as_mut().unwrap().since =
            1001 * US),
        Err(Starting)
    );
    assert_eq!(
        late(Preemption::Certain, |it| it.hold = Err(Cpuset)),
        Err(Cpuset)
    );
}

#[test]
fn a_wait_is_read_at_any_time_before_it_ends() {
    let wait = |direction, end| {
        verdict(|it| {
            (it.sample.is_wait, it.read.same_stack_from) = (true, u64::MAX);
            it.switches = vec![(TID, 1015, direction), (TID, end, Direction::In)];
        })
    };
    assert_eq!(wait(Direction::Blocked, 1045), Ok(true));
    assert_eq!(wait(Direction::Blocked, 1030), Err(ShortWait));
    assert_eq!(wait(Direction::Preempted, 4000), Ok(true));
    // The holder was the only reason for this wait.
    assert_eq!(wait(Direction::Preempted, 1045), Ok(false));
}
