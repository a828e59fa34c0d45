//! The note on a hardware event that had to share the PMU's counters, for both backends.

use super::event_spec::EventSpec;
use crate::profile::Name;

/// An event that was on a counter for less than this share of the time gets a note.
const FULL_SHARE: f64 = 0.99;

/// `share` is the event's time running over its time enabled.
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
