//! Runs a few instructions with forged `sp`, `bp` and `bx` registers. On arm64, `bp` means `x29`
//! and `bx` means the link register.

use std::arch::asm;
use std::sync::atomic::AtomicU64;

#[derive(Clone, Copy, Debug, Default)]
pub struct Registers {
    pub sp: u64,
    pub bp: u64,
    pub bx: u64,
}

impl Registers {
    pub fn with_sp(sp: u64) -> Self {
        Self { sp, bp: 0, bx: 0 }
    }
}

/// Loads `registers`, stores to `word` (which faults if its page is untouched), then spins.
pub fn run_with(registers: Registers, word: &AtomicU64, spins: u64) {
    // SAFETY: The registers are restored, the code in between uses no stack, and this program's
    // only signal handlers run on an alternate stack. The store is atomic.
    unsafe {
        #[cfg(target_arch = "aarch64")]
        asm!(
            "mov x12, sp", "mov x13, x29",
            "mov sp, x8", "mov x29, x9",
            "str x14, [x11]",
            "2:", "subs x10, x10, 1", "b.cs 2b",
            "mov sp, x12", "mov x29, x13",
            in("x8") registers.sp,
            in("x9") registers.bp,
            inout("x30") registers.bx => _,
            inout("x10") spins => _,
            in("x11") word.as_ptr(),
            in("x14") 1_u64,
            out("x12") _,
            out("x13") _,
        );
        #[cfg(target_arch = "x86_64")]
        asm!(
            "xchg rsp, r8", "xchg rbp, r9", "xchg rbx, r10",
            "mov qword ptr [rdi], 1",
            "2:", "sub rcx, 1", "jnc 2b",
            "mov rsp, r8", "mov rbp, r9", "mov rbx, r10",
            inout("r8") registers.sp => _,
            inout("r9") registers.bp => _,
            inout("r10") registers.bx => _,
            inout("rcx") spins => _,
            in("rdi") word.as_ptr(),
        );
    }
}
