//! Wakes the reader at once when code is mapped, but not for each mapping of a storm.
//!
//! A program's file has to be opened before it is deleted, so the first record after a quiet time
//! is urgent. But a wake-up costs the mapping thread an interrupt, which doubles the price of an
//! `mmap`, and a ring's watermark cannot be changed. So the side-band's rings wake nobody until they
//! fill, and a second counter writes the same records to a ring that wakes for each, but has room
//! for only a few. While records keep coming, the reader comes back by the clock and leaves that
//! ring full; a record that finds no room wakes nobody.

use std::time::Duration;

use super::perf_rings::{PerfRings, Plan};
use super::scope::Scope;
use super::{descriptors, side_band};
use crate::sys::page_size;

/// How soon the reader comes back while records keep coming.
const BUSY_POLL: Duration = Duration::from_millis(2);
/// Room for a record with a long path, or for ten of anonymous memory.
const ROOM_BYTES: usize = 768;
/// More counters than this cost too many descriptors, and too much of a process's `fork`.
const MAX_COUNTERS: usize = 1024;
/// The programs' files have the better claim to the last descriptors.
const SPARE_DESCRIPTORS: usize = 64;

pub struct Bell {
    pub rings: PerfRings,
    /// Whether the last drain found records of mappings or processes.
    pub is_busy: bool,
}

impl Bell {
    /// The memory that it locks on each CPU: a control page and a ring.
    pub fn locked_bytes() -> usize {
        2 * page_size()
    }

    /// Nothing if it cannot be afforded.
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

    /// Gets ready for a wait. Returns how long that may last if the bell cannot be relied on.
    pub fn arm(&mut self) -> Option<Duration> {
        if self.is_busy {
            return Some(BUSY_POLL);
        }
        let mut was_silenced = false;
        for cpu_ring in &mut self.rings.rings {
            // A record that came since the last drain may have found no room.
            was_silenced |= cpu_ring.ring.leave_room(ROOM_BYTES);
        }
        was_silenced.then_some(BUSY_POLL)
    }
}
