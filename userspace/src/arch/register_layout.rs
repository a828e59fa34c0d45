//! Types that describe an architecture's registers: their DWARF and perf numbers and their roles.

use gimli::Register;

use super::instruction_set::InstructionSet;

/// Upper bound on the DWARF numbers of general registers.
pub const GENERAL_REGISTERS: usize = 32;

/// One value for each register that nearly every unwind step needs. The names are x86's: on arm64,
/// `bp` is x29 and `bx` is the link register.
pub struct UnwindRegs<T> {
    pub ip: T,
    pub sp: T,
    pub bp: T,
    pub bx: T,
}

pub struct RegisterLayout {
    /// Address size in bytes.
    pub word_size: u8,
    pub dwarf: UnwindRegs<Register>,
    pub perf: UnwindRegs<u32>,
    /// perf register numbers, indexed by DWARF number.
    pub perf_numbers: &'static [u32],
    /// Callee-saved registers, other than `bp` and `bx`, that a caller's CFI may refer to.
    pub callee_saved: &'static [Register],
    pub instruction_set: &'static dyn InstructionSet,
}

/// A bit mask of perf register numbers. The registers' values are stored lowest bit first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegisterSet(pub u32);

impl RegisterSet {
    pub const NONE: Self = Self(0);

    pub fn count(self) -> usize {
        self.0.count_ones() as usize
    }
}

/// Returns the value of perf register `bit` from `values`, which holds the registers in `mask`.
#[inline]
pub fn register_value(mask: u64, bit: u32, values: &[u64]) -> Option<u64> {
    let index = (mask & ((1 << bit) - 1)).count_ones() as usize;
    values.get(index).copied().filter(|_| mask >> bit & 1 == 1)
}
