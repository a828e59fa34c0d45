//! Tests NMI samples that interrupt other samples. Needs a PMU, which QEMU emulates on arm64 and
//! `scripts/vm --pmu` provides otherwise.

use std::ops::Range;
use std::time::{Duration, Instant};

use sysprof_abi as abi;

use super::tables::{RETURN_ADDRESS_AT_SP, add_rule, assert_invariants, own_program};
use crate::session::{self, FAULTS, SWITCHES, Session, Settings, clock, cycles};
use crate::sys::forged_regs::{self, Registers};
use crate::sys::memory::Region;
use crate::sys::{self, process::Child};
use crate::{Run, kernel, random_sleep};

/// The first session mixes cycles, which arrive in NMIs, with events whose handlers an NMI can
/// interrupt, so it has to drop nested samples. The second has only cycles: it unwinds during the
/// first one's VMA lookups and during `mmap`, while tables are added and dropped.
pub fn nested(run: &Run) -> String {
    let flags = session::UNWIND_FLAGS | abi::CONFIG_KERNEL;
    let started = |events| Session::started(&Settings::system(events).stack(1024).flags(flags));
    let mixed = [cycles(1_700_000), FAULTS, SWITCHES, clock(300)];
    let cycles_only = [cycles(1_100_000)];
    let mut sessions = [started(&mixed[..]), started(&cycles_only[..])];
    let [lookup, do_mmap] = ["sysprof_find_vma", "do_mmap"].map(kernel::symbol_range);
    // Each `mmap` invalidates the rule cache. The stack has addresses in two files.
    let code = [
        assert_invariants as *const () as u64,
        libc::getpid as *const () as u64,
    ];
    let busy = [(); 2].map(|()| {
        Child::fork(|| {
            let stack = Region::populated(1);
            stack.fill((0..).map(|index| code[usize::from(index > 30)] + 4 * index));
            let registers = Registers::with_sp(stack.address());
            loop {
                forged_regs::run_with(registers, &Region::new(1).words()[0], 2000);
            }
        })
    });
    let (wanted, mut random) = (run.size(20, 1000) as u64, run.random(0));
    let (mut in_lookup, mut in_mmap, mut delivered) = (0, 0, [0; 2]);
    let nested = |session: &Session| session::count(&session.file, "nested");
    let (began, timeout) = (Instant::now(), Duration::from_secs(wanted * 30));
    while in_lookup < wanted || in_mmap < wanted || nested(&sessions[0]) < wanted {
        assert!(
            began.elapsed() < timeout,
            "gave up waiting: {} nested, {in_lookup} in a lookup, {in_mmap} in mmap",
            nested(&sessions[0])
        );
        for (index, session) in sessions.iter_mut().enumerate() {
            let table = add_rule(&session.file, &own_program(), RETURN_ADDRESS_AT_SP);
            random_sleep(&mut random, 200_000);
            delivered[index] += session.drain(|trace| {
                assert_invariants(trace);
                let kernel = &trace.addresses[..trace.sample.n_kernel.into()];
                let is_in = |function: &Range<u64>| kernel.iter().any(|it| function.contains(it));
                let is_cycles = trace.sample.event == 0;
                // Only the second session can sample a VMA lookup: the first drops that as nested.
                in_lookup += u64::from(index == 1 && is_in(&lookup));
                in_mmap += u64::from(is_cycles && is_in(&do_mmap));
            });
            if random.u8(..4) == 0 {
                sys::drop_tables(&session.file, &[table]).unwrap();
            }
        }
    }
    busy.into_iter().for_each(Child::kill);
    for (session, delivered) in sessions.iter_mut().zip(&mut delivered) {
        session.stop();
        *delivered += session.drain(assert_invariants);
        let produced = session::count(&session.file, "produced");
        assert_eq!(*delivered + session.lost(), produced);
    }
    assert_eq!(nested(&sessions[1]), 0, "an NMI interrupted an NMI");
    let nested = nested(&sessions[0]);
    format!("{delivered:?} traces; {nested} nested, {in_lookup} in a lookup, {in_mmap} in mmap")
}
