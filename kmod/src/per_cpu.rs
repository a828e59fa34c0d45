// SPDX-License-Identifier: GPL-2.0

//! Keeps one perf counter on each selected CPU, recreating it after CPU hotplug.

use kernel::new_mutex;
use kernel::prelude::*;
use kernel::sync::{Arc, Mutex};

use crate::sys::counter::{Attr, Callback, Counter, Handler};
use crate::sys::hotplug::{self, Listener, Watch};

struct Slot<H: Handler> {
    is_selected: bool,
    counter: Option<Counter<H>>,
}

#[pin_data]
struct CpuSlots<H: Handler> {
    attr: Attr,
    callback: Arc<Callback<H>>,
    /// Indexed by CPU number.
    #[pin]
    counters: Mutex<KVVec<Slot<H>>>,
}

impl<H: Handler> CpuSlots<H> {
    /// Replaces a CPU's counter. Perf permanently detaches a counter when its CPU goes offline.
    fn recreate(&self, cpu: usize) -> Result {
        let mut counters = self.counters.lock();
        let Some(slot) = counters.get_mut(cpu).filter(|slot| slot.is_selected) else {
            return Ok(());
        };
        // Release the old counter first, so that the CPU is never sampled twice.
        slot.counter = None;
        match Counter::on_cpu(&self.attr, cpu, &self.callback) {
            Ok(counter) => slot.counter = Some(counter),
            Err(error) if error == ENODEV => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl<H: Handler> Listener for CpuSlots<H> {
    fn online(&self, cpu: usize) {
        if let Err(error) = self.recreate(cpu) {
            pr_notice!(
                "CPU {} came online, and cannot be sampled: {:?}\n",
                cpu,
                error
            );
        }
    }
}

pub(crate) struct PerCpuCounters<H: Handler> {
    _watch: Watch<CpuSlots<H>>,
}

impl<H: Handler> PerCpuCounters<H> {
    pub(crate) fn start(
        attr: Attr,
        callback: Arc<Callback<H>>,
        selects: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let mut slots = KVVec::with_capacity(hotplug::nr_cpu_ids(), GFP_KERNEL)?;
        for cpu in 0..hotplug::nr_cpu_ids() {
            let is_selected = hotplug::is_possible(cpu) && selects(cpu);
            slots.push(
                Slot {
                    is_selected,
                    counter: None,
                },
                GFP_KERNEL,
            )?;
        }
        let slots = pin_init!(CpuSlots { attr, callback, counters <- new_mutex!(slots) });
        // Register for hotplug first, so that a CPU coming online during the loop is not missed.
        let watch = Watch::new(Arc::pin_init(slots, GFP_KERNEL)?)?;
        for cpu in 0..hotplug::nr_cpu_ids() {
            watch.listener().recreate(cpu)?;
        }
        Ok(Self { _watch: watch })
    }
}
