//! Configures a sampling session of the kernel module: one open of `/dev/sysprof-trace`.

use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Result, anyhow, bail};
use sysprof_abi::python::MIN_PYTHON_PAYLOAD_BYTES;
use sysprof_abi::runtimes::python::WORKSPACE_WORDS;
use sysprof_abi::{self as abi, SysprofConfig, SysprofEvent, SysprofExtendedConfig};

use crate::record::host::clock::SECOND;
use crate::record::host::{fd_limit, kernel, procfs};
use crate::record::settings::{CounterSpec, Runtimes, Settings, Unwind};
use crate::record::source::target_scope::TargetScope;
use crate::record::source::{SourceInfo, memory_budget};
use crate::sys::device::{self, Device};

/// Only the used part of the stack is copied, so a large limit costs little.
const DEFAULT_STACK_BYTES: u32 = 128 << 10;
/// Capacity of a payload ring in maximum-size stack copies, when every sample has one.
const STACK_COPIES_PER_RING: u32 = 64;
/// Capacity in stack copies with in-kernel unwinding, where only failed unwinds are copied.
const FALLBACK_COPIES_PER_RING: u32 = 16;
const FILE_NAME_BYTES: u32 = 4096;
/// The module's per-CPU memory in addition to the ring.
const SCRATCH_BYTES: usize = 100 << 10;

const TOO_OLD: &str = "the module's ABI is too old, so it should be reloaded: \
    run `make insert-module`, or `rmmod sysprof_module` if a newer one is installed";

/// Whether the module unwinds user stacks in the kernel, using uploaded tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelUnwinding {
    /// Every stack is copied to user space.
    Off,
    On,
    /// Every stack is both unwound and copied, to compare the two unwinders.
    Compare,
}

impl KernelUnwinding {
    fn flags(self, scope: &TargetScope, walks_python: bool) -> u32 {
        let has_cgroup = scope.cgroup.is_some();
        // Use per-CPU clocks if new threads are sampled, as one may exit before its own clock first
        // fires. Also use them if only some CPUs are sampled, as a per-thread clock would follow
        // its thread to the others and interrupt them.
        let cpu_clocks = scope.inherits || !scope.is_per_cpu() && scope.cpus != scope.all_cpus;
        let flags = [
            (abi::CONFIG_KERNEL, true),
            (abi::CONFIG_INHERIT, scope.inherits),
            (abi::CONFIG_ON_EXEC, scope.awaits_exec),
            (abi::CONFIG_CGROUP, has_cgroup),
            (abi::CONFIG_CPU_CLOCKS, cpu_clocks),
            // IRQ work on idle CPUs.
            (abi::CONFIG_INTERRUPTS, scope.is_per_cpu() && !has_cgroup),
            // Follow frame pointers onto another stack.
            (abi::CONFIG_SWITCH_STACKS, true),
            (abi::CONFIG_REGISTERS, true),
            // Allocate an offline CPU's ring only when it comes online.
            (abi::CONFIG_LATE_RINGS, true),
            (abi::CONFIG_UNWIND, self != Self::Off),
            (abi::CONFIG_COMPARE, self == Self::Compare),
            (abi::CONFIG_PYTHON, walks_python),
        ];
        let wanted = flags.into_iter().filter(|&(_, is_wanted)| is_wanted);
        wanted.fold(0, |all, (flag, _)| all | flag)
    }

    fn payload_bytes(self, stack_bytes: u32, name_bytes: u32) -> u32 {
        let bytes = match self {
            // Few samples have a file name, so names share the space of the stack copies.
            Self::On => (stack_bytes * FALLBACK_COPIES_PER_RING)
                .max((4 * name_bytes).max(FILE_NAME_BYTES) * FALLBACK_COPIES_PER_RING),
            _ => (stack_bytes + name_bytes) * STACK_COPIES_PER_RING,
        };
        if bytes == 0 {
            0
        } else {
            bytes.next_power_of_two()
        }
    }

    fn config(
        self,
        settings: &Settings,
        scope: &TargetScope,
        events: &[SysprofEvent],
        info: &mut SourceInfo,
    ) -> Result<SysprofExtendedConfig> {
        let has_file_names = events.iter().any(|event| event.kind == abi::KIND_FILE_READ);
        let name_bytes = if has_file_names { FILE_NAME_BYTES } else { 0 };
        let walks_python = settings.runtimes == Runtimes::Auto;
        let (min_payload, workspace_bytes) = if walks_python {
            (MIN_PYTHON_PAYLOAD_BYTES, WORKSPACE_WORDS * 8)
        } else {
            (0, 0)
        };
        let payload_bytes =
            |stack_bytes| self.payload_bytes(stack_bytes, name_bytes).max(min_payload);
        let fixed_bytes = abi::PAYLOAD_OFFSET + SCRATCH_BYTES + workspace_bytes;
        let ring_bytes = |stack_bytes| fixed_bytes + payload_bytes(stack_bytes) as usize;
        let wanted = settings.stack_copy_bytes(DEFAULT_STACK_BYTES);
        let online = procfs::online_cpus();
        let n_rings = scope.cpus.iter().filter(|cpu| online.contains(cpu)).count();
        let stack_bytes = memory_budget::fit_stack_copy(wanted, n_rings, ring_bytes, info)?;
        let mut config = SysprofExtendedConfig::default();
        config.base = SysprofConfig {
            stack_bytes,
            flags: self.flags(scope, walks_python),
            cgroup_fd: scope.cgroup.as_ref().map_or(0, AsRawFd::as_raw_fd),
            n_events: events.len() as u32,
            ..SysprofConfig::default()
        };
        config.base.events[..events.len()].copy_from_slice(events);
        // Without in-kernel unwinding, or with `Compare`, the module's default size is the same.
        if self == Self::On {
            config.payload_bytes = payload_bytes(stack_bytes);
        }
        Ok(config)
    }
}

/// Configures a session without starting it. Also returns the configuration that was granted.
pub fn configure(
    mut device: Device,
    settings: &Settings,
    scope: &TargetScope,
    events: &[SysprofEvent],
    info: &mut SourceInfo,
) -> Result<(Device, SysprofConfig)> {
    let mut mask = vec![0; scope.cpus.last().map_or(0, |&cpu| usize::from(cpu) / 8 + 1)];
    for &cpu in &scope.cpus {
        mask[usize::from(cpu) / 8] |= 1 << (cpu % 8);
    }
    let mut unwinding = match settings.unwind {
        Unwind::Auto => KernelUnwinding::On,
        Unwind::Copy | Unwind::Fp => KernelUnwinding::Off,
        Unwind::Both => KernelUnwinding::Compare,
    };
    loop {
        // Keep an attempt's notes only if it succeeds.
        let mut attempt_info = info.clone();
        let mut config = unwinding.config(settings, scope, events, &mut attempt_info)?;
        let requested = config.base.flags;
        let outcome = device.configure_extended(&mut config, &scope.threads, &mask);
        let denied = requested & !config.base.flags;
        // An older module rejects the flags with EINVAL, but an unsupported event gives EINVAL too.
        // To tell them apart, retry with the CPU clock as the only event.
        let is_too_old = |mut probe: SysprofExtendedConfig| {
            probe.base.n_events = 1;
            probe.base.events[0] = SysprofEvent {
                kind: abi::KIND_SOFTWARE,
                period: SECOND,
                ..SysprofEvent::default()
            };
            let outcome = device.configure_extended(&mut probe, &scope.threads, &mask);
            outcome.as_ref().is_err_and(is_einval)
        };
        match outcome {
            Err(error) if is_einval(&error) && is_too_old(config) => bail!(TOO_OLD),
            Err(error) => return Err(explain(error, Some(&config.base))),
            // The module denied in-kernel unwinding. Reopen, with rings sized for stack copies.
            Ok(()) if denied & abi::CONFIG_UNWIND != 0 => {
                drop(device);
                device = open_device()?;
                unwinding = KernelUnwinding::Off;
            }
            Ok(()) => {
                *info = attempt_info;
                if denied & abi::CONFIG_KERNEL != 0 {
                    info.note(
                            "No kernel stacks (lockdown or no permission): kernel time is shown as [kernel].",
                        );
                }
                return Ok((device, config.base));
            }
        }
    }
}

fn is_einval(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EINVAL)
}

pub fn open_device() -> Result<Device> {
    Device::with_module_loaded(|| Device::open_stopped(device::PATH)).map_err(|error| {
        match kernel::explain_open_error(device::PATH.as_ref(), &error) {
            Some(reason) => anyhow!("{reason}; `-b perf` records without it"),
            None => explain(error, None),
        }
    })
}

pub fn explain(error: io::Error, config: Option<&SysprofConfig>) -> anyhow::Error {
    let version = config.map_or(0, |config| config.version);
    let our_version = abi::ABI_VERSION;
    match error.raw_os_error().unwrap_or(0) {
        libc::EPROTO if version > our_version => anyhow!(
            "the module's ABI is too new: it has version {version}, and sysprof-rs has {our_version}. Update sysprof-rs"
        ),
        libc::EPROTO | libc::ENOTTY | libc::E2BIG => anyhow!(TOO_OLD),
        libc::EBUSY => anyhow!(
            "the module is at its limit of {} sessions: end another recording",
            abi::MAX_SESSIONS
        ),
        libc::EDQUOT => anyhow!(
            "the module is at its limit of {} samples per second for all sessions: lower -F, or end another recording",
            abi::MAX_TOTAL_RATE
        ),
        libc::ENOMEM => anyhow!(
            "the module has no memory for the rings: lower --stack-size, or pick CPUs with -C"
        ),
        libc::EMFILE | libc::ENFILE => fd_limit::error(),
        libc::ESRCH => anyhow!("the target has ended"),
        libc::ENOENT | libc::EOPNOTSUPP => anyhow!(
            "this machine cannot sample one of the events; a VM often has no hardware counters: try -e cpu"
        ),
        _ => anyhow!("the module rejected the session: {error}"),
    }
}

/// Converts a counter to the ABI's event. `None` selects file reads.
pub fn session_event(counter: Option<&CounterSpec>) -> SysprofEvent {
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
