//! Picks the next push request, and distinguishes a permanently failing request from an outage.
//!
//! Each cut (the profile of one interval) is pushed as several requests, oldest cut first. After
//! two failures in a row, a request of the newest cut is tried, to see whether the server is up.
//!
//! Each time the server accepts a request of a newer cut than before, the failed requests are
//! retried. The server is then known to be up, so a failed retry is the request's *own failure*,
//! and [`MAX_FAILURES`] of those abandon it. An outage causes none, since nothing is accepted. If a
//! retry succeeds, its error was transient, so all requests with that error start afresh.

use std::collections::BTreeMap;

use super::cut_dir::CutDir;
use super::ledger::RequestId;

pub const MAX_FAILURES: u32 = 5;

#[derive(Default)]
pub struct Scheduler {
    /// The number of requests in each queued cut that has been encoded.
    request_counts: BTreeMap<u64, u64>,
    failed: BTreeMap<RequestId, Failed>,
    /// The newest cut with an accepted request.
    newest_accepted: u64,
    /// Failures since a request was last accepted or abandoned, excluding own failures.
    pub failures_in_a_row: u32,
    /// Total failures, used as a sequence number.
    failure_count: u64,
}

#[derive(Default)]
struct Failed {
    cause: String,
    own_failures: u32,
    /// The request is retried once a cut newer than this is accepted.
    due_after: u64,
    /// The value of `failure_count` at this request's last failure.
    last_failure: u64,
}

impl Scheduler {
    /// Returns the next request to send, or `None` if the queue is empty. For a cut that is not yet
    /// encoded, returns its request 0 even if that is done; the caller must then encode the cut,
    /// call [`Self::set_request_count`] and call this again.
    pub fn next(&mut self, dir: &CutDir) -> Option<RequestId> {
        let queue: Vec<u64> = dir.queue().collect();
        let is_queued = |cut: u64| queue.binary_search(&cut).is_ok();
        self.request_counts.retain(|&cut, _| is_queued(cut));
        self.failed.retain(|id, _| is_queued(id.cut));

        let untried = |&cut: &u64| {
            let mut ids = match self.request_counts.get(&cut) {
                Some(_) => self.unfinished(dir, cut),
                None => vec![RequestId::first_of(cut)],
            };
            ids.retain(|id| !self.failed.contains_key(id));
            (!ids.is_empty()).then_some(ids)
        };
        let failed = || self.failed.iter();
        let due = failed().find(|(_, it)| it.due_after < self.newest_accepted);
        let latest = failed().find(|(_, it)| it.last_failure == self.failure_count);
        let least_recent = failed().min_by_key(|(_, it)| it.last_failure);
        let [due, latest, least_recent] =
            [due, latest, least_recent].map(|it| it.map(|(&id, _)| id));
        let oldest = || Some(queue.iter().find_map(untried)?[0]);
        let in_order = || match self.failures_in_a_row as usize {
            0 => oldest(),
            1 => latest.or_else(oldest),
            // Vary the request, since one service's request may fail in every cut.
            count => (queue.iter().rev().find_map(untried)).map(|ids| ids[count % ids.len()]),
        };
        due.or_else(in_order).or(least_recent)
    }

    /// Returns the requests of an encoded cut that are still queued.
    pub fn unfinished(&self, dir: &CutDir, cut: u64) -> Vec<RequestId> {
        let parts = 0..self.request_counts.get(&cut).copied().unwrap_or(0);
        let ids = parts.map(|part| RequestId { cut, part });
        ids.filter(|&id| !dir.is_done(id)).collect()
    }

    pub fn set_request_count(&mut self, cut: u64, requests: usize) {
        if self.request_counts.insert(cut, requests as u64) != Some(requests as u64) {
            // Earlier failures were read errors, or were for a file that has since changed.
            self.failed.retain(|id, _| id.cut != cut);
        }
    }

    pub fn on_accepted(&mut self, id: RequestId) {
        self.newest_accepted = self.newest_accepted.max(id.cut);
        self.failures_in_a_row = 0;
        if let Some(recovered) = self.failed.remove(&id) {
            self.failed.retain(|_, it| it.cause != recovered.cause);
        }
    }

    pub fn on_abandoned(&mut self, id: RequestId) {
        self.failed.remove(&id);
        self.failures_in_a_row = 0;
    }

    /// Records a retryable failure, and returns the request's number of own failures.
    pub fn on_failed(&mut self, id: RequestId, cause: &str) -> u32 {
        let due = self.failed.get(&id).map(|it| it.due_after);
        let is_own_failure = due.is_some_and(|cut| cut < self.newest_accepted);
        self.failure_count += 1;
        self.failures_in_a_row += u32::from(!is_own_failure);
        let failed = self.failed.entry(id).or_default();
        *failed = Failed {
            cause: cause.into(),
            own_failures: failed.own_failures + u32::from(is_own_failure),
            due_after: id.cut.max(self.newest_accepted),
            last_failure: self.failure_count,
        };
        failed.own_failures
    }
}
