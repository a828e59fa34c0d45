//! A command that waits before its `exec`, so that it can be sampled from its first instruction.

use std::ffi::{CString, OsString};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use nix::unistd::{ForkResult, Pid, fork, getpgid, getpgrp};

use super::inherited;

/// A child process. If this is dropped before [`Child::release`], the command never runs.
pub struct Child {
    pid: Pid,
    /// A byte written to the first lets it go; the second gives the error of a failed `exec`.
    pipes: Option<(PipeWriter, PipeReader)>,
    status: Option<ExitStatus>,
    is_reaped: bool,
}

fn null_terminated(strings: &[CString]) -> Vec<*const libc::c_char> {
    let pointers = strings.iter().map(|string| string.as_ptr());
    pointers.chain([std::ptr::null()]).collect()
}

impl Child {
    /// `output` replaces the command's standard output. It gets our environment, but for the
    /// variables in `withheld`.
    pub fn prepare(
        command: &[OsString],
        output: Option<BorrowedFd<'_>>,
        withheld: &[&str],
    ) -> io::Result<Self> {
        let variables = std::env::vars_os()
            .filter(|(name, _)| withheld.iter().all(|it| name != it))
            .map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()));
        let variables = variables.collect::<Result<Vec<_>, _>>()?;
        let words = command.iter().map(|word| CString::new(word.as_bytes()));
        let words = words.collect::<Result<Vec<_>, _>>()?;
        let program = words.first().ok_or(io::ErrorKind::InvalidInput)?;
        let (argv, envp) = (null_terminated(&words), null_terminated(&variables));
        let (mut gate, go) = io::pipe()?;
        let (verdict, mut failure) = io::pipe()?;
        // SAFETY: The child makes only system calls, with memory that was allocated before, so it
        // needs no lock that another thread may have held.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self {
                pid: child,
                pipes: Some((go, verdict)),
                status: None,
                is_reaped: false,
            });
        }
        drop(go);
        if gate.read_exact(&mut [0]).is_ok() {
            // SAFETY: Only `exec` or `_exit` follows. The descriptor is open. The strings end in
            // NUL and their lists in a null pointer.
            unsafe {
                inherited::restore();
                output.map(|fd| libc::dup2(fd.as_raw_fd(), libc::STDOUT_FILENO));
                libc::execvpe(program.as_ptr(), argv.as_ptr(), envp.as_ptr());
            }
            let _ = failure.write_all(&nix::Error::last_raw().to_ne_bytes());
        }
        // SAFETY: It ends the child without running the parent's destructors or exit handlers.
        unsafe { libc::_exit(127) }
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw() as u32
    }

    pub fn is_in_our_process_group(&self) -> bool {
        getpgid(Some(self.pid)) == Ok(getpgrp())
    }

    /// Lets the command start, and returns once it has or could not.
    pub fn release(&mut self) -> io::Result<()> {
        let Some((mut go, mut verdict)) = self.pipes.take() else {
            return Ok(());
        };
        go.write_all(&[0])?;
        let mut code = [0; 4];
        if verdict.read_exact(&mut code).is_err() {
            return Ok(());
        }
        self.wait()?;
        Err(io::Error::from_raw_os_error(i32::from_ne_bytes(code)))
    }

    pub fn signal(&self, signal: i32) {
        // Until it is reaped, the id cannot be another process's.
        if !self.is_reaped {
            // SAFETY: The call takes no address. nix's `kill` has no real-time signals.
            unsafe { libc::kill(self.pid.as_raw(), signal) };
        }
    }

    /// Its status, if it has ended. It stays a zombie, whose CPU time can still be read.
    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        if self.status.is_none() {
            self.wait_id(libc::WNOHANG | libc::WNOWAIT)?;
        }
        Ok(self.status)
    }

    /// Waits for its end, and reaps it.
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        loop {
            if let Some(status) = self.status.filter(|_| self.is_reaped) {
                return Ok(status);
            }
            self.is_reaped = self.wait_id(0)?;
        }
    }

    /// Returns whether it has ended. nix's `waitid` fails for a death by a real-time signal.
    fn wait_id(&mut self, flags: i32) -> io::Result<bool> {
        let flags = flags | libc::WEXITED;
        // SAFETY: Zeros are a valid `siginfo_t`, and the kernel writes no more than one. For a
        // child that has ended it fills the fields that are read; else they stay zero.
        let (result, code, pid, value) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let result = libc::waitid(libc::P_PID, self.pid(), &raw mut info, flags);
            (result, info.si_code, info.si_pid(), info.si_status())
        };
        match nix::Error::result(result) {
            Ok(_) if pid != 0 => {}
            Ok(_) | Err(nix::Error::EINTR) => return Ok(false),
            Err(error) => return Err(error.into()),
        }
        self.status = Some(ExitStatus::from_raw(match code {
            libc::CLD_EXITED => libc::W_EXITCODE(value, 0),
            _ => libc::W_EXITCODE(0, value),
        }));
        Ok(true)
    }
}

/// The CPU time of a child of ours that has ended and is not yet reaped, with that of the children
/// that it has waited for. `/proc` has the latter only in clock ticks.
pub fn zombie_cpu_time(pid: u32) -> Option<Duration> {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: Zeros are a valid `siginfo_t` and `rusage`, and the kernel writes no more than one of
    // each. libc's `waitid` lacks the last argument.
    let (has_ended, usage) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let mut usage: libc::rusage = std::mem::zeroed();
        let (to_info, to_usage) = (&raw mut info, &raw mut usage);
        let result = libc::syscall(libc::SYS_waitid, libc::P_PID, pid, to_info, flags, to_usage);
        (result == 0 && info.si_pid() != 0, usage)
    };
    let time = |it: libc::timeval| Duration::new(it.tv_sec as u64, it.tv_usec as u32 * 1000);
    has_ended.then(|| time(usage.ru_utime) + time(usage.ru_stime))
}

impl Drop for Child {
    fn drop(&mut self) {
        let is_held = self.pipes.take().is_some();
        if is_held {
            self.signal(libc::SIGKILL);
        }
        if is_held || self.status.is_some() {
            let _ = self.wait();
        }
    }
}
