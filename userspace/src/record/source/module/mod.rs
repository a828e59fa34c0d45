//! The kernel module backend: drains the per-CPU rings of a `/dev/sysprof-trace` session. Each ring
//! slot, called a trace, holds one sample's frames. Its variable-size data, called the payload, is
//! in a second ring: a stack copy, registers, a file name or Python frames.

mod session;

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;

use anyhow::{Context, Result, ensure};
use session::{explain, open_device, session_event};
use sysprof_abi::protocol::{Cursor, Shared};
use sysprof_abi::{self as abi, Ring, SysprofConfig, SysprofSample, SysprofUnwind};

use super::drain_limit::UnreadRecords;
use super::target_scope::TargetScope;
use super::{SourceInfo, multiplexing};
use crate::arch::{self, Machine, RegisterSet, Registers};
use crate::pipeline::event::{
    Batch, Cause, Event, EventData, FileRead, GUEST_FRAME, InKernelUnwind, RawSample, RuntimeEnd,
    RuntimeSpan, UnwindEnd,
};
use crate::profile::Name;
use crate::record::host::clock::should_defer;
use crate::record::host::mounts::Mounts;
use crate::record::settings::{CounterSpec, EventSpec, EventType, Settings, Unwind};
use crate::sys::device::{self, Device, Mapping};

struct CpuRing {
    cpu: u16,
    mapping: Mapping,
    cursor: Cursor,
    /// The lost, nested and throttled counts reported so far.
    reported_losses: [u64; 3],
}

/// Maximum heap used by one trace, excluding its payload.
const TRACE_HEAP_BYTES: usize = size_of::<Event>() + size_of::<abi::SysprofStackTrace>();

impl CpuRing {
    /// Returns the ring, and the sequence numbers of its unread traces.
    fn unread(&self) -> Option<(Ring<'_>, Range<u64>)> {
        let ring = Ring::new(self.mapping.words())?;
        let end = ring.produced().load(Relaxed);
        fence(Acquire);
        let oldest = end.saturating_sub(abi::N_TRACES as u64);
        Some((ring, self.cursor.current.clamp(oldest, end)..end))
    }
}

impl UnreadRecords for CpuRing {
    fn max_heap_bytes(&self) -> usize {
        let unread = self.unread().filter(|(_, numbers)| !numbers.is_empty());
        unread.map_or(0, |(ring, numbers)| {
            let first = ring.sample(numbers.start).payload;
            let payloads = ring.reserved().load(Relaxed).wrapping_sub(first);
            numbers.count() * TRACE_HEAP_BYTES + payloads.min(ring.capacity()) as usize
        })
    }

    fn records(&self) -> Box<dyn Iterator<Item = (u64, usize)> + '_> {
        Box::new(self.unread().into_iter().flat_map(|(ring, numbers)| {
            numbers.map(move |number| {
                let sample = ring.sample(number);
                let has_python = sample.flags & abi::SAMPLE_PYTHON != 0;
                let python = if has_python {
                    ring.python(number).bytes()
                } else {
                    0
                };
                let frames = size_of_val(ring.area.trace(number).addresses());
                (
                    sample.time,
                    size_of::<Event>() + frames + sample.payload_bytes() + python,
                )
            })
        }))
    }
}

pub struct ModuleSampler {
    pub device: Device,
    /// Whether only one PMU of a hybrid CPU is used, which must not be reported as multiplexing.
    pub counts_on_one_pmu: bool,
    config: SysprofConfig,
    /// A second fd of the session, for unwind table uploads. The first batch hands it over.
    table_session: Option<Device>,
    rings: Vec<CpuRing>,
    /// CPUs that have been offline since the session began, and so have no ring yet.
    unmapped_cpus: Vec<u16>,
    /// Per session event: its index in the profile, spec, and counter (`None` for file reads).
    session_events: Vec<(u8, EventSpec, Option<CounterSpec>)>,
    /// Per session event: its index in the profile, if it is a clock without `:u` or `:k`.
    clock_events: [Option<u8>; abi::MAX_EVENTS],
    unwinds: bool,
    mounts: Mounts,
    /// The file name from the last payload.
    file_name: Vec<u8>,
    /// The Python code objects (names, paths and line tables) from the last payload.
    python_code: Vec<u64>,
}

impl ModuleSampler {
    pub fn open(settings: &Settings, scope: &TargetScope, info: &mut SourceInfo) -> Result<Self> {
        let device = open_device()?;
        ensure!(
            !settings.grouped,
            "the module does not support event groups: use `-b perf`"
        );
        let mut session_events = Vec::new();
        for (index, event) in (0..).zip(&settings.events) {
            let counter = settings.counter(event, 1.0);
            ensure!(
                counter.kind != crate::sys::perf::abi::PERF_TYPE_TRACEPOINT,
                "the module does not sample tracepoints: use `-b perf`"
            );
            ensure!(
                counter.rate() <= abi::MAX_RATE,
                "the module takes at most {} samples per second: lower -F, or use `-b perf`",
                abi::MAX_RATE
            );
            info.events.push(event.describe(&counter));
            session_events.push((index, event.clone(), Some(counter)));
            if event.event_type == EventType::Disk {
                session_events.push((index, event.clone(), None));
            }
        }
        ensure!(
            session_events.len() <= abi::MAX_EVENTS,
            "the module takes at most {} events, and disk counts as two",
            abi::MAX_EVENTS
        );
        let counters = session_events
            .iter()
            .map(|(_, _, counter)| counter.as_ref());
        let events: Vec<_> = counters.map(session_event).collect();
        let (device, config) = session::configure(device, settings, scope, &events, info)?;
        let clock_events = std::array::from_fn(|index| {
            let (event, spec, counter) = session_events.get(index)?;
            let is_clock = counter.is_some_and(|counter| counter.is_clock());
            (is_clock && spec.includes_mode(true) && spec.includes_mode(false)).then_some(*event)
        });
        let uses_tables = config.flags & abi::CONFIG_UNWIND != 0;
        let mut sampler = Self {
            table_session: uses_tables.then(|| device.try_clone()).transpose()?,
            device,
            counts_on_one_pmu: false,
            config,
            rings: Vec::new(),
            unmapped_cpus: scope.cpus.clone(),
            session_events,
            clock_events,
            unwinds: settings.unwind != Unwind::Fp,
            mounts: Mounts::default(),
            file_name: Vec::new(),
            python_code: Vec::new(),
        };
        sampler
            .map_rings()
            .context("cannot map the module's rings")?;
        if scope.is_per_cpu() {
            for ring in &sampler.rings {
                ring.mapping.populate();
            }
        }
        Ok(sampler)
    }

    fn map_rings(&mut self) -> Result<()> {
        let bytes = self.config.ring_bytes;
        for cpu in self.unmapped_cpus.clone() {
            let mapping = match self.device.map(u64::from(cpu) * bytes, bytes as usize) {
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => continue,
                outcome => outcome?,
            };
            Ring::new(mapping.words()).context("a ring is too small")?;
            self.unmapped_cpus.retain(|&other| other != cpu);
            self.rings.push(CpuRing {
                cpu,
                mapping,
                cursor: Cursor::default(),
                reported_losses: [0; 3],
            });
        }
        Ok(())
    }

    fn may_have_new_rings(&self) -> bool {
        let first = self.rings.first().map(|it| it.mapping.words());
        let first = first.and_then(Ring::new);
        first.is_none_or(|ring| ring.n_rings().load(Relaxed) > self.rings.len() as u64)
    }

    /// Returns a second fd of the session, if the session reads Python frames.
    pub fn python_session(&self) -> Option<Device> {
        let reads_python = self.config.flags & abi::CONFIG_PYTHON != 0;
        reads_python.then(|| self.device.try_clone().ok())?
    }

    pub fn start(&self) -> Result<()> {
        self.device.start().map_err(|error| explain(error, None))
    }

    /// Returns a note for each event that was multiplexed on the PMU. The session must be stopped.
    pub fn multiplexing_notes(&self) -> Vec<Name> {
        let note = |(index, (_, spec, _)): (usize, &(u8, EventSpec, _))| {
            let share = self.device.running_share(index)?;
            multiplexing::note(spec, share).filter(|_| !self.counts_on_one_pmu)
        };
        self.session_events
            .iter()
            .enumerate()
            .filter_map(note)
            .collect()
    }

    pub fn unread(&self) -> impl Iterator<Item = &dyn UnreadRecords> {
        self.rings.iter().map(|ring| ring as _)
    }

    pub fn drain(&mut self, until: u64, batch: &mut Batch) {
        if self.table_session.is_some() {
            batch.table_device = self.table_session.take();
        }
        if self.may_have_new_rings() {
            // The next drain retries a failed `mmap`, and the cursor then counts the missed traces.
            let _ = self.map_rings();
        }
        for CpuRing {
            cpu,
            mapping,
            cursor,
            reported_losses,
        } in &mut self.rings
        {
            let Some(ring) = Ring::new(mapping.words()) else {
                continue;
            };
            let fast_path = FastPath {
                ring,
                cpu: *cpu,
                clock_events: self.clock_events,
                unwinds: self.unwinds,
            };
            while let Some(number) = fast_path.drain_common_traces(cursor, until, batch) {
                let sample = ring.sample(number);
                if should_defer(sample.time, until) && sample.sequence == number + 1 {
                    break;
                }
                let trace = ring.area.trace(number);
                let (pid, addresses) = (trace.pid() as u32, trace.addresses());
                let python = (sample.flags & abi::SAMPLE_PYTHON != 0)
                    .then(|| copy_python(&ring, number, &mut batch.words, &mut self.python_code));
                let first_word = batch.words.len();
                device::append_words(&mut batch.words, addresses);
                let unwind = ring.unwind(number);
                let has_payload = sample.has_payload();
                let n_stack_words = if has_payload {
                    copy_payload(&ring, number, &mut batch.words, &mut self.file_name)
                } else {
                    0
                };
                let in_kernel = sample.flags & abi::SAMPLE_IN_KERNEL != 0;
                let (python, is_intact) = match python {
                    None => {
                        let payload = has_payload.then_some(sample.payload);
                        (RuntimeSpan::default(), cursor.confirm(&ring, payload))
                    }
                    // The Python data comes first in the payload ring, so it is overwritten first.
                    Some((span, payload)) => {
                        let is_intact = cursor.confirm(&ring, Some(payload));
                        if is_intact {
                            batch.python_code.append(&mut self.python_code);
                        }
                        (span, is_intact)
                    }
                };
                let source = self.session_events.get(usize::from(sample.event));
                let Some((event, spec, counter)) =
                    source.filter(|(_, spec, _)| is_intact && spec.includes_mode(in_kernel))
                else {
                    batch.words.truncate(first_word);
                    continue;
                };
                let cause = match counter {
                    Some(counter) => spec.cause(counter, sample.weight, sample.data_address),
                    None => {
                        let file_name =
                            &self.file_name[..if has_payload { self.file_name.len() } else { 0 }];
                        let path = self
                            .mounts
                            .path(sample.device, sample.inode, file_name.into());
                        Cause::Read(Box::new(FileRead {
                            path,
                            offset: sample.data_address,
                            bytes: sample.weight,
                            in_fault: sample.flags & abi::SAMPLE_IN_FAULT != 0,
                        }))
                    }
                };
                let n_kernel_frames = sample.n_kernel.min(addresses.len() as u16);
                let unwound = unwound(&unwind, addresses.len() as u16 - n_kernel_frames);
                let n_before = n_kernel_frames + unwound.n_frames;
                let n_user_fp_frames = addresses.len() as u16 - n_before;
                let registers = if self.unwinds {
                    let rest = &batch.words[first_word + usize::from(n_before)..];
                    registers(&sample, n_user_fp_frames, rest)
                } else {
                    None
                };
                if unwound.end == UnwindEnd::NoTable {
                    batch.needs_tables = true;
                }
                let mut raw = RawSample {
                    event: *event,
                    cpu: *cpu,
                    cause,
                    in_kernel,
                    first_word,
                    n_kernel_frames,
                    unwound,
                    runtime: python,
                    n_user_fp_frames,
                    n_stack_words,
                    fp_chain_truncated: sample.end == abi::END_FULL,
                    stack_copy_ended_early: 8 * n_stack_words < self.config.stack_bytes & !15,
                    registers,
                    stack_base: sample.sp & !7,
                };
                if sample.flags & abi::SAMPLE_IN_GUEST != 0 {
                    // The kernel frames are KVM's, and only show where the host took the IRQ.
                    let kernel = first_word..first_word + usize::from(n_kernel_frames);
                    batch.words.splice(kernel, [GUEST_FRAME]);
                    raw.n_kernel_frames = 1;
                }
                batch.push(sample.time, pid, sample.tid, EventData::Sample(raw));
            }
            let counts = [
                cursor.lost,
                ring.nested().load(Relaxed),
                ring.throttled().load(Relaxed),
            ];
            batch.losses.overrun += counts[0] - reported_losses[0];
            batch.losses.nested += counts[1] - reported_losses[1];
            batch.losses.throttles += counts[2] - reported_losses[2];
            *reported_losses = counts;
        }
    }
}

/// The fast path for the common case: a clock sample that has all its frames and no payload. This
/// separate loop costs a third less than the general one in `drain`.
struct FastPath<'a> {
    ring: Ring<'a>,
    cpu: u16,
    clock_events: [Option<u8>; abi::MAX_EVENTS],
    unwinds: bool,
}

impl FastPath<'_> {
    /// Drains until a trace needs the general loop or is later than `until`. Returns its number.
    #[inline(never)]
    fn drain_common_traces(
        &self,
        cursor: &mut Cursor,
        until: u64,
        batch: &mut Batch,
    ) -> Option<u64> {
        let ring = self.ring;
        loop {
            let number = cursor.peek(&ring)?;
            let sample = ring.sample(number);
            let Some(&Some(event)) = self.clock_events.get(usize::from(sample.event)) else {
                return Some(number);
            };
            let is_special = sample.flags & (abi::SAMPLE_PYTHON | abi::SAMPLE_IN_GUEST) != 0;
            if sample.time > until || sample.has_payload() || is_special {
                return Some(number);
            }
            let trace = ring.area.trace(number);
            let pid = trace.pid() as u32;
            let addresses = trace.addresses();
            let n_kernel_frames = sample.n_kernel.min(addresses.len() as u16);
            let n_rest = addresses.len() as u16 - n_kernel_frames;
            let (end, n_frames, n_user_fp_frames) = if !self.unwinds {
                (UnwindEnd::NotTried, 0, n_rest)
            } else if ring.unwind(number).end == abi::UNWIND_OUTERMOST {
                (UnwindEnd::Outermost, n_rest, 0)
            } else {
                return Some(number);
            };
            let first_word = batch.words.len();
            device::append_words(&mut batch.words, addresses);
            if !cursor.confirm(&ring, None) {
                batch.words.truncate(first_word);
                continue;
            }
            let raw = RawSample {
                event,
                cpu: self.cpu,
                cause: Cause::Count(1),
                in_kernel: sample.flags & abi::SAMPLE_IN_KERNEL != 0,
                first_word,
                n_kernel_frames,
                unwound: InKernelUnwind {
                    n_frames,
                    end,
                    ..InKernelUnwind::default()
                },
                runtime: Default::default(),
                n_user_fp_frames,
                n_stack_words: 0,
                fp_chain_truncated: sample.end == abi::END_FULL,
                stack_copy_ended_early: false,
                registers: None,
                stack_base: 0,
            };
            batch.push_counter_sample(sample.time, pid, sample.tid, raw);
        }
    }
}

#[inline(always)]
fn unwound(unwind: &SysprofUnwind, n_user: u16) -> InKernelUnwind {
    InKernelUnwind {
        n_frames: unwind.n_unwound.min(n_user),
        end: match unwind.end {
            abi::UNWIND_NONE => UnwindEnd::NotTried,
            abi::UNWIND_OUTERMOST => UnwindEnd::Outermost,
            abi::UNWIND_FULL => UnwindEnd::TooDeep,
            abi::UNWIND_NO_TABLE => UnwindEnd::NoTable,
            _ => UnwindEnd::Stopped,
        },
        stack_gap: unwind.stack_gap,
        address: unwind.address,
    }
}

/// Returns the registers of the frame at which user space unwinding starts, if any. `words` holds
/// the sample from that frame on: `n_user` frames, then the payload.
#[inline(always)]
fn registers(sample: &SysprofSample, n_user: u16, words: &[u64]) -> Option<Registers> {
    let machine = Machine::NATIVE.of_task(sample.flags & abi::SAMPLE_32_BIT != 0)?;
    if sample.flags & abi::SAMPLE_REGISTERS != 0 {
        let values = words.last_chunk::<{ abi::N_REGISTERS }>()?;
        return Some(Registers::from_perf(machine, arch::PERF_REGISTERS, values)?.0);
    }
    Some(Registers {
        ip: *words.first().filter(|_| n_user != 0)?,
        sp: sample.sp,
        bp: sample.bp,
        bx: sample.bx,
        machine,
        others: RegisterSet::NONE,
    })
}

/// Appends the Python frames of sample `number` to `words`, and puts its code objects' metadata in
/// `descriptions`. Also returns the payload's position, so the caller can check for an overwrite.
#[inline(never)]
fn copy_python(
    ring: &Ring<'_>,
    number: u64,
    words: &mut Vec<u64>,
    descriptions: &mut Vec<u64>,
) -> (RuntimeSpan, u64) {
    let header = ring.python(number);
    let payload = ring.payload(header.payload, header.bytes());
    let frame_words = 2 * usize::from(header.n_frames);
    let (frames, code_words) = payload.split_at_checked(frame_words).unwrap_or_default();
    let first_word = words.len() as u32;
    device::append_words(words, frames);
    descriptions.clear();
    device::append_words(descriptions, code_words);
    let span = RuntimeSpan {
        first_word,
        n_frames: (frames.len() / 2) as u16,
        end: RuntimeEnd::of_python(header.end),
    };
    (span, header.payload)
}

/// Appends a trace's stack copy and registers to `words`, and stores its file name in `name`.
/// Returns the length of the stack copy in words.
#[inline(never)]
fn copy_payload(ring: &Ring<'_>, number: u64, words: &mut Vec<u64>, name: &mut Vec<u8>) -> u32 {
    let sample = ring.sample(number);
    let payload = ring.payload(sample.payload, sample.payload_bytes());
    let name_words = usize::from(sample.name_bytes).div_ceil(8);
    let (name_part, rest) = payload.split_at_checked(name_words).unwrap_or_default();
    name.clear();
    for word in name_part {
        name.extend(word.load(Relaxed).to_ne_bytes());
    }
    name.truncate(sample.name_bytes.into());
    device::append_words(words, rest);
    (sample.stack_bytes / 8).min(rest.len() as u32)
}
