//! x86-64 and i386 support: DWARF and perf register numbers, and machine code analysis.

mod code;
mod disassembly;
mod frame;
mod functions;

use gimli::{X86, X86_64};

use super::register_layout::{RegisterLayout, UnwindRegs};

/// `sample_regs_user`: ax, bx, cx, dx, si, di, bp, sp, ip and, on a 64-bit kernel, r8 to r15.
pub const PERF_REGISTERS: u64 = if cfg!(target_arch = "x86") {
    0x1ff
} else {
    0xff_01ff
};

const PERF: UnwindRegs<u32> = UnwindRegs {
    ip: 8,
    sp: 7,
    bp: 6,
    bx: 1,
};

pub static X86_64_LAYOUT: RegisterLayout = RegisterLayout {
    word_size: 8,
    dwarf: UnwindRegs {
        ip: X86_64::RA,
        sp: X86_64::RSP,
        bp: X86_64::RBP,
        bx: X86_64::RBX,
    },
    perf: PERF,
    perf_numbers: &[0, 3, 2, 1, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23],
    callee_saved: &[X86_64::R12, X86_64::R13, X86_64::R14, X86_64::R15],
    instruction_set: &code::X86Isa { bits: 64 },
};

pub static I386_LAYOUT: RegisterLayout = RegisterLayout {
    word_size: 4,
    dwarf: UnwindRegs {
        ip: X86::RA,
        sp: X86::ESP,
        bp: X86::EBP,
        bx: X86::EBX,
    },
    perf: PERF,
    perf_numbers: &[0, 2, 3, 1, 7, 6, 4, 5],
    callee_saved: &[X86::ESI, X86::EDI],
    instruction_set: &code::X86Isa { bits: 32 },
};
