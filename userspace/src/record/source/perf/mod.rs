//! The perf backend: opens sampling counters with `perf_event_open` and drains their samples.

pub mod capabilities;
pub mod errors;
pub mod hotplug;
mod ring_size;
pub mod rings;
pub mod wakers;

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use capabilities::{MAX_RATE, PerfCapabilities, must_exclude_guests};
use ring_size::RingSize;
use rings::{OpenError, PerfRings, RingConfig, set_sample_fields};

use super::target_scope::TargetScope;
use super::{SourceInfo, memory_budget, multiplexing};
use crate::pipeline::event::Batch;
use crate::pipeline::perf_record::{RecordLayout, SideBandRecord, TimedRecord};
use crate::profile::Name;
use crate::record::host::clock::should_defer;
use crate::record::host::kallsyms::IrqEntryCode;
use crate::record::host::{kernel, procfs};
use crate::record::settings::{
    CounterSpec, EventSpec, EventType, PERF_MAX_STACK_BYTES, Settings, Target,
};
use crate::sys::perf::{Attr, Header, abi, dummy_attr};

/// Default stack copy size. Each sample occupies all of it in the ring, even if the stack is small.
const DEFAULT_STACK_BYTES: u32 = PERF_MAX_STACK_BYTES;

struct SampledEvent {
    spec: EventSpec,
    counter: CounterSpec,
    layout: RecordLayout,
}

pub struct PerfSampler {
    pub rings: PerfRings,
    /// The time in which samples at the expected rate fill half of a ring.
    pub half_fill_time: Duration,
    events: Vec<SampledEvent>,
    /// Set if idle CPUs are sampled, to separate IRQ and softirq work from idle time.
    irq_code: Option<IrqEntryCode>,
}

impl PerfSampler {
    pub fn open(
        settings: &Settings,
        scope: &TargetScope,
        perf_caps: &PerfCapabilities,
        locked_bytes: usize,
        info: &mut SourceInfo,
    ) -> Result<Self> {
        let counters = counters(settings, perf_caps)?;
        let wanted_stack = settings.stack_copy_bytes(DEFAULT_STACK_BYTES);
        ensure!(
            wanted_stack <= 1 << 16,
            "perf copies at most 64 kB of stack: lower --stack-size{}",
            kernel::why_no_module().map_or(", or use the module", |_| "")
        );
        let wanted_stack = wanted_stack.min(PERF_MAX_STACK_BYTES);
        let samples_kernel = perf_caps.kernel_access.is_ok();
        // In a pid namespace, tasks outside it also have pid 0, like the idle task.
        let samples_idle = settings.target == Target::System && procfs::is_in_init_pid_ns();
        let irq_code = (samples_idle && samples_kernel)
            .then(IrqEntryCode::find)
            .flatten();
        let excludes_guests =
            settings.events.iter().any(EventSpec::is_hardware) && must_exclude_guests();
        let attr = |(event, counter): (&EventSpec, &CounterSpec), stack_bytes| {
            let mut attr = sample_attr(event, counter, stack_bytes);
            attr.set_exclude_kernel((!samples_kernel || !event.in_kernel).into());
            // Linux 7.3 requires permission for kernel callchains even with `exclude_kernel`.
            attr.set_exclude_callchain_kernel(attr.exclude_kernel());
            // Some PMU drivers reject `exclude_idle`, so set it only for software clocks.
            attr.set_exclude_idle((counter.is_clock() && irq_code.is_none()).into());
            attr.set_exclude_guest((excludes_guests && event.is_hardware()).into());
            scope.configure_attr(&mut attr);
            attr
        };

        // A context switch happens in the kernel, so with `exclude_kernel` it gives no sample.
        let has_samples =
            |event: &EventSpec| samples_kernel || event.event_type != EventType::OffCpu;
        let sampled =
            (settings.events.iter().zip(&counters)).filter(|(event, _)| has_samples(event));
        let rate = sampled
            .map(|(_, counter)| counter.rate())
            .sum::<u64>()
            .max(1);
        let is_stack_fixed = settings.stack_bytes.is_some();
        let mut size = RingSize::new(rate, wanted_stack, is_stack_fixed);
        size.fit(scope.cpus.len(), locked_bytes)?;
        let rings = loop {
            let pairs = settings.events.iter().zip(&counters);
            let attrs = pairs.map(|pair| attr(pair, size.stack_bytes())).collect();
            let config = RingConfig {
                grouped: settings.grouped,
                hybrid_pmus: perf_caps.hybrid_pmus.clone(),
                ..RingConfig::new(attrs, scope.sampled_targets()?, &scope.cpus, size.bytes)
            };
            match PerfRings::open(config) {
                Ok(rings) => break rings,
                // The user's other profilers may hold part of the locked-memory allowance.
                Err(OpenError::Mmap(error)) if size.halve(&error) => {}
                Err(failure) => return Err(errors::explain(failure, settings)),
            }
        };

        size.note_shortage(&mut info.setup);
        memory_budget::note_stack_size(wanted_stack, size.stack_bytes(), info);
        info.setup.clock_per_thread = !scope.is_per_cpu();
        info.setup.user_only = !samples_kernel;
        let mut events = Vec::new();
        for (index, (spec, counter)) in settings.events.iter().zip(counters).enumerate() {
            info.events.push(spec.describe(&counter));
            events.push(SampledEvent {
                spec: spec.clone(),
                counter,
                layout: rings.sample_layout(index),
            });
        }
        let sampler = Self {
            rings,
            half_fill_time: size.fill_time() / 2,
            events,
            irq_code,
        };
        sampler.note_limitations(settings, perf_caps, info);
        Ok(sampler)
    }

    fn note_limitations(
        &self,
        settings: &Settings,
        perf_caps: &PerfCapabilities,
        info: &mut SourceInfo,
    ) {
        if let Err(errno) = perf_caps.kernel_access {
            let advice = errors::kernel_advice(errno);
            info.note(format!("Time in the kernel is left out: {advice}."));
        } else if settings.target == Target::System
            && self.irq_code.is_none()
            && procfs::is_in_init_pid_ns()
        {
            info.note(
                "Interrupts on idle CPUs are left out, as /proc/kallsyms shows no addresses.",
            );
        }
        if (self.rings.config.attrs.iter()).any(|attr| attr.exclude_guest() != 0) {
            info.note(
                "Hardware events leave out KVM guests, as this machine cannot count them there \
                 for the host. `-e cpu` shows the guests' time.",
            );
        }
        if settings.has_event(EventType::Disk) {
            info.note(
                "perf records only major faults, one page each: page-cache misses in reads, and \
                 readahead, need the module.",
            );
        }
        for pmu in &perf_caps.hybrid_pmus {
            for (index, event) in self.events.iter().enumerate() {
                if self.rings.is_missing_on(index, &pmu.cpus) {
                    info.note(format!(
                        "The {} cores of this processor cannot count {}, so what ran on them is \
                         missing from it.",
                        pmu.name, event.spec.name
                    ));
                }
            }
        }
    }

    pub fn drain(&mut self, until: u64, batch: &mut Batch) {
        for ring in &mut self.rings.rings {
            ring.check_fill();
            ring.ring.drain(|record| {
                if Header::of(record[0]).kind != abi::PERF_RECORD_SAMPLE {
                    ring.reported_losses += count_loss_record(record, batch);
                    return true;
                }
                let Some(&index) = record.get(1).and_then(|id| ring.ids.get(id)) else {
                    batch.losses.dropped += 1;
                    return true;
                };
                let event = &self.events[usize::from(index)];
                let Some(mut sample) = event.layout.sample(record) else {
                    batch.losses.dropped += 1;
                    return true;
                };
                if should_defer(sample.time, until) {
                    return false;
                }
                ring.n_samples += 1;
                // The idle task, or a task outside this pid namespace.
                if sample.pid == 0 {
                    let is_irq_work = |code: &IrqEntryCode| code.is_in_callchain(sample.chain());
                    if event.spec.event_type == EventType::OffCpu
                        || !self.irq_code.as_ref().is_some_and(is_irq_work)
                    {
                        return true;
                    }
                }
                sample.cpu = ring.cpu;
                let period = sample.period.unwrap_or(event.counter.period);
                let cause = (event.spec).cause(&event.counter, period, sample.data_address);
                sample.add_to(batch, index, cause);
                ring.samples_since_read += 1;
                true
            });
            ring.has_backlog = ring.may_have_overrun && ring.ring.unread_bytes() > 0;
        }
    }

    pub fn multiplexing_notes(&self) -> Vec<Name> {
        let shares = self.events.iter().zip(self.rings.running_shares());
        let notes = shares.filter_map(|(event, share)| multiplexing::note(&event.spec, share));
        notes.collect()
    }
}

/// Counts a lost or throttle record, and returns the number of lost samples that it reports.
#[cold]
fn count_loss_record(record: &[u64], batch: &mut Batch) -> u64 {
    let trailer = RecordLayout {
        sample_type: SAMPLE_ID_FIELDS.into(),
        ..RecordLayout::default()
    };
    match trailer.side_band(record) {
        Some(TimedRecord {
            side_band: SideBandRecord::Lost(count),
            ..
        }) => {
            batch.losses.overrun += count;
            return count;
        }
        // An idle CPU has no tick to reset the kernel's interrupt count, so it is always throttled.
        Some(TimedRecord {
            side_band: SideBandRecord::Throttled,
            pid: 1..,
            ..
        }) => batch.losses.throttles += 1,
        _ => {}
    }
    0
}

/// Returns the counter for each event. Fails if a rate is too high or a privilege is missing.
fn counters(settings: &Settings, perf_caps: &PerfCapabilities) -> Result<Vec<CounterSpec>> {
    let counter = |event: &EventSpec| {
        let counter = settings.counter(event, settings.period_scale);
        ensure!(
            settings.counter(event, 1.0).rate() <= MAX_RATE.into(),
            "perf takes at most {MAX_RATE} samples per second: {}",
            if event.takes_period() && settings.period.is_some() {
                "raise -c"
            } else {
                "lower -F"
            }
        );
        if let Err(errno) = perf_caps.kernel_access
            && !event.in_user
        {
            bail!(
                "{} happens in the kernel, which this user may not profile: {}",
                event.name,
                errors::kernel_advice(errno)
            );
        }
        Ok(counter)
    };
    settings.events.iter().map(counter).collect()
}

/// The sample fields that `sample_id_all` appends to all other records.
const SAMPLE_ID_FIELDS: u32 =
    abi::PERF_SAMPLE_IDENTIFIER | abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_TIME;

fn sample_attr(event: &EventSpec, counter: &CounterSpec, stack_bytes: u32) -> Attr {
    let mut attr = dummy_attr();
    attr.type_ = counter.kind;
    attr.config = counter.config;
    attr.sample_period = counter.period;
    let mut fields = SAMPLE_ID_FIELDS | abi::PERF_SAMPLE_IP | abi::PERF_SAMPLE_CALLCHAIN;
    // With `PERF_SAMPLE_PERIOD`, a fixed-period software counter would sample every occurrence.
    if counter.is_frequency {
        attr.set_freq(1);
        fields |= abi::PERF_SAMPLE_PERIOD;
    }
    if event.event_type == EventType::Disk {
        fields |= abi::PERF_SAMPLE_ADDR;
    }
    set_sample_fields(&mut attr, fields, stack_bytes);
    attr.set_exclude_user((!event.in_user).into());
    attr
}
