//! Runs a closure in a forked child, where `abi-check` can drop capabilities or crash safely.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

/// A forked child. It is killed when this value is dropped or the parent exits.
pub struct Fork {
    pid: Pid,
    is_reaped: bool,
}

impl Fork {
    /// Runs `body` in a child. Fails if this process has more than one thread.
    pub fn new(body: impl FnOnce()) -> io::Result<Self> {
        if fs::read_dir("/proc/self/task")?.count() != 1 {
            return Err(io::Error::other("cannot fork with several threads"));
        }
        // SAFETY: There is no other thread that could hold a lock at the fork.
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

    /// Waits until the child stops or exits.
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

/// Sets the calling thread's effective capabilities to the bits of `mask`.
pub fn set_effective_caps(mask: u64) -> nix::Result<()> {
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
