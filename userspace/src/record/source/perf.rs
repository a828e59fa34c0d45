//! The perf backend: samples from `perf_event_open`.

use std::io;

use anyhow::{Context, Result, anyhow, ensure};

use super::event_spec::{CounterSpec, EventSpec, EventType};
use super::perf_rings::{Failure, PerfRings, Plan, lockable_bytes_per_cpu};
use super::scope::Scope;
use super::{Settings, SourceInfo, Target, procfs, side_band};
use crate::arch;
use crate::pipeline::event::Batch;
use crate::pipeline::perf_record::{Layout, Notice};
use crate::profile::Name;
use crate::sys::perf::{Attr, Counter, Header, Subject, abi};

/// A record's size has 16 bits, and the kernel shortens the copy to fit.
const MAX_STACK_BYTES: u32 = 65_528;
/// Every sample takes its whole window in the ring, used or not, so this trades against loss.
const DEFAULT_STACK_BYTES: u32 = MAX_STACK_BYTES;
/// The kernel's timers go no faster.
const MAX_RATE: u64 = 100_000;
/// Rings are sized to hold this much time, within these limits.
const RING_MILLISECONDS: u64 = 250;
const MAX_RING_BYTES: usize = 16 << 20;
const MAX_TOTAL_BYTES: usize = 512 << 20;

pub struct PerfSampler {
    pub rings: PerfRings,
    events: Vec<(EventSpec, CounterSpec, Layout)>,
}

/// Whether this user may count the event on its own threads.
fn can_count(kind: u32, config: u32, in_kernel: bool) -> bool {
    let mut attr = side_band::dummy();
    (attr.type_, attr.config, attr.sample_period) = (kind, config.into(), 1 << 30);
    attr.set_disabled(1);
    attr.set_exclude_kernel((!in_kernel).into());
    Counter::open(attr, Subject::Thread(0), 0, None).is_ok()
}

impl PerfSampler {
    pub fn open(settings: &Settings, scope: &Scope, facts: &mut SourceInfo) -> Result<Self> {
        let sees_kernel = can_count(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_DUMMY, true);
        let has_cycles = can_count(
            abi::PERF_TYPE_HARDWARE,
            abi::PERF_COUNT_HW_CPU_CYCLES,
            sees_kernel,
        ) && !procfs::has_unlike_cpus();
        let stack_bytes = settings.window_bytes(DEFAULT_STACK_BYTES);
        ensure!(
            stack_bytes <= 1 << 16,
            "perf copies at most 64 kB of stack: lower --stack-size, or use the module"
        );
        let stack_bytes = stack_bytes.min(MAX_STACK_BYTES);
        let max_frames = procfs::setting("perf_event_max_stack").unwrap_or(127) as usize;
        let (mut attrs, mut events, mut rate) = (Vec::new(), Vec::new(), 0);
        for event in &settings.events {
            // At the very limit, detuning would overstep it.
            let counter = [settings.detuning, 1.0]
                .map(|detuning| event.counter(settings, has_cycles, detuning))
                .into_iter()
                .find(|counter| counter.rate() <= MAX_RATE);
            let counter = counter.with_context(|| {
                format!("perf takes at most {MAX_RATE} samples a second: lower -F, or raise -c")
            })?;
            ensure!(
                sees_kernel || event.in_user && event.event_type != EventType::OffCpu,
                "{} happens in the kernel, which this user may not profile: {}",
                event.name,
                loosen(1)
            );
            let mut attr = sample_attr(event, &counter, stack_bytes);
            attr.set_exclude_kernel((!sees_kernel || !event.in_kernel).into());
            // Linux 7.3 asks for the right to kernel frames even where no sample can have any.
            attr.set_exclude_callchain_kernel(attr.exclude_kernel());
            scope.apply(&mut attr);
            let layout = Layout {
                sample_type: attr.sample_type,
                user_registers: attr.sample_regs_user,
                max_frames,
                ..Layout::default()
            };
            rate += counter.rate();
            attrs.push(attr);
            facts.events.push(event.describe(&counter));
            events.push((event.clone(), counter, layout));
        }
        let record_bytes = stack_bytes as usize + 8 * max_frames.min(1024);
        let wanted = (rate * RING_MILLISECONDS / 1000) as usize * record_bytes;
        let n_cpus = scope.cpus.len();
        let most =
            (lockable_bytes_per_cpu(n_cpus).min(MAX_TOTAL_BYTES / n_cpus)).min(MAX_RING_BYTES);
        let plan = Plan {
            attrs,
            grouped: settings.grouped,
            subjects: scope.sampled()?,
            cpus: scope.cpus.clone(),
            ring_bytes: wanted.next_power_of_two().min(most),
            min_ring_bytes: 2 * record_bytes.min(1 << 16),
            is_urgent: false,
        };
        let rings = PerfRings::open(plan).map_err(|failure| explain(failure, settings))?;
        if !sees_kernel {
            let note = format!("Time in the kernel is left out: {}.", loosen(1));
            facts.notes.push(Name::new(note));
        }
        if settings
            .events
            .iter()
            .any(|event| event.event_type == EventType::Disk)
        {
            facts.notes.push(Name::new(
                "perf sees page faults alone, as a page each: reads that miss the cache, and \
                 readahead, need the module.",
            ));
        }
        Ok(Self { rings, events })
    }

    /// Takes the records up to the time `until`.
    pub fn drain(&mut self, until: u64, batch: &mut Batch) {
        for ring in &mut self.rings.rings {
            ring.ring.drain(|record| {
                if Header::of(record[0]).kind != abi::PERF_RECORD_SAMPLE {
                    match Layout::default().notice(record).map(|dated| dated.notice) {
                        Some(Notice::Lost(count)) => {
                            ring.lost += count;
                            batch.losses.overrun += count;
                        }
                        Some(Notice::Throttled) => batch.losses.throttles += 1,
                        _ => {}
                    }
                    return true;
                }
                let Some(&index) = record.get(1).and_then(|id| ring.ids.get(id)) else {
                    batch.losses.overrun += 1;
                    return true;
                };
                let (event, counter, layout) = &self.events[usize::from(index)];
                match layout.sample(record) {
                    Some(sample) if super::is_later(sample.time, until) => return false,
                    // Idle time, or a task outside our pid namespace.
                    Some(sample) if sample.pid == 0 => {}
                    Some(mut sample) => {
                        sample.cpu = ring.cpu;
                        let period = sample.period.unwrap_or(counter.period);
                        sample.add_to(
                            batch,
                            index,
                            event.cause(counter, period, sample.data_address),
                        );
                    }
                    None => batch.losses.overrun += 1,
                }
                true
            });
        }
    }
}

fn sample_attr(event: &EventSpec, counter: &CounterSpec, stack_bytes: u32) -> Attr {
    let mut attr = side_band::dummy();
    (attr.type_, attr.config, attr.sample_period) = (counter.kind, counter.config, counter.period);
    let mut fields = abi::PERF_SAMPLE_IDENTIFIER
        | abi::PERF_SAMPLE_IP
        | abi::PERF_SAMPLE_TID
        | abi::PERF_SAMPLE_TIME
        | abi::PERF_SAMPLE_CALLCHAIN;
    // Asked for its period, a software counter with a fixed one would sample every occurrence.
    if counter.is_frequency {
        attr.set_freq(1);
        fields |= abi::PERF_SAMPLE_PERIOD;
    }
    if event.event_type == EventType::Disk {
        fields |= abi::PERF_SAMPLE_ADDR;
    }
    if stack_bytes != 0 {
        fields |= abi::PERF_SAMPLE_REGS_USER | abi::PERF_SAMPLE_STACK_USER;
        (attr.sample_regs_user, attr.sample_stack_user) = (arch::PERF_REGISTERS, stack_bytes);
    }
    attr.sample_type = fields.into();
    attr.set_exclude_user((!event.in_user).into());
    // Some processors' drivers refuse this for their own counters.
    attr.set_exclude_idle(counter.is_clock().into());
    attr
}

fn loosen(level: i64) -> String {
    format!("run as root, or `sudo sysctl kernel.perf_event_paranoid={level}`")
}

/// Says why the kernel refused, and what to change.
pub fn explain(failure: Failure, settings: &Settings) -> anyhow::Error {
    let (event, error): (_, io::Error) = match failure {
        Failure::Open(index, error) => (&settings.events[index].name, error),
        Failure::Map(error) => {
            return anyhow!(
                "cannot lock memory for perf's rings ({error}): raise `ulimit -l` or \
                 kernel.perf_event_mlock_kb, end other profilers, or lower --stack-size"
            );
        }
    };
    let paranoid = procfs::setting("perf_event_paranoid");
    let is_wide = matches!(settings.target, Target::System | Target::Cgroup(_));
    let (target, needed) = (&settings.target, if is_wide { 0 } else { 2 });
    let is_root = nix::unistd::geteuid().is_root();
    match (error.raw_os_error().unwrap_or(0), paranoid) {
        (libc::ENOSYS, _) | (_, None) => {
            anyhow!("this kernel has no perf events (CONFIG_PERF_EVENTS)")
        }
        (libc::EACCES | libc::EPERM, Some(level)) if level > needed && !is_root => anyhow!(
            "kernel.perf_event_paranoid is {level}, which forbids profiling {}: {}{}",
            if is_wide {
                target.to_string()
            } else {
                "even one's own programs".into()
            },
            loosen(needed),
            if is_wide {
                "; or name a command after `--`"
            } else {
                ""
            }
        ),
        (libc::EACCES, _) if !is_wide && !is_root && settings.awaited.is_none() => {
            anyhow!(
                "no permission to profile {target}, which is not this user's to inspect: run as root"
            )
        }
        (libc::EACCES | libc::EPERM, _) => anyhow!(
            "perf_event_open is forbidden here ({error}): a container needs CAP_PERFMON and a \
             seccomp profile that allows it"
        ),
        (libc::ESRCH, _) => anyhow!("{target} has ended"),
        (libc::ENOENT | libc::EOPNOTSUPP, _)
            if matches!(target, Target::Cgroup(_)) && &**event == "cpu" =>
        {
            anyhow!(
                "perf cannot follow {target}: it needs CONFIG_CGROUP_PERF, and some controller enabled in the root's cgroup.subtree_control; the module needs neither"
            )
        }
        (libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV, _) => anyhow!(
            "this machine cannot sample `{event}`; a virtual one often has no hardware counters: try -e cpu"
        ),
        (libc::EMFILE, _) => anyhow!(
            "perf needs an open file for each thread on each CPU, and the limit is too low: raise \
             `ulimit -Hn`, or record with -a"
        ),
        _ => anyhow!(
            "the kernel refused to sample `{event}` ({error}); -F may be above \
             kernel.perf_event_max_sample_rate, or a group too large"
        ),
    }
}
