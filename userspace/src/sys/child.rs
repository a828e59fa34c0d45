//! Spawns a command paused before its `exec`, so that it can be sampled from its first instruction.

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
    /// Writing a byte to the first pipe releases the child. The second reports a failed `exec`.
    pipes: Option<(PipeWriter, PipeReader)>,
    status: Option<ExitStatus>,
    is_reaped: bool,
}

fn null_terminated(strings: &[CString]) -> Vec<*const libc::c_char> {
    let pointers = strings.iter().map(|string| string.as_ptr());
    pointers.chain([std::ptr::null()]).collect()
}

impl Child {
    /// Forks the paused child. `streams` replace its stdin, stdout and stderr. It inherits the
    /// environment, except for the variables in `hidden_vars`.
    pub fn prepare(
        command: &[OsString],
        streams: [Option<BorrowedFd<'_>>; 3],
        hidden_vars: &[&str],
    ) -> io::Result<Self> {
        let variables = std::env::vars_os()
            .filter(|(name, _)| hidden_vars.iter().all(|it| name != it))
            .map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()));
        let variables = variables.collect::<Result<Vec<_>, _>>()?;
        let args = command.iter().map(|word| CString::new(word.as_bytes()));
        let args = args.collect::<Result<Vec<_>, _>>()?;
        let program = args.first().ok_or(io::ErrorKind::InvalidInput)?;
        let (argv, envp) = (null_terminated(&args), null_terminated(&variables));
        let (mut release_reader, release_writer) = io::pipe()?;
        let (exec_error, mut error_writer) = io::pipe()?;
        // SAFETY: The child only makes system calls, using memory allocated before the fork, so it
        // needs no lock that another thread may have held.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self {
                pid: child,
                pipes: Some((release_writer, exec_error)),
                status: None,
                is_reaped: false,
            });
        }
        drop(release_writer);
        if release_reader.read_exact(&mut [0]).is_ok() {
            // SAFETY: Only `exec` or `_exit` follows. The fds are open. The strings are
            // NUL-terminated, and both arrays end in a null pointer.
            unsafe {
                inherited::restore();
                for (number, stream) in (0..).zip(streams) {
                    stream.map(|fd| libc::dup2(fd.as_raw_fd(), number));
                }
                libc::execvpe(program.as_ptr(), argv.as_ptr(), envp.as_ptr());
            }
            let _ = error_writer.write_all(&nix::Error::last_raw().to_ne_bytes());
        }
        // SAFETY: This ends the child without running the parent's destructors or exit handlers.
        unsafe { libc::_exit(127) }
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw() as u32
    }

    pub fn is_in_our_process_group(&self) -> bool {
        getpgid(Some(self.pid)) == Ok(getpgrp())
    }

    /// Lets the child proceed, and returns once its `exec` has succeeded or failed.
    pub fn release(&mut self) -> io::Result<()> {
        let Some((mut release_writer, mut exec_error)) = self.pipes.take() else {
            return Ok(());
        };
        release_writer.write_all(&[0])?;
        let mut code = [0; 4];
        if exec_error.read_exact(&mut code).is_err() {
            return Ok(());
        }
        self.wait()?;
        Err(io::Error::from_raw_os_error(i32::from_ne_bytes(code)))
    }

    pub fn signal(&self, signal: i32) {
        // The pid cannot be reused until the child is reaped.
        if !self.is_reaped {
            // SAFETY: The call takes no pointer. nix's `kill` does not support real-time signals.
            unsafe { libc::kill(self.pid.as_raw(), signal) };
        }
    }

    /// Returns the status if the child has exited. It stays a zombie, so its CPU time is readable.
    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        if self.status.is_none() {
            self.wait_id(libc::WNOHANG | libc::WNOWAIT)?;
        }
        Ok(self.status)
    }

    /// Like [`Self::try_wait`], but blocks until the child has exited.
    pub fn await_exit(&mut self) -> io::Result<()> {
        while self.status.is_none() {
            self.wait_id(libc::WNOWAIT)?;
        }
        Ok(())
    }

    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        loop {
            if let Some(status) = self.status.filter(|_| self.is_reaped) {
                return Ok(status);
            }
            self.is_reaped = self.wait_id(0)?;
        }
    }

    /// Returns whether the child has exited. nix's `waitid` fails if a real-time signal killed it.
    fn wait_id(&mut self, flags: i32) -> io::Result<bool> {
        let flags = flags | libc::WEXITED;
        // SAFETY: A zeroed `siginfo_t` is valid, and the kernel writes at most one. If the child
        // has exited, the kernel fills in the fields that are read; otherwise they stay zero.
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

/// Returns the CPU time of a zombie child of this process, including the children that it reaped.
/// `/proc` reports the latter only in clock ticks.
pub fn zombie_cpu_time(pid: u32) -> Option<Duration> {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: A zeroed `siginfo_t` and `rusage` are valid, and the kernel writes at most one of
    // each. libc's `waitid` has no `rusage` argument.
    let (has_exited, usage) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let mut usage: libc::rusage = std::mem::zeroed();
        let (to_info, to_usage) = (&raw mut info, &raw mut usage);
        let result = libc::syscall(libc::SYS_waitid, libc::P_PID, pid, to_info, flags, to_usage);
        (result == 0 && info.si_pid() != 0, usage)
    };
    let time = |it: libc::timeval| Duration::new(it.tv_sec as u64, it.tv_usec as u32 * 1000);
    has_exited.then(|| time(usage.ru_utime) + time(usage.ru_stime))
}

impl Drop for Child {
    fn drop(&mut self) {
        let is_paused = self.pipes.take().is_some();
        if is_paused {
            self.signal(libc::SIGKILL);
        }
        if is_paused || self.status.is_some() {
            let _ = self.wait();
        }
    }
}
