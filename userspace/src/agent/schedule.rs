//! Picks the next request to send, and tells a request that always fails from a server that does.
//!
//! Requests go oldest first. One that has failed twice is passed over, and the newest cut is tried
//! as a probe. A failed request is tried again whenever the server has accepted part of a newer
//! cut than before, and a failure then is a *strike*. In an outage nothing is accepted, so there
//! are no strikes. A request that passes after failing shows that its kind of failure is
//! temporary, and clears the strikes of all that failed alike.

use std::collections::BTreeMap;

use super::folder::Folder;
use super::ledger::RequestId;

/// A request is given up at this many.
pub const MAX_STRIKES: u32 = 5;

#[derive(Default)]
pub struct Schedule {
    /// How many requests a cut has, for the queued cuts that have been read.
    sizes: BTreeMap<u64, u64>,
    failed: BTreeMap<RequestId, Failed>,
    /// The newest cut of which the server has accepted a request.
    newest_accepted: u64,
    /// The failures since the server last accepted a request, without strikes.
    pub failures_in_a_row: u32,
    /// Counts all failures, to order them.
    failure_count: u64,
}

#[derive(Default)]
struct Failed {
    cause: String,
    strikes: u32,
    /// It is due again once a cut after this one is accepted.
    due_after: u64,
    /// The `failure_count` of its last failure.
    last_failure: u64,
}

impl Schedule {
    /// Nothing if the queue is empty. Of a cut that has not been read it gives part 0, which may be
    /// done: the caller then gives [`Self::set_size`], and asks again.
    pub fn next(&mut self, folder: &Folder) -> Option<RequestId> {
        let queue: Vec<u64> = folder.queue().collect();
        let is_queued = |cut: u64| queue.binary_search(&cut).is_ok();
        self.sizes.retain(|&cut, _| is_queued(cut));
        self.failed.retain(|id, _| is_queued(id.cut));

        let untried = |&cut: &u64| {
            let mut ids = match self.sizes.get(&cut) {
                Some(_) => self.unfinished(folder, cut),
                None => vec![RequestId::first_of(cut)],
            };
            ids.retain(|id| !self.failed.contains_key(id));
            (!ids.is_empty()).then_some(ids)
        };
        let failed = || self.failed.iter();
        let due = failed().find(|(_, it)| it.due_after < self.newest_accepted);
        let latest = failed().find(|(_, it)| it.last_failure == self.failure_count);
        let stalest = failed().min_by_key(|(_, it)| it.last_failure);
        let [due, latest, stalest] = [due, latest, stalest].map(|it| it.map(|(&id, _)| id));
        let oldest = || Some(queue.iter().find_map(untried)?[0]);
        let usual = || match self.failures_in_a_row as usize {
            0 => oldest(),
            1 => latest.or_else(oldest),
            // The part varies, since the same series may fail in every cut.
            count => (queue.iter().rev().find_map(untried)).map(|ids| ids[count % ids.len()]),
        };
        due.or_else(usual).or(stalest)
    }

    /// The requests of a cut that has been read which are still queued.
    pub fn unfinished(&self, folder: &Folder, cut: u64) -> Vec<RequestId> {
        let parts = 0..self.sizes.get(&cut).copied().unwrap_or(0);
        let ids = parts.map(|part| RequestId { cut, part });
        ids.filter(|&id| !folder.is_done(id)).collect()
    }

    pub fn set_size(&mut self, cut: u64, requests: usize) {
        if self.sizes.insert(cut, requests as u64) != Some(requests as u64) {
            // Any failures so far were failures to read it, or of a file that has since changed.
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

    pub fn on_refused(&mut self, id: RequestId) {
        self.failed.remove(&id);
        self.failures_in_a_row = 0;
    }

    /// Returns the request's strikes.
    pub fn on_failed(&mut self, id: RequestId, cause: &str) -> u32 {
        let due = self.failed.get(&id).map(|it| it.due_after);
        let is_strike = due.is_some_and(|cut| cut < self.newest_accepted);
        self.failure_count += 1;
        self.failures_in_a_row += u32::from(!is_strike);
        let failed = self.failed.entry(id).or_default();
        *failed = Failed {
            cause: cause.into(),
            strikes: failed.strikes + u32::from(is_strike),
            due_after: id.cut.max(self.newest_accepted),
            last_failure: self.failure_count,
        };
        failed.strikes
    }
}
