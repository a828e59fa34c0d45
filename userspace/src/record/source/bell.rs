//! Wakes the drain thread as soon as code is mapped, but not for every `mmap` of a burst.
//!
//! A mapped file must be opened before it is deleted, so the first mmap record after a quiet
//! interval is urgent. But a wake-up costs the mapping thread an IRQ, which doubles the cost of
//! `mmap`, and a ring's watermark cannot be changed. So the side-band rings have a high watermark,
//! and a second counter writes the same records to a ring that wakes on every record but has space
//! for only a few. During a burst the drain thread polls on a timer and leaves that ring full: a
//! dropped record causes no wake-up.

use std::time::Duration;

use super::perf_rings::{PerfRings, Plan};
use super::scope::Scope;
use super::{descriptors, side_band};
use crate::sys::page_size;

const BUSY_POLL: Duration = Duration::from_millis(2);
/// Free space left in the ring: one record with a long path, or ten for anonymous memory.
const ROOM_BYTES: usize = 768;
/// More counters would use too many fds, and slow down the target's `fork` too much.
const MAX_COUNTERS: usize = 1024;
/// Number of fds to leave free for opening mapped files, which matters more.
const SPARE_DESCRIPTORS: usize = 64;

pub struct Bell {
    pub rings: PerfRings,
    /// Whether the last drain found side-band records other than context switches.
    pub is_busy: bool,
}

impl Bell {
    /// Returns the locked memory per CPU: a control page and a one-page ring.
    pub fn locked_bytes() -> usize {
        2 * page_size()
    }

    /// Returns `None` if the counters cannot be opened, or would use too many fds.
    pub fn open(scope: &Scope) -> Option<Self> {
        let subjects = scope.watched();
        if subjects.count() * scope.all_cpus.len() > MAX_COUNTERS {
            return None;
        }
        let mut attr = side_band::dummy();
        attr.set_mmap(1);
        attr.set_mmap2(1);
        attr.set_inherit((!scope.is_wide()).into());
        let plan = Plan {
            ring_bytes: page_size(),
            is_urgent: true,
            ..Plan::new(vec![attr], subjects, scope.all_cpus.clone())
        };
        let rings = PerfRings::open(plan).ok()?;
        rings.set_enabled(true).ok()?;
        descriptors::can_open(SPARE_DESCRIPTORS).then_some(Self {
            rings,
            is_busy: false,
        })
    }

    pub fn follow_hotplug(&mut self, changed_cpus: &[u16]) {
        self.rings.follow_hotplug(changed_cpus);
        self.rings.rings.retain(|ring| !ring.is_retired);
    }

    /// Prepares for a `poll`. Returns a timeout if the notifier may fail to wake it.
    pub fn arm(&mut self) -> Option<Duration> {
        if self.is_busy {
            return Some(BUSY_POLL);
        }
        let mut was_silenced = false;
        for cpu_ring in &mut self.rings.rings {
            // A record written since the last drain may have been dropped without a wake-up.
            was_silenced |= cpu_ring.ring.leave_room(ROOM_BYTES);
        }
        was_silenced.then_some(BUSY_POLL)
    }
}
