// SPDX-License-Identifier: GPL-2.0

//! Reads the argument of `IOCTL_CONFIGURE`, trusting none of it.

use kernel::prelude::*;
use kernel::uaccess::{UserSlice, UserSliceReader};

use crate::abi::{self, SysprofConfig, SysprofEvent};
use crate::limits::Share;
use crate::pace::SECOND;
use crate::sampler::{CPU_CLOCK, TASK_CLOCK};
use crate::sys::counter::Attr;
use crate::sys::target::{Cgroup, Namespace, Thread};
use crate::sys::{access, compat, hotplug};

/// `PERF_COUNT_SW_EMULATION_FAULTS`; the software events after it are not samples of anything.
const LAST_SOFTWARE_EVENT: u64 = 8;
/// Far beyond any use, and far from overflowing perf's signed arithmetic.
const MAX_PERIOD: u64 = 1 << 48;
/// About what the kernel allocates for a counter on a thread.
const COUNTER_BYTES: u64 = 2048;

/// One thing to sample.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    /// A timer, with its mean period in `period`.
    Clock(Attr),
    Counter(Attr),
    FileRead,
}

/// What to start counters on.
pub(crate) struct Plan {
    pub(crate) sources: KVec<Source>,
    /// Empty for the whole system.
    pub(crate) threads: KVVec<Thread>,
    pub(crate) inherit: bool,
    pub(crate) on_exec: bool,
    /// Samples a second on each CPU, as far as that is known beforehand.
    pub(crate) rate: u64,
    _memory: Share,
}

/// What a sample holds, and which are kept.
pub(crate) struct Shape {
    pub(crate) kernel_frames: bool,
    pub(crate) stack_bytes: usize,
    pub(crate) file_names: bool,
    pub(crate) cgroup: Option<Cgroup>,
    cpu_mask: KVec<u8>,
}

impl Shape {
    pub(crate) fn has_cpu(&self, cpu: usize) -> bool {
        let in_mask = self
            .cpu_mask
            .get(cpu / 8)
            .is_some_and(|byte| byte & (1 << (cpu % 8)) != 0);
        hotplug::is_possible(cpu) && (in_mask || self.cpu_mask.is_empty())
    }
}

fn reader(address: u64, bytes: usize) -> UserSliceReader {
    UserSlice::new(UserPtr::from_addr(address as usize), bytes).reader()
}

/// Copies the structure in, by the rules that let it grow.
pub(crate) fn fetch(argument: UserPtr) -> Result<SysprofConfig> {
    let mut header = UserSlice::new(argument, 8).reader();
    let (size, version) = (header.read::<u32>()?, header.read::<u32>()?);
    if version != abi::ABI_VERSION {
        UserSlice::new(argument.wrapping_byte_add(4), 4)
            .writer()
            .write(&abi::ABI_VERSION)?;
        return Err(compat::eproto());
    }
    if size > abi::MAX_CONFIG_BYTES {
        return Err(E2BIG);
    }
    if (size as usize) < size_of::<SysprofConfig>() {
        return Err(EINVAL);
    }
    let mut input = UserSlice::new(argument, size as usize).reader();
    let config = input.read::<SysprofConfig>()?;
    while !input.is_empty() {
        if input.read::<u8>()? != 0 {
            return Err(E2BIG);
        }
    }
    Ok(config)
}

/// The event's source, and how many samples a second it is known to give.
fn source(event: &SysprofEvent) -> Result<(Source, u64)> {
    if event.kind == abi::KIND_FILE_READ {
        let is_plain = (event.flags, event.config, event.period) == (0, 0, 1);
        return is_plain.then_some((Source::FileRead, 0)).ok_or(EINVAL);
    }
    let is_frequency = event.flags == abi::EVENT_FREQUENCY;
    let most = if is_frequency {
        abi::MAX_RATE
    } else {
        MAX_PERIOD
    };
    if event.flags & !abi::EVENT_FREQUENCY != 0 || !(1..=most).contains(&event.period) {
        return Err(EINVAL);
    }
    let SysprofEvent {
        kind,
        config,
        period,
        ..
    } = *event;
    let attr = Attr {
        kind,
        config,
        period,
        is_frequency,
        ..Attr::default()
    };
    match (kind, config) {
        (abi::KIND_SOFTWARE, CPU_CLOCK | TASK_CLOCK) => {
            let period = if is_frequency {
                SECOND / period
            } else {
                period
            };
            if period < SECOND / abi::MAX_RATE {
                return Err(EINVAL);
            }
            Ok((
                Source::Clock(Attr {
                    period,
                    is_frequency: false,
                    ..attr
                }),
                SECOND / period,
            ))
        }
        (abi::KIND_SOFTWARE, ..=LAST_SOFTWARE_EVENT)
        | (abi::KIND_HARDWARE | abi::KIND_HW_CACHE | abi::KIND_RAW, _) => {
            Ok((Source::Counter(attr), if is_frequency { period } else { 0 }))
        }
        _ => Err(EINVAL),
    }
}

/// The target threads that still exist.
fn threads(config: &SysprofConfig, namespace: &Namespace) -> Result<KVVec<Thread>> {
    let count = config.n_threads as usize;
    let mut input = reader(config.threads, count * 4);
    let (mut threads, mut previous) = (KVVec::new(), 0);
    for _ in 0..count {
        // Ascending order rules out a thread that would be sampled twice.
        let id = input.read::<i32>()?;
        if id <= previous {
            return Err(EINVAL);
        }
        previous = id;
        if let Some(thread) = namespace.thread(id) {
            threads.push(thread, GFP_KERNEL)?;
        }
    }
    if count != 0 && threads.is_empty() {
        return Err(ESRCH);
    }
    Ok(threads)
}

/// Checks a configuration, and takes from its flags what the caller may not have.
pub(crate) fn check(config: &mut SysprofConfig, namespace: &Namespace) -> Result<(Plan, Shape)> {
    let for_threads = abi::CONFIG_INHERIT | abi::CONFIG_ON_EXEC;
    let known = abi::CONFIG_KERNEL
        | abi::CONFIG_CGROUP
        | if config.n_threads == 0 {
            0
        } else {
            for_threads
        };
    if config.flags & !known != 0
        || config.padding != 0
        || config.n_events == 0
        || config.n_threads > abi::MAX_THREADS
        || config.cpu_mask_bytes > abi::MAX_CPU_MASK_BYTES
        || config.stack_bytes > abi::MAX_STACK_BYTES
        || config.stack_bytes % 8 != 0
    {
        return Err(EINVAL);
    }
    if config.flags & abi::CONFIG_KERNEL != 0 && !access::may_see_kernel() {
        config.flags &= !abi::CONFIG_KERNEL;
    }
    let has = |flag| config.flags & flag != 0;

    let (mut sources, mut rate) = (KVec::new(), 0);
    for event in config
        .events
        .get(..config.n_events as usize)
        .ok_or(EINVAL)?
    {
        let (source, its_rate) = source(event)?;
        sources.push(source, GFP_KERNEL)?;
        rate += its_rate;
    }
    let mut cpu_mask = KVec::new();
    reader(config.cpu_mask, config.cpu_mask_bytes as usize).read_all(&mut cpu_mask, GFP_KERNEL)?;
    let shape = Shape {
        kernel_frames: has(abi::CONFIG_KERNEL),
        stack_bytes: config.stack_bytes as usize,
        file_names: sources
            .iter()
            .any(|source| matches!(source, Source::FileRead)),
        cgroup: has(abi::CONFIG_CGROUP)
            .then(|| Cgroup::from_fd(config.cgroup_fd))
            .transpose()?,
        cpu_mask,
    };
    if !(0..hotplug::cpu_limit()).any(|cpu| shape.has_cpu(cpu)) {
        return Err(EINVAL);
    }
    let n_counters = u64::from(config.n_threads) * u64::from(config.n_events);
    let plan = Plan {
        _memory: Share::memory(n_counters * COUNTER_BYTES)?,
        sources,
        threads: threads(config, namespace)?,
        inherit: has(abi::CONFIG_INHERIT),
        on_exec: has(abi::CONFIG_ON_EXEC),
        rate,
    };
    Ok((plan, shape))
}
