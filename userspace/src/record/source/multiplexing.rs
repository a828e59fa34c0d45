//! Builds the note that warns of a hardware event multiplexed on the PMU, for both backends.

use super::event_spec::EventSpec;
use crate::profile::Name;

const FULL_SHARE: f64 = 0.99;

/// `share` is the event's `time_running / time_enabled`.
pub fn note(event: &EventSpec, share: f64) -> Option<Name> {
    (event.is_hardware() && share < FULL_SHARE).then(|| {
        Name::new(format!(
            "{} was multiplexed: it had a counter for {:.0}% of the time, and its weights are \
             of that part alone. Record fewer events, or end other users of the counters.",
            event.name,
            100.0 * share
        ))
    })
}
