//! Catches the signals that would kill us, and tells which of them a command still has to get.
//!
//! A signal that was sent to our pid is meant for the command too. One that was sent to the process
//! group or the cgroup, as by a terminal, `timeout` or systemd, has reached it already. `siginfo_t`
//! does not tell the two apart, so a *sentinel* does: an idle process beside the command, with
//! every signal blocked. What is pending there was a broadcast.

use std::io;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ};
use nix::sys::signal::{SigSet, SigmaskHow};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::emulate_default_handler;
use signal_hook::low_level::siginfo::{Cause, Origin};

use crate::record::source::procfs;
use crate::sys::output;

/// The signals that end a recording.
pub const ENDING: [i32; 4] = [SIGINT, SIGTERM, SIGQUIT, SIGHUP];
/// With the real-time signals, all others but those of faults and of job control.
const FOR_COMMAND: [i32; 13] = [
    libc::SIGTRAP,
    libc::SIGABRT,
    libc::SIGPIPE,
    libc::SIGALRM,
    libc::SIGSTKFLT,
    libc::SIGURG,
    SIGXCPU,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGWINCH,
    libc::SIGIO,
    libc::SIGPWR,
    libc::SIGSYS,
];
/// A sender may signal us first, and the rest of the group or cgroup up to this much later.
const BROADCAST_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Caught {
    pub signal: i32,
    time: Instant,
}

pub struct Signals {
    caught: Receiver<(Origin, Instant)>,
    sentinel: Option<Sentinel>,
    /// The signals that earlier sentinels got and that have not been asked about, as in `ShdPnd`.
    unclaimed: u128,
    /// The last signal that was found to be a broadcast, and when.
    broadcast: Option<Caught>,
}

/// It is `cat` on an empty pipe, so it ends with us, and `pkill sysprof-rs` does not match it.
struct Sentinel(Child);

impl Sentinel {
    fn start() -> io::Result<Self> {
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let mut cat = Command::new("cat");
        cat.stdout(Stdio::null()).stderr(Stdio::null());
        let child = cat.stdin(Stdio::piped()).spawn();
        mask.thread_set_mask()?;
        child.map(Self)
    }

    fn pending(&self) -> u128 {
        procfs::pending_signals(self.0.id())
    }
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Signals {
    /// A command must have been forked already, so that it has the caller's dispositions.
    pub fn catch(has_command: bool) -> io::Result<Self> {
        let mut wanted = [&ENDING[..], &[SIGCHLD, SIGXFSZ, SIGUSR1, SIGUSR2]].concat();
        if has_command {
            wanted.extend(FOR_COMMAND);
            wanted.extend(libc::SIGRTMIN()..=libc::SIGRTMAX());
        }
        let mut source = SignalsInfo::<WithOrigin>::new(wanted)?;
        let (sender, caught) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            // The caller may have blocked a signal that the command goes on to unblock.
            let _ = SigSet::all().thread_unblock();
            // The thread must never end. Dropping `source` closes the socket that the handlers write
            // to, so one that ran meanwhile would raise SIGPIPE, whose handler would do so again.
            for origin in source.forever() {
                let _ = sender.send((origin, Instant::now()));
            }
        })?;
        Ok(Self {
            caught,
            sentinel: has_command.then(Sentinel::start).and_then(Result::ok),
            unclaimed: 0,
            broadcast: None,
        })
    }

    /// The next signal within `timeout`. One that is about this process only ends the wait.
    pub fn next(&self, timeout: Duration) -> Option<Caught> {
        let (
            Origin {
                signal,
                process,
                cause,
                ..
            },
            time,
        ) = self.caught.recv_timeout(timeout).ok()?;
        // A failed write raises its SIGPIPE or SIGXFSZ in our name.
        let is_about_us = signal == SIGCHLD
            || process.is_some_and(|it| it.pid as u32 == std::process::id())
            || signal == SIGXCPU && cause == Cause::Kernel;
        (!is_about_us).then_some(Caught { signal, time })
    }

    /// Whether a signal went to the whole process group. To be asked once for each.
    pub fn was_broadcast(&mut self, caught: Caught) -> bool {
        let bit = 1 << (caught.signal - 1);
        loop {
            // A blocked signal stays pending, so the next one needs a new sentinel.
            if let Some(old) = self.sentinel.take_if(|it| it.pending() != 0) {
                self.sentinel = Sentinel::start().ok();
                self.unclaimed |= old.pending();
            }
            if self.unclaimed & bit != 0 {
                self.unclaimed &= !bit;
                self.broadcast = Some(Caught {
                    time: Instant::now(),
                    ..caught
                });
                return true;
            }
            if self.sentinel.is_none() || caught.time.elapsed() >= BROADCAST_TIME {
                // The sentinel merges repeats, as `timeout` sends, that we may have caught apart.
                return (self.broadcast).is_some_and(|last| {
                    last.signal == caught.signal && caught.time < last.time + BROADCAST_TIME
                });
            }
            thread::sleep(BROADCAST_TIME / 20);
        }
    }
}

/// Has a signal that kills us remove the draft of an output first.
pub fn remove_draft_when_killed() -> io::Result<()> {
    let fatal = ENDING.into_iter().chain([SIGXFSZ, SIGXCPU]);
    let fatal = fatal.filter(|&signal| !procfs::ignores_signal(signal));
    let mut source = signal_hook::iterator::Signals::new(fatal)?;
    thread::Builder::new().spawn(move || {
        for signal in source.forever() {
            output::remove_draft_and(|| drop(emulate_default_handler(signal)));
        }
    })?;
    Ok(())
}
