//! Assembly helpers for `abi-check`, with one file per architecture.

#[cfg_attr(target_arch = "x86_64", path = "x86.rs")]
#[cfg_attr(target_arch = "aarch64", path = "arm64.rs")]
mod native;

pub use native::*;

/// Where a test thread's endless loop runs. The loop's user-mode code accesses no memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loop {
    User,
    User32,
    /// Spends nearly all its time in a system call.
    Kernel,
}

/// Register values for a loop. They need not be valid addresses.
#[derive(Clone, Copy, Default)]
pub struct Registers {
    pub sp: u64,
    pub bp: u64,
    /// On arm64, the link register.
    pub bx: u64,
    pub thread_pointer: u64,
}
