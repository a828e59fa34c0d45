//! Child processes that run a closure, and what only such a child can afford to do: give up its
//! capabilities, or its registers.

use std::fs;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

use super::memory::Memory;

/// A copy of this process. It is killed when this value or its parent goes.
pub struct Fork {
    pid: Pid,
    is_reaped: bool,
}

impl Fork {
    /// Runs `body` in a child. Refuses if this process has a second thread.
    pub fn new(body: impl FnOnce()) -> io::Result<Self> {
        if fs::read_dir("/proc/self/task")?.count() != 1 {
            return Err(io::Error::other("cannot fork with several threads"));
        }
        // SAFETY: There is no other thread, whose locks the child could find held.
        match unsafe { fork() }? {
            ForkResult::Parent { child } => Ok(Self {
                pid: child,
                is_reaped: false,
            }),
            ForkResult::Child => {
                let _ = set_pdeathsig(Signal::SIGKILL);
                let has_panicked = catch_unwind(AssertUnwindSafe(body)).is_err();
                // SAFETY: This only ends the process, leaving the parent's buffers unflushed.
                unsafe { libc::_exit(has_panicked.into()) }
            }
        }
    }

    pub fn pid(&self) -> i32 {
        self.pid.as_raw()
    }

    pub fn signal(&self, signal: Signal) -> nix::Result<()> {
        if self.is_reaped {
            Err(Errno::ESRCH)
        } else {
            kill(self.pid, signal)
        }
    }

    /// Waits until the child stops or ends.
    pub fn wait(&mut self) -> nix::Result<WaitStatus> {
        let status = waitpid(self.pid, Some(WaitPidFlag::WUNTRACED))?;
        self.is_reaped = !matches!(status, WaitStatus::Stopped(..));
        Ok(status)
    }

    /// Kills the child without waiting for it: it may be stuck in the kernel.
    pub fn abandon(mut self) {
        let _ = self.signal(Signal::SIGKILL);
        self.is_reaped = true;
    }
}

impl Drop for Fork {
    fn drop(&mut self) {
        if self.signal(Signal::SIGKILL).is_ok() {
            let _ = waitpid(self.pid, None);
        }
    }
}

/// Makes these the calling thread's only effective capabilities, a bit for each.
pub fn keep_capabilities(mask: u64) -> nix::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    let mut header = [VERSION_3, 0];
    // The effective, permitted and inheritable sets: first the low halves, then the high ones.
    let mut sets = [[0_u32; 3]; 2];
    // SAFETY: The arrays have the layouts that this version of the call reads and writes.
    Errno::result(unsafe { libc::syscall(libc::SYS_capget, &raw mut header, &raw mut sets) })?;
    (sets[0][0], sets[1][0]) = (mask as u32, (mask >> 32) as u32);
    // SAFETY: As above.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, &raw mut header, &raw const sets) })
        .map(drop)
}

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
    pub bx: u64,
    pub thread_pointer: u64,
}

/// A loop's machine code, ready to run.
pub struct Spinner {
    kind: Loop,
    code: Memory,
    buffer: Memory,
}

impl Spinner {
    const BUFFER_BYTES: usize = 64 << 10;

    pub fn new(kind: Loop) -> nix::Result<Self> {
        Self::in_memory(kind, Memory::low(16)?)
    }

    /// Writes the loop to the start of `code`, which lies below 2 GB.
    pub fn in_memory(kind: Loop, code: Memory) -> nix::Result<Self> {
        use nix::sys::mman::ProtFlags;
        let bytes = match kind {
            // jmp .
            Loop::User | Loop::User32 => [0xeb, 0xfe, 0, 0, 0, 0, 0, 0],
            // mov eax, r8d; syscall; jmp start
            Loop::Kernel => [0x44, 0x89, 0xc0, 0x0f, 0x05, 0xeb, 0xf9, 0],
        };
        code.store(0, u64::from_le_bytes(bytes));
        // A far pointer to the loop, whose segment sets the word size. An `iretq` would do as well,
        // but QEMU 7 emulates that wrongly in user mode.
        let segment = if kind == Loop::User32 { 0x23 } else { 0x33 };
        code.store(8, segment << 32 | code.address());
        code.protect(0, ProtFlags::PROT_READ | ProtFlags::PROT_EXEC)?;
        Ok(Self {
            kind,
            code,
            buffer: Memory::low(Self::BUFFER_BYTES)?,
        })
    }

    /// The user instruction pointer that samples of the loop have.
    pub fn ip(&self) -> u64 {
        self.code.address() + if self.kind == Loop::Kernel { 5 } else { 0 }
    }

    /// A function that turns its thread into the loop.
    pub fn leak(self, registers: Registers) -> impl FnOnce() + Send {
        const SET_FS: u64 = 0x1002;
        let (code, buffer) = (self.code.address(), self.buffer.address());
        std::mem::forget(self);
        move || {
            SigSet::all()
                .thread_block()
                .expect("signals can be blocked");
            // SAFETY: The thread never returns to Rust or runs a handler, so nothing depends on its
            // registers. The code and the buffer that it fills stay mapped for ever.
            unsafe {
                std::arch::asm!(
                    "syscall",
                    "mov rsp, r9", "mov rbp, r13", "mov rbx, r14", "mov rdi, r15", "mov esi, {bytes}",
                    "jmp fword ptr [r12 + 8]",
                    bytes = const Self::BUFFER_BYTES,
                    in("rax") libc::SYS_arch_prctl, in("rdi") SET_FS,
                    in("rsi") registers.thread_pointer,
                    in("r9") registers.sp, in("r12") code,
                    in("r13") registers.bp, in("r14") registers.bx,
                    in("r8") libc::SYS_getrandom, in("r15") buffer, in("rdx") 0_u64,
                    options(noreturn),
                )
            }
        }
    }
}
