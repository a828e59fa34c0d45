//! The main loop while recording: forwards signals, shows progress and waits for a reason to stop.

use std::io::{self, IsTerminal};
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

use super::signals::{Signals, TERMINATING};
use crate::record::Collector;
use crate::record::host::procfs;
use crate::record::settings::Target;
use crate::sys::child::Child;
use crate::sys::stderr;
use crate::ui::report::numbers::{pluralize, with_commas};

/// How long to wait for the command to exit before symbolizing. A JVM writes its perf map on exit,
/// and V8 flushes its jitdump.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(250);

#[derive(PartialEq)]
pub enum WakeReason {
    /// The command or target exited, a stop signal arrived, or the capture cannot be written.
    End,
    TimeUp,
    /// SIGUSR1 or SIGUSR2 requested the samples so far.
    Snapshot,
}

pub struct Supervisor {
    pub child: Option<Child>,
    /// Ends the recording when set.
    pub stop: Arc<AtomicBool>,
    signals: Signals,
    /// Whether SIGUSR1 and SIGUSR2 request a snapshot instead of being forwarded.
    snapshots: bool,
    /// Whether SIGHUP was ignored at start-up (nohup). It then does not stop the recording.
    ignores_hangup: bool,
    /// The width of the last status line, or `None` if the line is disabled.
    status_width: Option<usize>,
}

impl Supervisor {
    pub fn new(child: Option<Child>, snapshots: bool, quiet: bool) -> Result<Self> {
        let ignores_hangup = procfs::ignores_signal(SIGHUP);
        let signals = Signals::catch(child.is_some())?;
        let is_shown = !quiet
            && io::stderr().is_terminal()
            && std::env::var("TERM").is_ok_and(|it| it != "dumb");
        Ok(Self {
            child,
            stop: Arc::default(),
            signals,
            snapshots,
            ignores_hangup,
            status_width: is_shown.then_some(0),
        })
    }

    /// Makes SIGINT, SIGTERM and SIGQUIT set `flag`, for code that cannot call [`Self::next`].
    pub fn set_on_stop_signal(flag: &Arc<AtomicBool>) -> io::Result<()> {
        for signal in [SIGINT, SIGTERM, SIGQUIT] {
            signal_hook::flag::register(signal, flag.clone())?;
        }
        Ok(())
    }

    /// Runs until the recording should end or a snapshot is requested.
    pub fn next(
        &mut self,
        collector: &Collector,
        target: &Target,
        deadline: Option<Instant>,
    ) -> Result<WakeReason> {
        let reason = loop {
            let remaining = deadline.map_or(Duration::MAX, |it| {
                it.saturating_duration_since(Instant::now())
            });
            let has_ended = match &mut self.child {
                Some(child) => child.try_wait()?.is_some(),
                None => target.has_exited(),
            };
            if has_ended || collector.has_failed() || self.stop.load(Relaxed) {
                break WakeReason::End;
            }
            if remaining.is_zero() {
                break WakeReason::TimeUp;
            }
            // With nothing to show or poll, wake up less often to avoid perturbing the workload.
            let is_idle = self.child.is_some() && self.status_width.is_none();
            match self.signal(remaining.min(if is_idle { 4 * TICK } else { TICK })) {
                Some(reason) => break reason,
                None => {
                    let samples = pluralize(collector.sample_count(), "sample");
                    self.show_status(&format!(
                        "[sysprof-rs: {samples}, {} lost]",
                        with_commas(collector.lost())
                    ));
                }
            }
        };
        self.show_status("");
        Ok(reason)
    }

    /// Waits briefly for the command to exit, first sending it SIGTERM if `is_time_up`. Returns
    /// whether SIGTERM was sent.
    pub fn end_child(&mut self, is_time_up: bool) -> Result<bool> {
        let mut sent_sigterm = false;
        if let Some(child) = self.child.as_mut().filter(|_| is_time_up)
            && child.try_wait()?.is_none()
        {
            child.signal(SIGTERM);
            sent_sigterm = true;
        }
        self.wait_for_child(Some(Instant::now() + EXIT_TIMEOUT))?;
        Ok(sent_sigterm)
    }

    /// Waits for the command to exit, forwarding signals meanwhile.
    pub fn wait_for_child(&mut self, deadline: Option<Instant>) -> Result<Option<ExitStatus>> {
        while let Some(child) = &mut self.child {
            let status = child.try_wait()?;
            if status.is_some() || deadline.is_some_and(|it| it <= Instant::now()) {
                return Ok(status);
            }
            self.signal(TICK);
        }
        Ok(None)
    }

    /// Waits for one signal and forwards it, unless the command has already received it.
    fn signal(&mut self, timeout: Duration) -> Option<WakeReason> {
        let caught = self.signals.next(timeout)?;
        let signal = caught.signal;
        if self.snapshots && [SIGUSR1, SIGUSR2].contains(&signal) {
            return Some(WakeReason::Snapshot);
        }
        if let Some(child) = &self.child
            && !(self.signals.was_broadcast(caught) && child.is_in_our_process_group())
        {
            child.signal(signal);
        }
        let is_ignored = signal == SIGHUP && self.ignores_hangup;
        (TERMINATING.contains(&signal) && !is_ignored).then_some(WakeReason::End)
    }

    /// Draws the status at the terminal's right edge and restores the cursor, so that it does not
    /// mix with the command's own output.
    fn show_status(&mut self, text: &str) {
        let is_foreground = || nix::unistd::tcgetpgrp(io::stderr()) == Ok(nix::unistd::getpgrp());
        if let Some(width) = &mut self.status_width
            && let columns @ 1.. = text.len().max(*width)
            && is_foreground()
        {
            let line = format!("\x1b7\x1b[999C\x1b[{columns}D{text:>columns$}\x1b8");
            stderr::write(line);
            *width = text.len();
        }
    }
}
