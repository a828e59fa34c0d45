// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One CPU's ring in a configured session.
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

/// Where a ring's [`SysprofRingControl`] is.
pub const CONTROL_OFFSET: usize = 0x102000;
/// Where a ring's payload bytes are.
pub const PAYLOAD_OFFSET: usize = 0x110000;

/// The walk reached a null frame pointer or return address.
pub const END_OF_CHAIN: u8 = 0;
/// The walk met a frame that could not be read.
pub const END_UNREADABLE: u8 = 1;
/// The walk met a frame pointer that was misaligned or did not lead up the stack.
pub const END_NO_PROGRESS: u8 = 2;
/// A frame did not fit in the trace.
pub const END_FULL: u8 = 3;
/// There is no user stack: a kernel thread, a process in `exec` or exit, or an NMI in the kernel's
/// entry or exit code.
pub const END_NO_USER_STACK: u8 = 4;

/// The sample interrupted the kernel.
pub const SAMPLE_IN_KERNEL: u8 = 1 << 0;
/// The user frames are those of 32-bit code.
pub const SAMPLE_32_BIT: u8 = 1 << 1;
/// A file read that a page fault caused, not a system call.
pub const SAMPLE_IN_FAULT: u8 = 1 << 2;
/// The payload has [`N_REGISTERS`] words after the stack.
pub const SAMPLE_REGISTERS: u8 = 1 << 3;
/// The trace has Python's frames: [`Ring::python`] says where.
pub const SAMPLE_PYTHON: u8 = 1 << 4;
/// A clock interrupted a KVM guest. The frames are those of the host's thread that runs it.
pub const SAMPLE_IN_GUEST: u8 = 1 << 5;

/// The registers in a payload, in perf's order. On x86: `ax`, `bx`, `cx`, `dx`, `si`, `di`, `bp`, `sp`,
/// `ip`, and `r8` to `r15`. On Arm: `x0` to `x30`, `sp` and `pc`.
pub const N_REGISTERS: usize = if cfg!(any(target_arch = "aarch64", target_arch = "arm")) {
    33
} else {
    17
};

/// Tables were not tried: the session has none, or the task has no 64-bit user stack.
pub const UNWIND_NONE: u8 = 0;
/// Tables led to the outermost frame.
pub const UNWIND_OUTERMOST: u8 = 1;
/// A frame did not fit in the trace.
pub const UNWIND_FULL: u8 = 2;
/// The code is from a file, and that page of its table is missing or out of date.
pub const UNWIND_NO_TABLE: u8 = 3;
/// The row leaves the frame to the reader, or the address is not in a file's code.
pub const UNWIND_NO_RULE: u8 = 4;
/// The process's mappings were being changed.
pub const UNWIND_BUSY: u8 = 5;
/// The rule led to memory that could not be read, or not up the stack.
pub const UNWIND_BROKEN: u8 = 6;

/// Set in an unwound frame that a signal interrupted: the rest is no return address, but that of the
/// next instruction.
pub const FRAME_INTERRUPTED: u64 = 1 << 63;

/// Which of a [`SysprofRingControl`]'s `reserved` words counts the session's rings, with
/// [`CONFIG_LATE_RINGS`](super::CONFIG_LATE_RINGS).
pub const CONTROL_N_RINGS: usize = 0;

/// What is known of a trace beside its addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SysprofSample {
    /// One more than the trace's number.
    pub sequence: u64,
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    /// The thread id.
    pub tid: u32,
    /// An index into the configuration's events.
    pub event: u16,
    /// How many of the first addresses are kernel frames.
    pub n_kernel: u16,
    /// Bytes of user stack in the payload, from `sp` rounded down to 8, after the name.
    pub stack_bytes: u32,
    /// Bytes of file name at the payload's start; it is padded to a multiple of 8.
    pub name_bytes: u16,
    /// One of `END_*`.
    pub end: u8,
    /// Any of `SAMPLE_*`.
    pub flags: u8,
    /// Where the payload starts, before taking it modulo the payload ring's size.
    pub payload: u64,
    /// The occurrences that the sample stands for; for a file read, the bytes.
    pub weight: u64,
    /// The user stack pointer.
    pub sp: u64,
    /// The user frame pointer.
    pub bp: u64,
    /// The user `rbx`, by which the dynamic linker's frames are unwound. On arm64, the link register.
    pub bx: u64,
    /// The address of a page fault; for a file read, the offset in the file.
    pub data_address: u64,
    /// For a file read, the filesystem's device, encoded as by `stat`.
    pub device: u64,
    /// For a file read, the inode number.
    pub inode: u64,
    /// In a ring, a [`SysprofUnwind`], which [`Ring::unwind`] reads, and a [`SysprofPythonPart`].
    pub reserved: [u64; 4],
}

impl SysprofSample {
    /// Whether the trace has a name, a copy of the stack or registers.
    #[inline]
    pub fn has_payload(&self) -> bool {
        self.stack_bytes != 0 || self.name_bytes != 0 || self.flags & SAMPLE_REGISTERS != 0
    }

    /// The size of the payload: the padded name, the stack and the registers.
    #[inline]
    pub fn payload_bytes(&self) -> usize {
        let has_registers = self.flags & SAMPLE_REGISTERS != 0;
        let register_words = if has_registers { N_REGISTERS } else { 0 };
        (usize::from(self.name_bytes).div_ceil(8) + register_words) * 8 + self.stack_bytes as usize
    }
}

/// How far tables got with a sample. It lies in the sample's `reserved` words.
///
/// A trace's user frames are `n_unwound` that tables found, and then, unless those are all, a
/// frame-pointer walk from the frame at which the reader has to go on. The sample's `sp`, `bp`, `bx`
/// and copy of the stack are of that frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SysprofUnwind {
    /// How many of the addresses after the kernel's were found by tables.
    pub n_unwound: u16,
    /// One of `UNWIND_*`.
    pub end: u8,
    /// Zero.
    pub padding: u8,
    /// The bytes of stack that are left out between the two halves of the copy.
    pub stack_gap: u32,
    /// The instruction at which tables ended: for a caller, its return address less one.
    pub address: u64,
}

/// A ring's counts, and a [`SysprofSample`] for each of its slots.
#[repr(C)]
pub struct SysprofRingControl {
    /// Traces published; `head` is this modulo 256.
    pub produced: u64,
    /// Payload bytes handed out.
    pub payload_reserved: u64,
    /// Samples dropped because they interrupted another one.
    pub nested: u64,
    /// Times that sampling was paused or slowed because it cost too much.
    pub throttled: u64,
    /// Zero, but for [`CONTROL_N_RINGS`].
    pub reserved: [u64; 12],
    /// The slots.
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

/// A view of one CPU's ring. [`super::protocol`] says in which order to use it.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    /// The traces.
    pub area: Area<'a>,
    control: &'a [AtomicU64; CONTROL_WORDS],
    payloads: &'a [AtomicU64],
}

impl<'a> Ring<'a> {
    /// The ring that fills `words`, if they are enough.
    #[inline]
    pub fn new(words: &'a [AtomicU64]) -> Option<Self> {
        Some(Self {
            area: Area::new(words)?,
            control: words.get(CONTROL_OFFSET / 8..)?.first_chunk()?,
            payloads: words.get(PAYLOAD_OFFSET / 8..)?,
        })
    }

    /// The word that holds `nested`.
    #[inline]
    pub fn nested(&self) -> &'a AtomicU64 {
        &self.control[offset_of!(SysprofRingControl, nested) / 8]
    }

    /// The word that holds `throttled`.
    #[inline]
    pub fn throttled(&self) -> &'a AtomicU64 {
        &self.control[offset_of!(SysprofRingControl, throttled) / 8]
    }

    /// The word that counts the session's rings.
    #[inline]
    pub fn n_rings(&self) -> &'a AtomicU64 {
        &self.control[offset_of!(SysprofRingControl, reserved) / 8 + CONTROL_N_RINGS]
    }

    /// The words of `bytes` payload bytes from `position` on; none if they cross the ring's end.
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

    /// Copies the sample of the trace with this number.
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

    /// Writes the sample of a claimed trace, but for `sequence`, which the claim has set.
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

    /// Copies how far tables got with the trace of this number.
    #[inline]
    pub fn unwind(&self, number: u64) -> SysprofUnwind {
        let words = self.sample_words(number);
        let first = words[12].get();
        SysprofUnwind {
            n_unwound: first as u16,
            end: (first >> 16) as u8,
            padding: 0,
            stack_gap: (first >> 32) as u32,
            address: words[13].get(),
        }
    }

    /// Writes how far tables got with a claimed trace.
    #[inline]
    pub fn set_unwind(&self, number: u64, unwind: &SysprofUnwind) {
        let words = self.sample_words(number);
        let low = u64::from(unwind.n_unwound) | (u64::from(unwind.end) << 16);
        words[12].set(low | (u64::from(unwind.stack_gap) << 32));
        words[13].set(unwind.address);
    }

    /// Copies where the Python part is, of a trace that has [`SAMPLE_PYTHON`].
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

    /// Writes where a claimed trace's Python part is.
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

    /// Fills in `end`, in a sample that was written with 0 there.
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
