// SPDX-License-Identifier: GPL-2.0

//! Access to the current CPU, task and user memory from an overflow handler, with IRQs disabled.

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicU64;

use kernel::prelude::*;

use super::layout::assert_layout;
use super::target::Namespace;
use crate::abi::N_REGISTERS;

unsafe extern "C" {
    fn sysprof_current_task(namespace: *mut c_void, out: *mut Task);
    fn sysprof_user_registers(out: *mut u64);
    safe fn sysprof_in_nested_irq() -> bool;
    safe fn sysprof_user_address_mask() -> u64;
    safe fn sysprof_now() -> u64;
    fn sysprof_cpu() -> c_uint;
    fn sysprof_irq_save() -> usize;
    fn sysprof_irq_restore(flags: usize);
    fn sysprof_copy_from_user(to: *mut c_void, from: u64, size: usize) -> usize;
}

/// `struct sysprof_task`. The registers are valid only if `has_user_regs` is set.
#[repr(C)]
pub(crate) struct Task {
    pub(crate) ip: u64,
    pub(crate) sp: u64,
    pub(crate) bp: u64,
    /// `rbx`, or the link register on arm64.
    pub(crate) bx: u64,
    /// Initial stack pointer of the main thread.
    pub(crate) start_stack: u64,
    pub(crate) thread_pointer: u64,
    /// 0 for the idle task and for tasks outside the PID namespace.
    pub(crate) pid: i32,
    /// 0 whenever `pid` is 0, and for an exiting thread that has released its ID.
    pub(crate) tid: i32,
    /// False for a kernel thread, during `execve`, and after an exiting task has dropped its `mm`.
    pub(crate) has_user_regs: bool,
    /// Uretprobes may have replaced some return addresses.
    pub(crate) has_uretprobes: bool,
    pub(crate) is_64_bit: bool,
    pub(crate) in_syscall: bool,
}

assert_layout!(Task = task: ip sp bp bx start_stack thread_pointer pid tid has_user_regs has_uretprobes is_64_bit in_syscall);

pub(crate) fn user_address_mask() -> u64 {
    sysprof_user_address_mask()
}

/// Token proving that IRQs are disabled, so the code cannot migrate and only an NMI can interrupt
/// it. Code that holds one must not sleep, allocate or panic.
pub(crate) struct Context(PhantomData<*mut ()>);

impl Context {
    /// # Safety
    ///
    /// IRQs must stay disabled for the value's lifetime.
    pub(super) unsafe fn assume() -> Self {
        Self(PhantomData)
    }

    pub(crate) fn enter<R>(section: impl FnOnce(&Self) -> R) -> R {
        // SAFETY: The flags are restored below.
        let flags = unsafe { sysprof_irq_save() };
        // SAFETY: IRQs are disabled until after the value's last use.
        let result = section(&unsafe { Self::assume() });
        // SAFETY: These are the flags saved above.
        unsafe { sysprof_irq_restore(flags) };
        result
    }

    pub(crate) fn cpu(&self) -> usize {
        // SAFETY: The task cannot migrate while IRQs are disabled.
        unsafe { sysprof_cpu() as usize }
    }

    /// Returns `CLOCK_MONOTONIC` in nanoseconds.
    pub(crate) fn now(&self) -> u64 {
        sysprof_now()
    }

    /// Fills `out` with the current task's state, and its IDs in `namespace`.
    #[inline]
    pub(crate) fn task<'a>(
        &self,
        namespace: &Namespace,
        out: &'a mut MaybeUninit<Task>,
    ) -> &'a mut Task {
        // SAFETY: The namespace is alive, IRQs are disabled, and the call initialises every field.
        // Only the task itself changes its `mm`, and it is running this code.
        unsafe {
            sysprof_current_task(namespace.as_ptr(), out.as_mut_ptr());
            out.assume_init_mut()
        }
    }

    /// Writes the current task's user `pt_regs` in the ABI's order. Valid only for a user task.
    pub(crate) fn user_registers(&self, out: &[AtomicU64; N_REGISTERS]) {
        // SAFETY: `out` is large enough, and atomics may be written through a shared reference.
        unsafe { sysprof_user_registers(out.as_ptr().cast_mut().cast()) };
    }

    /// Returns whether this overflow handler interrupted a softirq or another IRQ handler.
    pub(crate) fn in_nested_irq(&self) -> bool {
        sysprof_in_nested_irq()
    }

    /// Copies user memory up to the first non-present or device page. Returns the words copied.
    #[inline]
    pub(crate) fn read_user(&self, address: u64, into: &[AtomicU64]) -> usize {
        let size = size_of_val(into);
        // SAFETY: `into` is `size` bytes of atomics, writable through a shared reference. The copy
        // checks the user address, and neither faults pages in nor sleeps.
        unsafe { sysprof_copy_from_user(into.as_ptr().cast_mut().cast(), address, size) / 8 }
    }
}
