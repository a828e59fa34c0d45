// SPDX-License-Identifier: GPL-2.0

//! Creates the perf counters (per CPU or per thread) and the tracepoint probes of a session, which
//! is one open of the device.

use kernel::prelude::*;
use kernel::sync::Arc;

use crate::abi::KIND_SOFTWARE;
use crate::config::{Plan, Source};
use crate::file_read::FileReadHandler;
use crate::handler::{EventHandler, TargetMarker};
use crate::limits::Charge;
use crate::per_cpu::PerCpuCounters;
use crate::rings::Rings;
use crate::sys::counter::{Attr, Callback, Counter, Handler, DUMMY};
use crate::sys::readahead::Probe;
use crate::timer;

/// Owns all sample sources of a session. Dropping it stops sampling.
pub(crate) struct Sampler {
    probes: KVec<Probe<FileReadHandler>>,
    on_cpus: KVec<PerCpuCounters<EventHandler>>,
    on_threads: KVVec<Counter<EventHandler>>,
    markers: KVVec<Counter<TargetMarker>>,
    _rate: Charge,
}

impl Sampler {
    pub(crate) fn start(plan: &Plan, rings: &Arc<Rings>) -> Result<Self> {
        let mut sampler = Self {
            _rate: Charge::rate(plan.rate)?,
            probes: KVec::new(),
            on_cpus: KVec::new(),
            on_threads: KVVec::new(),
            markers: KVVec::new(),
        };
        let sees_every_task = |source: &Source| match source {
            _ if plan.threads.is_empty() => true,
            Source::Clock(_) => plan.cpu_clocks,
            Source::Counter(_) => false,
            Source::FileRead => true,
        };
        let needs_marker = !plan.threads.is_empty() && plan.sources.iter().any(sees_every_task);
        let marker = needs_marker
            .then(|| sampler.mark_targets(plan))
            .transpose()?;

        for (event, source) in (0..).zip(&plan.sources) {
            let mut handler = EventHandler {
                rings: rings.clone(),
                event,
                clock_period: None,
                marker: marker.clone().filter(|_| sees_every_task(source)),
            };
            let attr = match *source {
                Source::Clock(attr) => {
                    handler.clock_period = Some(attr.period);
                    Attr {
                        period: timer::first_interval(attr.period),
                        samples_idle: rings.options.idle_irqs,
                        ..attr
                    }
                }
                Source::Counter(attr) => attr,
                Source::FileRead => {
                    let probe = Probe::new(FileReadHandler(handler))?;
                    sampler.probes.push(probe, GFP_KERNEL)?;
                    continue;
                }
            };
            let handler = Callback::new(handler)?;
            if sees_every_task(source) {
                let counters =
                    PerCpuCounters::start(attr, handler, |cpu| rings.options.has_cpu(cpu))?;
                sampler.on_cpus.push(counters, GFP_KERNEL)?;
            } else {
                attach_to_threads(plan, attr, &handler, &mut sampler.on_threads)?;
            }
        }
        Ok(sampler)
    }

    fn mark_targets(&mut self, plan: &Plan) -> Result<Arc<Callback<TargetMarker>>> {
        let marker = Callback::new(TargetMarker)?;
        let attr = Attr {
            kind: KIND_SOFTWARE,
            config: DUMMY,
            ..Attr::default()
        };
        attach_to_threads(plan, attr, &marker, &mut self.markers)?;
        Ok(marker)
    }
}

/// Adds a counter for each target thread. Skips exited threads, and fails if all have exited.
fn attach_to_threads<H: Handler>(
    plan: &Plan,
    attr: Attr,
    callback: &Arc<Callback<H>>,
    counters: &mut KVVec<Counter<H>>,
) -> Result {
    let attr = Attr {
        inherit: plan.inherit,
        enable_on_exec: plan.enable_on_exec,
        ..attr
    };
    let mut outcome = Err(ESRCH);
    for thread in &plan.threads {
        match Counter::on_thread(&attr, thread, callback) {
            Ok(counter) => outcome = Ok(counters.push(counter, GFP_KERNEL)?),
            Err(error) if error == ESRCH => {}
            Err(error) => return Err(error),
        }
    }
    outcome
}
