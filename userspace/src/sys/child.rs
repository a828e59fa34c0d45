//! A command that waits before its `exec`, so that it can be sampled from its first instruction.

use std::ffi::{CStr, CString, OsString};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::OnceLock;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{ForkResult, Pid, fork};

/// The limits on open files that this process began with, and that commands get back.
static FILE_LIMITS: OnceLock<Option<(libc::rlim_t, libc::rlim_t)>> = OnceLock::new();

/// Allows this process as many open files as it may have, and returns how many.
pub fn raise_file_limit() -> usize {
    let limits = FILE_LIMITS.get_or_init(|| getrlimit(Resource::RLIMIT_NOFILE).ok());
    let raise =
        |(soft, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
    limits.map_or(1024, raise).try_into().unwrap_or(usize::MAX)
}

/// What the byte that lets a child go says.
const RUN: u8 = 1;
const RUN_WITH_VARIABLE: u8 = 2;

/// A child process. If this is dropped before [`Child::release`], the command never runs.
pub struct Child {
    pid: Pid,
    /// A byte written to the first lets it go; the second gives the error of a failed `exec`.
    pipes: Option<(PipeWriter, PipeReader)>,
    status: Option<ExitStatus>,
    is_reaped: bool,
    order: u8,
}

impl Child {
    /// `output` replaces the command's standard output.
    pub fn prepare(command: &[OsString], output: Option<BorrowedFd<'_>>) -> io::Result<Self> {
        Self::prepare_with(command, output, None)
    }

    /// Like [`Self::prepare`], with a `NAME=VALUE` that [`Self::set_variable`] may yet give it.
    pub fn prepare_with(
        command: &[OsString],
        output: Option<BorrowedFd<'_>>,
        variable: Option<&CStr>,
    ) -> io::Result<Self> {
        let entry = |(name, value): (OsString, OsString)| {
            CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())
        };
        let inherited = std::env::vars_os().map(entry);
        let inherited = inherited.collect::<Result<Vec<_>, _>>()?;
        let entries = inherited.iter().map(CString::as_c_str).chain(variable);
        let environment: Vec<_> = entries
            .map(CStr::as_ptr)
            .chain([std::ptr::null()])
            .collect();
        let words = command.iter().map(|word| CString::new(word.as_bytes()));
        let words = words.collect::<Result<Vec<_>, _>>()?;
        let program = words.first().ok_or(io::ErrorKind::InvalidInput)?;
        let pointers = words.iter().map(|word| word.as_ptr());
        let pointers: Vec<_> = pointers.chain([std::ptr::null()]).collect();
        let (mut gate, go) = io::pipe()?;
        let (verdict, mut failure) = io::pipe()?;
        let limits = FILE_LIMITS.get().copied().flatten();
        // SAFETY: The child makes only system calls, with memory that was allocated before, so it
        // needs no lock that another thread may have held.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self {
                pid: child,
                pipes: Some((go, verdict)),
                status: None,
                is_reaped: false,
                order: RUN,
            });
        }
        drop(go);
        let mut order = [0];
        if gate.read_exact(&mut order).is_ok() {
            if let Some((soft, hard)) = limits {
                let _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
            }
            // SAFETY: The descriptor is open. The strings end in NUL and their lists in a null
            // pointer. Rust's runtime ignores SIGPIPE, which the command must not inherit.
            unsafe {
                output.map(|fd| libc::dup2(fd.as_raw_fd(), libc::STDOUT_FILENO));
                libc::signal(libc::SIGPIPE, libc::SIG_DFL);
                if order == [RUN_WITH_VARIABLE] {
                    libc::execvpe(program.as_ptr(), pointers.as_ptr(), environment.as_ptr());
                } else {
                    libc::execvp(program.as_ptr(), pointers.as_ptr());
                }
            }
            let _ = failure.write_all(&nix::Error::last_raw().to_ne_bytes());
        }
        // SAFETY: It ends the child without running the parent's destructors or exit handlers.
        unsafe { libc::_exit(127) }
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw() as u32
    }

    /// Has the command start with the variable that it was prepared with.
    pub fn set_variable(&mut self) {
        self.order = RUN_WITH_VARIABLE;
    }

    /// Lets the command start, and returns once it has or could not.
    pub fn release(&mut self) -> io::Result<()> {
        let Some((mut go, mut verdict)) = self.pipes.take() else {
            return Ok(());
        };
        go.write_all(&[self.order])?;
        let mut code = [0; 4];
        if verdict.read_exact(&mut code).is_err() {
            return Ok(());
        }
        self.wait()?;
        Err(io::Error::from_raw_os_error(i32::from_ne_bytes(code)))
    }

    pub fn signal(&self, signal: Signal) {
        // Until it is reaped, the id cannot be another process's.
        if !self.is_reaped {
            let _ = kill(self.pid, signal);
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

impl Drop for Child {
    fn drop(&mut self) {
        let is_held = self.pipes.take().is_some();
        if is_held {
            self.signal(Signal::SIGKILL);
        }
        if is_held || self.status.is_some() {
            let _ = self.wait();
        }
    }
}
