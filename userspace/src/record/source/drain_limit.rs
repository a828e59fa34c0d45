//! Limits the heap used by one drain (one pass that copies the records out of the kernel's rings).
//!
//! The rings of hundreds of CPUs can hold more than the recorder's memory cgroup allows. All rings
//! must be drained up to the same timestamp, so an earlier one is chosen when they hold too much.

pub trait UnreadRecords {
    /// Returns an upper bound on the heap that the records need. Must be fast.
    fn max_heap_bytes(&self) -> usize;

    /// Returns each record's timestamp and an upper bound on its heap bytes, oldest first.
    fn records(&self) -> Box<dyn Iterator<Item = (u64, usize)> + '_>;
}

/// Returns a timestamp up to which the records need at most `limit` bytes, plus two records per
/// ring. At least one record is that old. Returns `None` if all records fit.
pub fn drain_limit<'a>(
    rings: impl Iterator<Item = &'a dyn UnreadRecords>,
    limit: usize,
) -> Option<u64> {
    let sized = rings.map(|ring| (ring.max_heap_bytes(), ring));
    let mut rings: Vec<_> = sized.filter(|&(bytes, _)| bytes > 0).collect();
    // Each ring gets an equal share of `limit`. What it does not need goes to the fuller rings.
    rings.sort_unstable_by_key(|&(bytes, _)| bytes);
    let mut bytes_left = limit;
    let shares = (1..=rings.len()).rev().zip(rings);
    let ends = shares.filter_map(|(n_rings, (bytes, ring))| {
        let share = bytes_left / n_rings;
        bytes_left -= share.min(bytes);
        (bytes > share).then(|| first_timestamp_beyond(ring, share))?
    });
    ends.min()
}

/// Returns the timestamp up to which a drain must go to include the first record beyond `bytes`.
fn first_timestamp_beyond(ring: &dyn UnreadRecords, bytes: usize) -> Option<u64> {
    let mut taken = 0;
    // An NMI can write a later record before an earlier one.
    let mut latest = 0;
    ring.records().find_map(|(time, size)| {
        latest = latest.max(time);
        let is_beyond = taken > bytes;
        taken += size;
        is_beyond.then_some(latest)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORD_BYTES: usize = 64 << 10;
    const LIMIT: usize = 16 << 20;

    /// A mock ring: the timestamps of its records.
    impl UnreadRecords for Vec<u64> {
        fn max_heap_bytes(&self) -> usize {
            self.len() * RECORD_BYTES
        }

        fn records(&self) -> Box<dyn Iterator<Item = (u64, usize)> + '_> {
            Box::new(self.iter().map(|&time| (time, RECORD_BYTES)))
        }
    }

    /// Drains the rings, and returns the number of records in each drain.
    fn drains(mut rings: Vec<Vec<u64>>, limit: usize) -> Vec<usize> {
        let mut counts = Vec::new();
        while rings.iter().any(|ring| !ring.is_empty()) {
            let until = drain_limit(rings.iter().map(|ring| ring as _), limit).unwrap_or(u64::MAX);
            let take = |ring: &mut Vec<u64>| {
                let count = ring.iter().take_while(|&&time| time <= until).count();
                ring.drain(..count).len()
            };
            let count = rings.iter_mut().map(take).sum();
            assert_ne!(count, 0);
            counts.push(count);
        }
        counts
    }

    #[test]
    fn rings_that_fit_are_drained_at_once() {
        assert_eq!(drains(vec![(0..128).collect(); 2], LIMIT), [256]);
    }

    #[test]
    fn hundreds_of_full_rings_are_drained_in_parts() {
        let rings = vec![(0..32).collect(); 512];
        assert_eq!(drains(rings, LIMIT), [2 * 512; 16]);
    }

    #[test]
    fn a_full_ring_gets_the_unused_shares() {
        let mut rings = vec![vec![1000]; 56];
        rings.push((0..404).collect());
        assert_eq!(drains(rings, LIMIT), [202, 202, 56]);
    }

    #[test]
    fn records_out_of_order_do_not_stall_the_drain() {
        assert_eq!(drains(vec![vec![9, 1, 2, 10]], 0), [3, 1]);
    }
}
