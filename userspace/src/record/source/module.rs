//! The module backend: a configured session of `/dev/sysprof-trace`.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow, ensure};
use sysprof_abi::protocol::Cursor;
use sysprof_abi::{self as abi, Ring, SysprofConfig, SysprofEvent};

use super::event_spec::{CounterSpec, EventSpec, EventType};
use super::mounts::Mounts;
use super::scope::Scope;
use super::{Settings, SourceInfo};
use crate::arch::{RegisterSet, Registers};
use crate::pipeline::event::{Batch, Cause, EventData, FileRead, RawSample};
use crate::profile::Name;
use crate::sys::device::{self, Device, Mapping};

/// Only the used part is copied, so a large window costs little.
const DEFAULT_STACK_BYTES: u32 = 128 << 10;

struct CpuRing {
    cpu: u16,
    mapping: Mapping,
    cursor: Cursor,
    /// The counts of lost, nested and throttled that have been passed on.
    told: [u64; 3],
}

pub struct ModuleSampler {
    pub device: Device,
    rings: Vec<CpuRing>,
    /// By the session's events: the profile's event, and its counter unless it is of file reads.
    sources: Vec<(u8, EventSpec, Option<CounterSpec>)>,
    unwinds: bool,
    mounts: Mounts,
    /// The file name in the last payload.
    name: Vec<u8>,
}

/// Opens the device, loading the module first if it is installed.
fn open_device() -> Result<Device> {
    Device::load_and_open().map_err(
        |error| match device::refusal(device::PATH.as_ref(), &error) {
            Some(refusal) => anyhow!("{refusal}, or use `-b perf`"),
            None => explain(error, None),
        },
    )
}

fn explain(error: io::Error, config: Option<&SysprofConfig>) -> anyhow::Error {
    let version = config.map_or(0, |config| config.version);
    let ours = abi::ABI_VERSION;
    match error.raw_os_error().unwrap_or(0) {
        libc::EPROTO if version > ours => anyhow!(
            "the module's ABI is too new: it has version {version}, and this reader {ours}. Update sysprof-rs"
        ),
        libc::EPROTO | libc::ENOTTY | libc::E2BIG => anyhow!(
            "the module's ABI is too old: this reader needs version {ours}. Load this release's \
             module with `make insert-module`"
        ),
        libc::EBUSY => anyhow!(
            "the module is at its limit of {} sessions: end another reader",
            abi::MAX_SESSIONS
        ),
        libc::EDQUOT => anyhow!(
            "the module is at its limit of {} samples a second for all readers: lower -F, or end another reader",
            abi::MAX_TOTAL_RATE
        ),
        libc::ENOMEM => anyhow!(
            "the module has no memory for the rings: lower --stack-size, or pick CPUs with -C"
        ),
        libc::ESRCH => anyhow!("the target has ended"),
        libc::ENOENT | libc::EOPNOTSUPP => anyhow!(
            "this machine cannot sample one of the events; a virtual one often has no hardware counters: try -e cpu"
        ),
        _ => anyhow!("the module refused the session: {error}"),
    }
}

impl ModuleSampler {
    pub fn open(settings: &Settings, scope: &Scope, facts: &mut SourceInfo) -> Result<Self> {
        let device = open_device()?;
        ensure!(
            !settings.grouped,
            "the module has no groups of events: use `-b perf`"
        );
        let mut config = SysprofConfig {
            stack_bytes: settings.window_bytes(DEFAULT_STACK_BYTES),
            flags: abi::CONFIG_KERNEL
                | if scope.inherits {
                    abi::CONFIG_INHERIT
                } else {
                    0
                }
                | if scope.awaits_exec {
                    abi::CONFIG_ON_EXEC
                } else {
                    0
                }
                | if scope.cgroup.is_some() {
                    abi::CONFIG_CGROUP
                } else {
                    0
                },
            cgroup_fd: scope.cgroup.as_ref().map_or(0, AsRawFd::as_raw_fd),
            ..SysprofConfig::default()
        };
        let mut sources = Vec::new();
        for (index, event) in (0..).zip(&settings.events) {
            let counter = event.counter(settings, false, 1.0);
            ensure!(
                counter.kind != crate::sys::perf::abi::PERF_TYPE_TRACEPOINT,
                "the module does not sample tracepoints: use `-b perf`"
            );
            ensure!(
                counter.rate() <= abi::MAX_RATE,
                "the module takes at most {} samples a second: lower -F, or use `-b perf`",
                abi::MAX_RATE
            );
            facts.events.push(event.describe(&counter));
            sources.push((index, event.clone(), Some(counter)));
            if event.event_type == EventType::Disk {
                sources.push((index, event.clone(), None));
            }
        }
        ensure!(
            sources.len() <= abi::MAX_EVENTS,
            "the module takes at most {} events, and disk counts as two",
            abi::MAX_EVENTS
        );
        config.n_events = sources.len() as u32;
        for (slot, (_, _, counter)) in config.events.iter_mut().zip(&sources) {
            *slot = session_event(counter.as_ref());
        }
        let mut mask = vec![0; scope.cpus.last().map_or(0, |&cpu| usize::from(cpu) / 8 + 1)];
        scope
            .cpus
            .iter()
            .for_each(|&cpu| mask[usize::from(cpu) / 8] |= 1 << (cpu % 8));
        let outcome = device.configure(&mut config, &scope.threads, &mask);
        outcome.map_err(|error| explain(error, Some(&config)))?;
        let map = |&cpu: &u16| {
            let mapping = device.map(
                u64::from(cpu) * config.ring_bytes,
                config.ring_bytes as usize,
            )?;
            Ring::new(mapping.words()).context("a ring is too small")?;
            if scope.is_wide() {
                mapping.populate();
            }
            anyhow::Ok(CpuRing {
                cpu,
                mapping,
                cursor: Cursor::default(),
                told: [0; 3],
            })
        };
        let rings = scope.cpus.iter().map(map).collect::<Result<_>>();
        if config.flags & abi::CONFIG_KERNEL == 0 {
            facts.notes.push(Name::new(
                "The kernel is locked down, or closed to this user: its time is shown as [kernel].",
            ));
        }
        Ok(Self {
            rings: rings.context("cannot map the module's rings")?,
            device,
            sources,
            unwinds: settings.unwinds,
            mounts: Mounts::default(),
            name: Vec::new(),
        })
    }

    pub fn start(&self) -> Result<()> {
        self.device.start().map_err(|error| explain(error, None))
    }

    /// Takes the traces up to the time `until`, following each ring's head with its own cursor.
    pub fn drain(&mut self, until: u64, batch: &mut Batch) {
        for CpuRing {
            cpu,
            mapping,
            cursor,
            told,
        } in &mut self.rings
        {
            let Some(ring) = Ring::new(mapping.words()) else {
                continue;
            };
            while let Some(number) = cursor.peek(&ring) {
                let sample = ring.sample(number);
                if super::is_later(sample.time, until) && sample.sequence == number + 1 {
                    break;
                }
                let trace = ring.area.trace(number);
                let (pid, addresses) = (trace.pid() as u32, trace.addresses());
                let first_word = batch.words.len();
                device::append_words(&mut batch.words, addresses);
                let has_payload = sample.stack_bytes != 0 || sample.name_bytes != 0;
                let n_stack = match has_payload {
                    true => copy_payload(&ring, number, &mut batch.words, &mut self.name),
                    false => 0,
                };
                let in_kernel = sample.flags & abi::SAMPLE_IN_KERNEL != 0;
                let is_whole = cursor.confirm(&ring, has_payload.then_some(sample.payload));
                let source = self.sources.get(usize::from(sample.event));
                let Some((event, spec, counter)) =
                    source.filter(|(_, spec, _)| is_whole && spec.wants(in_kernel))
                else {
                    batch.words.truncate(first_word);
                    continue;
                };
                let cause = match counter {
                    Some(counter) => spec.cause(counter, sample.weight, sample.data_address),
                    None => {
                        let name = &self.name[..if has_payload { self.name.len() } else { 0 }];
                        let path = self.mounts.path(sample.device, sample.inode, name.into());
                        Cause::Read(Box::new(FileRead {
                            path,
                            offset: sample.data_address,
                            bytes: sample.weight,
                            in_fault: sample.flags & abi::SAMPLE_IN_FAULT != 0,
                        }))
                    }
                };
                let n_kernel = sample.n_kernel.min(addresses.len() as u16);
                let n_user = addresses.len() as u16 - n_kernel;
                let registers = (self.unwinds && n_user != 0).then(|| Registers {
                    ip: batch.words[first_word + usize::from(n_kernel)],
                    sp: sample.sp,
                    bp: sample.bp,
                    bx: sample.bx,
                    is_32_bit: sample.flags & abi::SAMPLE_32_BIT != 0,
                    others: RegisterSet::NONE,
                });
                // With room made first, the event is built in its place.
                batch.events.reserve(1);
                let raw = RawSample {
                    event: *event,
                    cpu: *cpu,
                    cause,
                    in_kernel,
                    first_word,
                    n_kernel,
                    n_user,
                    n_stack,
                    chain_is_cut: sample.end == abi::END_FULL,
                    registers,
                    stack_base: sample.sp & !7,
                };
                batch.push(sample.time, pid, sample.tid, EventData::Sample(raw));
            }
            let counts = [
                cursor.lost,
                ring.nested().load(Relaxed),
                ring.throttled().load(Relaxed),
            ];
            batch.losses.overrun += counts[0] - told[0];
            batch.losses.nested += counts[1] - told[1];
            batch.losses.throttles += counts[2] - told[2];
            *told = counts;
        }
    }
}

fn session_event(counter: Option<&CounterSpec>) -> SysprofEvent {
    match counter {
        Some(counter) => SysprofEvent {
            kind: counter.kind,
            flags: if counter.is_frequency {
                abi::EVENT_FREQUENCY
            } else {
                0
            },
            config: counter.config,
            period: counter.period,
        },
        None => SysprofEvent {
            kind: abi::KIND_FILE_READ,
            period: 1,
            ..SysprofEvent::default()
        },
    }
}

/// Appends a trace's copy of the stack to `words`, and returns its length. `name` gets its file name.
#[inline(never)]
fn copy_payload(ring: &Ring<'_>, number: u64, words: &mut Vec<u64>, name: &mut Vec<u8>) -> u32 {
    let sample = ring.sample(number);
    let name_words = usize::from(sample.name_bytes).div_ceil(8);
    let payload = ring.payload(sample.payload, 8 * name_words + sample.stack_bytes as usize);
    let (named, stack) = payload.split_at_checked(name_words).unwrap_or_default();
    name.clear();
    for word in named {
        name.extend(word.load(Relaxed).to_ne_bytes());
    }
    name.truncate(sample.name_bytes.into());
    device::append_words(words, stack);
    stack.len() as u32
}
