// SPDX-License-Identifier: GPL-2.0

//! The perf overflow handlers of a configured session. They run in IRQ or NMI context.

use core::sync::atomic::Ordering::Relaxed;

use kernel::sync::Arc;

use crate::abi::{SysprofSample, SAMPLE_IN_GUEST, SAMPLE_IN_KERNEL};
use crate::pace;
use crate::rings::Rings;
use crate::sys::context::Context;
use crate::sys::counter::{Callback, Handler, Overflow};
use crate::trace::{self, Cause};

/// Handler for a dummy counter that never fires and only marks a task as a target.
///
/// Perf inherits the counter across `clone`, enables it on `exec`, and removes it on a privileged
/// `exec`. So the marked tasks are exactly those that a per-thread counter would sample, including
/// orphans.
pub(crate) struct Marker;

impl Handler for Marker {
    fn overflow(&self, _: &Context, _: &Overflow) {}
}

/// Handler for one of a session's perf events.
pub(crate) struct Hook {
    pub(crate) rings: Arc<Rings>,
    pub(crate) event: u16,
    /// Mean sampling period, for a clock event.
    pub(crate) clock: Option<u64>,
    /// Identifies the target tasks, if the event also fires for other tasks.
    pub(crate) marker: Option<Arc<Callback<Marker>>>,
}

impl Hook {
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
                // Perf throttles by overflows per tick, and an idle CPU has no tick to reset the
                // count.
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
