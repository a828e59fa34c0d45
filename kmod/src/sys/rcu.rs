// SPDX-License-Identifier: GPL-2.0

//! An RCU-protected array of `Arc`s, which overflow handlers read while ioctls update it.

use core::marker::PhantomData;
use core::ptr;
use core::sync::atomic::{AtomicPtr, Ordering::*};

use kernel::prelude::*;
use kernel::sync::{Arc, ArcBorrow};

use super::context::Context;

unsafe extern "C" {
    safe fn sysprof_synchronize_rcu();
}

/// # Invariants
///
/// Each slot is null or owns a reference from `Arc::into_raw`. A reference removed while the array
/// is shared is kept for a grace period, which outlasts any [`Context`] (a section with IRQs
/// disabled): RCU waits for NMIs and for sections with IRQs disabled.
pub(crate) struct RcuArray<T> {
    slots: KVVec<AtomicPtr<T>>,
    _owns: PhantomData<Arc<T>>,
}

impl<T> RcuArray<T> {
    pub(crate) fn new(length: usize) -> Result<Self> {
        let mut slots = KVVec::with_capacity(length, GFP_KERNEL)?;
        for _ in 0..length {
            slots.push(AtomicPtr::default(), GFP_KERNEL)?;
        }
        Ok(Self {
            slots,
            _owns: PhantomData,
        })
    }

    #[inline]
    pub(crate) fn get<'a>(&'a self, _: &'a Context, index: usize) -> Option<&'a T> {
        // SAFETY: By the invariant an entry outlives the `Context`.
        unsafe { self.slots.get(index)?.load(Acquire).as_ref() }
    }

    /// Returns an owned reference, for callers that may sleep.
    pub(crate) fn cloned(&self, index: usize) -> Option<Arc<T>> {
        Context::enter(|_| {
            let entry = self.slots.get(index)?.load(Acquire);
            // SAFETY: By the invariant it is from `Arc::into_raw`, and outlives the `Context`.
            (!entry.is_null()).then(|| unsafe { ArcBorrow::from_raw(entry) }.into())
        })
    }

    pub(crate) fn insert(&self, index: usize, entry: Arc<T>) -> Result {
        let slot = self.slots.get(index).ok_or(EINVAL)?;
        let entry = Arc::into_raw(entry).cast_mut();
        // INVARIANT: The slot takes over the reference.
        let outcome = slot.compare_exchange(ptr::null_mut(), entry, Release, Relaxed);
        if outcome.is_err() {
            // SAFETY: It is from `Arc::into_raw`, and was never published.
            drop(unsafe { Arc::from_raw(entry) });
            return Err(EEXIST);
        }
        Ok(())
    }

    /// Empties these slots, and returns their entries after a grace period.
    pub(crate) fn remove(&self, indices: &[usize]) -> Result<KVVec<Arc<T>>> {
        let mut removed = KVVec::with_capacity(indices.len(), GFP_KERNEL)?;
        for slot in indices.iter().filter_map(|&index| self.slots.get(index)) {
            let entry = slot.swap(ptr::null_mut(), AcqRel);
            if !entry.is_null() {
                // SAFETY: The swap took ownership of the slot's reference.
                let entry = unsafe { Arc::from_raw(entry) };
                // INVARIANT: The push cannot fail, so the reference outlives the grace period.
                let _ = removed.push_within_capacity(entry);
            }
        }
        if !removed.is_empty() {
            sysprof_synchronize_rcu();
        }
        Ok(removed)
    }
}

impl<T> Drop for RcuArray<T> {
    fn drop(&mut self) {
        for slot in self.slots.iter_mut() {
            let entry = *slot.get_mut();
            if !entry.is_null() {
                // SAFETY: The slot owns the reference, and the array is no longer borrowed.
                drop(unsafe { Arc::from_raw(entry) });
            }
        }
    }
}
