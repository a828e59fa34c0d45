//! What both backends and the importers of raw addresses produce: samples, and the changes to
//! processes that give their addresses a meaning.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::arch::Registers;
use crate::code::image::{Image, JitMap};
use crate::profile::{Losses, Name, Usage};
use crate::sys::device::Device;

/// Events of one stretch of time, in any order. No later batch holds an earlier event that matters
/// to these.
#[derive(Default)]
pub struct Batch {
    pub events: Vec<Event>,
    /// The addresses and stack copies that the samples refer to.
    pub words: Vec<u64>,
    /// What was lost since the batch before.
    pub losses: Losses,
    /// The CPU time that was accounted for since the batch before.
    pub usage: Usage,
    /// For [`crate::profile::Info::notes`].
    pub notes: Vec<Name>,
    /// A session of the module that takes unwind tables, in its first batch.
    pub table_session: Option<Device>,
    /// Whether a sample was copied for lack of a table. Until this batch is taken, more will be.
    pub lacks_tables: bool,
    /// Descriptions of Python's code objects, as the module writes them.
    pub python_code: Vec<u64>,
    /// How many of the events came by [`Self::push_plain`].
    plain_samples: usize,
}

impl Batch {
    #[inline(always)]
    pub fn push(&mut self, time: u64, pid: u32, tid: u32, data: EventData) {
        self.events.push(Event {
            time,
            pid,
            tid,
            data,
        });
    }

    /// Adds a sample whose cause is [`Cause::Count`]. Most batches have nothing else, and knowing
    /// that spares several passes over them.
    #[inline(always)]
    pub fn push_plain(&mut self, time: u64, pid: u32, tid: u32, sample: RawSample) {
        debug_assert!(matches!(sample.cause, Cause::Count(_)));
        // Unlike `push`, this makes room first, so the event is built in its place.
        self.events.extend(std::iter::once_with(|| Event {
            time,
            pid,
            tid,
            data: EventData::Sample(sample),
        }));
        self.plain_samples += 1;
    }

    /// Whether all events are known to be samples of a clock or a counter.
    pub fn is_plain(&self) -> bool {
        self.plain_samples == self.events.len()
    }

    /// Leaves only the events that are no samples, and frees the rest. Returns how many there were.
    pub fn discard_samples(&mut self) -> usize {
        let before = self.events.len();
        self.events
            .retain(|event| !matches!(event.data, EventData::Sample(_)));
        self.events.shrink_to_fit();
        self.words = Vec::new();
        self.plain_samples = 0;
        before - self.events.len()
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.events[..]) + size_of_val(&self.words[..])
    }

    pub fn clear(&mut self) {
        if self.is_plain() {
            // These own no memory, so nothing is lost by not looking at each.
            self.events.drain(..).for_each(std::mem::forget);
        }
        self.events.clear();
        self.plain_samples = 0;
        self.words.clear();
        self.losses = Losses::default();
        self.usage = Usage::default();
        self.notes.clear();
        self.table_session = None;
        self.lacks_tables = false;
        self.python_code.clear();
    }
}

pub struct Event {
    /// Nanoseconds, on the one clock of all events.
    pub time: u64,
    pub pid: u32,
    pub tid: u32,
    pub data: EventData,
}

pub enum EventData {
    Sample(RawSample),
    Map(Mapping),
    /// The process has been found to have nothing at these addresses any more.
    Unmap(Range<u64>),
    /// The thread has this name now.
    Rename(Name),
    /// The process runs a new program of this name, and has no mappings.
    Exec(Name),
    /// What `/proc` said of the process at this time.
    Describe(Description),
    /// The thread or process is new.
    Fork {
        parent_pid: u32,
        parent_tid: u32,
    },
    /// The thread has ended, though a few samples of it may follow.
    Exit,
    SwitchOut {
        preempted: bool,
    },
    SwitchIn,
}

#[derive(Clone, Default)]
pub struct Description {
    /// 0 if unknown.
    pub parent: u32,
    /// Empty if it is unknown or is left out.
    pub command_line: Name,
    pub cgroup: Name,
}

/// The one kernel frame of a sample that was taken in a virtual machine's guest, whose addresses
/// mean nothing on its host. No code is at this address.
pub const GUEST_FRAME: u64 = u64::MAX;

/// A sample before its addresses are looked up.
pub struct RawSample {
    /// An index into the profile's events.
    pub event: u8,
    pub cpu: u16,
    pub cause: Cause,
    pub in_kernel: bool,
    /// Where its part of [`Batch::words`] starts: kernel frames, user frames that the module unwound,
    /// the other user frames, the stack copy, then the values of [`Registers::others`]. Each list of
    /// frames is an instruction pointer and then return addresses.
    pub first_word: usize,
    pub n_kernel: u16,
    /// All that follows is of the rest of the user stack, from the frame where the module stopped.
    pub unwound: Unwound,
    pub n_user: u16,
    pub n_stack: u32,
    /// The user frames reached the backend's limit.
    pub chain_is_cut: bool,
    /// The stack copy had room for more, so it ends at the stack's top or at an absent page.
    pub copy_is_short: bool,
    /// Present if the sample is to be unwound by tables.
    pub registers: Option<Registers>,
    /// The address of the stack copy's first byte.
    pub stack_base: u64,
}

impl RawSample {
    /// The kernel frames, the user frames and the stack copy.
    #[inline]
    pub fn parts<'a>(&self, words: &'a [u64]) -> (&'a [u64], &'a [u64], &'a [u64]) {
        let (kernel, rest) = words[self.first_word..].split_at(self.n_kernel.into());
        let rest = &rest[self.unwound.n_frames.into()..];
        let (user, rest) = rest.split_at(self.n_user.into());
        (kernel, user, &rest[..self.n_stack as usize])
    }

    /// The user frames that the module unwound. One that a signal interrupted has the bit
    /// [`sysprof_abi::FRAME_INTERRUPTED`], and is no return address.
    #[inline]
    pub fn unwound_frames<'a>(&self, words: &'a [u64]) -> &'a [u64] {
        &words[self.first_word + usize::from(self.n_kernel)..][..self.unwound.n_frames.into()]
    }

    #[inline]
    pub fn python_frames<'a>(&self, words: &'a [u64]) -> PythonFrames<'a> {
        let PythonSpan { n_frames, is_cut } = self.unwound.python;
        let first = self.first_word - 2 * usize::from(n_frames);
        let frames = words[first..self.first_word].as_chunks().0;
        PythonFrames { frames, is_cut }
    }

    /// All user frames of a sample that has no registers. They came either by the module's tables
    /// or by frame pointers, never by both.
    #[inline]
    pub fn user_chain<'a>(&self, words: &'a [u64]) -> &'a [u64] {
        let first = self.first_word + usize::from(self.n_kernel);
        &words[first..first + usize::from(self.unwound.n_frames) + usize::from(self.n_user)]
    }

    /// The words that begin with the values of [`Registers::others`].
    #[inline]
    pub fn other_registers<'a>(&self, words: &'a [u64]) -> &'a [u64] {
        let frames = usize::from(self.n_kernel)
            + usize::from(self.unwound.n_frames)
            + usize::from(self.n_user);
        &words[self.first_word + frames + self.n_stack as usize..]
    }
}

/// How far the module got with a sample's user stack by tables.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unwound {
    /// After a stop this is 0 if the module chose to hand over the stack from its start.
    pub n_frames: u16,
    pub end: UnwindEnd,
    pub python: PythonSpan,
    /// The bytes of stack that are left out between the two halves of the copy.
    pub stack_gap: u32,
    /// The instruction at which it ended: for a caller, the return address less one.
    pub address: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum UnwindEnd {
    #[default]
    NotTried,
    Outermost,
    /// At the limit on frames.
    TooDeep,
    /// At code of a file for which the module lacks that page of the table.
    NoTable,
    /// At any other frame that is left to the reader.
    Stopped,
}

/// The Python frames that the module walked. They lie just before the sample's first word.
#[derive(Clone, Copy, Debug, Default)]
pub struct PythonSpan {
    pub n_frames: u16,
    /// The outermost ones did not fit.
    pub is_cut: bool,
}

#[derive(Clone, Copy)]
pub struct PythonFrames<'a> {
    /// Innermost first: a code object's key, and a place in it.
    pub frames: &'a [[u64; 2]],
    pub is_cut: bool,
}

/// Why a sample was taken.
pub enum Cause {
    /// A clock or a counter; the sample has this weight.
    Count(u64),
    /// A page fault at this address needed the disk.
    MajorFault(u64),
    Read(Box<FileRead>),
    /// The thread is leaving the CPU. Its next `SwitchIn` gives the weight.
    Switch,
    /// The thread, or an interrupt that came upon it, makes a sleeping one ready to run.
    Wake {
        woken_tid: u32,
        in_interrupt: bool,
    },
}

/// The kernel is about to read a part of a file into the page cache.
pub struct FileRead {
    pub path: Arc<Path>,
    pub offset: u64,
    pub bytes: u64,
    /// For a page fault, which has a sample of its own if the thread had to wait.
    pub in_fault: bool,
}

/// A range of a process's addresses. It replaces whatever was there.
#[derive(Clone)]
pub struct Mapping {
    pub range: Range<u64>,
    /// The file offset of the range's start.
    pub offset: u64,
    pub backing: Backing,
}

#[derive(Clone)]
pub enum Backing {
    /// Code from a file.
    Image(Arc<Image>),
    /// Code that the process generated.
    Generated(Arc<JitMap>),
    /// A file that is not mapped as code.
    Data(Arc<Path>),
    /// Memory with nothing behind it but swap.
    Anonymous,
}
