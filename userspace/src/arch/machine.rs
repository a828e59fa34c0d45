//! The architectures whose code can be unwound.

use gimli::Register;
use object::elf;

use super::instruction_set::InstructionSet;
use super::register_layout::{RegisterLayout, UnwindRegs};
use super::{arm64, x86};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    X86_64,
    I386,
    Arm64,
}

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

    /// Parses `uname -m`. A 32-bit x86 kernel uses the same perf register numbers as a 64-bit one.
    pub fn of_kernel(name: &str) -> Option<Self> {
        match name {
            "x86_64" | "i386" | "i686" => Some(Self::X86_64),
            "aarch64" | "arm64" => Some(Self::Arm64),
            _ => None,
        }
    }

    /// Returns a task's architecture under a kernel of `self`. `None` for 32-bit Arm (unsupported).
    #[inline]
    pub fn of_task(self, is_32_bit: bool) -> Option<Self> {
        match self {
            _ if !is_32_bit => Some(self),
            Self::X86_64 | Self::I386 => Some(Self::I386),
            Self::Arm64 => None,
        }
    }

    #[inline]
    pub fn layout(self) -> &'static RegisterLayout {
        match self {
            Self::X86_64 => &x86::X86_64_LAYOUT,
            Self::I386 => &x86::I386_LAYOUT,
            Self::Arm64 => &arm64::LAYOUT,
        }
    }

    /// Returns the size in bytes of a return address on the stack.
    #[inline]
    pub fn word_size(self) -> u8 {
        self.layout().word_size
    }

    /// Returns whether calls put the return address in a link register, which the unwinder keeps in
    /// its `bx` field.
    #[inline]
    pub fn has_link_register(self) -> bool {
        self == Self::Arm64
    }

    pub fn dwarf_numbers(self) -> &'static UnwindRegs<Register> {
        &self.layout().dwarf
    }

    pub fn callee_saved(self) -> &'static [Register] {
        self.layout().callee_saved
    }

    pub fn instruction_set(self) -> &'static dyn InstructionSet {
        self.layout().instruction_set
    }
}
