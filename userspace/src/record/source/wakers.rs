//! Who woke a sleeping thread, and from where: the tracepoint `sched_waking`, for both backends.
//!
//! It fires in the waker, so it is counted on the target's threads, and a wait that was ended from
//! outside the target has no waker. Older kernels, 6.18 among them, also tell the woken thread's
//! counters, which gives such a waker without its names, and the others twice.

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;

use super::clock::is_later;
use super::event_spec::EventType;
use super::perf_rings::{Failure, PerfRings, Plan};
use super::privileges::Privileges;
use super::ring_size::RingSize;
use super::scope::Scope;
use super::{Settings, procfs, refusal, side_band, tracefs};
use crate::arch;
use crate::pipeline::event::{Batch, Cause};
use crate::pipeline::perf_record::{Layout, Notice};
use crate::sys::perf::{Attr, Header, abi};

/// Half of what perf can copy: each waking takes this much of a ring, and there are many.
const DEFAULT_STACK_BYTES: u32 = 32 << 10;
const MAX_STACK_BYTES: u32 = 65_528;
/// The wakings a second on each CPU that the rings are sized for.
const ASSUMED_RATE: u64 = 1000;
/// The level of `perf_event_paranoid` that allows a tracepoint's own fields.
const NEEDED_LEVEL: i64 = -1;
/// Every tracepoint's record has its flags here. These say that it is in an interrupt, a softirq or
/// an NMI.
const FLAGS_OFFSET: usize = 2;
const IN_INTERRUPT: u8 = 0x08 | 0x10 | 0x40;

pub struct Wakers {
    pub rings: PerfRings,
    layout: Layout,
    /// The index of `off-cpu`.
    event: u8,
    /// Where the tracepoint's record has the woken thread's id.
    woken_offset: usize,
}

impl Wakers {
    /// Opens the counters, stopped, if waits are recorded. An error says what would allow that.
    pub fn open(settings: &Settings, scope: &Scope) -> Result<Option<Self>> {
        let Some(event) = settings.event_index(EventType::OffCpu) else {
            return Ok(None);
        };
        ensure!(
            procfs::is_in_first_pid_namespace(),
            "the tracepoint's thread ids are not those of this pid namespace"
        );
        let format = tracefs::format("sched", "sched_waking")?;
        let id = procfs::keyed_number(&format, "ID:");
        let (id, woken_offset) = (id.zip(tracefs::field_offset(&format, "pid")))
            .context("this kernel's sched_waking is of an unknown form")?;
        let wanted_stack = settings.window_bytes(DEFAULT_STACK_BYTES);
        let mut size = RingSize::new(ASSUMED_RATE, wanted_stack.min(MAX_STACK_BYTES), false);
        size.fit(scope.all_cpus.len(), 0)?;
        let rings = loop {
            let mut attr = attr(id, size.stack_bytes());
            scope.apply(&mut attr);
            // A thread that is sampled alone is mostly woken by another of its process.
            let subjects = if scope.is_wide() {
                scope.sampled()?
            } else {
                scope.watched()
            };
            let plan = Plan {
                ring_bytes: size.bytes(),
                ..Plan::new(vec![attr], subjects, scope.all_cpus.clone())
            };
            match PerfRings::open(plan) {
                Ok(rings) => break rings,
                Err(Failure::Map(error)) if size.halve(&error) => {}
                Err(failure) => return Err(explain(failure, settings)),
            }
        };
        let attr = &rings.attrs()[0];
        let layout = Layout {
            sample_type: attr.sample_type,
            user_registers: attr.sample_regs_user,
            max_frames: procfs::max_chain_frames(),
            ..Layout::default()
        };
        Ok(Some(Self {
            rings,
            layout,
            event,
            woken_offset,
        }))
    }

    /// Takes the wakings up to the time `until`.
    pub fn drain(&mut self, until: u64, batch: &mut Batch) {
        for ring in &mut self.rings.rings {
            ring.ring.drain(|record| {
                if Header::of(record[0]).kind != abi::PERF_RECORD_SAMPLE {
                    let notice = Layout::default().notice(record).map(|dated| dated.notice);
                    if let Some(Notice::Lost(count)) = notice {
                        ring.lost += count;
                        batch.losses.wakes += count;
                    }
                    return true;
                }
                let Some(sample) = self.layout.sample(record) else {
                    return true;
                };
                if is_later(sample.time, until) {
                    return false;
                }
                let woken_tid = sample.raw_bytes(self.woken_offset).map(u32::from_ne_bytes);
                if let Some((woken_tid, [flags])) = woken_tid.zip(sample.raw_bytes(FLAGS_OFFSET)) {
                    let cause = Cause::Wake {
                        woken_tid,
                        // The idle task does nothing but what interrupts have left for it.
                        in_interrupt: flags & IN_INTERRUPT != 0 || sample.pid == 0,
                    };
                    sample.add_to(batch, self.event, cause);
                }
                true
            });
        }
    }

    pub fn finish(&mut self, batch: &mut Batch) {
        // It cannot fail on open counters.
        let _ = self.rings.set_enabled(false);
        self.drain(u64::MAX, batch);
        batch.losses.wakes += self.rings.untold_losses();
    }
}

fn attr(tracepoint: u64, stack_bytes: u32) -> Attr {
    let mut attr = side_band::dummy();
    attr.type_ = abi::PERF_TYPE_TRACEPOINT;
    attr.config = tracepoint;
    attr.sample_period = 1;
    attr.set_exclude_kernel(0);
    attr.set_sample_id_all(1);
    let mut fields = abi::PERF_SAMPLE_IP
        | abi::PERF_SAMPLE_TID
        | abi::PERF_SAMPLE_TIME
        | abi::PERF_SAMPLE_CALLCHAIN
        | abi::PERF_SAMPLE_RAW;
    if stack_bytes != 0 {
        fields |= abi::PERF_SAMPLE_REGS_USER | abi::PERF_SAMPLE_STACK_USER;
        attr.sample_regs_user = arch::PERF_REGISTERS;
        attr.sample_stack_user = stack_bytes;
    }
    attr.sample_type = fields.into();
    attr
}

fn explain(failure: Failure, settings: &Settings) -> anyhow::Error {
    // For a tracepoint's fields, the kernel's own refusal is EPERM.
    if let Failure::Open(_, error) = &failure
        && error.raw_os_error() == Some(libc::EPERM)
        && let Some(obstacle) = Privileges::own().obstacle(Errno::EACCES, NEEDED_LEVEL)
    {
        return anyhow!("{}: {}", obstacle.cause(), obstacle.advice());
    }
    refusal::explain(failure, settings)
}
