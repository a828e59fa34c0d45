//! arm64 assembly for `abi-check`. On arm64, a 64-bit process cannot run 32-bit code.

use nix::errno::Errno;
use nix::sys::mman::MapFlags;

use super::{Loop, Registers};

/// `mmap` flags for memory that 32-bit code can address. None are needed, as there is no such code.
pub const LOW_MAPPING: MapFlags = MapFlags::empty();
/// Offset in [`Loop::Kernel`] of the instruction after the system call.
pub const AFTER_SYSCALL: u64 = 8;

pub fn loop_code(kind: Loop, _address: u64) -> [u64; 2] {
    match kind {
        // b .
        Loop::User | Loop::User32 => [0x1400_0000, 0],
        // mov x0, x15; svc #0; b start
        Loop::Kernel => [0xd400_0001 << 32 | 0xaa0f_03e0, 0x17ff_fffe],
    }
}

/// Loads `registers` and jumps to the loop at `code`.
///
/// # Safety
///
/// `code` must hold [`loop_code`], and `buffer` must point to `bytes` bytes that nothing else uses.
/// Both must stay mapped for ever. The thread must have blocked all signals.
pub unsafe fn enter_loop(code: u64, registers: Registers, buffer: u64, bytes: u64) -> ! {
    // SAFETY: The thread never returns or runs a signal handler, so nothing needs its registers.
    unsafe {
        std::arch::asm!(
            // Sync the instruction cache: the loop was written as data, and fits one cache line.
            "dc cvau, x12", "dsb ish", "ic ivau, x12", "dsb ish", "isb",
            "msr tpidr_el0, x10", "mov sp, x9", "mov x29, x13", "mov x30, x14",
            "br x12",
            in("x9") registers.sp, in("x10") registers.thread_pointer, in("x12") code,
            in("x13") registers.bp, in("x14") registers.bx,
            in("x8") libc::SYS_getrandom, in("x15") buffer, in("x1") bytes, in("x2") 0_u64,
            options(noreturn),
        )
    }
}

/// Returns the registers that [`enter_loop`] sets for a user loop, as (register number, value).
pub fn loop_registers(code: u64, given: Registers, buffer: u64, bytes: u64) -> Vec<(usize, u64)> {
    let Registers { sp, bp, bx, .. } = given;
    let getrandom = libc::SYS_getrandom as u64;
    let low = [
        (1, bytes),
        (2, 0),
        (8, getrandom),
        (9, sp),
        (12, code),
        (13, bp),
        (14, bx),
    ];
    let high = [(15, buffer), (29, bp), (30, bx), (31, sp), (32, code)];
    [&low[..], &high].concat()
}

/// Returns `ENOSYS`: a 64-bit process cannot make compat system calls.
///
/// # Safety
///
/// Always safe. It is `unsafe` to match the x86 signature.
pub unsafe fn ioctl_32(_fd: i32, _number: u32, _argument: u32) -> nix::Result<()> {
    Err(Errno::ENOSYS)
}
