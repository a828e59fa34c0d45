// SPDX-License-Identifier: GPL-2.0

//! Module-wide limits on the number of sessions (open files), their sampling rate and their memory.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use kernel::prelude::*;

use crate::abi::{MAX_SESSIONS, MAX_TOTAL_RATE};
use crate::sys::{access, compat, pages};

static SESSIONS: AtomicU64 = AtomicU64::new(0);
static RATE: AtomicU64 = AtomicU64::new(0);
static MEMORY: AtomicU64 = AtomicU64::new(0);

/// An amount charged against one of the limits, and uncharged on drop.
pub(crate) struct Charge {
    total: &'static AtomicU64,
    amount: u64,
}

impl Charge {
    fn try_new(total: &'static AtomicU64, amount: u64, limit: u64) -> Option<Self> {
        let grow = |used: u64| used.checked_add(amount).filter(|&sum| sum <= limit);
        total
            .fetch_update(Relaxed, Relaxed, grow)
            .ok()
            .map(|_| Self { total, amount })
    }

    #[cfg(sysprof_unwind)]
    pub(crate) fn amount(&self) -> u64 {
        self.amount
    }

    pub(crate) fn session() -> Result<Self> {
        if !access::may_profile() {
            return Err(EPERM);
        }
        Self::try_new(&SESSIONS, 1, MAX_SESSIONS).ok_or(EBUSY)
    }

    pub(crate) fn rate(hz: u64) -> Result<Self> {
        Self::try_new(&RATE, hz, MAX_TOTAL_RATE).ok_or_else(compat::edquot)
    }

    pub(crate) fn memory(bytes: u64) -> Result<Self> {
        // Fail early: the page allocator would invoke the OOM killer rather than fail.
        if bytes > pages::available_memory() / 2 {
            return Err(ENOMEM);
        }
        Self::try_new(&MEMORY, bytes, pages::total_memory() / 4).ok_or(ENOMEM)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.total.fetch_sub(self.amount, Relaxed);
    }
}

/// Returns the combined rate of all running sessions, in Hz per CPU.
pub(crate) fn total_rate() -> u64 {
    RATE.load(Relaxed)
}
