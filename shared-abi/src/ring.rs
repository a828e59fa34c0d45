// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Layout of one CPU's ring in a configured session (one open of the device). Each sample has a
//! trace (a slot with its addresses), metadata, and possibly a payload: variable-length data such
//! as the stack copy, which holds the bytes of the sampled user stack.
//!
//! ```text
//! 0                 CONTROL_OFFSET        PAYLOAD_OFFSET        ring_bytes
//! | SysprofMmapArea | SysprofRingControl  | payload bytes, if any |
//! ```

use core::mem::{offset_of, size_of};
use core::sync::atomic::AtomicU64;

use super::protocol::{Shared, Word};
use super::python::SysprofPythonPart;
use super::{Area, SysprofMmapArea, N_TRACES};

/// Byte offset of a ring's [`SysprofRingControl`].
pub const CONTROL_OFFSET: usize = 0x102000;
/// Byte offset of a ring's payload area.
pub const PAYLOAD_OFFSET: usize = 0x110000;

/// The frame-pointer walk reached a null frame pointer or return address.
pub const END_OF_CHAIN: u8 = 0;
/// The walk reached an unreadable frame.
pub const END_UNREADABLE: u8 = 1;
/// The walk reached a frame pointer that was misaligned or did not point up the stack.
pub const END_NO_PROGRESS: u8 = 2;
/// The stack is truncated: the trace is full, at [`MAX_ADDRESSES`](super::MAX_ADDRESSES).
pub const END_FULL: u8 = 3;
/// No user stack: a kernel thread, a task in `exec` or exit, or an NMI in the kernel's entry or
/// exit code.
pub const END_NO_USER_STACK: u8 = 4;

/// The sample interrupted the kernel.
pub const SAMPLE_IN_KERNEL: u8 = 1 << 0;
/// The user frames are from 32-bit code.
pub const SAMPLE_32_BIT: u8 = 1 << 1;
/// The file read was caused by a page fault, not by a system call.
pub const SAMPLE_IN_FAULT: u8 = 1 << 2;
/// The payload has [`N_REGISTERS`] words after the stack copy.
pub const SAMPLE_REGISTERS: u8 = 1 << 3;
/// The trace has Python frames, which [`Ring::python`] locates.
pub const SAMPLE_PYTHON: u8 = 1 << 4;
/// The sampling timer interrupted a KVM guest. The frames are those of the host's vCPU thread.
pub const SAMPLE_IN_GUEST: u8 = 1 << 5;

/// Number of registers in a payload, in perf's order. x86: `ax`, `bx`, `cx`, `dx`, `si`, `di`,
/// `bp`, `sp`, `ip`, `r8` to `r15`. Arm: `x0` to `x30`, `sp`, `pc`.
pub const N_REGISTERS: usize = if cfg!(any(target_arch = "aarch64", target_arch = "arm")) {
    33
} else {
    17
};

/// Table unwinding was not attempted: the session has no tables, or the stack is not 64-bit.
pub const UNWIND_NONE: u8 = 0;
/// Unwinding reached the outermost frame.
pub const UNWIND_OUTERMOST: u8 = 1;
/// The stack is truncated: the trace is full, as for [`END_FULL`].
pub const UNWIND_FULL: u8 = 2;
/// The code is file-backed, and its table page (the rules for 64 kB of it) is missing or stale.
pub const UNWIND_NO_TABLE: u8 = 3;
/// The unwind rule is `Stop` or `Restart`, or the address is not in file-backed code.
pub const UNWIND_NO_RULE: u8 = 4;
/// The process's VMAs were being modified.
pub const UNWIND_BUSY: u8 = 5;
/// The rule led to unreadable memory, or did not move up the stack.
pub const UNWIND_BROKEN: u8 = 6;

/// Flags an unwound frame that a signal interrupted. The other bits are the address of the next
/// instruction to run, not a return address.
pub const FRAME_INTERRUPTED: u64 = 1 << 63;

/// Index of the [`SysprofRingControl::reserved`] word that holds the session's ring count, with
/// [`CONFIG_LATE_RINGS`](super::CONFIG_LATE_RINGS).
pub const CONTROL_N_RINGS: usize = 0;

/// The metadata of a trace.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SysprofSample {
    /// The trace's number plus one.
    pub sequence: u64,
    /// `CLOCK_MONOTONIC` timestamp in nanoseconds.
    pub time: u64,
    /// The thread ID.
    pub tid: u32,
    /// Index into the configuration's `events`.
    pub event: u16,
    /// Number of leading addresses that are kernel frames.
    pub n_kernel: u16,
    /// Size of the stack copy, which follows the file name and starts at `sp` rounded down to 8.
    pub stack_bytes: u32,
    /// Length of the file name that starts the payload. The name is padded to a multiple of 8.
    pub name_bytes: u16,
    /// Why the frame-pointer walk ended: one of `END_*`.
    pub end: u8,
    /// Any of `SAMPLE_*`.
    pub flags: u8,
    /// Start of the payload, before reduction modulo the payload ring's size.
    pub payload: u64,
    /// Event count that the sample represents, or bytes for a file read.
    pub weight: u64,
    /// The user stack pointer.
    pub sp: u64,
    /// The user frame pointer.
    pub bp: u64,
    /// The user `rbx`, needed to unwind the dynamic linker's frames. On arm64, the link register.
    pub bx: u64,
    /// The faulting address of a page fault, or the file offset of a file read.
    pub data_address: u64,
    /// For a file read, the filesystem's device, encoded as by `stat`.
    pub device: u64,
    /// For a file read, the inode number.
    pub inode: u64,
    /// In a ring, holds a [`SysprofUnwind`] (see [`Ring::unwind`]) and a [`SysprofPythonPart`].
    pub reserved: [u64; 4],
}

impl SysprofSample {
    /// Returns whether the trace has a file name, a stack copy or registers.
    #[inline]
    pub fn has_payload(&self) -> bool {
        self.stack_bytes != 0 || self.name_bytes != 0 || self.flags & SAMPLE_REGISTERS != 0
    }

    /// Returns the payload's size: the padded name, the stack copy and the registers.
    #[inline]
    pub fn payload_bytes(&self) -> usize {
        let has_registers = self.flags & SAMPLE_REGISTERS != 0;
        let register_words = if has_registers { N_REGISTERS } else { 0 };
        (usize::from(self.name_bytes).div_ceil(8) + register_words) * 8 + self.stack_bytes as usize
    }
}

/// The result of in-kernel unwinding, stored in a sample's `reserved` words.
///
/// A trace's first `n_unwound` user frames come from unwind tables. If the stack continues, the
/// rest come from a frame-pointer walk that starts at the frame where user space must continue. The
/// sample's `sp`, `bp`, `bx` and stack copy belong to that frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SysprofUnwind {
    /// Number of addresses, after the kernel frames, that came from unwind tables.
    pub n_unwound: u16,
    /// Why unwinding ended: one of `UNWIND_*`.
    pub end: u8,
    /// Zero.
    pub padding: u8,
    /// If only the two ends of a large stack were copied, the bytes omitted between them.
    pub stack_gap: u32,
    /// Address at which unwinding stopped. For a caller, this is the return address minus one.
    pub address: u64,
}

/// A ring's counters, and a [`SysprofSample`] for each slot.
#[repr(C)]
pub struct SysprofRingControl {
    /// Traces published; `head` is this modulo 256.
    pub produced: u64,
    /// Total payload bytes reserved.
    pub payload_reserved: u64,
    /// Samples dropped because they interrupted another sample.
    pub nested: u64,
    /// Number of times that sampling was paused or slowed to limit overhead.
    pub throttled: u64,
    /// Zero, except at [`CONTROL_N_RINGS`].
    pub reserved: [u64; 12],
    /// The metadata of the trace in each slot.
    pub samples: [SysprofSample; N_TRACES],
}

const SAMPLE_WORDS: usize = size_of::<SysprofSample>() / 8;
const CONTROL_WORDS: usize = size_of::<SysprofRingControl>() / 8;

const _: () = {
    assert!(size_of::<SysprofSample>() == 128);
    assert!(offset_of!(SysprofSample, tid) == 2 * 8);
    assert!(offset_of!(SysprofSample, stack_bytes) == 3 * 8);
    assert!(offset_of!(SysprofSample, payload) == 4 * 8);
    assert!(offset_of!(SysprofSample, inode) == 11 * 8);
    assert!(offset_of!(SysprofSample, reserved) == 12 * 8);
    assert!(size_of::<SysprofUnwind>() == 16);
    assert!(offset_of!(SysprofRingControl, samples) == 128);
    assert!(size_of::<SysprofMmapArea>() <= CONTROL_OFFSET);
    assert!(CONTROL_OFFSET + size_of::<SysprofRingControl>() <= PAYLOAD_OFFSET);
};

/// A view of one CPU's ring. [`super::protocol`] defines the order of accesses.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    /// The traces.
    pub area: Area<'a>,
    control: &'a [AtomicU64; CONTROL_WORDS],
    payloads: &'a [AtomicU64],
}

impl<'a> Ring<'a> {
    /// Returns a view of all of `words`, or `None` if the slice is too short.
    #[inline]
    pub fn new(words: &'a [AtomicU64]) -> Option<Self> {
        Some(Self {
            area: Area::new(words)?,
            control: words.get(CONTROL_OFFSET / 8..)?.first_chunk()?,
            payloads: words.get(PAYLOAD_OFFSET / 8..)?,
        })
    }

    /// Returns the word that holds `nested`.
    #[inline]
    pub fn nested(&self) -> &'a AtomicU64 {
        &self.control[offset_of!(SysprofRingControl, nested) / 8]
    }

    /// Returns the word that holds `throttled`.
    #[inline]
    pub fn throttled(&self) -> &'a AtomicU64 {
        &self.control[offset_of!(SysprofRingControl, throttled) / 8]
    }

    /// Returns the word that holds the session's ring count.
    #[inline]
    pub fn n_rings(&self) -> &'a AtomicU64 {
        &self.control[offset_of!(SysprofRingControl, reserved) / 8 + CONTROL_N_RINGS]
    }

    /// Returns `bytes` of payload at `position`, or an empty slice if they cross the ring's end.
    #[inline]
    pub fn payload(&self, position: u64, bytes: usize) -> &'a [AtomicU64] {
        let start = (position & self.capacity().wrapping_sub(1)) as usize / 8;
        let rest = self.payloads.get(start..).unwrap_or_default();
        rest.get(..bytes.div_ceil(8)).unwrap_or_default()
    }

    #[inline]
    fn sample_words(&self, number: u64) -> &'a [AtomicU64] {
        let first = offset_of!(SysprofRingControl, samples) / 8;
        let start = first + (number as usize % N_TRACES) * SAMPLE_WORDS;
        &self.control[start..start + SAMPLE_WORDS]
    }

    /// Reads the sample metadata of trace `number`.
    #[inline]
    pub fn sample(&self, number: u64) -> SysprofSample {
        let words = self.sample_words(number);
        let (ids, sizes) = (words[2].get(), words[3].get());
        SysprofSample {
            sequence: words[0].get(),
            time: words[1].get(),
            tid: ids as u32,
            event: (ids >> 32) as u16,
            n_kernel: (ids >> 48) as u16,
            stack_bytes: sizes as u32,
            name_bytes: (sizes >> 32) as u16,
            end: (sizes >> 48) as u8,
            flags: (sizes >> 56) as u8,
            payload: words[4].get(),
            weight: words[5].get(),
            sp: words[6].get(),
            bp: words[7].get(),
            bx: words[8].get(),
            data_address: words[9].get(),
            device: words[10].get(),
            inode: words[11].get(),
            reserved: [0; 4],
        }
    }

    /// Writes a trace's sample metadata, except `sequence`, which its
    /// [`Claim`](super::protocol::Claim) has set.
    #[inline]
    pub fn set_sample(&self, number: u64, sample: &SysprofSample) {
        let words = self.sample_words(number);
        let s = sample;
        words[1].set(s.time);
        words[2].set(u64::from(s.tid) | (u64::from(s.event) << 32) | (u64::from(s.n_kernel) << 48));
        words[3].set(
            u64::from(s.stack_bytes)
                | (u64::from(s.name_bytes) << 32)
                | (u64::from(s.end) << 48)
                | (u64::from(s.flags) << 56),
        );
        words[4].set(s.payload);
        words[5].set(s.weight);
        words[6].set(s.sp);
        words[7].set(s.bp);
        words[8].set(s.bx);
        words[9].set(s.data_address);
        words[10].set(s.device);
        words[11].set(s.inode);
    }

    /// Reads the unwinding result of trace `number`.
    #[inline]
    pub fn unwind(&self, number: u64) -> SysprofUnwind {
        let words = self.sample_words(number);
        let summary = words[12].get();
        SysprofUnwind {
            n_unwound: summary as u16,
            end: (summary >> 16) as u8,
            padding: 0,
            stack_gap: (summary >> 32) as u32,
            address: words[13].get(),
        }
    }

    /// Writes the unwinding result of a claimed trace.
    #[inline]
    pub fn set_unwind(&self, number: u64, unwind: &SysprofUnwind) {
        let words = self.sample_words(number);
        let low = u64::from(unwind.n_unwound) | (u64::from(unwind.end) << 16);
        words[12].set(low | (u64::from(unwind.stack_gap) << 32));
        words[13].set(unwind.address);
    }

    /// Reads the location of the Python part of a trace that has [`SAMPLE_PYTHON`].
    #[inline]
    pub fn python(&self, number: u64) -> SysprofPythonPart {
        let words = self.sample_words(number);
        let sizes = words[15].get();
        SysprofPythonPart {
            payload: words[14].get(),
            description_bytes: sizes as u32,
            n_frames: (sizes >> 32) as u16,
            end: (sizes >> 48) as u8,
            padding: 0,
        }
    }

    /// Writes the location of a claimed trace's Python part.
    #[inline]
    pub fn set_python(&self, number: u64, part: &SysprofPythonPart) {
        let words = self.sample_words(number);
        words[14].set(part.payload);
        words[15].set(
            u64::from(part.description_bytes)
                | (u64::from(part.n_frames) << 32)
                | (u64::from(part.end) << 48),
        );
    }

    /// Sets `end`, the `END_*` status of the walk, in a sample that was written with `end` = 0.
    #[inline]
    pub fn set_end(&self, number: u64, end: u8) {
        let sizes = &self.sample_words(number)[3];
        sizes.set(sizes.get() | (u64::from(end) << 48));
    }
}

impl Shared for Ring<'_> {
    type Word = AtomicU64;
    const SLOTS: u64 = N_TRACES as u64;

    #[inline]
    fn head(&self) -> &AtomicU64 {
        self.area.head()
    }

    #[inline]
    fn produced(&self) -> &AtomicU64 {
        &self.control[offset_of!(SysprofRingControl, produced) / 8]
    }

    #[inline]
    fn sequence(&self, number: u64) -> &AtomicU64 {
        &self.sample_words(number)[0]
    }

    #[inline]
    fn reserved(&self) -> &AtomicU64 {
        &self.control[offset_of!(SysprofRingControl, payload_reserved) / 8]
    }

    #[inline]
    fn capacity(&self) -> u64 {
        self.payloads.len() as u64 * 8
    }
}
