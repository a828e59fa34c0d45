//! Model-checks the ring protocol with loom, on a ring so small that the writer overwrites traces
//! (samples) that the consumer has not read.

use std::sync::atomic::Ordering;

use loom::sync::atomic::{fence, AtomicU64};
use loom::sync::Arc;
use sysprof_abi::protocol::{Claim, Cursor, Shared, Word};

/// An atomic that loom tracks. Without `FENCED`, its fences do nothing.
#[derive(Default)]
struct LoomWord<const FENCED: bool>(AtomicU64);

impl<const FENCED: bool> Word for LoomWord<FENCED> {
    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    fn fence(order: Ordering) {
        if FENCED {
            fence(order);
        }
    }
}

/// Has two one-word slots and one payload word, so the payload is overwritten before the slot.
#[derive(Default)]
struct Ring<const FENCED: bool> {
    head: LoomWord<FENCED>,
    produced: LoomWord<FENCED>,
    reserved: LoomWord<FENCED>,
    sequences: [LoomWord<FENCED>; 2],
    slots: [LoomWord<FENCED>; 2],
    payload: LoomWord<FENCED>,
}

impl<const FENCED: bool> Shared for Ring<FENCED> {
    type Word = LoomWord<FENCED>;
    const SLOTS: u64 = 2;

    fn head(&self) -> &Self::Word {
        &self.head
    }

    fn produced(&self) -> &Self::Word {
        &self.produced
    }

    fn sequence(&self, number: u64) -> &Self::Word {
        &self.sequences[number as usize % 2]
    }

    fn reserved(&self) -> &Self::Word {
        &self.reserved
    }

    fn capacity(&self) -> u64 {
        8
    }
}

/// Reads the next trace, if any, and returns whether it was intact.
fn read<const F: bool>(ring: &Ring<F>, cursor: &mut Cursor, with_payload: bool) -> Option<bool> {
    let number = cursor.peek(ring)?;
    let slot = ring.slots[number as usize % 2].get();
    let payload = with_payload.then(|| ring.payload.get());
    let intact = cursor.confirm(ring, with_payload.then_some(number * 8));
    assert!(
        !intact || (slot == 100 + number && payload.is_none_or(|word| word == slot)),
        "torn"
    );
    Some(intact)
}

fn check<const FENCED: bool>(n_traces: u64, with_payload: bool) {
    loom::model(move || {
        let ring = Arc::new(Ring::<FENCED>::default());
        let shared = ring.clone();
        let consumer = loom::thread::spawn(move || {
            let mut cursor = Cursor::default();
            let delivered =
                (0..2).filter(|_| read(&shared, &mut cursor, with_payload) == Some(true));
            (delivered.count() as u64, cursor)
        });
        for _ in 0..n_traces {
            let claim = Claim::new(&*ring, if with_payload { 8 } else { 0 });
            ring.slots[claim.number as usize % 2].set(100 + claim.number);
            if with_payload {
                ring.payload.set(100 + claim.number);
            }
            claim.publish(&*ring);
        }
        let (mut delivered, mut cursor) = consumer.join().unwrap();
        while let Some(intact) = read(&ring, &mut cursor, with_payload) {
            delivered += u64::from(intact);
        }
        assert_eq!(delivered + cursor.lost, n_traces);
        assert!(delivered >= 1, "the newest trace is always there");
        assert_eq!(ring.head.get(), n_traces % 2);
    });
}

#[test]
fn an_overwritten_slot_is_counted_and_never_delivered() {
    check::<true>(3, false);
}

#[test]
fn an_overwritten_payload_is_counted_and_never_delivered() {
    check::<true>(2, true);
}

#[test]
#[should_panic = "torn"]
fn the_model_finds_a_torn_trace_without_fences() {
    check::<false>(3, false);
}
