// SPDX-License-Identifier: GPL-2.0

//! The flag that makes an open device or `/proc` file readable for `poll`.

use core::sync::atomic::{AtomicBool, Ordering::*};

use kernel::sync::Arc;

use crate::sys::waker::Waker;

/// An open file has one flag for its classic (sysprof 1.x) ring and one for its per-CPU rings, so
/// that a sample in one kind does not signal the other. The flags share a waker, because a poller
/// may already be waiting on it.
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

    /// Uses a swap, to order the clear before the consumer's next check of the rings.
    pub(crate) fn clear(&self) {
        self.ready.swap(false, AcqRel);
    }

    pub(crate) fn is_set(&self) -> bool {
        self.ready.load(Acquire)
    }
}
