//! What the agent's threads share, and how they wait for one another.

use std::path::PathBuf;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::Log;
use super::folder::Folder;
use super::metrics::{self, Counts};
use crate::sys::output::{Access, write_file};

pub struct Shared {
    state: Mutex<State>,
    has_changed: Condvar,
    metrics_path: PathBuf,
    pub log: Log,
}

pub struct State {
    pub folder: Folder,
    pub counts: Counts,
    /// The push thread waits before another attempt.
    is_backing_off: bool,
    has_warned_of_metrics: bool,
    has_ended: bool,
}

impl Shared {
    pub fn new(folder: Folder, metrics_path: PathBuf, log: Log) -> Self {
        let state = State {
            folder,
            counts: Counts::default(),
            is_backing_off: false,
            has_warned_of_metrics: false,
            has_ended: false,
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

    /// A thread's failure is reported by whoever joins it.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and writes the metrics.
    pub fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        // The process is about to exit, which would leave a draft behind.
        if state.has_ended {
            return;
        }
        change(&mut state);
        let text = metrics::text(&state.counts, &state.folder);
        let outcome = write_file(&self.metrics_path, Access::Usual, |out| {
            Ok(out.write_all(text.as_bytes())?)
        });
        let has_warned = std::mem::replace(&mut state.has_warned_of_metrics, outcome.is_err());
        if let (Err(error), false) = (outcome, has_warned) {
            self.log.warn(&format!("{error:#}"));
        }
        self.has_changed.notify_all();
    }

    /// Waits for a cut in the queue, and gives its number and its file.
    pub fn next_to_push(&self) -> (u64, PathBuf) {
        let mut state = self.lock();
        loop {
            if let Some(next) = state.folder.next_to_push().filter(|_| !state.has_ended) {
                return next;
            }
            state = (self.has_changed.wait(state)).unwrap_or_else(PoisonError::into_inner);
        }
    }

    pub fn back_off(&self, time: Duration) {
        self.lock().is_backing_off = true;
        self.has_changed.notify_all();
        std::thread::sleep(time);
        self.lock().is_backing_off = false;
    }

    /// Waits for the queue to empty, unless the server is failing, and closes the folder.
    pub fn end(&self, patience: Duration) {
        let is_pushing =
            |state: &mut State| !state.is_backing_off && state.folder.next_to_push().is_some();
        let waited = (self.has_changed).wait_timeout_while(self.lock(), patience, is_pushing);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.has_ended = true;
        state.folder.close();
        let Counts {
            cuts,
            samples,
            lost,
            ..
        } = state.counts;
        let mut line = format!("ended; cuts written: {cuts}, samples: {samples}, lost: {lost}");
        if let (queued @ 1.., _) = state.folder.queue_size() {
            line += &format!(", cuts left to push after the next start: {queued}");
        }
        self.log.info(&line);
    }
}
