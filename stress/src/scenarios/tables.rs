//! Tests the in-kernel unwinder with random tables, concurrent table drops and remapped files.
//!
//! A file's unwind table is uploaded in table pages, each with the rows (packed rules) for 64 kB of
//! the file. The rules named `Link*` are arm64's, and `UNWIND_FULL` means a truncated stack.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::thread;

use fastrand::Rng;
use sysprof_abi::table::{Base, Row, Rule, TABLE_PAGE_BYTES};
use sysprof_abi::{self as abi, SysprofUnwind};

use crate::session::{self, FAULTS, FILE_READS, SWITCHES, Session, Settings, Trace, clock, errno};
use crate::sys::forged_regs::{self, Registers};
use crate::sys::memory::{self, PAGE, PAGE_WORDS, Region};
use crate::sys::{self, process::Child};
use crate::{Run, eventually, random_sleep};

/// The rule at a function's first instruction on x86-64: the return address is at `sp`.
pub const RETURN_ADDRESS_AT_SP: Rule = Rule::Offset {
    base: Base::Sp,
    offset: 8,
    bp_slot: 0,
    bx_slot: 0,
};

pub fn own_program() -> File {
    File::open("/proc/self/exe").unwrap()
}

/// Uploads `rows()` for every table page of a file, and returns the table's number.
fn upload_table(session: &File, file: &File, mut rows: impl FnMut() -> Vec<Row>) -> u64 {
    let mut table = 0;
    for offset in (0..file.metadata().unwrap().len()).step_by(TABLE_PAGE_BYTES as usize) {
        let rows = rows();
        eventually("a clock tick after the file's last change", || {
            match sys::add_table(session, file, offset, &rows) {
                Ok(number) => table = number,
                Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => return false,
                Err(error) => panic!("ADD_TABLE: {error}"),
            }
            true
        });
    }
    table
}

pub fn add_rule(session: &File, file: &File, rule: Rule) -> u64 {
    upload_table(session, file, || vec![Row::new(0, rule)])
}

/// Checks the invariants that hold for a trace (a raw sample) whatever the tables contain.
pub fn assert_invariants(trace: &Trace) {
    let SysprofUnwind { n_unwound, end, .. } = trace.unwind;
    let user = &trace.addresses[trace.sample.n_kernel.into()..];
    let (unwound, rest) = user.split_at(n_unwound.into());
    let is_user_code = |address: &u64| address & !abi::FRAME_INTERRUPTED < 1 << 48;
    assert!(unwound.iter().all(is_user_code), "{trace:x?}");
    match end {
        abi::UNWIND_NONE => assert!(unwound.is_empty(), "{trace:x?}"),
        abi::UNWIND_OUTERMOST => assert!(!unwound.is_empty() && rest.is_empty(), "{trace:x?}"),
        abi::UNWIND_FULL => assert!(trace.truncated && rest.is_empty(), "{trace:x?}"),
        abi::UNWIND_NO_TABLE..=abi::UNWIND_BROKEN => assert!(!rest.is_empty(), "{trace:x?}"),
        _ => panic!("{trace:x?}"),
    }
}

fn random_rule(random: &mut Rng) -> Rule {
    let mut slot = || [0, 0, random.u8(..6), random.u8(..)][random.usize(..4)];
    let (bp_slot, bx_slot) = (slot(), slot());
    let (base, offset) = match random.u8(..64) {
        0 => return Rule::Stop,
        1 => return Rule::Restart,
        2 => return Rule::Outermost,
        3..=5 => return Rule::Signal,
        6..=8 => return Rule::FramePointer,
        9 => {
            return Rule::Plt {
                pushed_from: random.u8(..16),
            };
        }
        10 => (Base::Sp, random.u32(..1 << 24)),
        16 => return Rule::LinkSignal,
        17 => {
            return Rule::LinkGoroutine {
                size: 8 * random.u32(..8),
            };
        }
        18..=31 => {
            let words = random.u32(..8);
            return Rule::Link {
                is_from_bp: random.u8(..4) == 0,
                offset: [8 * words, 8 * words, random.u32(..1 << 24)][random.usize(..3)],
                saved_at: 8 * random.u32(..=words),
                saves_bp: random.bool(),
            };
        }
        11 => (Base::Bx, random.u32(..64)),
        12..=15 => (Base::Bp, random.u32(..8) * 8),
        _ => (Base::Sp, random.u32(1..8) * 8),
    };
    Rule::Offset {
        base,
        offset,
        bp_slot,
        bx_slot,
    }
}

fn random_table_page(random: &mut Rng) -> Vec<Row> {
    let row_bytes = 1 << random.u32(4..12);
    let starts = (0..=u16::MAX).step_by(row_bytes);
    starts
        .map(|start| Row::new(start, random_rule(random)))
        .collect()
}

/// Unwinds random stacks with random rows.
pub fn random(run: &Run) -> String {
    let mut random = run.random(0);
    let program = own_program();
    let code = Region::code(&program, 32 * PAGE);
    let stack = Region::populated(2);
    let settings = Settings::this_thread(&[FAULTS, clock(200)]).stack(4096);
    let mut session = Session::started(&settings.flags(session::UNWIND_FLAGS));
    let mut statuses = [0; abi::UNWIND_BROKEN as usize + 1];
    let mut deepest = 0;
    for _ in 0..run.size(8, 100) {
        let mut corrupted = random_table_page(&mut random);
        let index = random.usize(..corrupted.len());
        corrupted[index].0 ^= 1 << random.u32(..64);
        let status = errno(sys::add_table(&session.file, &program, 0, &corrupted));
        assert!(matches!(status, 0 | libc::EINVAL), "error {status}");
        let table = upload_table(&session.file, &program, || random_table_page(&mut random));
        for _ in 0..25 {
            let value = |random: &mut Rng, in_code| match random.u8(..32) {
                0 => random.u64(..),
                1 => random.u64(..40).wrapping_neg(),
                kind if kind < in_code => code.address() + random.u64(..code.bytes() as u64),
                _ => stack.address() + random.u64(..=stack.words().len() as u64) * 8,
            };
            stack.fill(std::iter::repeat_with(|| value(&mut random, 28)));
            let [sp, bp, bx] = [(); 3].map(|()| value(&mut random, 0));
            let traces = session.fault_with(Registers { sp, bp, bx });
            assert_eq!(traces.len(), 1);
            assert_invariants(&traces[0]);
            statuses[usize::from(traces[0].unwind.end)] += 1;
            deepest = deepest.max(traces[0].unwind.n_unwound);
        }
        sys::drop_tables(&session.file, &[table]).unwrap();
    }
    assert!(deepest > 2, "no walk made progress");
    assert_eq!(session::count(&session.file, "table-bytes"), 0);

    // A signal frame that points to itself must stop at the frame limit.
    add_rule(&session.file, &program, Rule::Signal);
    // Words 20 and 21 of x86-64's `ucontext_t` are the saved `sp` and `ip`.
    stack.words()[20].store(stack.address(), Relaxed);
    stack.words()[21].store(code.address(), Relaxed);
    let traces = session.fault_with(Registers::with_sp(stack.address()));
    assert_eq!(traces[0].unwind.end, abi::UNWIND_FULL);
    format!("ends {statuses:?}, up to {deepest} frames")
}

fn busybox(arguments: &[&str]) -> bool {
    let output = Command::new("/run/vm/busybox").args(arguments).output();
    output.unwrap().status.success()
}

/// Checks that a filesystem is busy exactly as long as one of its files has a table.
fn assert_files_unpinned() {
    const DIR: &str = "/tmp/tables";
    fs::create_dir_all(DIR).unwrap();
    for is_dropped in [true, false] {
        assert!(busybox(&["mount", "-t", "tmpfs", "none", DIR]));
        let path = format!("{DIR}/code");
        fs::write(&path, [0; 100]).unwrap();
        let settings = Settings::this_thread(&[clock(100)]).flags(abi::CONFIG_UNWIND);
        let session = Session::started(&settings);
        let table = add_rule(&session.file, &File::open(path).unwrap(), Rule::Stop);
        assert!(!busybox(&["umount", DIR]), "the file is not held");
        if is_dropped {
            sys::drop_tables(&session.file, &[table]).unwrap();
        } else {
            drop(session);
        }
        assert!(busybox(&["umount", DIR]), "the file is still held");
    }
}

/// Adds and drops a program's table from two threads, while every CPU is sampled in that program.
pub fn dropped(run: &Run) -> String {
    let rounds = run.size(15, 300);
    let settings = Settings::system(&[clock(500), SWITCHES]).stack(1024);
    let mut session = Session::started(&settings.flags(session::UNWIND_FLAGS));
    let device = session.file.try_clone().unwrap();
    // Each `mmap` invalidates the rule cache, so that samples keep reading the tables.
    let busy = [(); 2].map(|()| {
        Child::repeat(|| {
            let page = Region::new(1);
            forged_regs::run_with(Registers::default(), &page.words()[0], 200_000);
        })
    });
    let churn = |stream| {
        let mut random = run.random(stream);
        let program = own_program();
        for _ in 0..rounds {
            let table = add_rule(&device, &program, Rule::Outermost);
            random_sleep(&mut random, 50_000);
            sys::drop_tables(&device, &[table, random.u64(..), table]).unwrap();
        }
    };
    let (mut hits, mut misses) = (0, 0);
    thread::scope(|scope| {
        let threads = [1, 2].map(|stream| scope.spawn(move || churn(stream)));
        while !threads.iter().all(|thread| thread.is_finished()) {
            thread::sleep(std::time::Duration::from_millis(20));
            session.drain(|trace| {
                assert_invariants(trace);
                assert!(trace.unwind.n_unwound <= 1, "{trace:x?}");
                hits += u32::from(trace.unwind.end == abi::UNWIND_OUTERMOST);
                misses += u32::from(trace.unwind.end == abi::UNWIND_NO_TABLE);
            });
        }
    });
    busy.into_iter().for_each(Child::kill);
    assert!(hits > 0 && misses > 0, "{hits} hits, {misses} misses");
    assert_eq!(session::count(&device, "tables"), 0);
    assert_eq!(session::count(&device, "table-bytes"), 0);
    session.stop();
    assert_files_unpinned();
    let drops = 2 * rounds;
    format!("{drops} drops; {hits} samples had the table, {misses} had none")
}

/// Forks a child that exits or execs, possibly while a second thread calls `mmap` and `munmap`.
fn fork_and_wait(run: &Run, random: &mut Rng) {
    let has_thread = random.bool();
    let does_exec = random.bool();
    let child = Child::fork(|| {
        if has_thread {
            thread::spawn(|| {
                loop {
                    drop(Region::read_only(&own_program(), 0, PAGE));
                }
            });
            thread::yield_now();
        }
        if does_exec {
            panic!("{}", Command::new(run.program("nothing")).exec());
        }
    });
    child.join();
}

/// One thread alternately maps two files at an address that another thread's stack returns to. A
/// sample that does not overlap a remap must use the row of the currently mapped file.
pub fn remapped(run: &Run) -> String {
    let files = ["/tmp/outermost", "/tmp/stop"].map(|path| {
        fs::write(path, [0; PAGE]).unwrap();
        File::open(path).unwrap()
    });
    let expected = [abi::UNWIND_OUTERMOST, abi::UNWIND_NO_RULE];
    let events = [clock(300), SWITCHES, FILE_READS];
    let mut system = Session::started(&Settings::system(&events).flags(session::UNWIND_FLAGS));
    let mut this_thread =
        Session::started(&Settings::this_thread(&[FAULTS]).flags(session::UNWIND_FLAGS));
    for session in [&system, &this_thread] {
        add_rule(&session.file, &own_program(), RETURN_ADDRESS_AT_SP);
        let nothing = File::open(run.program("nothing")).unwrap();
        add_rule(&session.file, &nothing, RETURN_ADDRESS_AT_SP);
        add_rule(&session.file, &files[0], Rule::Outermost);
        add_rule(&session.file, &files[1], Rule::Stop);
    }
    let mut storm_random = run.random(1);
    let storm = Child::repeat(|| fork_and_wait(run, &mut storm_random));
    let mut code = Region::code(&files[0], PAGE);
    let memory = Region::populated(2);
    let (stack, page) = memory.words().split_at(PAGE_WORDS);
    stack[0].store(code.address() + 8, Relaxed);
    let registers = Registers::with_sp(memory.address());
    // A seqcount: odd during a remap, and otherwise twice the number of remaps.
    let epoch = AtomicU64::new(0);
    let is_over = AtomicBool::new(false);
    let (mut checked, mut busy, mut others) = ([0; 2], 0, 0);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut random = run.random(2);
            while !is_over.load(Relaxed) {
                let next = epoch.fetch_add(1, SeqCst) as usize / 2 + 1;
                code.replace_code(&files[next % 2]);
                epoch.fetch_add(1, SeqCst);
                random_sleep(&mut random, 30_000);
            }
        });
        let _over = SetOnDrop(&is_over);
        let wanted = run.size(60, 1500);
        while checked.iter().any(|&count| count < wanted) || epoch.load(Relaxed) < 2 * wanted as u64
        {
            // This does not write-lock `mmap_lock`, so the previous sample's rows stay cached.
            memory::discard(page);
            let before = epoch.load(SeqCst);
            forged_regs::run_with(registers, &page[0], 0);
            let is_stable = before.is_multiple_of(2) && epoch.load(SeqCst) == before;
            let file = before as usize / 2 % 2;
            this_thread.drain(|trace| {
                assert_invariants(trace);
                if trace.sample.data_address != page[0].as_ptr() as u64
                    || trace.sample.sp < memory.address()
                {
                    return;
                }
                if trace.unwind.end == abi::UNWIND_BUSY {
                    busy += 1;
                } else if is_stable {
                    assert_eq!(trace.unwind.end, expected[file], "{trace:x?}");
                    checked[file] += 1;
                }
            });
            others += system.drain(assert_invariants);
        }
    });
    storm.kill();
    let changes = epoch.into_inner() / 2;
    format!("{changes} changes; {checked:?} samples checked, {busy} busy, {others} of other tasks")
}

/// Stops a helper thread even if the scenario panics.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
