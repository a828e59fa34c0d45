// SPDX-License-Identifier: GPL-2.0

//! Tests the frame-pointer walker on synthetic stacks.

#[path = "../src/arch.rs"]
#[expect(dead_code, reason = "each walk uses a part")]
mod arch;
#[path = "../src/fp_walk.rs"]
mod fp_walk;
mod seed;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fp_walk::{Stack, UserRegs};
use proptest::prelude::*;
use sysprof_abi::{self as abi, END_FULL, END_NO_PROGRESS, END_OF_CHAIN, END_UNREADABLE};

const IP: u64 = 0x1234;

/// Readable memory at `base`, in a program whose words are `size` bytes long.
#[derive(Debug)]
struct Memory {
    base: u64,
    bytes: Vec<u8>,
    size: usize,
}

fn words(count: usize) -> Vec<AtomicU64> {
    (0..count).map(|_| AtomicU64::new(0xdead)).collect()
}

impl Memory {
    /// Builds a frame at `base` and another after each gap. Frame `n` returns to `0x1000 + n`.
    fn chain(base: u64, size: usize, gaps: &[usize]) -> Self {
        let mut bytes = Vec::new();
        for n in 0..=gaps.len() {
            let gap = gaps.get(n).map(|gap| gap * size);
            let next = gap.map_or(0, |gap| base + (bytes.len() + 2 * size + gap) as u64);
            bytes.extend(&next.to_le_bytes()[..size]);
            bytes.extend(&(0x1000 + n as u64).to_le_bytes()[..size]);
            bytes.resize(bytes.len() + gap.unwrap_or(0), 0xee);
        }
        bytes.resize(bytes.len().next_multiple_of(8), 0xee);
        Self { base, bytes, size }
    }

    fn get(&self, address: u64, size: usize) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.base)?).ok()?;
        let mut value = [0; 8];
        value[..size].copy_from_slice(self.bytes.get(offset..)?.get(..size)?);
        Some(u64::from_le_bytes(value))
    }

    /// Overwrites the saved frame pointer of the 64-bit frame at `frame`.
    fn set_saved_bp(&mut self, frame: u64, to: u64) {
        self.bytes[(frame - self.base) as usize..][..8].copy_from_slice(&to.to_le_bytes());
    }

    fn read(&self, address: u64, into: &[AtomicU64]) -> usize {
        let values = (0..).map_while(|n: u64| self.get(address.checked_add(n * 8)?, 8));
        into.iter()
            .zip(values)
            .map(|(word, value)| word.store(value, Relaxed))
            .count()
    }

    /// Walks from `bp`. The first `preread` words are already buffered, and later reads take
    /// `per_read` words.
    fn walk(&self, bp: u64, preread: usize, per_read: usize) -> (Vec<u64>, u8) {
        self.walk_from(self.base, bp, false, preread, per_read)
    }

    fn walk_from(
        &self,
        sp: u64,
        bp: u64,
        may_switch: bool,
        preread: usize,
        per_read: usize,
    ) -> (Vec<u64>, u8) {
        let (buffer, scratch, out) = (words(preread), words(per_read), words(abi::MAX_ADDRESSES));
        let buffer = &buffer[..self.read(self.base, &buffer)];
        let regs = UserRegs {
            ip: IP,
            sp,
            bp,
            bx: 0,
            is_32_bit: self.size == 4,
        };
        let stack = Stack::new(self.base, buffer, &scratch, |at, into| self.read(at, into));
        let (count, end) = stack.walk(&regs, may_switch, &out);
        let addresses = out[..count].iter().map(|word| word.load(Relaxed));
        (addresses.collect(), end)
    }

    /// Reference walker that uses no read buffer.
    fn expected(&self, mut frame: u64) -> Vec<u64> {
        let (size, mut min_frame, mut addresses) = (self.size as u64, self.base, vec![IP]);
        while frame >= min_frame && frame % size == 0 && frame.checked_add(2 * size).is_some() {
            match [frame, frame + size].map(|address| self.get(address, self.size)) {
                [Some(next), Some(to)] if to != 0 => {
                    addresses.push(to);
                    (min_frame, frame) = (frame + 2 * size, next);
                }
                _ => break,
            }
        }
        addresses
    }
}

#[test]
fn a_stack_that_fits_exactly_is_not_truncated() {
    for size in [4, 8] {
        for (depth, count, end) in [
            (511, 511, END_OF_CHAIN),
            (512, 512, END_OF_CHAIN),
            // `END_FULL` means that the output is full, so the stack is truncated.
            (513, 512, END_FULL),
        ] {
            // The instruction pointer takes one address, and the first frame needs no gap.
            let memory = Memory::chain(0x8000, size, &vec![1; depth - 2]);
            let (addresses, reason) = memory.walk(0x8000, 0, 128);
            let found = (addresses.len(), reason);
            assert_eq!(found, (count, end), "{depth} frames of {size} bytes");
        }
    }
}

#[test]
fn a_loop_ends_the_walk() {
    let mut memory = Memory::chain(0x8000, 8, &[0]);
    for (frame, expected) in [
        (0x8010, vec![IP, 0x1000, 0x1001]),
        (0x8000, vec![IP, 0x1000]),
    ] {
        memory.set_saved_bp(frame, 0x8000);
        assert_eq!(memory.walk(0x8000, 0, 128), (expected, END_NO_PROGRESS));
    }
}

#[test]
fn a_frame_at_the_end_of_the_address_space_does_not_wrap() {
    let memory = Memory {
        base: u64::MAX - 31,
        bytes: vec![1; 32],
        size: 8,
    };
    for bp in [-8_i64, -16] {
        assert_eq!(memory.walk(bp as u64, 4, 128), (vec![IP], END_UNREADABLE));
    }
}

#[test]
fn a_32_bit_walk_ignores_the_upper_half_of_registers() {
    let memory = Memory::chain(0x8000, 4, &[3]);
    let found = memory.walk(0xffff_0000_8000, 0, 2);
    assert_eq!(found, (vec![IP, 0x1000, 0x1001], END_OF_CHAIN));
}

#[test]
fn stack_switches_are_opt_in_and_cannot_loop() {
    const LOW: u64 = 0x20000;
    const HIGH: u64 = LOW + 32;
    let mut memory = Memory::chain(LOW, 8, &[0, 0]);
    memory.set_saved_bp(HIGH, LOW);
    memory.set_saved_bp(LOW + 16, 0);
    let walk = |memory: &Memory, bp, may_switch| memory.walk_from(HIGH, bp, may_switch, 0, 128);
    let truncated = (vec![IP, 0x1002], END_NO_PROGRESS);
    let both = vec![IP, 0x1002, 0x1000, 0x1001];
    assert_eq!(walk(&memory, HIGH, false), truncated);
    assert_eq!(walk(&memory, HIGH, true), (both.clone(), END_OF_CHAIN));
    assert_eq!(walk(&memory, LOW, true), (vec![IP], END_NO_PROGRESS));

    memory.set_saved_bp(LOW + 16, LOW);
    assert_eq!(walk(&memory, HIGH, true), (both, END_NO_PROGRESS));
    // `bp` points at data, not at a frame.
    memory.set_saved_bp(LOW, 7);
    assert_eq!(walk(&memory, HIGH, true), truncated);
}

proptest! {
    #![proptest_config(seed::seeded())]

    #[test]
    fn valid_stacks_are_walked_with_any_buffer_size(
        gaps in prop::collection::vec(0..70_usize, 0..100),
        size in prop::sample::select(vec![4, 8]),
        preread in 0..300_usize,
        per_read in 2..300_usize,
    ) {
        let expected = [IP].into_iter().chain(0x1000..=0x1000 + gaps.len() as u64).collect();
        let found = Memory::chain(0x8000, size, &gaps).walk(0x8000, preread, per_read);
        prop_assert_eq!(found, (expected, END_OF_CHAIN));
    }

    #[test]
    fn random_stacks_match_the_reference(
        (size, base) in prop::sample::select(vec![(8, 0), (8, 0x8000), (8, u64::MAX - 511), (4, 0xffff_fe00)]),
        // Mostly pointers into the stack itself, so that walks make progress.
        values in prop::collection::vec(prop_oneof![4 => (0..140_u64).prop_map(|n| n * 4), 1 => any::<u64>()], 128),
        preread in 0..70_usize,
        per_read in 2..70_usize,
    ) {
        let bytes = values.iter().flat_map(|value| base.wrapping_add(*value).to_le_bytes().into_iter().take(size));
        let memory = Memory { base, bytes: bytes.take(512).collect(), size };
        let bp = memory.get(base, size).unwrap();
        prop_assert_eq!(memory.walk(bp, preread, per_read).0, memory.expected(bp));
    }
}
