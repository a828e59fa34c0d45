// SPDX-License-Identifier: GPL-2.0

//! Notifies listeners when a CPU comes online.
//!
//! Listeners run from a workqueue, because creating a software counter takes the CPU hotplug lock,
//! which is write-held during the hotplug callback. Going offline needs no notification, because
//! perf detaches that CPU's counters.

use core::sync::atomic::{AtomicI32, Ordering::Relaxed};

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::Arc;

use super::Handle;

type Online = unsafe extern "C" fn(*const c_void, c_uint);

unsafe extern "C" {
    safe fn sysprof_hotplug_setup() -> c_int;
    fn sysprof_hotplug_remove(state: c_int);
    fn sysprof_hotplug_watch(state: c_int, online: Online, data: *const c_void) -> *mut c_void;
    fn sysprof_hotplug_unwatch(watch: *mut c_void);
    safe fn sysprof_cpu_possible(cpu: c_uint) -> bool;
    safe fn sysprof_cpu_online(cpu: c_uint) -> bool;
}

pub(crate) fn nr_cpu_ids() -> usize {
    kernel::cpu::nr_cpu_ids() as usize
}

pub(crate) fn is_possible(cpu: usize) -> bool {
    c_uint::try_from(cpu).is_ok_and(|cpu| sysprof_cpu_possible(cpu))
}

pub(crate) fn is_online(cpu: usize) -> bool {
    c_uint::try_from(cpu).is_ok_and(|cpu| sysprof_cpu_online(cpu))
}

/// The module's dynamic `cpuhp_state`, or 0 if it is not set up.
static STATE: AtomicI32 = AtomicI32::new(0);

/// Owns the module's `cpuhp_state`. Must outlive the open files, and so every [`Watch`].
pub(crate) struct State(());

impl State {
    pub(crate) fn new() -> Result<Self> {
        let state = sysprof_hotplug_setup();
        to_result(state)?;
        STATE.store(state, Relaxed);
        Ok(Self(()))
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // SAFETY: `new` set this state up. Watches belong to open files, which pin the module.
        unsafe { sysprof_hotplug_remove(STATE.swap(0, Relaxed)) };
    }
}

pub(crate) trait Listener: Send + Sync + 'static {
    /// May sleep. The CPU may already be offline again.
    fn online(&self, cpu: usize);
}

/// A listener's subscription to CPUs coming online. Dropping it unsubscribes.
///
/// # Invariants
///
/// `watch` is from `sysprof_hotplug_watch`, owned by this value, and its data is `listener`.
pub(crate) struct Watch<L> {
    watch: Handle,
    listener: Arc<L>,
}

impl<L: Listener> Watch<L> {
    pub(crate) fn new(listener: Arc<L>) -> Result<Self> {
        let state = STATE.load(Relaxed);
        if state == 0 {
            return Err(ENODEV);
        }
        // SAFETY: The state is set up, and `Self` keeps the listener alive.
        let watch =
            unsafe { sysprof_hotplug_watch(state, Self::online, Arc::as_ptr(&listener).cast()) };
        // INVARIANT: `Handle::new` rejects an `ERR_PTR`.
        Ok(Self {
            watch: Handle::new(watch, ENOMEM)?,
            listener,
        })
    }

    pub(crate) fn listener(&self) -> &L {
        &self.listener
    }

    /// # Safety
    ///
    /// `listener` must point to a valid `L`.
    unsafe extern "C" fn online(listener: *const c_void, cpu: c_uint) {
        // SAFETY: The caller guarantees that the pointer is valid.
        unsafe { &*listener.cast::<L>() }.online(cpu as usize);
    }
}

impl<L> Drop for Watch<L> {
    fn drop(&mut self) {
        // SAFETY: `self` owns the watch by the invariant. This waits for a running notification.
        unsafe { sysprof_hotplug_unwatch(self.watch.as_ptr()) };
    }
}
