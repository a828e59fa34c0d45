//! Endless loops that run with arbitrary register values, for `abi-check` to sample in a child.

use nix::sys::mman::ProtFlags;
use nix::sys::signal::SigSet;

use super::asm::{self, Loop, Registers};
use super::memory::Memory;

/// Size of the buffer that [`Loop::Kernel`] passes to `getrandom`.
const BUFFER_BYTES: usize = 64 << 10;

/// A loop's machine code, ready to run.
pub struct Spinner {
    kind: Loop,
    code: Memory,
    offset: usize,
    buffer: Memory,
}

impl Spinner {
    pub fn new(kind: Loop) -> nix::Result<Self> {
        Self::in_memory(kind, Memory::low(16)?, 0)
    }

    /// Writes the loop at `offset`, a multiple of 16 in the first page of `code`. That mapping must
    /// be addressable by 32-bit code.
    pub fn in_memory(kind: Loop, code: Memory, offset: usize) -> nix::Result<Self> {
        let [first, second] = asm::loop_code(kind, code.address() + offset as u64);
        code.store(offset, first);
        code.store(offset + 8, second);
        code.protect(0, ProtFlags::PROT_READ | ProtFlags::PROT_EXEC)?;
        Ok(Self {
            kind,
            code,
            offset,
            buffer: Memory::low(BUFFER_BYTES)?,
        })
    }

    fn start(&self) -> u64 {
        self.code.address() + self.offset as u64
    }

    /// Returns the user IP that samples of the loop report.
    pub fn ip(&self) -> u64 {
        match self.kind {
            Loop::Kernel => self.start() + asm::AFTER_SYSCALL,
            Loop::User | Loop::User32 => self.start(),
        }
    }

    /// Returns the known registers of a user-mode loop, as (register number, value).
    pub fn known_registers(&self, given: Registers) -> Vec<(usize, u64)> {
        let buffer = self.buffer.address();
        asm::loop_registers(self.start(), given, buffer, BUFFER_BYTES as u64)
    }

    /// Leaks the memory, and returns a closure that enters the loop on the calling thread.
    pub fn leak(self, registers: Registers) -> impl FnOnce() + Send {
        let (code, buffer) = (self.start(), self.buffer.address());
        std::mem::forget(self);
        move || {
            SigSet::all()
                .thread_block()
                .expect("signals can be blocked");
            // SAFETY: The code and the buffer are never unmapped, and signals are blocked.
            unsafe { asm::enter_loop(code, registers, buffer, BUFFER_BYTES as u64) }
        }
    }
}
