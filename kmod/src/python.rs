// SPDX-License-Identifier: GPL-2.0

//! Adds CPython frames to samples. User space registers each Python process and its struct offsets
//! with `IOCTL_SET_PYTHON`; `abi::runtimes::python` walks the frames.

use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use kernel::prelude::*;
use kernel::uaccess::UserSlice;

use crate::abi::protocol::{Claim, Word};
use crate::abi::python::{self, SysprofPython, SysprofPythonPart, PYTHON_WORDS};
use crate::abi::runtimes::python::{Walk, WORKSPACE_WORDS};
use crate::abi::Ring;
use crate::limits::Charge;
use crate::sys::compat::SetOnce;
use crate::sys::context::{Context, Task};
use crate::sys::pages::Pages;

pub(crate) const WORKSPACE_BYTES: usize = WORKSPACE_WORDS * 8;

/// Associativity of the process table. The PID selects the set.
const WAYS: usize = 8;
const N_SETS: usize = python::MAX_PYTHON_PROCESSES / WAYS;
const FREE: u32 = 0;

/// The set-associative table of Python processes. Samples read it without a lock. A torn entry is
/// harmless, because the walker tolerates arbitrary offsets and arbitrary memory.
struct Table {
    pids: KVVec<[AtomicU32; WAYS]>,
    /// One [`SysprofPython`] per slot of `pids`.
    entries: Pages,
    _memory: Charge,
}

impl Table {
    fn new() -> Result<Self> {
        let bytes = python::MAX_PYTHON_PROCESSES * size_of::<SysprofPython>();
        let _memory = Charge::memory((bytes + N_SETS * size_of::<[AtomicU32; WAYS]>()) as u64)?;
        let mut pids = KVVec::with_capacity(N_SETS, GFP_KERNEL)?;
        for _ in 0..N_SETS {
            pids.push(Default::default(), GFP_KERNEL)?;
        }
        Ok(Self {
            pids,
            entries: Pages::new(bytes)?,
            _memory,
        })
    }

    /// Returns the first slot in `pid`'s set that satisfies `matches`, and its entry.
    #[inline(always)]
    fn find(
        &self,
        pid: u32,
        matches: impl FnMut(&AtomicU32) -> bool,
    ) -> Option<(&AtomicU32, &[AtomicU64; PYTHON_WORDS])> {
        let set = pid as usize % N_SETS;
        let slots = self.pids.get(set)?;
        let way = slots.iter().position(matches)?;
        let first_word = (set * WAYS + way) * PYTHON_WORDS;
        let entry = self.entries.words().get(first_word..)?.first_chunk()?;
        Some((slots.get(way)?, entry))
    }
}

pub(crate) struct Interpreters {
    /// Allocated on first use, so that sessions without Python processes skip the lookup.
    table: SetOnce<Table>,
}

impl Interpreters {
    pub(crate) fn new() -> Self {
        Self {
            table: SetOnce::new(),
        }
    }

    /// Handles `IOCTL_SET_PYTHON`, whose `style` selects a CPython version's frame layout, or with
    /// `PYTHON_NONE` unregisters the process. The caller must serialise calls.
    pub(crate) fn set(&self, words: [u64; PYTHON_WORDS]) -> Result {
        let request = SysprofPython::from_words(words);
        if !request.is_valid() {
            return Err(EINVAL);
        }
        let pid = request.pid;
        let old = self.table.as_ref();
        if let Some((slot, _)) = old.and_then(|it| it.find(pid, |it| it.load(Relaxed) == pid)) {
            slot.store(FREE, Relaxed);
        }
        if request.style == python::PYTHON_NONE {
            return Ok(());
        }
        if old.is_none() {
            self.table.populate(Table::new()?);
        }
        let table = self.table.as_ref().ok_or(ENOMEM)?;
        let free = table.find(pid, |slot| slot.load(Relaxed) == FREE);
        let (slot, entry) = free.ok_or(ENOSPC)?;
        for (to, word) in entry.iter().zip(words) {
            to.set(word);
        }
        slot.store(pid, Release);
        Ok(())
    }

    /// Returns whether any process has ever been registered.
    #[inline(always)]
    pub(crate) fn is_in_use(&self) -> bool {
        self.table.as_ref().is_some()
    }

    /// Appends the current task's Python frames, if any, and the names and line tables of new code
    /// objects ("descriptions") to the sample being written. A `SysprofPythonPart` records their
    /// location, and in `end` why the walk stopped. IRQ or NMI context.
    #[inline(never)]
    pub(crate) fn write(
        &self,
        context: &Context,
        task: &Task,
        now: u64,
        workspace: &Pages,
        ring: Ring<'_>,
        claim: &mut Claim,
    ) -> Option<()> {
        if !task.has_user_regs || !task.is_64_bit {
            return None;
        }
        let pid = task.pid as u32;
        let table = self.table.as_ref()?;
        let (_, entry) = table.find(pid, |slot| slot.load(Acquire) == pid)?;
        let layout = SysprofPython::from_words(entry.each_ref().map(Word::get));
        let read = |address, into: &[AtomicU64]| context.read_user(address, into);
        let walked =
            Walk::new(&layout, workspace.words(), now, read)?.of_thread(task.thread_pointer)?;

        let mut part = SysprofPythonPart {
            n_frames: (walked.frames.len() / 2) as u16,
            description_bytes: size_of_val(walked.descriptions) as u32,
            end: walked.end,
            ..SysprofPythonPart::default()
        };
        claim.reserve(&ring, part.bytes() as u64);
        part.payload = claim.payload;
        let payload = ring.payload(part.payload, part.bytes());
        let (for_frames, for_descriptions) = payload.split_at_checked(walked.frames.len())?;
        copy(walked.frames, for_frames);
        copy(walked.descriptions, for_descriptions);
        ring.set_python(claim.number, &part);
        Some(())
    }
}

pub(crate) fn copy_in(argument: UserPtr) -> Result<[u64; PYTHON_WORDS]> {
    let mut input = UserSlice::new(argument, size_of::<SysprofPython>()).reader();
    input.read()
}

#[inline(always)]
fn copy(from: &[AtomicU64], to: &[AtomicU64]) {
    for (to, word) in to.iter().zip(from) {
        to.set(word.get());
    }
}
