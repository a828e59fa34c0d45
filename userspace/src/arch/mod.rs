//! Architecture support for the unwinder and the symbolizer, with one directory per architecture.
//!
//! Every build can process x86-64, i386 and arm64 binaries. On other architectures, stacks come
//! from the kernel's frame-pointer chain.

mod arm64;
mod flow;
mod frame_layout;
mod function_starts;
mod instruction_set;
mod machine;
mod register_layout;
mod registers;
mod x86;

pub use frame_layout::{FrameLayout, FrameLayouts};
pub use instruction_set::{Branch, Disassembled, InstructionSet, MAX_CALL_BYTES};
pub use machine::Machine;
pub use register_layout::{GENERAL_REGISTERS, RegisterSet};
pub use registers::Registers;

/// Whether samples on the host architecture can carry registers for the unwinder.
pub const CAN_UNWIND: bool = cfg!(any(
    target_arch = "x86_64",
    target_arch = "x86",
    target_arch = "aarch64"
));

/// The `sample_regs_user` mask: all general registers. The kernel module provides the same set.
pub const PERF_REGISTERS: u64 = if cfg!(target_arch = "aarch64") {
    arm64::PERF_REGISTERS
} else {
    x86::PERF_REGISTERS
};
