// SPDX-License-Identifier: GPL-2.0

//! What a configured session's counters call. Interrupt context.

use core::sync::atomic::Ordering::Relaxed;

use kernel::sync::Arc;

use crate::abi::{SysprofSample, SAMPLE_IN_KERNEL};
use crate::pace;
use crate::rings::{Cause, Rings};
use crate::sys::context::Context;
use crate::sys::counter::{Handler, Overflow};

/// One event of a session.
pub(crate) struct Hook {
    pub(crate) rings: Arc<Rings>,
    pub(crate) event: u16,
    /// The mean period, if the event is a clock.
    pub(crate) clock: Option<u64>,
}

impl Handler for Hook {
    fn overflow(&self, context: &Context, overflow: &Overflow) {
        let time = context.now();
        let sample = SysprofSample {
            time,
            event: self.event,
            weight: self.clock.unwrap_or(overflow.period),
            data_address: overflow.address,
            flags: if overflow.in_kernel {
                SAMPLE_IN_KERNEL
            } else {
                0
            },
            ..SysprofSample::default()
        };
        self.rings.record(
            context,
            Cause {
                sample,
                overflow: Some(overflow),
                name: &[],
            },
        );
        let slowed = self
            .clock
            .is_some_and(|period| pace::schedule(context, overflow, period, time));
        if slowed || overflow.throttled {
            if let Some(ring) = self.rings.ring(context.cpu()) {
                ring.throttled().fetch_add(1, Relaxed);
            }
        }
    }
}
