// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The ioctls that configure and control a session (one open of the device), and their limits.
//!
//! A trace is one sample in a ring, and its payload is its variable-length data, such as the stack
//! copy (the bytes of the sampled user stack).

use core::mem::{offset_of, size_of};

/// The current value of [`SysprofConfig::version`].
pub const ABI_VERSION: u32 = 1;

/// Turns a classic (sysprof 1.x) session into a configured one. Takes a [`SysprofConfig`], alone or
/// at the start of a [`SysprofExtendedConfig`].
///
/// The ioctl number encodes no size, so that the struct can grow.
pub const IOCTL_CONFIGURE: u32 = 0xd501;
/// Starts sampling.
pub const IOCTL_START: u32 = 0xd502;
/// Stops sampling. The ring's counters are final once it returns.
pub const IOCTL_STOP: u32 = 0xd503;
/// Adds a table page (the unwind rules for 64 kB of a file) to that file's unwind table. Takes a
/// [`SysprofTablePage`](super::table::SysprofTablePage).
pub const IOCTL_ADD_TABLE: u32 = 0xd504;
/// Drops tables and unpins their files. Takes a
/// [`SysprofTableList`](super::table::SysprofTableList).
pub const IOCTL_DROP_TABLES: u32 = 0xd505;
/// Registers or removes a process's CPython interpreter. Takes a
/// [`SysprofPython`](super::python::SysprofPython).
pub const IOCTL_SET_PYTHON: u32 = 0xd506;

/// Also sample the threads and processes that the target threads create.
pub const CONFIG_INHERIT: u32 = 1 << 0;
/// After [`IOCTL_START`], enable sampling at each target thread's next `exec`.
pub const CONFIG_ON_EXEC: u32 = 1 << 1;
/// Record kernel frames. The kernel module clears this if the caller may not see kernel addresses.
pub const CONFIG_KERNEL: u32 = 1 << 2;
/// Sample only tasks in or below the cgroup `cgroup_fd`.
pub const CONFIG_CGROUP: u32 = 1 << 3;
/// Use per-CPU `cpu-clock` events filtered to the targets, to sample short threads fairly.
pub const CONFIG_CPU_CLOCKS: u32 = 1 << 4;
/// Record IRQ work on idle CPUs, as PID 0. The module clears this outside the initial PID
/// namespace.
pub const CONFIG_INTERRUPTS: u32 = 1 << 5;
/// Let the frame-pointer walk continue on a stack at a lower address.
pub const CONFIG_SWITCH_STACKS: u32 = 1 << 6;
/// Append all general-purpose registers to a stack copy.
pub const CONFIG_REGISTERS: u32 = 1 << 7;
/// Allocate an offline CPU's ring only when the CPU comes online.
pub const CONFIG_LATE_RINGS: u32 = 1 << 8;
/// Unwind in the kernel with the session's tables, and copy the stack only if that fails. The
/// module clears this if it was built without the unwinder.
pub const CONFIG_UNWIND: u32 = 1 << 9;
/// With [`CONFIG_UNWIND`], also walk and copy each stack from the sampled frame, so that user space
/// can compare its own unwinding with the kernel module's.
pub const CONFIG_COMPARE: u32 = 1 << 10;
/// Add Python frames to the traces of processes registered with [`IOCTL_SET_PYTHON`].
pub const CONFIG_PYTHON: u32 = 1 << 11;

/// Event kind whose `config` is a `PERF_COUNT_HW_*` value.
pub const KIND_HARDWARE: u32 = 0;
/// Event kind whose `config` is a `PERF_COUNT_SW_*` value.
pub const KIND_SOFTWARE: u32 = 1;
/// Event kind whose `config` is encoded as for `PERF_TYPE_HW_CACHE`.
pub const KIND_HW_CACHE: u32 = 3;
/// Event kind whose `config` is encoded as for `PERF_TYPE_RAW`.
pub const KIND_RAW: u32 = 4;
/// Event kind that fires when the kernel reads part of a file into the page cache.
pub const KIND_FILE_READ: u32 = 0x100;

/// Event flag: `period` is a frequency in Hz.
pub const EVENT_FREQUENCY: u32 = 1 << 0;

/// Maximum number of events in a session.
pub const MAX_EVENTS: usize = 8;
/// Maximum number of target threads in a session.
pub const MAX_THREADS: u32 = 32_768;
/// Maximum size of a CPU mask.
pub const MAX_CPU_MASK_BYTES: u32 = 1024;
/// Maximum size of a stack copy.
pub const MAX_STACK_BYTES: u32 = 256 << 10;
/// Maximum sampling rate of one event, in Hz per CPU.
pub const MAX_RATE: u64 = 25_000;
/// Maximum combined sampling rate of all sessions, in Hz per CPU.
pub const MAX_TOTAL_RATE: u64 = 50_000;
/// Maximum number of open sessions.
pub const MAX_SESSIONS: u64 = 32;
/// Maximum `size` that [`IOCTL_CONFIGURE`] accepts.
pub const MAX_CONFIG_BYTES: u32 = 4096;

/// Maximum size of a payload ring.
pub const MAX_PAYLOAD_BYTES: u32 = 64 << 20;
/// Default memory limit for a session's unwind tables.
pub const DEFAULT_TABLE_BYTES: u32 = 64 << 20;

/// An event to sample on.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SysprofEvent {
    /// One of `KIND_*`.
    pub kind: u32,
    /// Any of `EVENT_*`.
    pub flags: u32,
    /// Selects the event within its kind.
    pub config: u64,
    /// Events per sample (nanoseconds for a clock), or Hz with [`EVENT_FREQUENCY`].
    pub period: u64,
}

/// The argument of [`IOCTL_CONFIGURE`]: sampling settings in, ring layout out.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SysprofConfig {
    /// Size of the caller's struct. Bytes unknown to the module must be zero.
    pub size: u32,
    /// [`ABI_VERSION`]. On `EPROTO` the module writes its own version here.
    pub version: u32,
    /// Any of `CONFIG_*`. On return, the flags that were granted.
    pub flags: u32,
    /// Maximum size of a trace's stack copy: a multiple of 8, or 0 for none.
    pub stack_bytes: u32,
    /// Number of valid entries in `events`.
    pub n_events: u32,
    /// Number of thread IDs at `threads`, or 0 for a system-wide session.
    pub n_threads: u32,
    /// Size of `cpu_mask`, or 0 for all CPUs.
    pub cpu_mask_bytes: u32,
    /// An open cgroup v2 directory, for [`CONFIG_CGROUP`].
    pub cgroup_fd: i32,
    /// Address of an array of 32-bit thread IDs, in ascending order.
    pub threads: u64,
    /// Address of a bitmap in which CPU `n` is bit `n % 8` of byte `n / 8`.
    pub cpu_mask: u64,
    /// The events to sample on.
    pub events: [SysprofEvent; MAX_EVENTS],
    /// On return, the size of one ring. CPU `n`'s ring is at `mmap` offset `n * ring_bytes`.
    pub ring_bytes: u64,
    /// On return, the highest CPU number that can have a ring, plus one.
    pub n_cpus: u32,
    /// Zero.
    pub padding: u32,
}

/// A [`SysprofConfig`] followed by optional fields, in which zero selects the default.
///
/// Construct it with [`Default::default`], because fields may be added.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SysprofExtendedConfig {
    /// The base struct. Its `size` covers the extended struct.
    pub base: SysprofConfig,
    /// Size of each CPU's payload ring: a power of two, at least one page and at least two
    /// maximum-size payloads. The default holds 64 such payloads.
    pub payload_bytes: u32,
    /// Memory limit for the session's unwind tables.
    pub table_bytes: u32,
}

const _: () = {
    assert!(size_of::<SysprofExtendedConfig>() == 264);
    assert!(size_of::<SysprofEvent>() == 24);
    assert!(size_of::<SysprofConfig>() == 256);
    assert!(offset_of!(SysprofConfig, version) == 4);
    assert!(offset_of!(SysprofConfig, threads) == 32);
    assert!(offset_of!(SysprofConfig, events) == 48);
    assert!(offset_of!(SysprofConfig, ring_bytes) == 240);
};
