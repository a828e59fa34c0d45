// SPDX-License-Identifier: GPL-2.0

//! Whether a file has news for `poll`.

use core::sync::atomic::{AtomicBool, Ordering::*};

use kernel::sync::Arc;

use crate::sys::waker::Waker;

/// The classic ring and the configured rings of a file have one each, so that neither is ready
/// because of the other. They share the waker, on which a poller may be waiting already.
pub(crate) struct Signal {
    raised: AtomicBool,
    pub(crate) waker: Arc<Waker>,
}

impl Signal {
    pub(crate) fn new(waker: Arc<Waker>) -> Self {
        Self {
            raised: AtomicBool::new(false),
            waker,
        }
    }

    /// Safe in any context.
    pub(crate) fn raise(&self) {
        self.raised.store(true, Release);
        self.waker.wake();
    }

    /// The exchange orders this before the reader's next look at the rings.
    pub(crate) fn clear(&self) {
        self.raised.swap(false, AcqRel);
    }

    pub(crate) fn is_raised(&self) -> bool {
        self.raised.load(Acquire)
    }
}
