// SPDX-License-Identifier: GPL-2.0

//! The CPU and the task at the moment of a sample.

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicU64;

use kernel::prelude::*;

use super::layout::mirrors;
use super::target::Namespace;
use crate::abi::N_REGISTERS;

unsafe extern "C" {
    fn sysprof_current_task(namespace: *mut c_void, out: *mut Task);
    fn sysprof_user_registers(out: *mut u64);
    safe fn sysprof_interrupted_an_interrupt() -> bool;
    safe fn sysprof_user_address_mask() -> u64;
    safe fn sysprof_now() -> u64;
    fn sysprof_cpu() -> c_uint;
    fn sysprof_irq_save() -> usize;
    fn sysprof_irq_restore(flags: usize);
    fn sysprof_copy_from_user(to: *mut c_void, from: u64, size: usize) -> usize;
}

/// `struct sysprof_task`. The registers mean something only with `has_user_regs`.
#[repr(C)]
pub(crate) struct Task {
    pub(crate) ip: u64,
    pub(crate) sp: u64,
    pub(crate) bp: u64,
    /// On arm64, the link register.
    pub(crate) bx: u64,
    /// The main thread's first stack pointer.
    pub(crate) start_stack: u64,
    pub(crate) thread_pointer: u64,
    /// 0 for the idle task and for tasks outside the namespace.
    pub(crate) pid: i32,
    /// 0 for those too, and for a thread that has given up its id at the end of its exit.
    pub(crate) tid: i32,
    /// False for a kernel thread, in `execve`, and once an exiting task has lost its memory.
    pub(crate) has_user_regs: bool,
    /// Some of its return addresses may have been replaced.
    pub(crate) has_uretprobes: bool,
    pub(crate) is_64_bit: bool,
    pub(crate) in_syscall: bool,
}

mirrors!(Task = task: ip sp bp bx start_stack thread_pointer pid tid has_user_regs has_uretprobes is_64_bit in_syscall);

/// The bits that a user address can have.
pub(crate) fn user_address_mask() -> u64 {
    sysprof_user_address_mask()
}

/// Proof that interrupts are off, so that the code stays on its CPU and only an NMI can come
/// between. Whoever has one must not sleep, allocate or panic.
pub(crate) struct Context(PhantomData<*mut ()>);

impl Context {
    /// # Safety
    ///
    /// Interrupts stay off for as long as the value lives.
    pub(super) unsafe fn assume() -> Self {
        Self(PhantomData)
    }

    pub(crate) fn enter<R>(section: impl FnOnce(&Self) -> R) -> R {
        // SAFETY: The flags are restored below.
        let flags = unsafe { sysprof_irq_save() };
        // SAFETY: Interrupts are off until after the value's last use.
        let result = section(&unsafe { Self::assume() });
        // SAFETY: These are the flags that were saved above.
        unsafe { sysprof_irq_restore(flags) };
        result
    }

    pub(crate) fn cpu(&self) -> usize {
        // SAFETY: With interrupts off, the task cannot move.
        unsafe { sysprof_cpu() as usize }
    }

    /// `CLOCK_MONOTONIC` in nanoseconds.
    pub(crate) fn now(&self) -> u64 {
        sysprof_now()
    }

    /// Fills `place` with the running task, under the ids that it has in `namespace`.
    #[inline]
    pub(crate) fn task<'a>(
        &self,
        namespace: &Namespace,
        place: &'a mut MaybeUninit<Task>,
    ) -> &'a mut Task {
        // SAFETY: The namespace is alive, interrupts are off, and the call fills in every field.
        // Only the task itself changes its `mm`, and it is not running anything else now.
        unsafe {
            sysprof_current_task(namespace.as_ptr(), place.as_mut_ptr());
            place.assume_init_mut()
        }
    }

    /// Writes the running task's user registers in the ABI's order. Like those of a [`Task`], they
    /// mean something only for a user task.
    pub(crate) fn user_registers(&self, out: &[AtomicU64; N_REGISTERS]) {
        // SAFETY: `out` has room for all, and may be written through a shared reference.
        unsafe { sysprof_user_registers(out.as_ptr().cast_mut().cast()) };
    }

    /// Whether the running handler came in the middle of a softirq or of another interrupt's handler.
    pub(crate) fn interrupted_an_interrupt(&self) -> bool {
        sysprof_interrupted_an_interrupt()
    }

    /// Copies the running task's memory up to the first page that is absent or is a device's, and
    /// returns the number of whole words that it got.
    #[inline]
    pub(crate) fn read_user(&self, address: u64, into: &[AtomicU64]) -> usize {
        let size = size_of_val(into);
        // SAFETY: `into` has `size` bytes that may be written through a shared reference. The copy
        // checks the user address, and neither faults pages in nor sleeps.
        unsafe { sysprof_copy_from_user(into.as_ptr().cast_mut().cast(), address, size) / 8 }
    }
}
