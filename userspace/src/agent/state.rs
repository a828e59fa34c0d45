//! State shared by the agent's threads: one writes a capture per interval (a cut) to disk, and the
//! other pushes the captures to a server.

use std::path::PathBuf;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::Log;
use super::cut_dir::CutDir;
use super::metrics::{self, Counts};
use crate::sys::output::{Access, write_file};

pub struct Shared {
    state: Mutex<State>,
    has_changed: Condvar,
    metrics_path: PathBuf,
    pub log: Log,
}

pub struct State {
    pub dir: CutDir,
    pub counts: Counts,
    /// The push thread is sleeping after a failure.
    pub is_backing_off: bool,
    /// The push thread has started an attempt and not yet recorded its outcome.
    is_pushing: bool,
    /// Shutdown has begun: no more attempts may start.
    pub is_stopping: bool,
    has_warned_of_metrics: bool,
    has_stopped: bool,
}

impl Shared {
    pub fn new(dir: CutDir, metrics_path: PathBuf, log: Log) -> Self {
        let state = State {
            dir,
            counts: Counts::default(),
            is_backing_off: false,
            is_pushing: false,
            is_stopping: false,
            has_warned_of_metrics: false,
            has_stopped: false,
        };
        let shared = Self {
            state: Mutex::new(state),
            has_changed: Condvar::new(),
            metrics_path,
            log,
        };
        shared.update(|_| {});
        shared
    }

    /// Ignores poisoning: a panic is reported when the thread is joined.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Applies `change`, rewrites the metrics file and wakes waiters.
    pub fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        // Do not write after shutdown: exiting mid-write would leave a temporary metrics file.
        if state.has_stopped {
            return;
        }
        change(&mut state);
        let text = metrics::text(&state.counts, &state.dir);
        let outcome = write_file(&self.metrics_path, Access::Default, |out| {
            Ok(out.write_all(text.as_bytes())?)
        });
        let has_warned = std::mem::replace(&mut state.has_warned_of_metrics, outcome.is_err());
        if let (Err(error), false) = (outcome, has_warned) {
            self.log.warn(&format!("{error:#}"));
        }
        self.has_changed.notify_all();
    }

    /// Waits for a queued capture, then runs `attempt`. Shutdown waits for the attempt, since a
    /// request with an unrecorded response would be sent again after a restart.
    pub fn with_next_queued<T>(&self, attempt: impl FnOnce() -> T) -> T {
        let is_idle = |state: &mut State| state.is_stopping || state.dir.queue().next().is_none();
        let waited = self.has_changed.wait_while(self.lock(), is_idle);
        waited.unwrap_or_else(PoisonError::into_inner).is_pushing = true;
        let outcome = attempt();
        self.lock().is_pushing = false;
        self.has_changed.notify_all();
        outcome
    }

    pub fn back_off(&self, time: Duration) {
        self.lock().is_backing_off = true;
        self.has_changed.notify_all();
        std::thread::sleep(time);
        self.lock().is_backing_off = false;
    }

    /// Waits for the queue to empty, unless the server is failing, then records a clean shutdown.
    pub fn shut_down(&self, timeout: Duration) {
        let wait_while = |state, condition: fn(&mut State) -> bool| {
            let waited = (self.has_changed).wait_timeout_while(state, timeout, condition);
            waited.unwrap_or_else(PoisonError::into_inner).0
        };
        let mut state = wait_while(self.lock(), |state| {
            !state.is_backing_off && state.dir.queue().next().is_some()
        });
        state.is_stopping = true;
        let mut state = wait_while(state, |state| state.is_pushing);
        state.has_stopped = true;
        state.dir.close();
        let Counts {
            cuts,
            samples,
            lost,
            ..
        } = state.counts;
        let mut line = format!("ended; captures written: {cuts}, samples: {samples}, lost: {lost}");
        if let (queued @ 1.., _) = state.dir.queue_size() {
            line += &format!(", captures left to push after the next start: {queued}");
        }
        self.log.info(&line);
    }
}
