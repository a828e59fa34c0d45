//! Builds the note that warns of a hardware event multiplexed on the PMU, for both backends.

use crate::profile::Name;
use crate::record::settings::EventSpec;

const WARN_BELOW_SHARE: f64 = 0.99;

/// `share` is the event's `time_running / time_enabled`.
pub fn note(event: &EventSpec, share: f64) -> Option<Name> {
    (event.is_hardware() && share < WARN_BELOW_SHARE).then(|| {
        Name::new(format!(
            "{} was multiplexed: it had a counter for {:.0}% of the time, and its weights are \
             for that time only. Record fewer events, or stop other users of the PMU.",
            event.name,
            100.0 * share
        ))
    })
}
