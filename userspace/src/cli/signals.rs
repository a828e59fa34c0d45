//! Catches signals, and determines which must be forwarded to the profiled command.
//!
//! A signal sent only to sysprof-rs must be forwarded. A broadcast to the process group or cgroup
//! (by a terminal, `timeout` or systemd) has already reached the command. `siginfo_t` is the same
//! in both cases, so we start an idle *sentinel* process that blocks all signals. A signal that is
//! also pending in the sentinel was a broadcast.

use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{io, thread};

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ};
use nix::sys::signal::{SigSet, SigmaskHow};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::emulate_default_handler;
use signal_hook::low_level::siginfo::{Cause, Origin};

use crate::record::host::procfs;
use crate::sys::output;

/// The signals that end a recording.
pub const TERMINATING: [i32; 4] = [SIGINT, SIGTERM, SIGQUIT, SIGHUP];
/// The other signals to forward, besides the real-time ones. Crash and job-control signals are not
/// forwarded.
const FORWARDED: [i32; 13] = [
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
/// Maximum delay between the signal to this process and those to the rest of its group or cgroup.
const BROADCAST_WINDOW: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Caught {
    pub signal: i32,
    time: Instant,
}

pub struct Signals {
    caught: Receiver<(Origin, Instant)>,
    sentinel: Option<Sentinel>,
    /// Signals that were pending in earlier sentinels and have not yet been matched to a signal
    /// that we caught. A bit mask, like `ShdPnd` in `/proc/PID/status`.
    unclaimed: u64,
    /// The last signal identified as a broadcast, with the time of that check.
    broadcast: Option<Caught>,
}

/// The sentinel process: `cat`, reading an empty pipe. It therefore exits when this process does,
/// and `pkill sysprof-rs` does not signal it.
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

    fn pending(&self) -> u64 {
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
    /// Installs the handlers. Fork the command before this, so that it inherits the original signal
    /// dispositions.
    pub fn catch(has_command: bool) -> io::Result<Self> {
        let mut wanted = [&TERMINATING[..], &[SIGCHLD, SIGXFSZ, SIGUSR1, SIGUSR2]].concat();
        if has_command {
            wanted.extend(FORWARDED);
            wanted.extend(libc::SIGRTMIN()..=libc::SIGRTMAX());
        }
        let mut source = SignalsInfo::<WithOrigin>::new(wanted)?;
        let (sender, caught) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            // Our parent may have blocked a signal that the command later unblocks.
            let _ = SigSet::all().thread_unblock();
            // This thread must never exit. Dropping `source` closes the handlers' self-pipe, so a
            // handler running then would raise SIGPIPE, whose handler would raise it again.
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

    /// Waits for a signal. Returns `None` on timeout, or for a signal such as SIGCHLD that results
    /// from sysprof-rs's own activity.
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
        // SIGPIPE and SIGXFSZ from a failed write carry our own PID as the sender.
        let is_internal = signal == SIGCHLD
            || process.is_some_and(|it| it.pid as u32 == std::process::id())
            || signal == SIGXCPU && cause == Cause::Kernel;
        (!is_internal).then_some(Caught { signal, time })
    }

    /// Returns whether a signal went to the whole process group. Call once per caught signal.
    pub fn was_broadcast(&mut self, caught: Caught) -> bool {
        let bit = 1 << (caught.signal - 1);
        loop {
            // A blocked signal stays pending, so detecting the next one needs a new sentinel.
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
            if self.sentinel.is_none() || caught.time.elapsed() >= BROADCAST_WINDOW {
                // `timeout` signals both us and our group. We may catch both signals, while the
                // sentinel has only one pending.
                return (self.broadcast).is_some_and(|last| {
                    last.signal == caught.signal && caught.time < last.time + BROADCAST_WINDOW
                });
            }
            thread::sleep(BROADCAST_WINDOW / 20);
        }
    }
}

/// Makes fatal signals delete the output's temporary file before killing the process.
pub fn remove_temp_when_killed() -> io::Result<()> {
    let fatal = TERMINATING.into_iter().chain([SIGXFSZ, SIGXCPU]);
    let fatal = fatal.filter(|&signal| !procfs::ignores_signal(signal));
    let mut source = signal_hook::iterator::Signals::new(fatal)?;
    thread::Builder::new().spawn(move || {
        for signal in source.forever() {
            output::clean_up_and_exit(|| drop(emulate_default_handler(signal)));
        }
    })?;
    Ok(())
}
