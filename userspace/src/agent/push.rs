//! The thread that sends the folder's cuts to the server, oldest first and one at a time.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::server::{Failure, Server};
use super::state::Shared;
use crate::analysis::{Filter, Selection};
use crate::formats::is_not_found;
use crate::profile::{Detail, capture};
use crate::sys;

const FIRST_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(60);

/// It ends with the process, so that a request which hangs cannot hold that up.
pub fn run(shared: &Shared, server: &Server) {
    let mut failures = 0;
    let mut last_cause = String::new();
    // The number and the body of the cut that has failed, so that it is encoded only once.
    let mut kept: Option<(u64, Vec<u8>)> = None;
    loop {
        let (number, path) = shared.next_to_push();
        let body = match kept.take().filter(|kept| kept.0 == number) {
            Some((_, body)) => Ok(Some(body)),
            None => encode(&path, server),
        };
        sys::release_free_memory();
        let outcome = match body {
            Ok(Some(body)) => server.send(&kept.insert((number, body)).1),
            Ok(None) => {
                shared.update(|state| state.folder.set_pushed(number));
                continue;
            }
            // Descriptors or memory may be short for a moment.
            Err(error) if error.is::<io::Error>() => Err(Failure::passing(format!(
                "cannot read {}: {error}",
                path.display()
            ))),
            Err(error) => Err(Failure::Refused(format!("{error:#}"))),
        };
        match outcome {
            Ok(()) => {
                let bytes = kept.take().map_or(0, |(_, body)| body.len() as u64);
                shared.update(|state| {
                    state.folder.set_pushed(number);
                    state.counts.pushed_cuts += 1;
                    state.counts.pushed_bytes += bytes;
                });
                if std::mem::take(&mut failures) > 0 {
                    shared.log.info("the server takes cuts again");
                }
            }
            Err(Failure::Refused(cause)) => {
                failures = 0;
                let name = path.file_name().unwrap_or_default().display();
                shared.log.warn(&format!("{name} is set aside: {cause}"));
                shared.update(|state| {
                    state.folder.set_aside(number);
                    state.counts.refused_cuts += 1;
                });
            }
            Err(Failure::Passing { cause, retry_after }) => {
                if failures == 0 || cause != last_cause {
                    shared.log.warn(&format!(
                        "cannot push, so the cuts wait in the folder: {cause}"
                    ));
                }
                last_cause = cause;
                shared.update(|state| state.counts.push_failures += 1);
                shared.back_off(delay(failures).max(retry_after));
                failures += 1;
            }
        }
    }
}

/// Nothing if there is nothing to send: the cut is empty, or has been removed.
fn encode(path: &Path, server: &Server) -> Result<Option<Vec<u8>>> {
    let file = match File::open(path).map_err(anyhow::Error::from) {
        Err(error) if is_not_found(&error) => return Ok(None),
        file => file?,
    };
    let profile = capture::read(BufReader::new(file), Detail::Totals)?;
    ensure!(profile.info.incomplete.is_empty(), "its file is damaged");
    // A wait that goes on from the last cut has a weight, but counts as no sample.
    if profile.samples.iter().all(|sample| sample.weight == 0) {
        return Ok(None);
    }
    let selection = Selection::new(&profile, &Filter::default())?;
    server.protocol.body(&selection).map(Some)
}

/// It doubles with each failure. Half of it is random, so that a fleet does not return all at once.
fn delay(earlier_failures: u32) -> Duration {
    let longest = MAX_DELAY.min(FIRST_DELAY * (1 << earlier_failures.min(16)));
    longest.mul_f64(0.5 + 0.5 * fastrand::f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_minute() {
        for (failures, most) in [(0, 1.0), (3, 8.0), (6, 60.0), (u32::MAX, 60.0)] {
            assert!((most / 2.0..=most).contains(&delay(failures).as_secs_f64()));
        }
    }
}
