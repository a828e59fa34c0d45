// SPDX-License-Identifier: GPL-2.0

//! Copies in and validates the untrusted argument of `IOCTL_CONFIGURE`, which sets the events,
//! targets and options of a session (one open of the device).

use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::transmute::AsBytes;
use kernel::uaccess::{UserSlice, UserSliceReader};

use crate::abi::{self, SysprofConfig, SysprofEvent, SysprofExtendedConfig};
use crate::limits::Charge;
use crate::sys::counter::{Attr, CPU_CLOCK, TASK_CLOCK};
use crate::sys::target::{Cgroup, Namespace, Thread};
use crate::sys::{access, compat, hotplug};
use crate::timer::NSEC_PER_SEC;

/// `PERF_COUNT_SW_EMULATION_FAULTS`. Later software events count nothing that can be sampled.
const LAST_SOFTWARE_EVENT: u64 = 8;
/// Larger than any useful period, but too small to overflow perf's signed arithmetic.
const MAX_PERIOD: u64 = 1 << 48;
/// Approximate kernel memory used by one per-thread perf counter.
const COUNTER_BYTES: u64 = 2048;
pub(crate) const MAX_PATH_BYTES: usize = 4096;
/// Default capacity of a payload ring, in maximum-size payloads. A payload is a sample's
/// variable-length data (file path, stack copy, registers), and most are far below the maximum.
const PAYLOADS_PER_RING: usize = 64;

const COMMON_FLAGS: u32 = abi::CONFIG_KERNEL
    | abi::CONFIG_CGROUP
    | abi::CONFIG_SWITCH_STACKS
    | abi::CONFIG_REGISTERS
    | abi::CONFIG_LATE_RINGS
    | abi::CONFIG_PYTHON
    | UNWIND_FLAGS;
const UNWIND_FLAGS: u32 = abi::CONFIG_UNWIND | abi::CONFIG_COMPARE;
const THREAD_FLAGS: u32 = abi::CONFIG_INHERIT | abi::CONFIG_ON_EXEC | abi::CONFIG_CPU_CLOCKS;
const SYSTEM_FLAGS: u32 = abi::CONFIG_INTERRUPTS;

/// The mechanism that produces an event's samples.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    /// An hrtimer; `period` is its mean sampling period.
    Clock(Attr),
    Counter(Attr),
    FileRead,
}

/// The counters to create when the session starts.
pub(crate) struct Plan {
    pub(crate) sources: KVec<Source>,
    /// Empty for a system-wide session.
    pub(crate) threads: KVVec<Thread>,
    pub(crate) inherit: bool,
    pub(crate) enable_on_exec: bool,
    /// Use per-CPU `cpu-clock` events even if there are target threads.
    pub(crate) cpu_clocks: bool,
    /// Samples per second per CPU, summed over the events whose rate is known in advance.
    pub(crate) rate: u64,
    _memory: Charge,
}

/// Settings for the contents and filtering of samples.
pub(crate) struct SampleOptions {
    pub(crate) kernel_frames: bool,
    pub(crate) stack_bytes: usize,
    pub(crate) payload_bytes: usize,
    pub(crate) registers: bool,
    pub(crate) may_switch_stacks: bool,
    /// Record the IRQ work of idle CPUs.
    pub(crate) idle_irqs: bool,
    /// Allocate an offline CPU's ring only when the CPU comes online.
    pub(crate) late_rings: bool,
    pub(crate) has_unwinder: bool,
    /// Copy the entire stack even after unwinding it, so that user space can check the result.
    pub(crate) compares_unwinders: bool,
    pub(crate) python: bool,
    pub(crate) table_bytes: u64,
    pub(crate) cgroup: Option<Cgroup>,
    cpu_mask: KVec<u8>,
}

impl SampleOptions {
    pub(crate) fn has_cpu(&self, cpu: usize) -> bool {
        let in_mask = self
            .cpu_mask
            .get(cpu / 8)
            .is_some_and(|byte| byte & (1 << (cpu % 8)) != 0);
        hotplug::is_possible(cpu) && (in_mask || self.cpu_mask.is_empty())
    }
}

fn user_reader(address: u64, bytes: usize) -> UserSliceReader {
    UserSlice::new(UserPtr::from_addr(address as usize), bytes).reader()
}

/// Copies in the extensible struct like `copy_struct_from_user()`: fields that the caller omits are
/// zero, and trailing bytes unknown to the module must be zero.
pub(crate) fn copy_in(argument: UserPtr) -> Result<SysprofExtendedConfig> {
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
    let mut config = SysprofExtendedConfig::default();
    let shared_bytes = size_of_val(&config).min(size as usize);
    input.read_slice(&mut config.as_bytes_mut()[..shared_bytes])?;
    while !input.is_empty() {
        if input.read::<u8>()? != 0 {
            return Err(E2BIG);
        }
    }
    Ok(config)
}

/// Validates an event. Returns its source and its rate in Hz, or 0 if the rate is unknown.
fn source(event: &SysprofEvent) -> Result<(Source, u64)> {
    if event.kind == abi::KIND_FILE_READ {
        let is_valid = (event.flags, event.config, event.period) == (0, 0, 1);
        return is_valid.then_some((Source::FileRead, 0)).ok_or(EINVAL);
    }
    let is_frequency = event.flags == abi::EVENT_FREQUENCY;
    let max_period = if is_frequency {
        abi::MAX_RATE
    } else {
        MAX_PERIOD
    };
    if event.flags & !abi::EVENT_FREQUENCY != 0 || !(1..=max_period).contains(&event.period) {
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
                NSEC_PER_SEC / period
            } else {
                period
            };
            if period < NSEC_PER_SEC / abi::MAX_RATE {
                return Err(EINVAL);
            }
            Ok((
                Source::Clock(Attr {
                    period,
                    is_frequency: false,
                    ..attr
                }),
                NSEC_PER_SEC / period,
            ))
        }
        (abi::KIND_SOFTWARE, ..=LAST_SOFTWARE_EVENT)
        | (abi::KIND_HARDWARE | abi::KIND_HW_CACHE | abi::KIND_RAW, _) => {
            Ok((Source::Counter(attr), if is_frequency { period } else { 0 }))
        }
        _ => Err(EINVAL),
    }
}

/// Looks up the target threads, skipping any that have exited.
fn threads(config: &SysprofConfig, namespace: &Namespace) -> Result<KVVec<Thread>> {
    let count = config.n_threads as usize;
    let mut input = user_reader(config.threads, count * 4);
    let (mut threads, mut previous) = (KVVec::new(), 0);
    for _ in 0..count {
        // Requiring ascending order rules out duplicates, which would be sampled twice.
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

/// Returns the size of each CPU's payload ring.
fn payload_bytes(config: &SysprofExtendedConfig, sources: &[Source]) -> Result<usize> {
    let has_paths = sources.iter().any(|it| matches!(it, Source::FileRead));
    let path_bytes = if has_paths { MAX_PATH_BYTES } else { 0 };
    let max_payload = config.base.stack_bytes as usize + path_bytes;
    let requested = config.payload_bytes;
    let min_bytes = if config.base.flags & abi::CONFIG_PYTHON != 0 {
        // A sample's stack copy must not wrap around the payload ring and overwrite the same
        // sample's Python frames. The extra 4 kB is for the registers.
        let per_trace = abi::python::MAX_PYTHON_BYTES + 2 * max_payload + 4096;
        per_trace.max(abi::python::MIN_PYTHON_PAYLOAD_BYTES as usize)
    } else {
        0
    };
    if requested == 0 {
        return Ok(match (max_payload * PAYLOADS_PER_RING).max(min_bytes) {
            0 => 0,
            bytes => bytes.next_power_of_two().max(PAGE_SIZE),
        });
    }
    // Requiring twice the largest payload also leaves space for the registers.
    let is_enough = requested as usize >= (2 * max_payload).max(min_bytes).max(PAGE_SIZE);
    if !requested.is_power_of_two() || !is_enough || requested > abi::MAX_PAYLOAD_BYTES {
        return Err(EINVAL);
    }
    Ok(requested as usize)
}

/// Returns the flags that the caller is not permitted to use, or that this build does not support.
fn denied_flags(flags: u32, namespace: &Namespace) -> u32 {
    let mut denied = 0;
    if flags & abi::CONFIG_KERNEL != 0 && !access::may_see_kernel() {
        denied |= abi::CONFIG_KERNEL;
    }
    // The idle task is visible only in the initial PID namespace.
    if !namespace.is_initial() {
        denied |= abi::CONFIG_INTERRUPTS;
    }
    if !cfg!(sysprof_unwind) {
        denied |= UNWIND_FLAGS;
    }
    denied
}

/// Validates a configuration, and clears the flags that are denied.
pub(crate) fn check(
    extended: &mut SysprofExtendedConfig,
    namespace: &Namespace,
) -> Result<(Plan, SampleOptions)> {
    let config = &mut extended.base;
    let target_flags = if config.n_threads == 0 {
        SYSTEM_FLAGS
    } else {
        THREAD_FLAGS
    };
    if config.flags & !(COMMON_FLAGS | target_flags) != 0
        || config.flags & UNWIND_FLAGS == abi::CONFIG_COMPARE
        || config.padding != 0
        || config.n_events == 0
        || config.n_threads > abi::MAX_THREADS
        || config.cpu_mask_bytes > abi::MAX_CPU_MASK_BYTES
        || config.stack_bytes > abi::MAX_STACK_BYTES
        || config.stack_bytes % 8 != 0
    {
        return Err(EINVAL);
    }
    config.flags &= !denied_flags(config.flags, namespace);
    let config = &extended.base;
    let has = |flag| config.flags & flag != 0;

    let (mut sources, mut rate) = (KVec::new(), 0);
    for event in config
        .events
        .get(..config.n_events as usize)
        .ok_or(EINVAL)?
    {
        let (source, event_rate) = source(event)?;
        sources.push(source, GFP_KERNEL)?;
        rate += event_rate;
    }
    let mut cpu_mask = KVec::new();
    user_reader(config.cpu_mask, config.cpu_mask_bytes as usize)
        .read_all(&mut cpu_mask, GFP_KERNEL)?;
    let options = SampleOptions {
        kernel_frames: has(abi::CONFIG_KERNEL),
        stack_bytes: config.stack_bytes as usize,
        payload_bytes: payload_bytes(extended, &sources)?,
        registers: has(abi::CONFIG_REGISTERS),
        may_switch_stacks: has(abi::CONFIG_SWITCH_STACKS),
        idle_irqs: has(abi::CONFIG_INTERRUPTS),
        late_rings: has(abi::CONFIG_LATE_RINGS),
        has_unwinder: has(abi::CONFIG_UNWIND),
        compares_unwinders: has(abi::CONFIG_COMPARE),
        python: has(abi::CONFIG_PYTHON),
        table_bytes: match extended.table_bytes {
            0 => abi::DEFAULT_TABLE_BYTES.into(),
            bytes => bytes.into(),
        },
        cgroup: has(abi::CONFIG_CGROUP)
            .then(|| Cgroup::from_fd(config.cgroup_fd))
            .transpose()?,
        cpu_mask,
    };
    if !(0..hotplug::nr_cpu_ids()).any(|cpu| options.has_cpu(cpu)) {
        return Err(EINVAL);
    }
    let n_counters = u64::from(config.n_threads) * u64::from(config.n_events);
    let plan = Plan {
        _memory: Charge::memory(n_counters * COUNTER_BYTES)?,
        sources,
        threads: threads(config, namespace)?,
        inherit: has(abi::CONFIG_INHERIT),
        enable_on_exec: has(abi::CONFIG_ON_EXEC),
        cpu_clocks: has(abi::CONFIG_CPU_CLOCKS),
        rate,
    };
    Ok((plan, options))
}
