//! Records the waker of each wake-up and its stack, using `sched:sched_waking`, for both backends.
//!
//! The tracepoint fires in the waker and is counted on the target's threads, so a wake-up from
//! outside the target has no waker. Older kernels, including 6.18, also deliver it to the wakee's
//! counters. There, a waker outside the target is recorded without symbols, and a waker inside it
//! is recorded twice.

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;

use super::capabilities::PerfCapabilities;
use super::errors;
use super::ring_size::RingSize;
use super::rings::{OpenError, PerfRings, RingConfig, set_sample_fields};
use crate::pipeline::event::{Batch, Cause};
use crate::pipeline::perf_record::{RecordLayout, SideBandRecord};
use crate::record::host::clock::should_defer;
use crate::record::host::privileges::Privileges;
use crate::record::host::{procfs, tracefs};
use crate::record::settings::{EventType, PERF_MAX_STACK_BYTES, Settings};
use crate::record::source::target_scope::TargetScope;
use crate::sys::perf::{Attr, Header, abi, dummy_attr};

/// Stack copy size: half of perf's maximum, as wake-ups are frequent and would fill a ring.
const DEFAULT_STACK_BYTES: u32 = 32 << 10;
/// Wake-ups per second per CPU that the rings are sized for.
const ASSUMED_RATE: u64 = 1000;
/// The `perf_event_paranoid` level that allows `PERF_SAMPLE_RAW` on a tracepoint.
const RAW_PARANOID_LEVEL: i64 = -1;
/// Offset of `common_flags` in a tracepoint record, and its bits for IRQ, softirq and NMI context.
const FLAGS_OFFSET: usize = 2;
const IN_INTERRUPT: u8 = 0x08 | 0x10 | 0x40;

pub struct Wakers {
    pub rings: PerfRings,
    layout: RecordLayout,
    /// Index of the `off-cpu` event.
    event: u8,
    wakee_offset: usize,
}

impl Wakers {
    /// Opens the counters, not yet enabled, if `off-cpu` is recorded. An error includes the remedy.
    pub fn open(
        settings: &Settings,
        scope: &TargetScope,
        perf_caps: &PerfCapabilities,
    ) -> Result<Option<Self>> {
        let Some(event) = settings.event_index(EventType::OffCpu) else {
            return Ok(None);
        };
        ensure!(
            procfs::is_in_init_pid_ns(),
            "the tracepoint's thread ids are not those of this pid namespace"
        );
        ensure!(
            perf_caps.kernel_access.is_ok(),
            "to see who held up a thread, record as root"
        );
        let format = tracefs::format("sched", "sched_waking")?;
        let id = procfs::keyed_number(&format, "ID:");
        let (id, wakee_offset) = (id.zip(tracefs::field_offset(&format, "pid")))
            .context("this kernel's sched_waking has an unknown format")?;
        let wanted_stack = settings.stack_copy_bytes(DEFAULT_STACK_BYTES);
        let mut size = RingSize::new(ASSUMED_RATE, wanted_stack.min(PERF_MAX_STACK_BYTES), false);
        size.fit(scope.all_cpus.len(), 0)?;
        let rings = loop {
            let mut attr = attr(id, size.stack_bytes());
            scope.configure_attr(&mut attr);
            // Include unsampled threads: a thread is usually woken by another in its process.
            let targets = if scope.is_per_cpu() {
                scope.sampled_targets()?
            } else {
                scope.side_band_targets()
            };
            let config = RingConfig::new(vec![attr], targets, &scope.all_cpus, size.bytes);
            match PerfRings::open(config) {
                Ok(rings) => break rings,
                Err(OpenError::Mmap(error)) if size.halve(&error) => {}
                Err(failure) => return Err(explain(failure, settings)),
            }
        };
        Ok(Some(Self {
            layout: rings.sample_layout(0),
            rings,
            event,
            wakee_offset,
        }))
    }

    pub fn drain(&mut self, until: u64, batch: &mut Batch) {
        for ring in &mut self.rings.rings {
            ring.ring.drain(|record| {
                if Header::of(record[0]).kind != abi::PERF_RECORD_SAMPLE {
                    let side_band = RecordLayout::default()
                        .side_band(record)
                        .map(|timed| timed.side_band);
                    if let Some(SideBandRecord::Lost(count)) = side_band {
                        ring.reported_losses += count;
                        batch.losses.wakes += count;
                    }
                    return true;
                }
                let Some(sample) = self.layout.sample(record) else {
                    return true;
                };
                if should_defer(sample.time, until) {
                    return false;
                }
                let woken_tid = sample.raw_bytes(self.wakee_offset).map(u32::from_ne_bytes);
                if let Some((woken_tid, [flags])) = woken_tid.zip(sample.raw_bytes(FLAGS_OFFSET)) {
                    let cause = Cause::Wake {
                        woken_tid,
                        // The idle task only runs work deferred by IRQs.
                        in_interrupt: flags & IN_INTERRUPT != 0 || sample.pid == 0,
                    };
                    sample.add_to(batch, self.event, cause);
                }
                true
            });
        }
    }

    pub fn finish(&mut self, batch: &mut Batch) {
        // Cannot fail on open counters.
        let _ = self.rings.set_enabled(false);
        self.drain(u64::MAX, batch);
        batch.losses.wakes += self.rings.unreported_losses();
    }
}

fn attr(tracepoint: u64, stack_bytes: u32) -> Attr {
    let mut attr = dummy_attr();
    attr.type_ = abi::PERF_TYPE_TRACEPOINT;
    attr.config = tracepoint;
    attr.sample_period = 1;
    attr.set_exclude_kernel(0);
    let fields = abi::PERF_SAMPLE_IP
        | abi::PERF_SAMPLE_TID
        | abi::PERF_SAMPLE_TIME
        | abi::PERF_SAMPLE_CALLCHAIN
        | abi::PERF_SAMPLE_RAW;
    set_sample_fields(&mut attr, fields, stack_bytes);
    attr
}

fn explain(failure: OpenError, settings: &Settings) -> anyhow::Error {
    // The kernel denies raw tracepoint data with `EPERM` instead of `EACCES`.
    if let OpenError::Open(_, error) = &failure
        && error.raw_os_error() == Some(libc::EPERM)
        && let Some(reason) = Privileges::current().denial_reason(Errno::EACCES, RAW_PARANOID_LEVEL)
    {
        return anyhow!("{}: {}", reason.cause(), reason.advice());
    }
    errors::explain(failure, settings)
}
