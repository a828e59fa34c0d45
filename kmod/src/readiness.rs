// SPDX-License-Identifier: GPL-2.0

//! The flag that makes a session's file readable for `poll`.

use core::sync::atomic::{AtomicBool, Ordering::*};

use kernel::sync::Arc;

use crate::sys::waker::Waker;

/// A file has one for its classic ring and one for its configured rings, so that neither signals
/// for the other. They share a waker, because a poller may already be waiting on it.
pub(crate) struct PollReadiness {
    ready: AtomicBool,
    pub(crate) waker: Arc<Waker>,
}

impl PollReadiness {
    pub(crate) fn new(waker: Arc<Waker>) -> Self {
        Self {
            ready: AtomicBool::new(false),
            waker,
        }
    }

    /// Marks the file readable and wakes its pollers. Safe in any context.
    pub(crate) fn set(&self) {
        self.ready.store(true, Release);
        self.waker.wake();
    }

    /// Uses a swap, to order the clear before the reader's next check of the rings.
    pub(crate) fn clear(&self) {
        self.ready.swap(false, AcqRel);
    }

    pub(crate) fn is_set(&self) -> bool {
        self.ready.load(Acquire)
    }
}
