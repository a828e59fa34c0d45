// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The ioctls of a configured session, their argument and its limits.

use core::mem::{offset_of, size_of};

/// The value of [`SysprofConfig::version`] that this source describes.
pub const ABI_VERSION: u32 = 1;

/// Turns a classic session into a configured one. Takes a [`SysprofConfig`], alone or at the start
/// of a [`SysprofExtendedConfig`].
///
/// The number holds no size, so that the structure can grow.
pub const IOCTL_CONFIGURE: u32 = 0xd501;
/// Starts sampling.
pub const IOCTL_START: u32 = 0xd502;
/// Stops sampling. When it returns, the counts are final.
pub const IOCTL_STOP: u32 = 0xd503;
/// Adds a page to a file's unwind table. Takes a [`SysprofTablePage`](super::table::SysprofTablePage).
pub const IOCTL_ADD_TABLE: u32 = 0xd504;
/// Drops tables, and lets their files go. Takes a [`SysprofTableList`](super::table::SysprofTableList).
pub const IOCTL_DROP_TABLES: u32 = 0xd505;
/// Says where a process's Python interpreter is, or that it has none. Takes a
/// [`SysprofPython`](super::python::SysprofPython).
pub const IOCTL_SET_PYTHON: u32 = 0xd506;

/// Also sample the threads and processes that the target threads create.
pub const CONFIG_INHERIT: u32 = 1 << 0;
/// After a start, wait for each target thread's next `exec`.
pub const CONFIG_ON_EXEC: u32 = 1 << 1;
/// Record kernel frames. The module clears this where it may not show kernel addresses.
pub const CONFIG_KERNEL: u32 = 1 << 2;
/// Sample only tasks in or below the cgroup `cgroup_fd`.
pub const CONFIG_CGROUP: u32 = 1 << 3;
/// Run the clocks on each CPU and keep the targets' samples, so that short threads get their share.
pub const CONFIG_CPU_CLOCKS: u32 = 1 << 4;
/// Keep the interrupt work of otherwise idle CPUs, as process 0. The module clears this outside the
/// first pid namespace.
pub const CONFIG_INTERRUPTS: u32 = 1 << 5;
/// Let the frame-pointer walk go on to a stack at a lower address.
pub const CONFIG_SWITCH_STACKS: u32 = 1 << 6;
/// Put all general registers after a copy of the stack.
pub const CONFIG_REGISTERS: u32 = 1 << 7;
/// Make no ring for an offline CPU until it comes online.
pub const CONFIG_LATE_RINGS: u32 = 1 << 8;
/// Unwind by the session's tables, and copy the stack only where they fail. The module clears this
/// if it cannot.
pub const CONFIG_UNWIND: u32 = 1 << 9;
/// With [`CONFIG_UNWIND`], also walk and copy each stack from its start, so that a reader can
/// compare its own unwinding with the module's.
pub const CONFIG_COMPARE: u32 = 1 << 10;
/// Add Python's frames to the traces of the processes that [`IOCTL_SET_PYTHON`] names.
pub const CONFIG_PYTHON: u32 = 1 << 11;

/// An event's `kind`: `config` is one of perf's `PERF_COUNT_HW_*`.
pub const KIND_HARDWARE: u32 = 0;
/// An event's `kind`: `config` is one of perf's `PERF_COUNT_SW_*`.
pub const KIND_SOFTWARE: u32 = 1;
/// An event's `kind`: `config` is as for perf's `PERF_TYPE_HW_CACHE`.
pub const KIND_HW_CACHE: u32 = 3;
/// An event's `kind`: `config` is as for perf's `PERF_TYPE_RAW`.
pub const KIND_RAW: u32 = 4;
/// An event's `kind`: each time that the kernel reads a part of a file into the page cache.
pub const KIND_FILE_READ: u32 = 0x100;

/// An event's `period` is a number of samples a second.
pub const EVENT_FREQUENCY: u32 = 1 << 0;

/// Events in a session.
pub const MAX_EVENTS: usize = 8;
/// Target threads in a session.
pub const MAX_THREADS: u32 = 32_768;
/// The size of a CPU mask in bytes.
pub const MAX_CPU_MASK_BYTES: u32 = 1024;
/// The largest stack window.
pub const MAX_STACK_BYTES: u32 = 256 << 10;
/// Samples a second on each CPU, for one event.
pub const MAX_RATE: u64 = 25_000;
/// Samples a second on each CPU, for all sessions together.
pub const MAX_TOTAL_RATE: u64 = 50_000;
/// Open files.
pub const MAX_SESSIONS: u64 = 32;
/// The largest `size` that [`IOCTL_CONFIGURE`] reads.
pub const MAX_CONFIG_BYTES: u32 = 4096;

/// The largest payload ring.
pub const MAX_PAYLOAD_BYTES: u32 = 64 << 20;
/// The memory for a session's tables, unless it asks for another amount.
pub const DEFAULT_TABLE_BYTES: u32 = 64 << 20;

/// One thing to sample.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SysprofEvent {
    /// One of `KIND_*`.
    pub kind: u32,
    /// Any of `EVENT_*`.
    pub flags: u32,
    /// Which event of that kind.
    pub config: u64,
    /// Occurrences per sample (nanoseconds for a clock), or a rate with [`EVENT_FREQUENCY`].
    pub period: u64,
}

/// What a session samples, and on return where its rings are.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SysprofConfig {
    /// The size of the caller's structure. Bytes that the module does not know must be zero.
    pub size: u32,
    /// [`ABI_VERSION`]. On `EPROTO` the module has written its own here.
    pub version: u32,
    /// Any of `CONFIG_*`; on return, those that were granted.
    pub flags: u32,
    /// How much of the user stack to copy with each trace at most: a multiple of 8, or 0.
    pub stack_bytes: u32,
    /// How many of `events` are in use.
    pub n_events: u32,
    /// How many thread ids are at `threads`; 0 for the whole system.
    pub n_threads: u32,
    /// How many bytes are at `cpu_mask`; 0 for all CPUs.
    pub cpu_mask_bytes: u32,
    /// An open cgroup v2 folder, with [`CONFIG_CGROUP`].
    pub cgroup_fd: i32,
    /// The address of an array of 32-bit thread ids, in ascending order.
    pub threads: u64,
    /// The address of a bitmap: CPU `n` is bit `n % 8` of byte `n / 8`.
    pub cpu_mask: u64,
    /// What to sample.
    pub events: [SysprofEvent; MAX_EVENTS],
    /// On return, the size of a ring. CPU `n`'s is at mmap offset `n * ring_bytes`.
    pub ring_bytes: u64,
    /// On return, one more than the highest CPU that can have a ring.
    pub n_cpus: u32,
    /// Zero.
    pub padding: u32,
}

/// A [`SysprofConfig`] and the fields that may follow it. Zero in any of them means the default.
///
/// Start from [`Default::default`]: later versions may have more fields.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SysprofExtendedConfig {
    /// Its `size` is that of the whole.
    pub base: SysprofConfig,
    /// The size of each CPU's payload ring: a power of two, of at least a page and two of the largest
    /// payloads. By default it holds 64 of them.
    pub payload_bytes: u32,
    /// The most memory that the session's tables may take.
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
