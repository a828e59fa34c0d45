//! x86-64 assembly for `abi-check`.

use nix::errno::Errno;
use nix::sys::mman::MapFlags;

use super::{Loop, Registers};

/// The `mmap` flag for addresses that 32-bit code can use.
pub const LOW_MAPPING: MapFlags = MapFlags::MAP_32BIT;
/// Offset in [`Loop::Kernel`] of the instruction after the system call.
pub const AFTER_SYSCALL: u64 = 5;

pub fn loop_code(kind: Loop, address: u64) -> [u64; 2] {
    let bytes = match kind {
        // jmp .
        Loop::User | Loop::User32 => [0xeb, 0xfe, 0, 0, 0, 0, 0, 0],
        // mov eax, r8d; syscall; jmp start
        Loop::Kernel => [0x44, 0x89, 0xc0, 0x0f, 0x05, 0xeb, 0xf9, 0],
    };
    // A far pointer to the loop, whose segment selects 32-bit or 64-bit mode. `iretq` would also
    // work, but QEMU 7 emulates it wrongly in user mode.
    let segment = if kind == Loop::User32 { 0x23 } else { 0x33 };
    [u64::from_le_bytes(bytes), segment << 32 | address]
}

/// Loads `registers` and jumps to the loop at `code`. `buffer` is for the loop's `getrandom`.
///
/// # Safety
///
/// `code` must hold [`loop_code`], and `buffer` must point to `bytes` bytes that nothing else uses.
/// Both must stay mapped for ever. The thread must have blocked all signals.
pub unsafe fn enter_loop(code: u64, registers: Registers, buffer: u64, bytes: u64) -> ! {
    const SET_FS: u64 = 0x1002;
    // SAFETY: The thread never returns or runs a signal handler, so nothing needs its registers.
    unsafe {
        std::arch::asm!(
            "syscall",
            "mov rsp, r9", "mov rbp, r13", "mov rbx, r14", "mov rdi, r15", "mov rsi, r10",
            "jmp fword ptr [r12 + 8]",
            in("rax") libc::SYS_arch_prctl, in("rdi") SET_FS, in("rsi") registers.thread_pointer,
            in("r9") registers.sp, in("r12") code, in("r13") registers.bp, in("r14") registers.bx,
            in("r8") libc::SYS_getrandom, in("r15") buffer, in("r10") bytes, in("rdx") 0_u64,
            options(noreturn),
        )
    }
}

/// Returns the registers that [`enter_loop`] sets for a user loop, as (index in a sample, value).
pub fn loop_registers(code: u64, given: Registers, buffer: u64, bytes: u64) -> Vec<(usize, u64)> {
    let Registers { sp, bp, bx, .. } = given;
    let getrandom = libc::SYS_getrandom as u64;
    let low = [
        (0, 0),
        (1, bx),
        (3, 0),
        (4, bytes),
        (5, buffer),
        (6, bp),
        (7, sp),
        (8, code),
    ];
    let high = [
        (9, getrandom),
        (10, sp),
        (11, bytes),
        (13, code),
        (14, bp),
        (15, bx),
        (16, buffer),
    ];
    [&low[..], &high].concat()
}

/// Issues a 32-bit (compat) ioctl. Without 32-bit system calls, this raises `SIGSEGV`.
///
/// # Safety
///
/// The memory at `argument` must be valid for the ioctl's writes.
pub unsafe fn ioctl_32(fd: i32, number: u32, argument: u32) -> nix::Result<()> {
    const IOCTL: i32 = 54;
    let status: i32;
    // SAFETY: The caller guarantees the memory. The compiler reserves `rbx`, so it is swapped.
    unsafe {
        std::arch::asm!(
            "xchg rbx, {fd}", "int 0x80", "xchg rbx, {fd}",
            fd = inout(reg) i64::from(fd) => _,
            inout("eax") IOCTL => status, in("ecx") number, in("edx") argument,
            out("r8") _, out("r9") _, out("r10") _, out("r11") _,
        );
    }
    match status {
        0.. => Ok(()),
        _ => Err(Errno::from_raw(-status)),
    }
}
