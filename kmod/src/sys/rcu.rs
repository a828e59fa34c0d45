// SPDX-License-Identifier: GPL-2.0

//! An array whose entries samples read without a lock while other threads add and remove them.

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
/// Each slot is null or from `Arc::into_raw`, and owns that reference. A reference that leaves its
/// slot while the array is shared is kept for a grace period, which outlasts any [`Context`]: RCU
/// waits for sections with interrupts off, and for NMIs.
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
        // SAFETY: By the invariant an entry lives for as long as the context does.
        unsafe { self.slots.get(index)?.load(Acquire).as_ref() }
    }

    /// A reference of the caller's own, for use where it may sleep.
    pub(crate) fn cloned(&self, index: usize) -> Option<Arc<T>> {
        Context::enter(|_| {
            let entry = self.slots.get(index)?.load(Acquire);
            // SAFETY: By the invariant it is from `Arc::into_raw`, and lives as long as the context.
            (!entry.is_null()).then(|| unsafe { ArcBorrow::from_raw(entry) }.into())
        })
    }

    /// Fills an empty slot.
    pub(crate) fn insert(&self, index: usize, entry: Arc<T>) -> Result {
        let slot = self.slots.get(index).ok_or(EINVAL)?;
        let entry = Arc::into_raw(entry).cast_mut();
        // INVARIANT: The slot takes over the reference.
        let outcome = slot.compare_exchange(ptr::null_mut(), entry, Release, Relaxed);
        if outcome.is_err() {
            // SAFETY: It is from `Arc::into_raw`, and nobody else has seen it.
            drop(unsafe { Arc::from_raw(entry) });
            return Err(EEXIST);
        }
        Ok(())
    }

    /// Empties these slots, and waits until no sample uses what was in them.
    pub(crate) fn remove(&self, indices: &[usize]) -> Result<KVVec<Arc<T>>> {
        let mut removed = KVVec::with_capacity(indices.len(), GFP_KERNEL)?;
        for slot in indices.iter().filter_map(|&index| self.slots.get(index)) {
            let entry = slot.swap(ptr::null_mut(), AcqRel);
            if !entry.is_null() {
                // SAFETY: The slot's reference is ours now.
                let entry = unsafe { Arc::from_raw(entry) };
                // INVARIANT: There is room, so the reference is kept until after the wait.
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
                // SAFETY: The reference is the slot's, and nobody borrows the array any more.
                drop(unsafe { Arc::from_raw(entry) });
            }
        }
    }
}
