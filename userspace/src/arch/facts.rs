//! The form in which each processor describes its registers.

use gimli::Register;
use sysprof_abi::table::Frame;

use super::instruction_set::InstructionSet;

/// DWARF numbers the general registers from 0 up to this, at most.
pub const GENERAL_REGISTERS: usize = 32;

/// One thing for each of the four registers that nearly every step needs.
pub struct Four<T> {
    pub ip: T,
    pub sp: T,
    pub bp: T,
    pub bx: T,
}

pub struct Facts {
    /// The size of an address.
    pub word: u8,
    pub dwarf: Four<Register>,
    pub perf: Four<u32>,
    /// perf's number of each general register, by DWARF's.
    pub perf_numbers: &'static [u32],
    /// Those beside `bp` and `bx` that a function has to preserve and that a later row may need.
    pub callee_saved: &'static [Register],
    /// How far above `sp` a signal trampoline has the interrupted registers, for 64-bit code.
    pub signal_frame: Frame,
    pub instructions: &'static dyn InstructionSet,
}

/// A set of registers: bit `n` stands for the one that perf numbers `n`. Their values are listed
/// lowest bit first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegisterSet(pub u32);

impl RegisterSet {
    pub const NONE: Self = Self(0);

    pub fn count(self) -> usize {
        self.0.count_ones() as usize
    }
}

/// The value of the register that perf numbers `bit`, out of the list for `mask`.
#[inline]
pub fn pick(mask: u64, bit: u32, values: &[u64]) -> Option<u64> {
    let index = (mask & ((1 << bit) - 1)).count_ones() as usize;
    values.get(index).copied().filter(|_| mask >> bit & 1 == 1)
}
