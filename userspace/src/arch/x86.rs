//! x86-64 and i386: registers, and their DWARF and perf numbers.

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
    /// Stands in for a register's value. No frame is at this address, so a step from it fails.
    pub const UNKNOWN: u64 = u64::MAX;

    pub fn machine(&self) -> Machine {
        if self.is_32_bit {
            Machine::I386
        } else {
            Machine::X86_64
        }
    }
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

    /// The DWARF numbers of the registers that a function has to preserve, besides `bp` and `bx`.
    pub fn callee_saved(self) -> &'static [Register] {
        match self {
            Self::X86_64 => &[X86_64::R12, X86_64::R13, X86_64::R14, X86_64::R15],
            Self::I386 => &[X86::ESI, X86::EDI],
        }
    }

    /// The values of a sample's general registers by their DWARF numbers, with
    /// [`Registers::UNKNOWN`] for those that are not in `set`.
    pub fn by_dwarf_number(self, set: RegisterSet, values: &[u64]) -> [u64; GENERAL_REGISTERS] {
        let perf_numbers: &[u32] = match self {
            Self::X86_64 => &[0, 3, 2, 1, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23],
            Self::I386 => &[0, 2, 3, 1, 7, 6, 4, 5],
        };
        let mut all = [Registers::UNKNOWN; GENERAL_REGISTERS];
        for (place, &bit) in all.iter_mut().zip(perf_numbers) {
            *place = set.pick(bit, values).unwrap_or(Registers::UNKNOWN);
        }
        all
    }
}

/// DWARF numbers the general registers from 0 up to this.
pub const GENERAL_REGISTERS: usize = 16;

/// Where the `ucontext_t` that a 64-bit signal handler returns to has the interrupted registers.
pub mod signal_context {
    pub const BP: u64 = 120;
    pub const BX: u64 = 128;
    pub const SP: u64 = 160;
    pub const IP: u64 = 168;
}
