//! Deterministic recording: samples the page faults that a test program takes at known points.
//!
//! The program's stdin is a socket. Before each fault, `sync_with_test()` in `programs/work.h`
//! writes a byte to it (a request) and blocks. The test answers once the recorder (`sysprof-rs`) is
//! idle. So no ring overflows and every mapping is processed in time, however the program and the
//! recorder are scheduled.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::Signal;

use super::Scratch;
use super::recording::{Running, Stacks, poll_until};

/// Page faults per workload function, unless the command sets `$FAULTS`.
pub const FAULTS: u64 = 10;
/// Flags that sample every page fault.
pub const EVERY_FAULT: [&str; 2] = ["-epage-faults", "-c1"];
/// Longer than the recorder's sleep during a burst of mmap records, which must not look idle.
const POLL_INTERVAL: Duration = Duration::from_millis(3);

/// A test program that blocks before each page fault until the test resumes it.
pub struct SyncedApp {
    pub process: Running,
    socket: UnixStream,
    /// Whether a request awaits its answer.
    is_waiting: bool,
}

impl SyncedApp {
    pub fn start(command: &mut Command) -> Self {
        if command.get_envs().all(|(name, _)| name != "FAULTS") {
            command.env("FAULTS", FAULTS.to_string());
        }
        let (socket, child_end) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(super::TIMEOUT)).unwrap();
        let process = Running::start(command.stdin(OwnedFd::from(child_end)));
        // Close the test's copy of the child's end.
        command.stdin(Stdio::null());
        Self {
            process,
            socket,
            is_waiting: false,
        }
    }

    /// Starts a program and leaves it blocked on its first request.
    pub fn start_blocked(command: &mut Command) -> Self {
        let mut app = Self::start(command);
        assert!(app.has_request(), "{command:?} exited early");
        app
    }

    /// Waits for a request. Returns false once every process holding the socket has exited.
    fn has_request(&mut self) -> bool {
        self.is_waiting = self.is_waiting
            || match self.socket.read_exact(&mut [0]) {
                Ok(()) => true,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => false,
                Err(error) => panic!("no request came: {error}"),
            };
        self.is_waiting
    }

    pub fn answer(&mut self) {
        self.socket.write_all(&[0]).unwrap();
        self.is_waiting = false;
    }

    /// Answers `requests` requests without waiting for the recorder, then waits for the next.
    pub fn resume(&mut self, requests: u64) {
        for _ in 0..requests {
            self.answer();
            assert!(self.has_request(), "the program exited early");
        }
    }

    /// Like [`Self::resume`], but waits for the recorder to be idle before each answer.
    pub fn resume_when_idle(&mut self, requests: u64, recorder: &Running) {
        for _ in 0..requests {
            wait_for_idle(&recorder.pid());
            self.resume(1);
        }
    }

    /// Answers all remaining requests, each once the process with PID `recorder` is idle.
    pub fn resume_to_end(&mut self, recorder: &str) {
        while self.has_request() {
            wait_for_idle(recorder);
            self.answer();
        }
    }
}

/// Waits until the recorder is sampling with all its threads asleep, or has exited.
pub fn wait_for_idle(recorder: &str) {
    wait_for_sleep(recorder, "sysprof-drain");
}

pub fn wait_until_asleep(pid: &str) {
    wait_for_sleep(pid, "");
}

/// Waits until a process has exited, or has a thread called `name` and all its threads asleep.
fn wait_for_sleep(pid: &str, name: &str) {
    let mut last = Vec::new();
    poll_until(POLL_INTERVAL, || {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let status = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status")).ok();
        let all: Vec<String> = threads.flatten().filter_map(status).collect();
        // `status` includes the context switch counts, so it changes if a thread ran.
        let is_unchanged = std::mem::replace(&mut last, all) == last;
        let any = |text: &str| last.iter().any(|status| status.contains(text));
        let all_sleep = last.iter().all(|status| status.contains("S (sleeping)"));
        any("Z (zombie)") || is_unchanged && all_sleep && any(name)
    });
}

impl Scratch {
    /// Runs a command that is (or execs) the recorder. Its children block before each page fault,
    /// and are resumed once the recorder is idle.
    #[track_caller]
    pub fn run_synced(&self, command: &mut Command) {
        let mut app = SyncedApp::start(command);
        app.resume_to_end(&app.process.pid());
        assert!(app.process.0.wait().unwrap().success(), "{command:?}");
    }

    /// Builds a quiet [`Self::recorder`] that samples every page fault.
    pub fn fault_recorder(&self, arguments: &[&str]) -> Command {
        self.recorder(&[&["-q"], &EVERY_FAULT[..], arguments].concat())
    }

    /// Records every page fault of a command.
    #[track_caller]
    pub fn record(&self, arguments: &[&str]) -> Stacks {
        self.run_synced(&mut self.fault_recorder(arguments));
        self.stacks(&[])
    }

    /// Starts recording every page fault of the target given in `arguments`.
    pub fn start_recording(&self, arguments: &[&str]) -> Running {
        let recorder = Running::start(&mut self.fault_recorder(arguments));
        wait_for_idle(&recorder.pid());
        recorder
    }

    /// Records the remaining page faults of a program started with [`SyncedApp::start_blocked`].
    pub fn attach(&self, mut app: SyncedApp, arguments: &[&str]) -> Stacks {
        let mut recorder = self.start_recording(arguments);
        app.resume_to_end(&recorder.pid());
        recorder.terminate();
        self.stacks(&[])
    }
}

impl Running {
    /// Sends SIGSTOP and waits until all threads have stopped.
    pub fn suspend(&self) {
        self.signal(Signal::SIGSTOP);
        poll_until(POLL_INTERVAL, || {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
            threads.all(|thread| {
                let status = fs::read_to_string(thread.unwrap().path().join("status"));
                status.is_ok_and(|it| it.contains("T (stopped)"))
            })
        });
    }
}

impl Stacks {
    /// Asserts that exactly [`FAULTS`] samples have a stack ending in the regex `suffix`.
    #[track_caller]
    pub fn assert_fault_samples(&self, suffix: &str) {
        self.assert_count(&format!("{suffix}$"), FAULTS);
    }
}
