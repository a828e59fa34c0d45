// SPDX-License-Identifier: GPL-2.0

//! Compares the table unwinder (read buffer, rule cache, fast loops) with plain `Row::step` calls.

#[path = "../src/arch.rs"]
#[expect(dead_code, reason = "each walk uses a part")]
mod arch;
#[path = "../src/unwind/cache.rs"]
mod cache;
mod seed;
#[path = "../src/unwind/walk.rs"]
#[expect(dead_code, reason = "only the kernel's lookup ends a walk as busy")]
mod walk;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use abi::table::{Base, Frame, Row, Rule, Step};
use cache::{Entry, RuleCache, N_ENTRIES};
use proptest::prelude::*;
use sysprof_abi as abi;
use walk::{End, Stack, Walked};

/// Function `n` occupies 256 bytes at `256 * (n + 1)`.
const FUNCTION_BYTES: u64 = 256;

struct Program {
    rules: Vec<Rule>,
    base: u64,
    stack: Vec<u64>,
}

fn zeros<T: Default>(count: usize) -> Vec<T> {
    (0..count).map(|_| T::default()).collect()
}

fn from_sp(offset: u32) -> Rule {
    Rule::Offset {
        base: Base::Sp,
        offset,
        bp_slot: 0,
        bx_slot: 0,
    }
}

/// One CPU's rule cache, with counts of the work that walks have done.
struct Cpu {
    entries: Vec<Entry>,
    rows: Vec<AtomicU64>,
    lookups: usize,
    words_read: usize,
}

impl Cpu {
    fn new() -> Self {
        Self {
            entries: zeros(N_ENTRIES),
            rows: zeros(N_ENTRIES),
            lookups: 0,
            words_read: 0,
        }
    }

    fn walk(
        &mut self,
        program: &Program,
        frame: Frame,
        salt: u64,
        buffer_words: usize,
        capacity: usize,
    ) -> (Vec<u64>, Walked) {
        let cache = RuleCache {
            entries: self.entries.first_chunk().unwrap(),
            rows: self.rows.first_chunk().unwrap(),
            salt,
        };
        let scratch = zeros(buffer_words);
        let out: Vec<AtomicU64> = zeros(capacity);
        let read = |address: u64, into: &[AtomicU64]| {
            let values = (0..).map_while(|n: u64| program.word(address.checked_add(n * 8)?));
            let pairs = into.iter().zip(values);
            let count = pairs.map(|(to, value)| to.store(value, Relaxed)).count();
            self.words_read += count;
            count
        };
        let find = |address| {
            self.lookups += 1;
            program.row(address)
        };
        let walked = Stack::new(&scratch, read).unwind(frame, &cache, find, &out);
        let frames = out[..walked.count].iter().map(|word| word.load(Relaxed));
        (frames.collect(), walked)
    }
}

impl Program {
    fn word(&self, address: u64) -> Option<u64> {
        let offset = address.checked_sub(self.base).filter(|it| it % 8 == 0)?;
        self.stack.get(usize::try_from(offset / 8).ok()?).copied()
    }

    fn row(&self, address: u64) -> Result<Row, End> {
        let rule = self
            .rules
            .get((address / FUNCTION_BYTES).wrapping_sub(1) as usize);
        rule.map(|&rule| Row::new(0, rule)).ok_or(End::NoTable)
    }

    /// Reference unwinder that uses only [`Row::step`].
    fn expected(&self, mut frame: Frame, capacity: usize) -> (Vec<u64>, Walked) {
        let mut frames = Vec::new();
        let mut address = frame.ip;
        let mut reported = frame.ip;
        let end = loop {
            if frames.len() == capacity {
                break End::Truncated;
            }
            let Ok(row) = self.row(address) else {
                break End::NoTable;
            };
            match row.step(&frame, |at| self.word(at)) {
                Step::Caller(caller) => {
                    frames.push(reported);
                    frame = caller;
                    address = frame.ip.wrapping_sub(1);
                    reported = frame.ip;
                }
                Step::Interrupted(interrupted) => {
                    frames.push(reported);
                    frame = interrupted;
                    address = frame.ip;
                    reported = frame.ip | abi::FRAME_INTERRUPTED;
                }
                Step::Outermost => {
                    frames.push(reported);
                    break End::Outermost;
                }
                Step::Stop => break End::NoRule,
                Step::Restart => break End::Restart,
                _ => break End::Broken,
            }
        };
        let walked = Walked {
            count: frames.len(),
            end,
            frame,
            address,
        };
        (frames, walked)
    }

    /// Builds `depth` frames of `bytes` each, below an outermost frame.
    fn recursion(depth: usize, bytes: u32) -> (Self, Frame) {
        let mut stack = vec![0x110; depth * bytes as usize / 8];
        *stack.last_mut().unwrap() = 0x210;
        let program = Self {
            rules: vec![from_sp(bytes), Rule::Outermost],
            base: 0x10000,
            stack,
        };
        let frame = Frame {
            ip: 0x100,
            sp: program.base,
            ..Frame::default()
        };
        (program, frame)
    }
}

#[test]
fn a_stack_that_fits_exactly_is_not_truncated() {
    for (depth, end) in [(511, End::Outermost), (512, End::Truncated)] {
        let (program, frame) = Program::recursion(depth, 16);
        let (frames, walked) = Cpu::new().walk(&program, frame, 1, 256, 512);
        assert_eq!((frames.len(), walked.end), (512, end));
    }
}

#[test]
fn large_frames_copy_only_a_few_words_each() {
    let (program, frame) = Program::recursion(40, 64 << 10);
    let mut cpu = Cpu::new();
    let (frames, walked) = cpu.walk(&program, frame, 1, 256, 512);
    assert_eq!((frames.len(), walked.end), (41, End::Outermost));
    assert!(cpu.words_read <= 2 * 12 + 38, "{}", cpu.words_read);
}

#[test]
fn rows_are_looked_up_once_for_each_salt() {
    let (program, frame) = Program::recursion(30, 16);
    let mut cpu = Cpu::new();
    for (salt, lookups) in [(1 << 40, 3), (1 << 40, 3), (2 << 40, 6)] {
        cpu.walk(&program, frame, salt, 256, 512);
        assert_eq!(cpu.lookups, lookups);
    }
}

fn any_rule() -> impl Strategy<Value = Rule> {
    let slot = || prop_oneof![3 => Just(0), 4 => 0..8_u8, 1 => any::<u8>()];
    let base = prop_oneof![8 => Just(Base::Sp), 2 => Just(Base::Bp), 1 => Just(Base::Bx)];
    let offset = prop_oneof![30 => (1..9_u32).prop_map(|n| n * 8), 4 => (90..110_u32).prop_map(|n| n * 8), 1 => 0..3000_u32, 1 => 0..1_u32 << 24];
    let common =
        (base, offset, slot(), slot()).prop_map(|(base, offset, bp_slot, bx_slot)| Rule::Offset {
            base,
            offset,
            bp_slot,
            bx_slot,
        });
    let arm64_rule = |offset, saved_at| Rule::Link {
        is_from_bp: false,
        offset,
        saved_at,
        saves_bp: saved_at != 0,
    };
    // The rules named `Link*` are arm64's.
    let rare = prop::sample::select(vec![
        Rule::Stop,
        Rule::Restart,
        Rule::Outermost,
        Rule::Signal,
        Rule::FramePointer,
        Rule::Plt { pushed_from: 11 },
        Rule::LinkSignal,
        Rule::LinkGoroutine { size: 16 },
        arm64_rule(0, 0),
        arm64_rule(32, 24),
    ]);
    prop_oneof![12 => common, 1 => rare]
}

proptest! {
    #![proptest_config(seed::seeded())]

    #[test]
    fn random_rows_and_stacks_match_the_reference(
        rules in prop::collection::vec(any_rule(), 6),
        base in prop::sample::select(vec![0x10000, u64::MAX - 4095]),
        // Each word becomes a return address, a pointer slightly up the stack, or noise.
        values in prop::collection::vec((0..40_u8, any::<u64>()), 512),
        buffer_words in 8..300_usize,
        capacity in 0..200_usize,
    ) {
        let word = |(index, &(kind, value)): (usize, &(u8, u64))| match kind {
            0 => value,
            1..=6 => base.wrapping_add((index as u64 + value % 16) * 8),
            _ => FUNCTION_BYTES + value % 24 * 64,
        };
        let stack = values.iter().enumerate().map(word).collect();
        let program = Program { rules, base, stack };
        // Share one cache, so that later walks take the fast loop.
        let mut cpu = Cpu::new();
        for start in (0..512).step_by(13) {
            let sp = base + start * 8;
            let ip = FUNCTION_BYTES + start * 3;
            let frame = Frame { ip, sp, bp: sp.wrapping_add(32), bx: sp.wrapping_add(16) };
            let found = cpu.walk(&program, frame, 0x1234_5678_9abc_def0, buffer_words, capacity);
            prop_assert_eq!(found, program.expected(frame, capacity));
        }
    }
}
