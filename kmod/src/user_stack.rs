// SPDX-License-Identifier: GPL-2.0

//! Reads the current task's user stack, both for the in-kernel stack walkers and for the stack copy
//! that a sample carries to user space. IRQ or NMI context.

use core::sync::atomic::AtomicU64;

use kernel::page::PAGE_SIZE;

use crate::abi::protocol::{Claim, Word};
use crate::abi::table::Frame;
use crate::abi::{Ring, SysprofUnwind, N_REGISTERS};
use crate::arch;
use crate::fp_walk::{Stack, UserRegs};
use crate::sys::context::{Context, Task};
use crate::uretprobe::Uretprobes;

/// Words that a walker reads at a time. A smaller buffer needs more reads, and a larger one reads
/// more words that are never used.
pub(crate) const WALK_BUFFER_WORDS: usize = 2048 / 8;
/// Enough for any single unwind step, even at the end of a stack.
const MIN_READ_WORDS: usize = 8;
/// Bytes above `mm->start_stack` that an unwinder may need.
const ABOVE_START_STACK: u64 = 16;
/// Index of `x30` in a payload's registers.
const LINK_REGISTER: usize = 30;

/// The result of unwinding with tables.
pub(crate) struct Unwound {
    pub(crate) summary: SysprofUnwind,
    /// The frame from which user space must continue, or `None` if unwinding finished.
    pub(crate) resume_frame: Option<Frame>,
    /// Copy the stack from the sampled frame, not from `resume_frame`.
    pub(crate) needs_restart: bool,
    /// Wake the ring's consumer immediately, so that it uploads the missing unwind rules.
    pub(crate) wakes_consumer: bool,
}

impl From<Frame> for UserRegs {
    #[inline(always)]
    fn from(Frame { ip, sp, bp, bx }: Frame) -> Self {
        Self {
            ip,
            sp,
            bp,
            bx,
            is_32_bit: false,
        }
    }
}

/// Returns the task's user registers, or `None` if it has none that match its `mm`.
#[inline(always)]
pub(crate) fn user_regs(task: &Task) -> Option<UserRegs> {
    let Task { ip, sp, bp, bx, .. } = *task;
    task.has_user_regs.then_some(UserRegs {
        ip,
        sp,
        bp,
        bx,
        is_32_bit: !task.is_64_bit,
    })
}

/// Returns the bytes from `base` to the top of the stack: `start_stack` for the main thread, and
/// otherwise the thread pointer, which thread libraries put above the stack. If a candidate top is
/// below the user address `base`, the subtraction wraps to a value larger than any stack copy.
#[inline(always)]
pub(crate) fn bytes_to_stack_top(task: &Task, base: u64) -> u64 {
    let main = task.start_stack.wrapping_add(ABOVE_START_STACK);
    main.wrapping_sub(base)
        .min(task.thread_pointer.wrapping_sub(base))
}

/// Copies stack memory and undoes uretprobes in the copy. Returns the number of words copied.
#[inline(always)]
pub(crate) fn read_stack(context: &Context, task: &Task, base: u64, into: &[AtomicU64]) -> usize {
    let count = context.read_user(base, into);
    if task.has_uretprobes {
        restore_return_addresses(context, task, base, into.get(..count).unwrap_or_default());
    }
    count
}

#[cold]
fn restore_return_addresses(context: &Context, task: &Task, base: u64, words: &[AtomicU64]) {
    if arch::HAS_LINK_REGISTER {
        context.restore_saved_lrs(base, words);
    } else {
        context.restore_pushed(base, words, task.is_64_bit);
    }
}

/// Fills a walker's read buffer from `address`. Returns the number of words copied.
#[inline(always)]
pub(crate) fn fill_buffer(
    context: &Context,
    task: &Task,
    address: u64,
    mut into: &[AtomicU64],
) -> usize {
    if into.len() > MIN_READ_WORDS {
        // Most stacks end well inside one buffer. Reading past the end wastes time and may fault.
        let words = ((bytes_to_stack_top(task, address) / 8) as usize).max(MIN_READ_WORDS);
        into = into.get(..words).unwrap_or(into);
    }
    read_stack(context, task, address, into)
}

/// Returns the stack for a frame-pointer walk from `regs`, which starts with the words already in
/// `stack_copy`.
#[inline(always)]
pub(crate) fn stack<'a>(
    context: &'a Context,
    task: &'a Task,
    regs: &UserRegs,
    stack_copy: &'a [AtomicU64],
    scratch: &'a [AtomicU64],
) -> Stack<'a, impl FnMut(u64, &[AtomicU64]) -> usize + 'a> {
    let read = |address, into: &[AtomicU64]| fill_buffer(context, task, address, into);
    Stack::new(regs.sp & !7, stack_copy, scratch, read)
}

/// A sample's variable-length data: file path, stack copy, then registers.
pub(crate) struct Payload<'a> {
    pub(crate) file_path: &'a [u8],
    /// Start address of the stack copy.
    pub(crate) sp: u64,
    pub(crate) max_stack_bytes: usize,
    pub(crate) has_registers: bool,
    /// If the stack does not fit, copy its innermost and outermost parts, half each. The usual
    /// cause is a single large frame in between, which user space can then step over.
    pub(crate) copy_both_ends: bool,
}

pub(crate) struct Copied<'a> {
    pub(crate) words: usize,
    /// The stack copy up to the first non-present page or gap.
    pub(crate) prefix: &'a [AtomicU64],
    /// Bytes omitted between the two halves of the stack copy.
    pub(crate) gap: u32,
}

impl Payload<'_> {
    #[inline(never)]
    pub(crate) fn write<'a>(
        &self,
        context: &Context,
        task: &Task,
        ring: Ring<'a>,
        claim: &mut Claim,
    ) -> Copied<'a> {
        let base = self.sp & !7;
        let is_in_kernel_half = (base as i64) < 0;
        let stack_size = if is_in_kernel_half {
            u64::MAX
        } else {
            bytes_to_stack_top(task, base)
        };
        let max_bytes = self.max_stack_bytes as u64;
        let stack_bytes = stack_size.min(max_bytes) as usize & !7;
        let path_words = self.file_path.len().div_ceil(8);
        let register_words = if self.has_registers { N_REGISTERS } else { 0 };
        let bytes = (path_words + register_words) * 8 + stack_bytes;
        claim.reserve(&ring, bytes as u64);

        let payload = ring.payload(claim.payload, bytes);
        let (for_path, rest) = payload.split_at_checked(path_words).unwrap_or_default();
        let shift_in = |word: u64, &byte: &u8| (word << 8) | u64::from(byte);
        for (word, bytes) in for_path.iter().zip(self.file_path.chunks(8)) {
            word.set(bytes.iter().rev().fold(0, shift_in));
        }
        let for_stack = rest.get(..stack_bytes / 8).unwrap_or_default();
        // An excess above 4 GB is not real: it means that the top of this stack is unknown.
        let excess = u32::try_from((stack_size & !7).saturating_sub(max_bytes));
        let copied = match excess {
            Ok(gap @ 1..) if self.copy_both_ends => copy_ends(context, task, base, for_stack, gap),
            _ => copy_stack(context, task, base, for_stack, stack_size <= max_bytes),
        };
        let for_registers = rest
            .get(copied.words..)
            .and_then(|after| after.first_chunk());
        if let Some(registers) = for_registers.filter(|_| self.has_registers) {
            context.user_registers(registers);
            // Only arm64 has this index. There, `task.bx` is the link register with any uretprobe
            // undone.
            if let Some(lr) = registers.get(LINK_REGISTER) {
                lr.set(task.bx);
            }
        }
        copied
    }
}

/// Fills the first half of `into` from `base`, skips `gap` bytes, and fills the second half.
#[cold]
fn copy_ends<'a>(
    context: &Context,
    task: &Task,
    base: u64,
    into: &'a [AtomicU64],
    gap: u32,
) -> Copied<'a> {
    let (inner, outer) = into.split_at_checked(into.len() / 2).unwrap_or_default();
    let skipped = (size_of_val(inner) as u64).wrapping_add(gap.into());
    copy_stack(context, task, base.wrapping_add(skipped), outer, true);
    Copied {
        words: into.len(),
        prefix: copy_stack(context, task, base, inner, true).prefix,
        gap,
    }
}

/// Copies the stack from `base`. Large local arrays leave non-present pages. If `is_top_known`,
/// such a page is zero-filled and the copy continues; otherwise the copy ends there. The
/// frame-pointer walk gets only the contiguous prefix, because it would mistake those zeros for the
/// end of the chain.
#[inline]
fn copy_stack<'a>(
    context: &Context,
    task: &Task,
    base: u64,
    into: &'a [AtomicU64],
    is_top_known: bool,
) -> Copied<'a> {
    let mut done = if into.is_empty() {
        0
    } else {
        read_stack(context, task, base, into)
    };
    let prefix = into.get(..done).unwrap_or_default();
    while is_top_known && done < into.len() {
        let in_page = (base as usize).wrapping_add(done * 8) % PAGE_SIZE;
        for word in into.iter().skip(done).take((PAGE_SIZE - in_page) / 8) {
            word.set(0);
            done += 1;
        }
        let rest = into.get(done..).unwrap_or_default();
        done += read_stack(context, task, base.wrapping_add(done as u64 * 8), rest);
    }
    Copied {
        words: done,
        prefix,
        gap: 0,
    }
}
