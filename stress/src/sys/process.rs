//! Forked children that run a closure, and the calling thread's credentials and CPU affinity.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::time::Duration;

use super::check;

/// A child process, which is killed on drop unless it has been reaped.
pub struct Child {
    pub pid: i32,
    status: Option<ExitStatus>,
}

impl Child {
    /// Forks a child that exits with 1 if `body` panics, and is killed when this thread exits.
    pub fn try_fork(body: impl FnOnce()) -> io::Result<Self> {
        // SAFETY: libc keeps its allocator usable after `fork`, and the child shares only atomics.
        // A lock held by another thread can at worst deadlock the child.
        let pid = check(unsafe { libc::fork() })? as i32;
        if pid == 0 {
            // SAFETY: The call takes no pointers.
            unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
            let failed = catch_unwind(AssertUnwindSafe(body)).is_err();
            // SAFETY: This only ends the process, without dropping the values that the parent owns.
            unsafe { libc::_exit(failed.into()) };
        }
        Ok(Self { pid, status: None })
    }

    pub fn fork(body: impl FnOnce()) -> Self {
        Self::try_fork(body).expect("fork")
    }

    /// Forks a child that calls `body` again and again until it is killed.
    pub fn repeat(mut body: impl FnMut()) -> Self {
        Self::fork(|| {
            loop {
                body();
            }
        })
    }

    fn reap(&mut self, flags: i32) -> Option<ExitStatus> {
        let mut status = 0;
        // SAFETY: `status` is valid for writes.
        if self.status.is_none() && unsafe { libc::waitpid(self.pid, &raw mut status, flags) } > 0 {
            self.status = Some(ExitStatus::from_raw(status));
        }
        self.status
    }

    pub fn try_wait(&mut self) -> Option<ExitStatus> {
        self.reap(libc::WNOHANG)
    }

    #[track_caller]
    pub fn join(mut self) {
        let status = self.reap(0).expect("waitpid");
        assert!(status.success(), "a child failed: {status}");
    }

    /// Kills the child, and checks that it had not exited by itself.
    #[track_caller]
    pub fn kill(mut self) {
        signal(self.pid, libc::SIGKILL);
        let status = self.reap(0).expect("waitpid");
        assert_eq!(status.signal(), Some(libc::SIGKILL), "a child {status}");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.status.is_none() {
            signal(self.pid, libc::SIGKILL);
            self.reap(0);
        }
    }
}

pub fn signal(pid: i32, number: i32) {
    // SAFETY: The call takes no pointers.
    unsafe { libc::kill(pid, number) };
}

pub fn tid() -> u32 {
    // SAFETY: The call takes no pointers.
    unsafe { libc::gettid() as u32 }
}

pub fn set_affinity(cpus: impl IntoIterator<Item = usize>) {
    let mut mask = [0u64; 16];
    for cpu in cpus {
        mask[cpu / 64] |= 1 << (cpu % 64);
    }
    // SAFETY: The size argument matches the mask.
    check(unsafe { libc::sched_setaffinity(0, size_of_val(&mask), mask.as_ptr().cast()) }).unwrap();
}

pub fn cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is valid for writes.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub fn unshare(namespaces: i32) {
    // SAFETY: The call takes no pointers.
    check(unsafe { libc::unshare(namespaces) }).expect("unshare");
}

pub fn become_user(uid: u32, capabilities: u64) {
    const VERSION_3: u32 = 0x2008_0522;
    let (low, high) = (capabilities as u32, (capabilities >> 32) as u32);
    let (mut header, sets) = ([VERSION_3, 0], [low, low, 0, high, high, 0]);
    // SAFETY: The arrays have the layout of `capset`'s structures.
    unsafe {
        check(libc::prctl(libc::PR_SET_KEEPCAPS, 1)).unwrap();
        check(libc::setuid(uid)).unwrap();
        check(libc::syscall(libc::SYS_capset, &raw mut header, &sets)).unwrap();
    }
}
