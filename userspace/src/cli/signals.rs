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

use libc::{
    SIGABRT, SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGIO, SIGPROF, SIGPWR, SIGQUIT, SIGTERM, SIGUSR1,
    SIGUSR2, SIGVTALRM, SIGWINCH, SIGXFSZ,
};
use nix::sys::signal::{SigSet, SigmaskHow};
use signal_hook::low_level::emulate_default_handler;

use crate::record::source::procfs;
use crate::sys::output;

/// The signals that end a recording.
pub const ENDING: [i32; 4] = [SIGINT, SIGTERM, SIGQUIT, SIGHUP];
/// With the real-time signals, the others that a command is sent.
const FOR_COMMAND: [i32; 7] = [
    SIGABRT, SIGALRM, SIGVTALRM, SIGPROF, SIGIO, SIGPWR, SIGWINCH,
];
/// A sender may signal us first, and the rest of the group or cgroup up to this much later.
const BROADCAST_TIME: Duration = Duration::from_millis(100);

pub struct Signals {
    caught: Receiver<i32>,
    sentinel: Option<Sentinel>,
    /// The last signal that was found to be a broadcast, and when.
    broadcast: Option<(i32, Instant)>,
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

    fn gets(&self, signal: i32) -> bool {
        let deadline = Instant::now() + BROADCAST_TIME;
        while !procfs::is_signal_pending(self.0.id(), signal) {
            if Instant::now() >= deadline {
                return false;
            }
            thread::sleep(BROADCAST_TIME / 20);
        }
        true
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
        let mut source = signal_hook::iterator::Signals::new(wanted)?;
        let (sender, caught) = mpsc::channel();
        thread::Builder::new()
            .spawn(move || source.forever().try_for_each(|it| sender.send(it)))?;
        Ok(Self {
            caught,
            sentinel: has_command.then(Sentinel::start).and_then(Result::ok),
            broadcast: None,
        })
    }

    /// The next signal that another process or the terminal sends within `timeout`.
    pub fn next(&self, timeout: Duration) -> Option<i32> {
        // The other two only end the wait.
        let signal = self.caught.recv_timeout(timeout).ok();
        signal.filter(|signal| ![SIGCHLD, SIGXFSZ].contains(signal))
    }

    /// Whether the signal that was just caught went to the whole process group. To be asked once
    /// for each.
    pub fn was_broadcast(&mut self, signal: i32) -> bool {
        // `timeout` signals its child and then the group, so we may catch one broadcast twice.
        let is_repeat = (self.broadcast)
            .is_some_and(|(last, time)| last == signal && time.elapsed() < BROADCAST_TIME);
        let is_pending = self.sentinel.as_ref().is_some_and(|it| it.gets(signal));
        if is_pending {
            // A blocked signal stays pending, so the next one needs a new sentinel.
            self.sentinel = Sentinel::start().ok();
            self.broadcast = Some((signal, Instant::now()));
        }
        is_pending || is_repeat
    }
}

/// Has a signal that kills us remove the draft of an output first.
pub fn remove_draft_when_killed() -> io::Result<()> {
    let fatal = ENDING.into_iter().chain([SIGXFSZ, libc::SIGXCPU]);
    let fatal = fatal.filter(|&signal| !procfs::ignores_signal(signal));
    let mut source = signal_hook::iterator::Signals::new(fatal)?;
    thread::Builder::new().spawn(move || {
        for signal in source.forever() {
            output::remove_draft_and(|| drop(emulate_default_handler(signal)));
        }
    })?;
    Ok(())
}
