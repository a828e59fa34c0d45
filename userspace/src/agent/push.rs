//! The agent's push thread: sends the saved cuts (the profile of each interval) to the server, one
//! request at a time, with back-off.

use std::io;
use std::time::Duration;

use super::ledger::RequestId;
use super::requests::{self, Request};
use super::schedule::{MAX_FAILURES, Scheduler};
use super::server::{Failure, Server};
use super::state::{Shared, State};
use crate::sys;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(60);

/// Never returns. The thread is not joined, so a hung request cannot delay exit.
pub fn run(shared: &Shared, server: &Server) {
    let mut pusher = Pusher::default();
    loop {
        match shared.with_next_queued(|| pusher.step(shared, server)) {
            Sleep::Pace(time) => std::thread::sleep(time),
            Sleep::BackOff { delay, retry_after } => {
                shared.back_off(with_jitter(delay, retry_after, fastrand::f64()));
            }
        }
    }
}

/// How long to sleep before the next step.
pub enum Sleep {
    Pace(Duration),
    BackOff {
        delay: Duration,
        retry_after: Duration,
    },
}

const NO_SLEEP: Sleep = Sleep::Pace(Duration::ZERO);

#[derive(Default)]
pub struct Pusher {
    scheduler: Scheduler,
    /// The sequence number and requests of the most recently encoded cut.
    encoded: Option<(u64, Vec<Request>)>,
    /// The last logged error, to suppress repeats. Cleared when a request succeeds.
    logged_cause: Option<String>,
}

impl Pusher {
    /// Encodes one cut or sends one request. Never sleeps.
    pub fn step(&mut self, shared: &Shared, server: &Server) -> Sleep {
        let Some(id) = self.scheduler.next(&shared.lock().dir) else {
            return NO_SLEEP;
        };
        match &self.encoded {
            Some((cut, requests)) if *cut == id.cut => {
                let request = &requests[id.part as usize];
                let (bytes, pause) = (request.body.len() as u64, request.pause);
                let outcome = server.send(&request.body);
                self.record(shared, id, outcome.map(|()| bytes), pause)
            }
            _ => self.encode(shared, server, id),
        }
    }

    fn encode(&mut self, shared: &Shared, server: &Server, id: RequestId) -> Sleep {
        self.encoded = None;
        let Some(path) = shared.lock().dir.file(id.cut) else {
            return NO_SLEEP;
        };
        let requests = requests::encode(&path, server.protocol);
        sys::release_free_memory();
        let failure = match requests {
            Ok(requests) => {
                self.scheduler.set_request_count(id.cut, requests.len());
                self.encoded = Some((id.cut, requests));
                if (self.scheduler.unfinished(&shared.lock().dir, id.cut)).is_empty() {
                    shared.update(|state| state.dir.finish_cut(id.cut));
                }
                return NO_SLEEP;
            }
            // Running out of file descriptors or memory may be transient.
            Err(error) if error.is::<io::Error>() => {
                Failure::retryable(format!("cannot read {}: {error}", path.display()))
            }
            Err(error) => Failure::Rejected(format!("{error:#}")),
        };
        self.record(shared, id, Err(failure), Duration::ZERO)
    }

    /// Records a request's outcome. `Ok` holds the size of its body.
    fn record(
        &mut self,
        shared: &Shared,
        id: RequestId,
        outcome: Result<u64, Failure>,
        pause: Duration,
    ) -> Sleep {
        match outcome {
            Ok(bytes) => {
                self.scheduler.on_accepted(id);
                if self.logged_cause.take().is_some() {
                    shared.log.info("the server accepts captures again");
                }
                shared.update(|state| {
                    state.counts.pushed_requests += 1;
                    state.counts.pushed_bytes += bytes;
                    if self.finish(state, id) && !state.dir.is_refused(id.cut) {
                        state.counts.pushed_cuts += 1;
                    }
                });
                Sleep::Pace(pause)
            }
            Err(Failure::Rejected(cause)) => {
                self.give_up(shared, id, &cause);
                Sleep::Pace(pause)
            }
            Err(Failure::Retryable { cause, retry_after }) => {
                let own_failures = self.scheduler.on_failed(id, &cause);
                if own_failures == MAX_FAILURES {
                    let cause = format!(
                        "it kept failing while {own_failures} later captures succeeded: {cause}"
                    );
                    self.give_up(shared, id, &cause);
                    return Sleep::Pace(pause.max(retry_after));
                }
                if own_failures == 0 && self.logged_cause.as_ref() != Some(&cause) {
                    shared.log.warn(&format!(
                        "cannot push, so the captures stay queued on disk: {cause}"
                    ));
                    self.logged_cause = Some(cause);
                }
                shared.update(|state| state.counts.push_failures += 1);
                let delay = delay(self.scheduler.failures_in_a_row);
                Sleep::BackOff { delay, retry_after }
            }
        }
    }

    /// Abandons one request. The cut's other requests are still sent.
    fn give_up(&mut self, shared: &Shared, id: RequestId, cause: &str) {
        self.scheduler.on_abandoned(id);
        shared.update(|state| {
            let path = state.dir.file(id.cut);
            if let Some(path) = path.filter(|_| !state.dir.is_refused(id.cut)) {
                let name = path.file_name().unwrap_or_default().display();
                shared
                    .log
                    .warn(&format!("moving {name} to refused/: {cause}"));
                state.dir.move_to_refused(id.cut);
                state.counts.refused_cuts += 1;
            }
            state.counts.refused_requests += 1;
            self.finish(state, id);
        });
    }

    /// Removes a request from the queue. Returns whether it was the last of its cut.
    fn finish(&mut self, state: &mut State, id: RequestId) -> bool {
        state.dir.finish_request(id);
        let is_last = self.scheduler.unfinished(&state.dir, id.cut).is_empty();
        if is_last {
            state.dir.finish_cut(id.cut);
            self.encoded = None;
        }
        is_last
    }
}

fn delay(failures_in_a_row: u32) -> Duration {
    MAX_DELAY.min(FIRST_DELAY * (1 << (failures_in_a_row.clamp(1, 16) - 1)))
}

/// Randomises half the delay, so that hosts do not all retry at once. `random` is in `0..1`.
fn with_jitter(delay: Duration, retry_after: Duration, random: f64) -> Duration {
    delay.mul_f64(0.5 + 0.5 * random).max(retry_after)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_minute() {
        for (failures, seconds) in [(0, 1), (1, 1), (4, 8), (7, 60), (u32::MAX, 60)] {
            assert_eq!(delay(failures), Duration::from_secs(seconds));
        }
    }

    #[test]
    fn jitter_at_most_halves_the_delay_and_respects_retry_after() {
        for (retry_after, random, seconds) in [(0, 0.0, 30), (0, 0.5, 45), (40, 0.0, 40)] {
            let time = with_jitter(MAX_DELAY, Duration::from_secs(retry_after), random);
            assert_eq!(time, Duration::from_secs(seconds));
        }
    }
}
