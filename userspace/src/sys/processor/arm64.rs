//! The assembly of `abi-check` for arm64. Here a 64-bit process cannot run 32-bit code.

use nix::errno::Errno;
use nix::sys::mman::MapFlags;

use super::{Loop, Registers};

pub const LOW_MAPPING: MapFlags = MapFlags::empty();
/// How far into [`Loop::Kernel`] its system call returns.
pub const AFTER_SYSCALL: u64 = 8;

/// The words of a loop.
pub fn loop_code(kind: Loop, _address: u64) -> [u64; 2] {
    match kind {
        // b .
        Loop::User | Loop::User32 => [0x1400_0000, 0],
        // mov x0, x15; svc #0; b start
        Loop::Kernel => [0xd400_0001 << 32 | 0xaa0f_03e0, 0x17ff_fffe],
    }
}

/// Turns this thread into the loop at `code`.
///
/// # Safety
///
/// `code` has [`loop_code`], and `buffer` has `bytes` that nothing else uses; both stay for ever. The
/// thread has blocked all signals.
pub unsafe fn enter_loop(code: u64, registers: Registers, buffer: u64, bytes: u64) -> ! {
    // SAFETY: The thread never returns to Rust or runs a handler, so nothing depends on its registers.
    unsafe {
        std::arch::asm!(
            // The loop was written as data, and fits one cache line.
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

/// What [`enter_loop`] leaves in a user loop's registers, each with its place in a payload.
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

/// There is no such call: it gives `ENOSYS`.
///
/// # Safety
///
/// None is needed here.
pub unsafe fn ioctl_32(_fd: i32, _number: u32, _argument: u32) -> nix::Result<()> {
    Err(Errno::ENOSYS)
}
