//! arm64 support: DWARF and perf register numbers, and machine code analysis.

mod code;
mod decode;
mod frame;

use gimli::AArch64;

use super::register_layout::{RegisterLayout, UnwindRegs};

/// x0 to x30, sp and pc.
pub const PERF_REGISTERS: u64 = (1 << 33) - 1;

/// The unwinder uses x86's register names: `bp` is x29, and `bx` is x30, the link register.
pub static LAYOUT: RegisterLayout = RegisterLayout {
    word_size: 8,
    dwarf: UnwindRegs {
        ip: AArch64::PC,
        sp: AArch64::SP,
        bp: AArch64::X29,
        bx: AArch64::X30,
    },
    perf: UnwindRegs {
        ip: 32,
        sp: 31,
        bp: 29,
        bx: 30,
    },
    perf_numbers: &[
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24,
        25, 26, 27, 28, 29, 30, 31,
    ],
    // Compilers base the CFA on another register only while probing the stack, never at a call.
    callee_saved: &[],
    instruction_set: &code::Arm64Isa,
};
