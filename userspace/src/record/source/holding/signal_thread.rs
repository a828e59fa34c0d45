//! A thread that perf counters wake with signals. A `signalfd` would not do: every signal to any of
//! our threads wakes its poller.

use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use nix::sys::pthread::pthread_kill;
use nix::sys::signal::Signal;
use nix::unistd::gettid;

/// The signal of a clock or hardware event.
pub const PERIODIC: Signal = Signal::SIGURG;
/// The signal of any other event. The receiver's own context switches can cause it.
pub const OCCURRENCE: Signal = Signal::SIGIO;

pub struct SignalThread {
    pub tid: u32,
    is_stopped: Arc<AtomicBool>,
    /// Never joined: a read of the target blocks for as long as its page fault would.
    thread: JoinHandle<()>,
}

impl SignalThread {
    /// Runs `step` over and over until dropped. It must wait for [`PERIODIC`]. Both signals are
    /// blocked in the thread by the time this returns.
    pub fn start(name: String, mut step: impl FnMut() + Send + 'static) -> Option<Self> {
        let is_stopped = Arc::<AtomicBool>::default();
        let (send_tid, tid) = mpsc::channel();
        let must_stop = is_stopped.clone();
        let work = move || {
            if (PERIODIC | OCCURRENCE).thread_block().is_ok() && send_tid.send(gettid()).is_ok() {
                while !must_stop.load(Relaxed) {
                    step();
                }
            }
        };
        let thread = thread::Builder::new().name(name).spawn(work).ok()?;
        Some(Self {
            tid: tid.recv().ok()?.as_raw() as u32,
            is_stopped,
            thread,
        })
    }
}

impl Drop for SignalThread {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
        let _ = pthread_kill(self.thread.as_pthread_t(), PERIODIC);
    }
}
