//! Checks that a ring's consumer never gets a torn trace (sample), however far it falls behind. The
//! workload makes every word of a trace predictable.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sysprof_abi as abi;

use super::stacks::chain;
use crate::session::{self, FAULTS, Session, Settings, Trace};
use crate::sys::forged_regs::{self, Registers};
use crate::sys::memory::{self, PAGE, PAGE_WORDS, Region};
use crate::sys::process::{self, Child};
use crate::{Run, eventually, kernel, random_sleep};

const STACK_COPY_BYTES: u32 = 256;
const PAGES: u64 = 64;

/// The writer's memory. Fault `n` is on page `n % PAGES`, with `n` in `bx`, and a stack whose depth
/// and return addresses are derived from `n`.
struct Workload {
    stack: Region,
    pages: Region,
}

impl Workload {
    fn depth(n: u64) -> u64 {
        STACK_COPY_BYTES as u64 / 16 + n % 23
    }

    fn fault(&self, n: u64) {
        if n.is_multiple_of(PAGES) {
            memory::discard(self.pages.words());
        }
        let frames = &self.stack.words()[..2 * Self::depth(n) as usize];
        let registers = Registers {
            bx: n,
            ..chain(frames, 2, (n + 1) << 8, 0)
        };
        let page = (n % PAGES) as usize;
        forged_regs::run_with(registers, &self.pages.words()[page * PAGE_WORDS], 0);
    }

    /// Panics on a torn trace. Returns false for the writer's few unrelated page faults.
    fn verify(&self, trace: &Trace, stack_bytes: u32) -> bool {
        let (sample, n) = (&trace.sample, trace.sample.bx);
        let offset = sample.data_address.wrapping_sub(self.pages.address());
        let in_workload = [
            sample.sp == self.stack.address(),
            offset < PAGES * PAGE as u64,
        ];
        if in_workload == [false; 2] {
            return false;
        }
        let returns = || (0..Self::depth(n)).map(|frame| ((n + 1) << 8) + frame);
        let is_intact = in_workload == [true; 2]
            && offset == n % PAGES * PAGE as u64
            && sample.end == abi::END_OF_CHAIN
            && sample.stack_bytes == stack_bytes
            && trace.addresses[1..].iter().copied().eq(returns())
            && (trace.payload.iter().skip(1).step_by(2).copied())
                .eq(returns().take(stack_bytes as usize / 16));
        assert!(is_intact, "torn: {trace:x?}");
        true
    }
}

/// Drains until `pause` returns true. Stores the delivered, verified and lost totals in `counts`.
fn read(
    session: &mut Session,
    workload: &Workload,
    mut pause: impl FnMut() -> bool,
    counts: &[AtomicU64],
) {
    let stack_bytes = session.config.stack_bytes;
    let (mut delivered, mut verified, mut is_last) = (0, 0, false);
    while !is_last {
        is_last = pause();
        delivered +=
            session.drain(|trace| verified += u64::from(workload.verify(trace, stack_bytes)));
    }
    for (count, value) in counts.iter().zip([delivered, verified, session.lost()]) {
        count.store(value, Relaxed);
    }
}

/// Runs two sessions, one of them with stack copies. Each has a slow consumer, and a consumer that
/// gets `SIGSTOP` and `SIGCONT` at random instructions.
pub fn slow_and_stopped(run: &Run) -> String {
    const EVENTS: u64 = abi::MAX_EVENTS as u64;
    let faults = run.size(2000, 64_000) as u64;
    let workload = Workload {
        stack: Region::new(1),
        pages: Region::new(PAGES as usize),
    };
    let shared = Region::shared(1);
    let ([go, done], counts) = shared.words().split_first_chunk().unwrap();
    let mut writer = Child::fork(|| {
        eventually("the start", || go.load(Relaxed) != 0);
        for n in 0..faults {
            if n % 1000 == 0 {
                process::set_affinity([(n / 1000) as usize % kernel::n_cpus()]);
            }
            workload.fault(n);
        }
    });
    let settings = Settings::threads(&[writer.pid as u32], &[FAULTS; abi::MAX_EVENTS]);
    let mut sessions =
        [0, STACK_COPY_BYTES].map(|bytes| Session::started(&settings.clone().stack(bytes)));
    let consumer = |index: usize| {
        let (mut random, is_slow) = (run.random(index + 1), index.is_multiple_of(2));
        let pause = || {
            random_sleep(&mut random, if is_slow { 50_000 } else { 2000 });
            done.load(Relaxed) != 0
        };
        let session = &mut sessions[index / 2];
        Child::fork(|| read(session, &workload, pause, &counts[3 * index..]))
    };
    let consumers = [0, 1, 2, 3].map(consumer);

    let mut random = run.random(0);
    go.store(1, Relaxed);
    while writer.try_wait().is_none() {
        for signal in [libc::SIGSTOP, libc::SIGCONT] {
            process::signal(consumers[1].pid, signal);
            process::signal(consumers[3].pid, signal);
            random_sleep(&mut random, 200_000);
        }
    }
    writer.join();
    sessions.iter().for_each(Session::stop);
    done.store(1, Relaxed);
    consumers.into_iter().for_each(Child::join);

    let produced = sessions.map(|session| session::count(&session.file, "produced"));
    let (mut all_verified, mut all_lost) = (0, 0);
    for (index, counts) in counts.chunks(3).take(4).enumerate() {
        let [delivered, verified, lost] = [0, 1, 2].map(|n| counts[n].load(Relaxed));
        let produced = produced[index / 2];
        assert_eq!(delivered + lost, produced);
        assert!(verified > 0 && lost > 0, "the consumer never lost a trace");
        // No fault is missing, and none was mistaken for an unrelated one.
        let unrelated = produced.checked_sub(faults * EVENTS).expect("all faults");
        assert!(delivered - verified <= unrelated && unrelated < 200 * EVENTS);
        (all_verified, all_lost) = (all_verified + verified, all_lost + lost);
    }
    let produced: u64 = produced.iter().sum();
    format!(
        "{produced} produced; two consumers of each verified {all_verified} and lost {all_lost}"
    )
}
