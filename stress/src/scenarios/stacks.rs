//! Tests the kernel module's frame-pointer walk on forged, corrupt and 32-bit stacks.
//!
//! The `END_*` values say why a walk ended. `END_FULL` means that the sample's address list is
//! full, so the stack is truncated.

use std::fs::{self, File};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sysprof_abi::{self as abi, END_FULL, END_NO_PROGRESS, END_OF_CHAIN, END_UNREADABLE};

use crate::session::{self, DEVICE, FAULTS, Session, Settings, clock};
use crate::sys::forged_regs::{self, Registers};
use crate::sys::memory::{self, PAGE, PAGE_WORDS, Region};
use crate::{Run, eventually};

/// The highest user page with four-level page tables.
const LAST_PAGE: u64 = if cfg!(target_arch = "aarch64") {
    0xffff_ffff_f000
} else {
    0x7fff_ffff_e000
};
pub const KERNEL_TEXT: u64 = 0xffff_ffff_8100_0000;
const NOT_CANONICAL: u64 = 1 << 63;

fn address(word: &AtomicU64) -> u64 {
    word.as_ptr() as u64
}

fn registers_at(address: u64) -> Registers {
    Registers {
        sp: address,
        bp: address,
        bx: 0,
    }
}

/// Fills `words` with frames `stride` words apart. Frame `n` returns to `first + n`, and the last
/// frame's saved frame pointer is `last_bp`.
pub fn chain(words: &[AtomicU64], stride: usize, first: u64, last_bp: u64) -> Registers {
    let mut next = last_bp;
    for (n, frame) in words.chunks_exact(stride).enumerate().rev() {
        frame[0].store(next, Relaxed);
        frame[1].store(first + n as u64, Relaxed);
        next = address(&frame[0]);
    }
    registers_at(next)
}

/// Sessions whose stack copy holds none, some or all of the stack. All must produce the same
/// frames.
struct Sessions {
    sessions: Vec<Session>,
    n_cases: usize,
}

impl Sessions {
    #[track_caller]
    fn expect(&mut self, registers: Registers, frames: u64, status: u8) {
        for session in &mut self.sessions {
            let traces = session.fault_with(registers);
            let stack_bytes = session.config.stack_bytes;
            let [trace] = &traces[..] else {
                panic!("{} traces of one fault", traces.len());
            };
            let found = (trace.addresses[1..].to_vec(), trace.sample.end);
            let expected = ((1..=frames).collect(), status);
            assert_eq!(found, expected, "with a stack copy of {stack_bytes} bytes");
            assert_eq!(trace.truncated, status == END_FULL);
            let Registers { sp, bp, .. } = registers;
            assert_eq!((trace.sample.sp, trace.sample.bp), (sp, bp));
        }
        self.n_cases += 1;
    }
}

/// Checks the frames and the end reason for hand-built frame-pointer chains.
pub fn forged(_: &Run) -> String {
    let session = |bytes| Session::started(&Settings::this_thread(&[FAULTS]).stack(bytes));
    let mut sessions = Sessions {
        sessions: [0, 64, abi::MAX_STACK_BYTES].map(session).into(),
        n_cases: 0,
    };
    let region = Region::populated(3);
    let words = region.words();

    sessions.expect(chain(&words[..20], 2, 1, 0), 10, END_OF_CHAIN);
    sessions.expect(chain(&words[..2 * 511], 2, 1, 0), 511, END_OF_CHAIN);
    sessions.expect(chain(&words[..2 * 512], 2, 1, 0), 511, END_FULL);
    let (itself, guard) = (region.address(), region.address() + 3 * PAGE as u64);
    for (next, status) in [
        (itself, END_NO_PROGRESS),
        (itself + 1027, END_NO_PROGRESS),
        (u64::MAX, END_NO_PROGRESS),
        (guard - 8, END_UNREADABLE),
        (guard, END_UNREADABLE),
        (KERNEL_TEXT, END_UNREADABLE),
        (NOT_CANONICAL, END_UNREADABLE),
        (8u64.wrapping_neg(), END_UNREADABLE),
        (16u64.wrapping_neg(), END_UNREADABLE),
    ] {
        sessions.expect(chain(&words[..6], 2, 1, next), 3, status);
    }
    for unmapped in [8, guard, KERNEL_TEXT, NOT_CANONICAL, 8u64.wrapping_neg()] {
        sessions.expect(registers_at(unmapped), 0, END_UNREADABLE);
    }
    let before_guard = &words[words.len() - 8..];
    sessions.expect(chain(before_guard, 2, 1, 0), 4, END_OF_CHAIN);

    // Without ASLR the main stack ends here, and a full-size read of the stack extends past the
    // user address limit.
    let last = Region::page_at(LAST_PAGE).unwrap();
    let at_the_limit = &last.words()[PAGE_WORDS - 8..];
    sessions.expect(chain(at_the_limit, 2, 1, 0), 4, END_OF_CHAIN);

    // On the thread's real stack, whose top is known, the stack copy has zeros for a non-present
    // page. The walk must report that page as `END_UNREADABLE`, not as `END_OF_CHAIN`.
    let local = [const { AtomicU64::new(0) }; 5 * PAGE_WORDS];
    let pages = &local[local.as_ptr().align_offset(PAGE)..][..4 * PAGE_WORDS];
    let registers = chain(pages, PAGE_WORDS, 1, 0);
    memory::discard(&pages[2 * PAGE_WORDS..3 * PAGE_WORDS]);
    sessions.expect(registers, 2, END_UNREADABLE);
    pages[PAGE_WORDS].store(address(&pages[3 * PAGE_WORDS]), Relaxed);
    pages[3 * PAGE_WORDS + 1].store(3, Relaxed);
    sessions.expect(registers, 3, END_OF_CHAIN);

    // A file-backed stack: present, not present, then truncated.
    let mut options = File::options();
    let file = options.read(true).write(true).create(true);
    let file = file.open("/tmp/stack").unwrap();
    file.set_len(PAGE as u64).unwrap();
    let prot = libc::PROT_READ | libc::PROT_WRITE;
    let mapped = Region::of_file(&file, 0, PAGE, prot, libc::MAP_SHARED).unwrap();
    let registers = chain(&mapped.words()[..8], 2, 1, 0);
    sessions.expect(registers, 4, END_OF_CHAIN);
    memory::discard(mapped.words());
    sessions.expect(registers, 0, END_UNREADABLE);
    file.set_len(0).unwrap();
    sessions.expect(registers, 0, END_UNREADABLE);
    fs::remove_file("/tmp/stack").unwrap();
    format!(
        "{} stacks, each with three stack copy sizes",
        sessions.n_cases
    )
}

/// Samples random registers that point into random memory, including the module's own rings.
pub fn garbage(run: &Run) -> String {
    let (wanted, mut random) = (run.size(300, 5000) as u64, run.random(0));
    // An unconfigured file is a classic (sysprof 1.x) session, which walks the same stacks.
    let classic = File::open(DEVICE).unwrap();
    let settings = Settings::this_thread(&[clock(1000)]).flags(abi::CONFIG_KERNEL);
    let mut session = Session::started(&settings.stack(16 << 10));
    let region = Region::populated(4);
    let (ring, word) = (session.rings[0].0.address(), AtomicU64::new(0));
    let mut random_word = || match random.u8(..8) {
        0 => random.u64(..),
        1 => random.u64(..64).wrapping_neg(),
        2 => ring + 8 * random.u64(..abi::PAYLOAD_OFFSET as u64 / 4),
        3 => [KERNEL_TEXT, NOT_CANONICAL, LAST_PAGE][random.usize(..3)] + random.u64(..8192),
        _ => region.address() + 8 * random.u64(..5 * PAGE_WORDS as u64),
    };
    let mut delivered = 0;
    while delivered < wanted {
        region.fill(std::iter::repeat_with(&mut random_word));
        for _ in 0..20 {
            let (a, b) = (random_word(), random_word());
            let (sp, bp) = (a.min(b), a.max(b));
            forged_regs::run_with(Registers { sp, bp, bx: 0 }, &word, 300_000);
        }
        delivered += session.drain(|trace| {
            assert!(trace.addresses.len() > trace.sample.n_kernel.into());
            assert!(trace.sample.end <= END_FULL && trace.sample.stack_bytes <= 16 << 10);
        });
    }
    let classic = session::count(&classic, "produced");
    assert!(classic > 0);
    format!("{delivered} traces, and {classic} in the sysprof 1.x ring")
}

pub fn thirty_two_bit(run: &Run) -> String {
    let settings = Settings::this_thread(&[FAULTS, clock(1000)]).flags(abi::CONFIG_INHERIT);
    let mut session = Session::started(&settings.stack(8192));
    let _classic = File::open(DEVICE).unwrap();
    let (mut deep, mut garbage) = (0, 0);
    eventually("samples of 32-bit code", || {
        let mut program = Command::new(run.program("chain32"));
        assert!(program.status().unwrap().success());
        session.drain(|trace| {
            let sample = &trace.sample;
            if sample.flags & abi::SAMPLE_32_BIT == 0 {
                return;
            }
            assert!(trace.addresses.iter().all(|&address| address >> 32 == 0));
            if sample.event == 0 && trace.addresses.len() == 101 && sample.end == END_OF_CHAIN {
                let recursion = &trace.addresses[1..100];
                deep += u32::from(recursion.iter().all(|&address| address == recursion[0]));
            }
            garbage += u32::from(sample.event == 1 && sample.bp >= 0xffff_fff8);
        });
        deep > 0 && garbage > 10
    });
    format!("{deep} complete stacks of 101 frames, {garbage} at the end of the address space")
}
