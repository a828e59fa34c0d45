//! What `abi-check` needs in assembly, a file for each processor.

#[cfg_attr(target_arch = "x86_64", path = "x86.rs")]
#[cfg_attr(target_arch = "aarch64", path = "arm64.rs")]
mod native;

pub use native::*;

/// An endless loop that touches no memory of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loop {
    User,
    User32,
    /// Spends nearly all its time in a system call.
    Kernel,
}

/// The registers with which a loop runs. They need not point at anything.
#[derive(Clone, Copy, Default)]
pub struct Registers {
    pub sp: u64,
    pub bp: u64,
    /// On arm64, the link register.
    pub bx: u64,
    pub thread_pointer: u64,
}
