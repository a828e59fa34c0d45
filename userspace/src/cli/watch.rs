//! Waits for the end of a recording: its time, a signal, or the end of its command or target.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::{Cause, Origin};

use crate::record::Collector;
use crate::record::source::{Target, procfs};
use crate::sys::child::Child;
use crate::ui::report::numbers::{counted, grouped};

const TICK: Duration = Duration::from_millis(250);

/// Why [`Watch::next`] returned.
#[derive(PartialEq)]
pub enum News {
    /// The command or the target has ended, a signal says to stop, or the capture cannot be written.
    End,
    TimeUp,
    /// A signal asks for the samples so far.
    Dump,
}

pub struct Watch {
    pub child: Option<Child>,
    signals: Receiver<Origin>,
    /// Whether a terminal shows a status line, and how wide it was last time.
    status_width: Option<usize>,
}

impl Watch {
    /// Takes over the signals. The child must exist already, so that it has the caller's.
    pub fn new(child: Option<Child>, dumps: bool, quiet: bool) -> Result<Self> {
        let mut wanted = vec![SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGXFSZ];
        // Under nohup, a hang-up is to end nothing.
        wanted.extend((!procfs::ignores_signal(SIGHUP)).then_some(SIGHUP));
        wanted.extend([SIGUSR1, SIGUSR2].into_iter().filter(|_| dumps));
        let mut source = SignalsInfo::<WithOrigin>::new(wanted)?;
        let (sender, signals) = mpsc::channel();
        std::thread::Builder::new()
            .spawn(move || source.forever().try_for_each(|it| sender.send(it)))?;
        let is_shown = !quiet
            && io::stderr().is_terminal()
            && std::env::var("TERM").is_ok_and(|it| it != "dumb");
        Ok(Self {
            child,
            signals,
            status_width: is_shown.then_some(0),
        })
    }

    /// Has the signals that end a recording set a flag, for code that cannot call [`Self::next`].
    pub fn tell_of_ending(flag: &Arc<AtomicBool>) -> io::Result<()> {
        for signal in [SIGINT, SIGTERM, SIGQUIT] {
            signal_hook::flag::register(signal, flag.clone())?;
        }
        Ok(())
    }

    pub fn next(
        &mut self,
        collector: &Collector,
        target: &Target,
        deadline: Option<Instant>,
    ) -> Result<News> {
        let news = loop {
            let left = deadline.map_or(Duration::MAX, |it| {
                it.saturating_duration_since(Instant::now())
            });
            let has_ended = match &mut self.child {
                Some(child) => child.try_wait()?.is_some(),
                None => target.has_ended(),
            };
            if has_ended || collector.has_failed() {
                break News::End;
            }
            if left.is_zero() {
                break News::TimeUp;
            }
            // With nothing to show or to poll, waking up would only disturb what is measured.
            let is_idle = self.child.is_some() && self.status_width.is_none();
            match self.signal(left.min(if is_idle { 4 * TICK } else { TICK })) {
                Some(SIGUSR1 | SIGUSR2) => break News::Dump,
                Some(SIGCHLD | SIGXFSZ) => {}
                Some(_) => break News::End,
                None => {
                    let samples = counted(collector.sample_count(), "sample");
                    self.show(&format!(
                        "[sysprof-rs: {samples}, {} lost]",
                        grouped(collector.lost())
                    ));
                }
            }
        };
        self.show("");
        Ok(news)
    }

    /// Waits for the command, passing on the signals that come meanwhile.
    pub fn wait_for_child(&mut self) -> Result<Option<std::process::ExitStatus>> {
        while let Some(child) = &mut self.child {
            if let Some(status) = child.try_wait()? {
                return Ok(Some(status));
            }
            self.signal(TICK);
        }
        Ok(None)
    }

    /// The next signal. One that says to stop reaches the command too.
    fn signal(&self, patience: Duration) -> Option<i32> {
        let origin = self.signals.recv_timeout(patience).ok()?;
        // What the terminal sends goes to the command anyway.
        if matches!(origin.signal, SIGINT | SIGTERM | SIGHUP | SIGQUIT)
            && origin.cause != Cause::Kernel
            && let Some((child, signal)) = self
                .child
                .as_ref()
                .zip(Signal::try_from(origin.signal).ok())
        {
            child.signal(signal);
        }
        Some(origin.signal)
    }

    /// Writes at the right edge and puts the cursor back, to stay out of the command's way.
    fn show(&mut self, text: &str) {
        let is_in_front = || nix::unistd::tcgetpgrp(io::stderr()) == Ok(nix::unistd::getpgrp());
        if let Some(width) = &mut self.status_width
            && let columns @ 1.. = text.len().max(*width)
            && is_in_front()
        {
            let line = format!("\x1b7\x1b[999C\x1b[{columns}D{text:>columns$}\x1b8");
            let _ = io::stderr().write_all(line.as_bytes());
            *width = text.len();
        }
    }
}
