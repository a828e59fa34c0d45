//! x86-64 and i386: registers, their DWARF and perf numbers, and the few instructions that we decode.

use gimli::{Register, X86, X86_64};
use object::elf;

/// A sample's user registers. The four that nearly every step needs are here. The values of the
/// others are kept apart, so that an event stays small.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    pub ip: u64,
    pub sp: u64,
    pub bp: u64,
    /// The dynamic linker's resolver keeps its frame here.
    pub bx: u64,
    pub is_32_bit: bool,
    /// Which values the sample has besides. They may repeat the four above.
    pub others: RegisterSet,
}

impl Registers {
    /// Stands in for `bp` or `bx`. No frame is at this address, so a step from it fails.
    pub const UNKNOWN: u64 = u64::MAX;
}

/// A set of registers: bit `n` stands for the one that perf numbers `n`. Their values are listed
/// lowest bit first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegisterSet(pub u32);

impl RegisterSet {
    pub const NONE: Self = Self(0);
    /// ax, bx, cx, dx, si, di, bp, sp and ip, then r8 to r15. A 32-bit kernel refuses the last eight.
    pub const GENERAL: Self = Self(if cfg!(target_arch = "x86") {
        0x1ff
    } else {
        0xff_01ff
    });

    pub fn count(self) -> usize {
        self.0.count_ones() as usize
    }

    /// The value of the register that perf numbers `bit`, out of the list for this set.
    #[inline]
    fn pick(self, bit: u32, values: &[u64]) -> Option<u64> {
        let index = Self(self.0 & ((1 << bit) - 1)).count();
        values
            .get(index)
            .copied()
            .filter(|_| self.0 >> bit & 1 == 1)
    }
}

/// Whether this machine's samples can carry registers for the unwinder.
pub const UNWINDS: bool = cfg!(any(target_arch = "x86_64", target_arch = "x86"));

/// What perf is asked for, as `sample_regs_user`.
pub const PERF_REGISTERS: u64 = RegisterSet::GENERAL.0 as u64;

/// The registers out of the values that perf gives for `mask`, and the values of their `others`.
#[inline]
pub fn registers_from_perf(
    mask: u64,
    values: &[u64],
    is_32_bit: bool,
) -> Option<(Registers, &[u64])> {
    // The bits above these are the vector registers, whose values come last.
    let others = RegisterSet(mask as u32);
    let [bx, bp, sp, ip] = match *values {
        // Our own recordings and `perf record`'s have all of the first nine: no bits need counting.
        [_, bx, _, _, _, _, bp, sp, ip, ..] if mask & 0x1ff == 0x1ff => [bx, bp, sp, ip],
        _ => {
            let value = |bit| others.pick(bit, values);
            let bx = value(1).unwrap_or(Registers::UNKNOWN);
            [bx, value(6)?, value(7)?, value(8)?]
        }
    };
    let registers = Registers {
        ip,
        sp,
        bp,
        bx,
        is_32_bit,
        others,
    };
    Some((registers, values.get(..others.count())?))
}

/// An instruction set that the unwinder knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    X86_64,
    I386,
}

/// DWARF's numbers for the registers in [`Registers`].
pub struct DwarfNumbers {
    pub ip: Register,
    pub sp: Register,
    pub bp: Register,
    pub bx: Register,
}

impl Machine {
    pub fn of_elf(machine: elf::Machine) -> Option<Self> {
        match machine {
            elf::EM_X86_64 => Some(Self::X86_64),
            elf::EM_386 => Some(Self::I386),
            _ => None,
        }
    }

    /// The size of a return address on the stack.
    pub fn word(self) -> u8 {
        match self {
            Self::X86_64 => 8,
            Self::I386 => 4,
        }
    }

    pub fn dwarf(self) -> DwarfNumbers {
        let (ip, sp, bp, bx) = match self {
            Self::X86_64 => (X86_64::RA, X86_64::RSP, X86_64::RBP, X86_64::RBX),
            Self::I386 => (X86::RA, X86::ESP, X86::EBP, X86::EBX),
        };
        DwarfNumbers { ip, sp, bp, bx }
    }

    /// The address of the slot through which the PLT stub at `address` jumps.
    pub fn plt_slot(self, stub: &[u8], address: u64, got: u64) -> Option<u64> {
        (0u64..).zip(stub.windows(6)).find_map(|(at, code)| {
            let operand = i64::from(i32::from_le_bytes(*code.last_chunk()?));
            match (self, code[0], code[1]) {
                (Self::X86_64, 0xff, 0x25) => {
                    Some(address.wrapping_add(at + 6).wrapping_add_signed(operand))
                }
                (Self::I386, 0xff, 0x25) => Some(u64::from(operand as u32)),
                (Self::I386, 0xff, 0xa3) => Some(got.wrapping_add_signed(operand)),
                _ => None,
            }
        })
    }

    /// Where the function at `address` goes, if it is nothing but a jump.
    pub fn jump_target(self, code: &[u8], address: u64) -> Option<u64> {
        let jump = match code {
            [0xf3, 0x0f, 0x1e, 0xfa | 0xfb, after_endbr @ ..] => after_endbr,
            _ => code,
        };
        let distance = match *jump {
            [0xe9, a, b, c, d] => i64::from(i32::from_le_bytes([a, b, c, d])),
            [0xeb, a] => i64::from(a as i8),
            _ => return None,
        };
        Some((address.wrapping_add(code.len() as u64)).wrapping_add_signed(distance))
    }
}
