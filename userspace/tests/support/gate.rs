//! Records exact events: the page faults that a test program takes at known points.
//!
//! Before each fault the program writes a byte to its standard input, a socket, and waits for a byte
//! in return. It gets that once the reader is idle. So no ring overflows and every mapping has been
//! seen, however the machine schedules the two.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::Signal;

use super::Scratch;
use super::recording::{Running, Stacks, poll_until};

/// How many faults each part of a program takes, unless its command sets `FAULTS`.
pub const FAULTS: u64 = 10;
/// The flags that sample every fault.
pub const EXACT: [&str; 2] = ["-epage-faults", "-c1"];
/// Longer than the reader's sleep while mappings keep coming.
const QUIET_TIME: Duration = Duration::from_millis(3);

/// A process whose standard input is a gate.
pub struct Gated {
    pub process: Running,
    socket: UnixStream,
    /// Whether a request has been read and not answered.
    is_waiting: bool,
}

impl Gated {
    pub fn start(command: &mut Command) -> Self {
        if command.get_envs().all(|(name, _)| name != "FAULTS") {
            command.env("FAULTS", FAULTS.to_string());
        }
        let (socket, theirs) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(super::TIMEOUT)).unwrap();
        let process = Running::start(command.stdin(OwnedFd::from(theirs)));
        // This closes our copy of their end.
        command.stdin(Stdio::null());
        Self {
            process,
            socket,
            is_waiting: false,
        }
    }

    /// Runs a program as far as its first request.
    pub fn hold(command: &mut Command) -> Self {
        let mut gated = Self::start(command);
        assert!(gated.has_request(), "{command:?} has ended");
        gated
    }

    /// False once all that had the gate have ended.
    fn has_request(&mut self) -> bool {
        self.is_waiting = self.is_waiting
            || match self.socket.read_exact(&mut [0]) {
                Ok(()) => true,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => false,
                Err(error) => panic!("no request came: {error}"),
            };
        self.is_waiting
    }

    fn answer(&mut self) {
        self.socket.write_all(&[0]).unwrap();
        self.is_waiting = false;
    }

    /// Answers this many requests whatever the reader does, and waits for the next.
    pub fn release(&mut self, requests: u64) {
        for _ in 0..requests {
            self.answer();
            assert!(self.has_request(), "it has ended");
        }
    }

    /// The same, each when the reader is idle.
    pub fn release_paced(&mut self, requests: u64, reader: &Running) {
        for _ in 0..requests {
            wait_for_idle(&reader.pid());
            self.release(1);
        }
    }

    /// Answers each request when the process `reader` is idle.
    pub fn serve(&mut self, reader: &str) {
        while self.has_request() {
            wait_for_idle(reader);
            self.answer();
        }
    }
}

/// Returns once a reader has begun to sample and all its threads sleep, or once it has ended.
pub fn wait_for_idle(reader: &str) {
    let mut last = Vec::new();
    poll_until(QUIET_TIME, || {
        let threads = fs::read_dir(format!("/proc/{reader}/task")).unwrap();
        let status = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status")).ok();
        let all: Vec<String> = threads.flatten().filter_map(status).collect();
        // Each includes the thread's count of context switches.
        let is_unchanged = std::mem::replace(&mut last, all) == last;
        let any = |text: &str| last.iter().any(|status| status.contains(text));
        let all_sleep = last.iter().all(|status| status.contains("S (sleeping)"));
        any("Z (zombie)") || is_unchanged && all_sleep && any("sysprof-drain")
    });
}

impl Scratch {
    /// Runs a command that is a reader, or becomes one by `exec`, with a gate for the programs under it.
    #[track_caller]
    pub fn run_gated(&self, command: &mut Command) {
        let mut gated = Gated::start(command);
        gated.serve(&gated.process.pid());
        assert!(gated.process.0.wait().unwrap().success(), "{command:?}");
    }

    /// A quiet [`Self::recorder`] of every fault.
    pub fn fault_recorder(&self, arguments: &[&str]) -> Command {
        self.recorder(&[&["-q"], &EXACT[..], arguments].concat())
    }

    /// Records every fault of a command.
    #[track_caller]
    pub fn record(&self, arguments: &[&str]) -> Stacks {
        self.run_gated(&mut self.fault_recorder(arguments));
        self.stacks(&[])
    }

    /// Starts to record every fault of the target that the arguments name.
    pub fn start_recording(&self, arguments: &[&str]) -> Running {
        let reader = Running::start(&mut self.fault_recorder(arguments));
        wait_for_idle(&reader.pid());
        reader
    }

    /// Records the remaining faults of a program that is held.
    pub fn attach(&self, mut app: Gated, arguments: &[&str]) -> Stacks {
        let mut reader = self.start_recording(arguments);
        app.serve(&reader.pid());
        reader.end();
        self.stacks(&[])
    }
}

impl Running {
    /// Returns once all its threads have stopped.
    pub fn stop(&self) {
        self.signal(Signal::SIGSTOP);
        poll_until(QUIET_TIME, || {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
            threads.all(|thread| {
                let status = fs::read_to_string(thread.unwrap().path().join("status"));
                status.is_ok_and(|it| it.contains("T (stopped)"))
            })
        });
    }
}

impl Stacks {
    /// Checks that all the faults of one part of a program have a stack that ends as `whole` does.
    #[track_caller]
    pub fn assert_faults(&self, whole: &str) {
        self.assert_count(&format!("{whole}$"), FAULTS);
    }
}
