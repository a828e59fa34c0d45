//! Checks that every CPU is sampled exactly once, across repeated CPU hotplug.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;

use sysprof_abi::{self as abi, Area};

use crate::session::{self, AREA_BYTES, DEVICE, FAULTS, Session, Settings, clock};
use crate::sys::forged_regs::{self, Registers};
use crate::sys::memory::Region;
use crate::sys::process::{self, Child};
use crate::{Run, eventually, kernel, random_sleep};

struct Sessions {
    faults: Session,
    timer: Session,
    /// The ring of a classic (sysprof 1.x) session, which all CPUs share.
    classic_ring: Region,
    checks: u64,
}

impl Sessions {
    fn new() -> Self {
        Self {
            faults: Session::started(&Settings::system(&[FAULTS])),
            timer: Session::started(&Settings::system(&[clock(50)])),
            classic_ring: Region::read_only(&File::open(DEVICE).unwrap(), 0, AREA_BYTES).unwrap(),
            checks: 0,
        }
    }

    fn assert_sampled_once(&mut self, cpu: usize) {
        process::set_affinity([cpu]);
        // The kernel module starts sampling a CPU shortly after it comes online.
        let mut fault = || self.faults.fault_with(Registers::default());
        eventually("a page fault's trace", || !fault().is_empty());
        for _ in 0..5 {
            let cpus: Vec<usize> = fault().iter().map(|trace| trace.cpu).collect();
            assert_eq!(cpus, [cpu], "the rings that got one page fault");
        }

        // Classic samples have no CPU number, so mark the stack to identify this CPU's.
        self.checks += 1;
        let (stack, mark) = (Region::populated(1), 0xc0de_0000 + self.checks);
        stack.words()[1].store(mark, Relaxed);
        let (sp, bp) = (stack.address(), stack.address());
        let ring = Area::new(self.classic_ring.words()).unwrap();
        let before = self.timer.produced_on(cpu);
        eventually("both timers", || {
            forged_regs::run_with(Registers { sp, bp, bx: 0 }, &stack.words()[9], 3_000_000);
            // `room` is the trace's whole address array.
            let is_marked = |slot| ring.trace(slot).room()[1].load(Relaxed) == mark;
            (0..abi::N_TRACES as u64).any(is_marked) && self.timer.produced_on(cpu) > before
        });
        process::set_affinity([0]);
    }
}

/// Checks each CPU's sampling. `scripts/stress` also runs this in a VM with 64 CPUs.
pub fn cpus(_: &Run) -> String {
    let last = kernel::n_cpus() - 1;
    kernel::set_online(last, false);
    let mut sessions = Sessions::new();
    kernel::set_online(last, true);
    for cpu in 0..=last {
        sessions.assert_sampled_once(cpu);
    }
    format!("{} CPUs, the last onlined late", last + 1)
}

pub fn hotplug(run: &Run) -> String {
    let (rounds, mut random) = (run.size(4, 20), run.random(0));
    // Other sessions start and end concurrently.
    let mut churn_random = run.random(1);
    let churn = Child::repeat(|| {
        let _session = Session::started(&Settings::random(&mut churn_random));
        random_sleep(&mut churn_random, 100_000);
    });
    let mut sessions = Sessions::new();
    for _ in 0..rounds {
        let mut cpus: Vec<usize> = (1..kernel::n_cpus()).collect();
        random.shuffle(&mut cpus);
        cpus.truncate(random.usize(1..=cpus.len().min(3)));
        // Sometimes twice, so that a CPU goes offline again before the module's work item runs.
        for _ in 0..random.u8(1..=2) {
            for online in [false, true] {
                cpus.iter().for_each(|&cpu| kernel::set_online(cpu, online));
            }
        }
        for cpu in cpus.into_iter().chain([0]) {
            sessions.assert_sampled_once(cpu);
        }
    }
    churn.kill();
    format!("{rounds} rounds, {} CPUs checked", sessions.checks)
}

/// Races session creation with CPU hotplug. Every surviving session must get the new CPU's ring.
pub fn late_rings(run: &Run) -> String {
    let rounds = run.size(3, 30);
    let n_cpus = kernel::n_cpus();
    let flags = abi::CONFIG_LATE_RINGS | abi::CONFIG_UNWIND;
    let settings = Settings::system(&[clock(100)]).flags(flags);
    let new_session = || {
        let file = File::open(DEVICE).unwrap();
        settings.apply(&file).unwrap();
        session::start(&file).unwrap();
        file
    };
    let churn = Child::repeat(|| drop(new_session()));
    for _ in 0..rounds {
        kernel::set_online(n_cpus - 1, false);
        let early = new_session();
        assert_eq!(session::count(&early, "rings"), n_cpus as u64 - 1);
        let racing = std::thread::scope(|scope| {
            scope.spawn(|| kernel::set_online(n_cpus - 1, true));
            new_session()
        });
        for file in [early, racing] {
            eventually("the ring", || {
                session::count(&file, "rings") == n_cpus as u64
            });
        }
    }
    churn.kill();
    format!("{rounds} rounds")
}
