// SPDX-License-Identifier: GPL-2.0

//! Puts counters on CPUs or on threads. Sampling lasts as long as these values do.

use kernel::new_mutex;
use kernel::prelude::*;
use kernel::sync::{Arc, Mutex};

use crate::abi::KIND_SOFTWARE;
use crate::config::{Plan, Source};
use crate::file_read::FileReads;
use crate::hook::Hook;
use crate::limits::Share;
use crate::pace;
use crate::rings::Rings;
use crate::sys::counter::{Attr, Callback, Counter, Handler};
use crate::sys::hotplug::{self, Listener, Watch};
use crate::sys::readahead::Probe;

/// `PERF_COUNT_SW_CPU_CLOCK`.
pub(crate) const CPU_CLOCK: u64 = 0;
/// `PERF_COUNT_SW_TASK_CLOCK`.
pub(crate) const TASK_CLOCK: u64 = 1;
/// `PERF_COUNT_SW_DUMMY`, which never fires.
const DUMMY: u64 = 9;

struct Slot<H> {
    is_wanted: bool,
    counter: Option<Counter<H>>,
}

#[pin_data]
struct CpuSlots<H: Handler> {
    attr: Attr,
    callback: Arc<Callback<H>>,
    /// By CPU number.
    #[pin]
    counters: Mutex<KVVec<Slot<H>>>,
}

impl<H: Handler> CpuSlots<H> {
    /// Gives a CPU a new counter: one that has been through hotplug is detached for good.
    fn renew(&self, cpu: usize) -> Result {
        let mut counters = self.counters.lock();
        let Some(slot) = counters.get_mut(cpu).filter(|slot| slot.is_wanted) else {
            return Ok(());
        };
        // The old one goes first, so that the CPU is never sampled twice.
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
        if let Err(error) = self.renew(cpu) {
            pr_notice!(
                "CPU {} came online, and cannot be sampled: {:?}\n",
                cpu,
                error
            );
        }
    }
}

/// One counter on each wanted CPU that is online now or later.
pub(crate) struct PerCpuCounters<H: Handler> {
    _watch: Watch<CpuSlots<H>>,
}

impl<H: Handler> PerCpuCounters<H> {
    pub(crate) fn start(
        attr: Attr,
        callback: Arc<Callback<H>>,
        wanted: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let mut slots = KVVec::with_capacity(hotplug::cpu_limit(), GFP_KERNEL)?;
        for cpu in 0..hotplug::cpu_limit() {
            let is_wanted = hotplug::is_possible(cpu) && wanted(cpu);
            slots.push(
                Slot {
                    is_wanted,
                    counter: None,
                },
                GFP_KERNEL,
            )?;
        }
        let slots = pin_init!(CpuSlots { attr, callback, counters <- new_mutex!(slots) });
        // Watching begins first, so that a CPU which comes online meanwhile is not missed.
        let watch = Watch::new(Arc::pin_init(slots, GFP_KERNEL)?)?;
        for cpu in 0..hotplug::cpu_limit() {
            watch.listener().renew(cpu)?;
        }
        Ok(Self { _watch: watch })
    }
}

/// Everything that writes into a configured session's rings.
pub(crate) struct Sampler {
    probes: KVec<Probe<FileReads>>,
    on_cpus: KVec<PerCpuCounters<Hook>>,
    on_threads: KVVec<Counter<Hook>>,
    _rate: Share,
}

impl Sampler {
    pub(crate) fn start(plan: &Plan, rings: &Arc<Rings>) -> Result<Self> {
        let mut sampler = Self {
            _rate: Share::rate(plan.rate)?,
            probes: KVec::new(),
            on_cpus: KVec::new(),
            on_threads: KVVec::new(),
        };
        let on_threads = !plan.threads.is_empty();
        for (event, &source) in (0..).zip(&plan.sources) {
            let (attr, clock) = match source {
                Source::Clock(attr) => {
                    let period = pace::first_interval(attr.period);
                    (Attr { period, ..attr }, Some(attr.period))
                }
                Source::Counter(attr) => (attr, None),
                Source::FileRead => (
                    Attr {
                        kind: KIND_SOFTWARE,
                        config: DUMMY,
                        ..Attr::default()
                    },
                    None,
                ),
            };
            let hook = Callback::new(Hook {
                rings: rings.clone(),
                event,
                clock,
            })?;
            if on_threads {
                let attr = Attr {
                    inherit: plan.inherit,
                    on_exec: plan.on_exec,
                    ..attr
                };
                sampler.follow_threads(plan, &attr, &hook)?;
            }
            if matches!(source, Source::FileRead) {
                let probe = Probe::new(FileReads {
                    hook,
                    only_followed: on_threads,
                })?;
                sampler.probes.push(probe, GFP_KERNEL)?;
            } else if !on_threads {
                let counters = PerCpuCounters::start(attr, hook, |cpu| rings.ring(cpu).is_some())?;
                sampler.on_cpus.push(counters, GFP_KERNEL)?;
            }
        }
        Ok(sampler)
    }

    /// Passes over threads that have ended, unless all have.
    fn follow_threads(&mut self, plan: &Plan, attr: &Attr, hook: &Arc<Callback<Hook>>) -> Result {
        let mut outcome = Err(ESRCH);
        for thread in &plan.threads {
            match Counter::on_thread(attr, thread, hook) {
                Ok(counter) => outcome = Ok(self.on_threads.push(counter, GFP_KERNEL)?),
                Err(error) if error == ESRCH => {}
                Err(error) => return Err(error),
            }
        }
        outcome
    }
}
