// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The classic (sysprof 1.x) layout of a stack trace and of the ring of 256 traces.
//!
//! The kernel module writes this memory while user space reads it, so both access it as atomic
//! words through [`Area`] and [`Trace`]. The structs only define the layout.

use core::mem::{offset_of, size_of};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Number of slots in a ring.
pub const N_TRACES: usize = 256;
/// Maximum number of addresses in a trace.
pub const MAX_ADDRESSES: usize = 512;
/// First address of a classic trace that was sampled in kernel mode.
pub const KERNEL_MARKER: u64 = 1;

/// One sample's stack.
#[repr(C)]
pub struct SysprofStackTrace {
    /// The process ID.
    pub pid: i32,
    /// 1 if the stack had more frames than fit.
    pub truncated: i32,
    /// Number of valid entries in `addresses`.
    pub n_addresses: i32,
    /// Zero.
    pub padding: u32,
    /// The instruction pointer, then return addresses, innermost first.
    pub addresses: [u64; MAX_ADDRESSES],
}

/// A ring of traces. It starts on a page boundary.
#[repr(C)]
pub struct SysprofMmapArea {
    /// Index of the next slot to be written.
    pub head: u32,
    /// Zero.
    pub padding: u32,
    /// The slots.
    pub traces: [SysprofStackTrace; N_TRACES],
}

const _: () = {
    assert!(
        cfg!(target_endian = "little"),
        "the views put a word's first field in its low half"
    );
    assert!(size_of::<SysprofStackTrace>() == 4112);
    assert!(offset_of!(SysprofStackTrace, pid) == 0);
    assert!(offset_of!(SysprofStackTrace, truncated) == 4);
    assert!(offset_of!(SysprofStackTrace, n_addresses) == 8);
    assert!(offset_of!(SysprofStackTrace, addresses) == 16);
    assert!(size_of::<SysprofMmapArea>() == 1_052_680);
    assert!(offset_of!(SysprofMmapArea, head) == 0);
    assert!(offset_of!(SysprofMmapArea, traces) == 8);
};

/// The size of a [`SysprofStackTrace`] in words.
pub const TRACE_WORDS: usize = size_of::<SysprofStackTrace>() / 8;
/// The size of a [`SysprofMmapArea`] in words.
pub const AREA_WORDS: usize = size_of::<SysprofMmapArea>() / 8;

/// A view of a [`SysprofMmapArea`].
#[derive(Clone, Copy)]
pub struct Area<'a>(&'a [AtomicU64; AREA_WORDS]);

impl<'a> Area<'a> {
    /// Returns a view of the start of `words`, or `None` if the slice is too short.
    #[inline]
    pub fn new(words: &'a [AtomicU64]) -> Option<Self> {
        words.first_chunk().map(Self)
    }

    /// Returns the word that holds `head`, the index of the next slot to be written.
    #[inline]
    pub fn head(self) -> &'a AtomicU64 {
        &self.0[0]
    }

    /// Returns the slot of trace `number`, counted from the start of sampling.
    #[inline]
    pub fn trace(self, number: u64) -> Trace<'a> {
        let start = 1 + (number as usize % N_TRACES) * TRACE_WORDS;
        Trace(&self.0[start..start + TRACE_WORDS])
    }
}

/// A view of a [`SysprofStackTrace`].
#[derive(Clone, Copy)]
pub struct Trace<'a>(&'a [AtomicU64]);

impl<'a> Trace<'a> {
    /// Returns a view of the start of `words`, or `None` if the slice is too short.
    #[inline]
    pub fn new(words: &'a [AtomicU64]) -> Option<Self> {
        words.get(..TRACE_WORDS).map(Self)
    }

    /// Returns the process ID.
    #[inline]
    pub fn pid(self) -> i32 {
        self.0[0].load(Relaxed) as i32
    }

    /// Returns whether the stack was truncated.
    #[inline]
    pub fn truncated(self) -> bool {
        self.0[0].load(Relaxed) >> 32 != 0
    }

    /// Returns the valid addresses.
    #[inline]
    pub fn addresses(self) -> &'a [AtomicU64] {
        // `room` is the whole address array, not only its free space.
        &self.room()[..(self.0[1].load(Relaxed) as usize).min(MAX_ADDRESSES)]
    }

    /// Returns the entire `addresses` array, including its unused part, for the writer to fill.
    #[inline]
    pub fn room(self) -> &'a [AtomicU64] {
        &self.0[2..]
    }

    /// Sets the fields that precede the addresses.
    #[inline]
    pub fn set_header(self, pid: i32, truncated: bool, n_addresses: usize) {
        self.0[0].store(
            u64::from(pid as u32) | (u64::from(truncated) << 32),
            Relaxed,
        );
        self.0[1].store(n_addresses as u64, Relaxed);
    }

    /// Copies the header and the valid addresses of `other`.
    pub fn copy_from(self, other: Trace<'_>) {
        for (to, from) in self.room().iter().zip(other.addresses()) {
            to.store(from.load(Relaxed), Relaxed);
        }
        self.set_header(other.pid(), other.truncated(), other.addresses().len());
    }
}
