//! Wakes the drain thread as soon as code is mapped, but not for every `mmap` of a burst.
//!
//! A mapped file must be opened before it is deleted, so the first mmap record after a quiet
//! interval is urgent. But a wake-up costs the mapping thread an IRQ, which doubles the cost of
//! `mmap`, and a ring's watermark cannot be changed. So the side-band rings have a high watermark,
//! and a second counter writes the same records to a ring that wakes on every record. That ring's
//! `data_tail` is held back so that only a few records fit. During a burst, the drain thread wakes
//! on a timer and leaves that ring full, so the kernel discards its records without a wake-up.

use std::time::Duration;

use crate::record::host::fd_limit;
use crate::record::source::perf::rings::{PerfRings, RingConfig};
use crate::record::source::target_scope::TargetScope;
use crate::sys::page_size;
use crate::sys::perf::dummy_attr;

const BURST_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// Free space left in the ring: one record with a long path, or ten for anonymous memory.
const FREE_BYTES: usize = 768;
/// More counters would use too many fds, and slow down the target's `fork` too much.
const MAX_COUNTERS: usize = 1024;

pub struct MmapNotifier {
    pub rings: PerfRings,
    /// Whether the last drain found side-band records other than context switches.
    pub is_busy: bool,
}

impl MmapNotifier {
    /// Returns the locked memory per CPU: a control page and a one-page ring.
    pub fn locked_bytes() -> usize {
        2 * page_size()
    }

    /// Returns `None` if the counters cannot be opened, or would use too many fds.
    pub fn open(scope: &TargetScope) -> Option<Self> {
        let targets = scope.side_band_targets();
        if targets.to_vec().len() * scope.all_cpus.len() > MAX_COUNTERS {
            return None;
        }
        let mut attr = dummy_attr();
        attr.set_mmap(1);
        attr.set_mmap2(1);
        attr.set_inherit((!scope.is_per_cpu()).into());
        let config = RingConfig {
            wakeup_bytes: 1,
            ..RingConfig::new(vec![attr], targets, &scope.all_cpus, page_size())
        };
        let rings = PerfRings::open(config).ok()?;
        rings.set_enabled(true).ok()?;
        fd_limit::can_open(fd_limit::RESERVED_FDS).then_some(Self {
            rings,
            is_busy: false,
        })
    }

    pub fn handle_hotplug(&mut self, changed_cpus: &[u16]) {
        self.rings.handle_hotplug(changed_cpus);
        self.rings.rings.retain(|ring| !ring.is_draining);
    }

    /// Prepares for a `poll`. Returns the timeout to use if a wake-up could be missed.
    pub fn arm(&mut self) -> Option<Duration> {
        if self.is_busy {
            return Some(BURST_POLL_INTERVAL);
        }
        let mut may_have_dropped = false;
        for cpu_ring in &mut self.rings.rings {
            // A record written since the last drain may have been dropped without a wake-up.
            may_have_dropped |= cpu_ring.ring.set_free_bytes(FREE_BYTES);
        }
        may_have_dropped.then_some(BURST_POLL_INTERVAL)
    }
}
