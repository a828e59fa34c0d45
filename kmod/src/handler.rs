// SPDX-License-Identifier: GPL-2.0

//! The perf overflow handlers of a session (one open of the device) that an ioctl has configured.
//! They run in IRQ or NMI context.

use core::sync::atomic::Ordering::Relaxed;

use kernel::sync::Arc;

use crate::abi::{SysprofSample, SAMPLE_IN_GUEST, SAMPLE_IN_KERNEL};
use crate::rings::Rings;
use crate::sys::context::Context;
use crate::sys::counter::{Callback, Handler, Overflow};
use crate::timer;
use crate::trace::{self, SampleInput};

/// Handler for a dummy counter that never fires and only marks a task as a target.
///
/// Perf inherits the counter across `clone`, enables it on `exec`, and removes it on a privileged
/// `exec`. So the marked tasks are exactly those that a per-thread counter would sample, including
/// orphans.
pub(crate) struct TargetMarker;

impl Handler for TargetMarker {
    fn overflow(&self, _: &Context, _: &Overflow) {}
}

/// Handler for one of a session's perf events.
pub(crate) struct EventHandler {
    pub(crate) rings: Arc<Rings>,
    /// Index into the session's list of events.
    pub(crate) event: u16,
    /// Mean sampling period, for a `cpu-clock` or `task-clock` event.
    pub(crate) clock_period: Option<u64>,
    /// Identifies the target tasks, if the event also fires for other tasks.
    pub(crate) marker: Option<Arc<Callback<TargetMarker>>>,
}

impl EventHandler {
    #[inline]
    pub(crate) fn is_target(&self) -> bool {
        self.marker
            .as_ref()
            .is_none_or(|marker| marker.is_on_current())
    }
}

impl Handler for EventHandler {
    #[inline(always)]
    fn overflow(&self, context: &Context, overflow: &Overflow) {
        let time = context.now();
        if self.is_target() {
            let sample = SysprofSample {
                time,
                event: self.event,
                weight: self.clock_period.unwrap_or(overflow.period),
                data_address: overflow.data_address,
                flags: (u8::from(overflow.in_kernel) * SAMPLE_IN_KERNEL)
                    | (u8::from(overflow.in_guest) * SAMPLE_IN_GUEST),
                ..SysprofSample::default()
            };
            let input = SampleInput {
                sample,
                overflow: Some(overflow),
                file_path: &[],
            };
            trace::record(&self.rings, context, input);
        }
        let mut is_throttled = overflow.throttled;
        if let Some(period) = self.clock_period {
            if overflow.is_idle {
                // Perf throttles by overflows per tick, and an idle CPU has no tick.
                overflow.reset_throttle();
            }
            is_throttled |= timer::rearm(context, overflow, period, time);
        }
        if is_throttled {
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
