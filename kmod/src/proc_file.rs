// SPDX-License-Identifier: GPL-2.0

//! `/proc/sysprof-trace`: the classic (sysprof 1.x) interface, with one stack trace per `read`.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};

use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::uaccess::UserSliceWriter;

use crate::abi::{Trace, TRACE_WORDS};
use crate::classic::{ClassicRing, ClassicSampler};
use crate::limits::Charge;
use crate::sys::compat;
use crate::sys::counter::Callback;
use crate::sys::device::FileOps;
use crate::sys::waker::Waker;

static CAN_OPEN: AtomicBool = AtomicBool::new(false);

/// Allows `open`. Called once module init can no longer fail.
pub(crate) fn allow_open() {
    CAN_OPEN.store(true, Release);
}

pub(crate) struct ProcSession {
    _sampler: ClassicSampler,
    ring: Arc<Callback<ClassicRing>>,
    /// Number of the next trace to return.
    next: AtomicU64,
    _session_charge: Charge,
}

impl FileOps for ProcSession {
    fn open(_: u32) -> Result<Pin<KBox<Self>>> {
        if !CAN_OPEN.load(Acquire) {
            return Err(ENOENT);
        }
        let _session_charge = Charge::session()?;
        let ring = ClassicRing::new()?;
        let _sampler = ClassicRing::start(&ring)?;
        Ok(KBox::pin(
            Self {
                _sampler,
                ring,
                next: AtomicU64::new(0),
                _session_charge,
            },
            GFP_KERNEL,
        )?)
    }

    fn read(&self, mut buffer: UserSliceWriter) -> Result<usize> {
        if buffer.len() < TRACE_WORDS * 8 {
            return Err(compat::emsgsize());
        }
        let mut words = KVec::with_capacity(TRACE_WORDS, GFP_KERNEL)?;
        for _ in 0..TRACE_WORDS {
            words.push(AtomicU64::new(0), GFP_KERNEL)?;
        }
        let trace = Trace::new(&words).ok_or(EINVAL)?;
        self.ring.read_next(&self.next, trace).ok_or(EAGAIN)?;
        for word in &words {
            buffer.write(&word.load(Relaxed))?;
        }
        Ok(TRACE_WORDS * 8)
    }

    fn waker(&self) -> &Waker {
        &self.ring.readiness.waker
    }

    fn is_ready(&self) -> bool {
        self.next.load(Relaxed) < self.ring.produced()
    }
}
