//! x86-64 and i386: registers, their DWARF and perf numbers, and the few instructions that we decode.

use gimli::{Register, X86, X86_64};
use object::elf;

/// The user registers that unwinding needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    pub ip: u64,
    pub sp: u64,
    pub bp: u64,
    /// The dynamic linker's resolver keeps its frame here.
    pub bx: u64,
    pub is_32_bit: bool,
}

/// Whether this machine's samples can carry registers for the unwinder.
pub const UNWINDS: bool = cfg!(any(target_arch = "x86_64", target_arch = "x86"));

/// `sample_regs_user` for bx, bp, sp and ip, which perf numbers 1, 6, 7 and 8.
pub const PERF_REGISTERS: u64 = 1 << 1 | 1 << 6 | 1 << 7 | 1 << 8;

/// The registers out of the values that perf gives for `mask`, lowest bit first.
pub fn registers_from_perf(mask: u64, values: &[u64], is_32_bit: bool) -> Option<Registers> {
    let value = |bit: u32| {
        let index = (mask & ((1 << bit) - 1)).count_ones() as usize;
        values.get(index).copied().filter(|_| mask >> bit & 1 == 1)
    };
    Some(Registers {
        bx: value(1).unwrap_or(0),
        bp: value(6)?,
        sp: value(7)?,
        ip: value(8)?,
        is_32_bit,
    })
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
