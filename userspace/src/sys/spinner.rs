//! Loops that run with made-up registers, for a child process that has no further use for its own.

use nix::sys::mman::ProtFlags;
use nix::sys::signal::SigSet;

use super::memory::Memory;
use super::processor::{self, Loop, Registers};

/// What [`Loop::Kernel`] has the kernel fill.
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

    /// Writes the loop to a multiple of 16 in the first page of `code`, which is low memory.
    pub fn in_memory(kind: Loop, code: Memory, offset: usize) -> nix::Result<Self> {
        let [first, second] = processor::loop_code(kind, code.address() + offset as u64);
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

    /// The user instruction pointer that samples of the loop have.
    pub fn ip(&self) -> u64 {
        match self.kind {
            Loop::Kernel => self.start() + processor::AFTER_SYSCALL,
            Loop::User | Loop::User32 => self.start(),
        }
    }

    /// The registers of a user loop whose values are known, each with its place in a payload.
    pub fn known_registers(&self, given: Registers) -> Vec<(usize, u64)> {
        let buffer = self.buffer.address();
        processor::loop_registers(self.start(), given, buffer, BUFFER_BYTES as u64)
    }

    /// A function that turns its thread into the loop.
    pub fn leak(self, registers: Registers) -> impl FnOnce() + Send {
        let (code, buffer) = (self.start(), self.buffer.address());
        std::mem::forget(self);
        move || {
            SigSet::all()
                .thread_block()
                .expect("signals can be blocked");
            // SAFETY: The code and the buffer are never unmapped, and signals are blocked.
            unsafe { processor::enter_loop(code, registers, buffer, BUFFER_BYTES as u64) }
        }
    }
}
