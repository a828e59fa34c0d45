//! The processors whose code is unwound.

use gimli::Register;
use object::elf;

use super::facts::{Facts, Four};
use super::instruction_set::InstructionSet;
use super::{arm64, x86};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    X86_64,
    I386,
    Arm64,
}

/// The kernel's, on this machine.
impl Default for Machine {
    fn default() -> Self {
        Self::NATIVE
    }
}

impl Machine {
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") {
        Self::Arm64
    } else {
        Self::X86_64
    };

    pub fn of_elf(machine: elf::Machine) -> Option<Self> {
        match machine {
            elf::EM_X86_64 => Some(Self::X86_64),
            elf::EM_386 => Some(Self::I386),
            elf::EM_AARCH64 => Some(Self::Arm64),
            _ => None,
        }
    }

    /// By what `uname -m` says. A 32-bit x86 kernel numbers its registers as a 64-bit one does.
    pub fn of_kernel(name: &str) -> Option<Self> {
        match name {
            "x86_64" | "i386" | "i686" => Some(Self::X86_64),
            "aarch64" | "arm64" => Some(Self::Arm64),
            _ => None,
        }
    }

    /// That of a task under a kernel for this machine. 32-bit Arm code is not unwound.
    #[inline]
    pub fn of_task(self, is_32_bit: bool) -> Option<Self> {
        match self {
            _ if !is_32_bit => Some(self),
            Self::X86_64 | Self::I386 => Some(Self::I386),
            Self::Arm64 => None,
        }
    }

    #[inline]
    pub fn facts(self) -> &'static Facts {
        match self {
            Self::X86_64 => &x86::X86_64_FACTS,
            Self::I386 => &x86::I386_FACTS,
            Self::Arm64 => &arm64::FACTS,
        }
    }

    /// The size of a return address on the stack.
    #[inline]
    pub fn word(self) -> u8 {
        self.facts().word
    }

    /// Whether a call leaves its return address in a register, which stands in `bx`'s place.
    #[inline]
    pub fn has_link_register(self) -> bool {
        self == Self::Arm64
    }

    pub fn dwarf(self) -> &'static Four<Register> {
        &self.facts().dwarf
    }

    pub fn callee_saved(self) -> &'static [Register] {
        self.facts().callee_saved
    }

    pub fn instructions(self) -> &'static dyn InstructionSet {
        self.facts().instructions
    }
}
