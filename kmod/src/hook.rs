// SPDX-License-Identifier: GPL-2.0

//! What a configured session's counters call. Interrupt context.

use core::sync::atomic::Ordering::Relaxed;

use kernel::sync::Arc;

use crate::abi::{SysprofSample, SAMPLE_IN_GUEST, SAMPLE_IN_KERNEL};
use crate::pace;
use crate::rings::Rings;
use crate::sys::context::Context;
use crate::sys::counter::{Callback, Handler, Overflow};
use crate::trace::{self, Cause};

/// The handler of a counter that never fires, and only marks a task as a target.
///
/// Perf hands the counter on to whatever the task creates, turns it on at `exec`, and takes it away
/// from a program that gains privileges. So the marked tasks are just those that a counter on the
/// threads would sample, orphans included.
pub(crate) struct Marker;

impl Handler for Marker {
    fn overflow(&self, _: &Context, _: &Overflow) {}
}

/// One event of a session.
pub(crate) struct Hook {
    pub(crate) rings: Arc<Rings>,
    pub(crate) event: u16,
    /// The mean period, if the event is a clock.
    pub(crate) clock: Option<u64>,
    /// What tells the targets, if the event fires for other tasks too.
    pub(crate) marker: Option<Arc<Callback<Marker>>>,
}

impl Hook {
    /// Whether the running task is one of the targets.
    #[inline]
    pub(crate) fn is_target(&self) -> bool {
        self.marker
            .as_ref()
            .is_none_or(|marker| marker.follows_current())
    }
}

impl Handler for Hook {
    #[inline(always)]
    fn overflow(&self, context: &Context, overflow: &Overflow) {
        let time = context.now();
        if self.is_target() {
            let sample = SysprofSample {
                time,
                event: self.event,
                weight: self.clock.unwrap_or(overflow.period),
                data_address: overflow.address,
                flags: (u8::from(overflow.in_kernel) * SAMPLE_IN_KERNEL)
                    | (u8::from(overflow.in_guest) * SAMPLE_IN_GUEST),
                ..SysprofSample::default()
            };
            let cause = Cause {
                sample,
                overflow: Some(overflow),
                name: &[],
            };
            trace::record(&self.rings, context, cause);
        }
        let mut is_slowed = overflow.throttled;
        if let Some(period) = self.clock {
            if overflow.is_idle {
                // Perf limits the overflows between two ticks, and an idle CPU has none.
                overflow.restart_rate_limit();
            }
            is_slowed |= pace::schedule(context, overflow, period, time);
        }
        if is_slowed {
            if let Some(ring) = self.rings.ring(context.cpu()) {
                ring.throttled().fetch_add(1, Relaxed);
            }
        }
    }

    fn add_times(&self, enabled: u64, running: u64) {
        if let Some(times) = self.rings.times.get(usize::from(self.event)) {
            times.enabled.fetch_add(enabled, Relaxed);
            times.running.fetch_add(running, Relaxed);
        }
    }
}
