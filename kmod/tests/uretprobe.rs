// SPDX-License-Identifier: GPL-2.0

//! Tests the restoration of return addresses under uretprobes, for x86 and arm64.

#[path = "../src/arch.rs"]
#[expect(dead_code, reason = "only return addresses matter here")]
mod arch;
#[path = "../src/uretprobe.rs"]
mod uretprobe;

use std::sync::atomic::AtomicU64;

use uretprobe::{ReturnInstance, Uretprobes};

const TRAMPOLINE: u64 = 0xffff_d000;
const OTHER_PAGE: u64 = 0x40_1000;
const BASE: u64 = 0x7000;

/// Probed calls that have not returned, as (offset of the entry `sp` from `BASE`, return address).
struct Pending<'a>(&'a [(i64, u64)]);

impl Uretprobes for Pending<'_> {
    const PAGE_BYTES: u64 = 4096;

    fn pending(&self) -> impl Iterator<Item = ReturnInstance> {
        let instance = |&(offset, return_address)| ReturnInstance {
            entry_sp: BASE.wrapping_add_signed(offset),
            return_address,
        };
        self.0.iter().map(instance)
    }

    fn is_trampoline(&self, address: u64) -> bool {
        address == TRAMPOLINE
    }
}

fn restored<const N: usize>(words: [u64; N], restore: impl Fn(&[AtomicU64])) -> [u64; N] {
    let words = words.map(AtomicU64::new);
    restore(&words);
    words.map(AtomicU64::into_inner)
}

#[test]
fn stale_longjmp_instances_do_not_affect_restoration() {
    let pending = Pending(&[(-8, 1), (0, 2), (8, 3), (16, 4), (24, 5), (24, 5), (32, 6)]);
    let stack = [TRAMPOLINE, OTHER_PAGE, 77, TRAMPOLINE];
    let found = restored(stack, |words| pending.restore_pushed(BASE, words, true));
    assert_eq!(found, [2, OTHER_PAGE, 77, 5]);
}

#[test]
fn restoring_a_32_bit_slot_preserves_its_neighbour() {
    let pending = Pending(&[(0, 1), (12, 2), (14, 3)]);
    let stack = [(7 << 32) | TRAMPOLINE, (TRAMPOLINE << 32) | 8];
    let found = restored(stack, |words| pending.restore_pushed(BASE, words, false));
    assert_eq!(found, [(7 << 32) | 1, (2 << 32) | 8]);
}

#[test]
fn a_saved_lr_matches_the_nearest_instance_above_it() {
    let pending = Pending(&[(0, 1), (16, 2), (48, 3)]);
    let stack = [0, TRAMPOLINE, TRAMPOLINE, OTHER_PAGE, 0, 0, TRAMPOLINE];
    let found = restored(stack, |words| pending.restore_saved_lrs(BASE, words));
    assert_eq!(found, [0, 2, 3, OTHER_PAGE, 0, 0, TRAMPOLINE]);
    assert_eq!(pending.restore_lr(TRAMPOLINE, BASE), 1);
    assert_eq!(pending.restore_lr(OTHER_PAGE, BASE), OTHER_PAGE);
}
