// SPDX-License-Identifier: GPL-2.0

//! Reads the running task's user stack: into a payload, and for the walk. Interrupt context.

use core::sync::atomic::AtomicU64;

use kernel::page::PAGE_SIZE;

use crate::abi::protocol::{Claim, Word};
use crate::abi::{self, Ring};
use crate::sys::context::{Context, Task};
use crate::walk::{Stack, UserRegs};

/// How much of the stack the walk copies at a time. Smaller means more calls; larger, more waste.
pub(crate) const WINDOW_WORDS: usize = 2048 / 8;
/// How far above the main thread's first stack pointer nothing is needed by an unwinder.
const ABOVE_START_STACK: u64 = 16;

#[inline(always)]
pub(crate) fn has_user_regs(task: &Task) -> bool {
    task.is_user_task && !task.in_execve
}

/// The task's user registers, unless it has none that belong to its memory.
#[inline(always)]
pub(crate) fn user_regs(task: &Task) -> Option<UserRegs> {
    let Task { ip, sp, bp, bx, .. } = *task;
    has_user_regs(task).then_some(UserRegs {
        ip,
        sp,
        bp,
        bx,
        is_32_bit: !task.is_64_bit,
    })
}

/// How many bytes from `base` on the task's stack uses. A main stack ends at its first stack
/// pointer, and thread libraries put the thread pointer above a thread's stack. For a `base` in
/// the user's half, an end below it wraps to more than any copy takes.
#[inline(always)]
fn stack_in_use(task: &Task, base: u64) -> u64 {
    let main = task.start_stack.wrapping_add(ABOVE_START_STACK);
    main.wrapping_sub(base).min(task.fs_base.wrapping_sub(base))
}

/// Walks the user frames into `room`, beginning in the copy of the stack, if there is one.
#[inline(always)]
pub(crate) fn walk(
    context: &Context,
    task: &Task,
    copy: &[AtomicU64],
    scratch: &[AtomicU64],
    room: &[AtomicU64],
) -> (usize, u8) {
    let Some(regs) = user_regs(task) else {
        return (0, abi::END_NO_USER_STACK);
    };
    let read = |address, into: &[AtomicU64]| {
        // Most stacks end well within a window. Reading on would be waste, or even a fault.
        let words = (stack_in_use(task, address) / 8).max(2) as usize;
        context.read_user(address, into.get(..words).unwrap_or(into))
    };
    Stack::new(task.sp & !7, copy, scratch, read).walk(&regs, room)
}

/// A claimed trace whose payload has been written.
pub(crate) struct Payload<'a> {
    pub(crate) claim: Claim,
    /// The words of stack in it.
    pub(crate) copied: usize,
    /// Those of them that come before any absent page.
    pub(crate) unbroken: &'a [AtomicU64],
}

impl<'a> Payload<'a> {
    /// Writes the name, and then up to `most` bytes of the stack.
    #[inline(never)]
    pub(crate) fn write(
        context: &Context,
        ring: Ring<'a>,
        task: &Task,
        most: usize,
        name: &[u8],
    ) -> Self {
        let base = task.sp & !7;
        let is_in_kernel_half = (base as i64) < 0;
        let in_use = if is_in_kernel_half {
            u64::MAX
        } else {
            stack_in_use(task, base)
        };
        let stack_bytes = in_use.min(most as u64) as usize & !7;
        let name_words = name.len().div_ceil(8);
        let claim = Claim::new(&ring, (name_words * 8 + stack_bytes) as u64);
        let payload = ring.payload(claim.payload, name_words * 8 + stack_bytes);
        let (for_name, for_stack) = payload.split_at_checked(name_words).unwrap_or_default();
        let shift_in = |word: u64, &byte: &u8| (word << 8) | u64::from(byte);
        for (word, bytes) in for_name.iter().zip(name.chunks(8)) {
            word.set(bytes.iter().rev().fold(0, shift_in));
        }
        let (copied, unbroken) = copy_stack(context, base, for_stack, in_use <= most as u64);
        Self {
            claim,
            copied,
            unbroken,
        }
    }
}

/// Copies the stack from `base` on. Returns how many words of `into` it filled, and those of them
/// that come before any absent page: the walk must not take its zeros for the end of the chain.
///
/// A large local array leaves pages that were never touched. Where the stack's end is known, such a
/// page reads as zeros and the copy goes on; otherwise it is taken for the end.
#[inline]
fn copy_stack<'a>(
    context: &Context,
    base: u64,
    into: &'a [AtomicU64],
    is_bounded: bool,
) -> (usize, &'a [AtomicU64]) {
    if into.is_empty() {
        return (0, into);
    }
    let mut done = context.read_user(base, into);
    let unbroken = into.get(..done).unwrap_or_default();
    while is_bounded && done < into.len() {
        let in_page = (base as usize).wrapping_add(done * 8) % PAGE_SIZE;
        for word in into.iter().skip(done).take((PAGE_SIZE - in_page) / 8) {
            word.set(0);
            done += 1;
        }
        let rest = into.get(done..).unwrap_or_default();
        done += context.read_user(base.wrapping_add(done as u64 * 8), rest);
    }
    (done, unbroken)
}
