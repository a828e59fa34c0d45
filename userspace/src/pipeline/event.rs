//! The pipeline's input, produced by both backends and by the importers: raw samples, and the
//! side-band events (mmap, comm, fork, exit) needed to interpret their addresses.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use sysprof_abi::python::{PYTHON_END_FULL, PYTHON_END_WHOLE};

use crate::arch::Registers;
use crate::code::image::{Image, JitMap};
use crate::profile::{Losses, Name, ReadFailure, Usage};
use crate::sys::device::Device;

/// The events of one time range, in any order. They never depend on an event of a later batch.
#[derive(Default)]
pub struct Batch {
    pub events: Vec<Event>,
    /// Storage for the samples' addresses and stack copies.
    pub words: Vec<u64>,
    /// Losses since the previous batch.
    pub losses: Losses,
    /// CPU time accounted since the previous batch.
    pub usage: Usage,
    /// Warnings for [`crate::profile::Info::notes`].
    pub notes: Vec<Name>,
    /// The kernel module's device, for uploading unwind tables. Set only in its first batch.
    pub table_device: Option<Device>,
    /// Whether the module had to copy a stack because it had no unwind rules for some code. It
    /// keeps doing so until this batch is processed and the rules are uploaded.
    pub needs_tables: bool,
    /// Python code objects, as the frame walker describes them.
    pub python_code: Vec<u64>,
    n_counter_samples: usize,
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

    /// Adds a sample whose cause is [`Cause::Count`]. Most batches hold only such samples, which
    /// lets the pipeline skip several passes: see [`Self::only_counter_samples`].
    #[inline(always)]
    pub fn push_counter_sample(&mut self, time: u64, pid: u32, tid: u32, sample: RawSample) {
        debug_assert!(matches!(sample.cause, Cause::Count(_)));
        // Unlike `Vec::push`, this reserves first, so the event is constructed in the vector.
        self.events.extend(std::iter::once_with(|| Event {
            time,
            pid,
            tid,
            data: EventData::Sample(sample),
        }));
        self.n_counter_samples += 1;
    }

    pub fn only_counter_samples(&self) -> bool {
        self.n_counter_samples == self.events.len()
    }

    /// Frees the samples, and returns their number. Keeps the side-band events and the Python code
    /// objects, which later samples need.
    pub fn discard_samples(&mut self) -> usize {
        let before = self.events.len();
        self.events
            .retain(|event| !matches!(event.data, EventData::Sample(_)));
        self.events.shrink_to_fit();
        self.words = Vec::new();
        self.n_counter_samples = 0;
        before - self.events.len()
    }

    /// Moves the events with a timestamp after `time` to `later`. Only for samples from perf: it
    /// does not move frames that the kernel module unwound.
    pub fn move_events_after(&mut self, time: u64, later: &mut Self) {
        for mut event in self.events.extract_if(.., |event| event.time > time) {
            if let EventData::Sample(sample) = &mut event.data {
                let registers_at = self.words.len() - sample.other_registers(&self.words).len();
                let end = registers_at + sample.registers.map_or(0, |it| it.others.count());
                let start = std::mem::replace(&mut sample.first_word, later.words.len());
                later.words.extend_from_slice(&self.words[start..end]);
            }
            later.events.push(event);
        }
    }

    /// Returns the bytes in use, which count towards the memory limits of a drain and of the queue.
    pub fn bytes(&self) -> usize {
        let words = self.words.len() + self.python_code.len();
        size_of_val(&self.events[..]) + words * size_of::<u64>()
    }

    pub fn clear(&mut self) {
        if self.only_counter_samples() {
            // Counter samples own no memory, so their destructors can be skipped.
            self.events.drain(..).for_each(std::mem::forget);
        }
        self.events.clear();
        self.n_counter_samples = 0;
        self.words.clear();
        self.losses = Losses::default();
        self.usage = Usage::default();
        self.notes.clear();
        self.table_device = None;
        self.needs_tables = false;
        self.python_code.clear();
    }
}

pub struct Event {
    /// Timestamp in nanoseconds. All events use the same clock.
    pub time: u64,
    pub pid: u32,
    pub tid: u32,
    pub data: EventData,
}

pub enum EventData {
    Sample(RawSample),
    Map(Mapping),
    /// The address range was found to be unmapped.
    Unmap(Range<u64>),
    /// The thread changed its comm.
    Comm(Name),
    /// The process called `exec`, which gives it this comm and removes its mappings.
    Exec(Name),
    /// A snapshot from `/proc`.
    Info(ProcessInfo),
    Fork {
        parent_pid: u32,
        parent_tid: u32,
    },
    /// The thread exited. A few of its samples may still follow.
    Exit,
    SwitchOut {
        preempted: bool,
        /// Known only while recording.
        cpu: u16,
    },
    SwitchIn,
}

#[derive(Clone, Default)]
pub struct ProcessInfo {
    /// Parent PID, or 0 if unknown.
    pub parent: u32,
    /// Empty if unknown or omitted.
    pub command_line: Name,
    pub cgroup: Name,
}

/// Placeholder kernel frame for a sample taken inside a VM guest, whose addresses are meaningless
/// on the host. It is never a valid code address.
pub const GUEST_FRAME: u64 = u64::MAX;

/// A sample whose addresses have not been resolved.
pub struct RawSample {
    /// Index of the sampled perf event in the profile's event list.
    pub event: u8,
    pub cpu: u16,
    pub cause: Cause,
    pub in_kernel: bool,
    /// Index of the sample's data in [`Batch::words`]: kernel frames, user frames unwound by the
    /// module, the frame-pointer chain, the stack copy, then the values of [`Registers::others`].
    /// Each list of frames is an instruction pointer followed by return addresses.
    pub first_word: usize,
    pub n_kernel_frames: u16,
    /// The module's partial unwind, if any. The fields below describe the rest of the user stack.
    pub unwound: InKernelUnwind,
    pub n_user_fp_frames: u16,
    pub n_stack_words: u32,
    /// The frame-pointer chain reached the backend's frame limit.
    pub fp_chain_truncated: bool,
    /// The stack copy is smaller than requested, because it ended at the stack's top or a
    /// non-present page.
    pub stack_copy_ended_early: bool,
    /// Present if user space has to unwind the stack copy.
    pub registers: Option<Registers>,
    /// Address of the stack copy's first byte.
    pub stack_base: u64,
    pub runtime: RuntimeSpan,
}

impl RawSample {
    pub fn without_frames(event: u8, cpu: u16, cause: Cause) -> Self {
        Self {
            event,
            cpu,
            cause,
            in_kernel: false,
            first_word: 0,
            n_kernel_frames: 0,
            unwound: InKernelUnwind::default(),
            runtime: RuntimeSpan::default(),
            n_user_fp_frames: 0,
            n_stack_words: 0,
            fp_chain_truncated: false,
            stack_copy_ended_early: false,
            registers: None,
            stack_base: 0,
        }
    }

    /// Returns the kernel frames, the frame-pointer chain and the stack copy.
    #[inline]
    pub fn parts<'a>(&self, words: &'a [u64]) -> (&'a [u64], &'a [u64], &'a [u64]) {
        let (kernel, rest) = words[self.first_word..].split_at(self.n_kernel_frames.into());
        let rest = &rest[self.unwound.n_frames.into()..];
        let (user, rest) = rest.split_at(self.n_user_fp_frames.into());
        (kernel, user, &rest[..self.n_stack_words as usize])
    }

    /// Returns the user frames that the module unwound. A frame interrupted by a signal has
    /// [`sysprof_abi::FRAME_INTERRUPTED`] set and is not a return address.
    #[inline]
    pub fn unwound_frames<'a>(&self, words: &'a [u64]) -> &'a [u64] {
        &words[self.first_word + usize::from(self.n_kernel_frames)..]
            [..self.unwound.n_frames.into()]
    }

    /// Returns all user frames of a sample without registers. They come either from the module's
    /// unwind tables or from frame pointers, never from both.
    #[inline]
    pub fn user_chain<'a>(&self, words: &'a [u64]) -> &'a [u64] {
        let first = self.first_word + usize::from(self.n_kernel_frames);
        &words
            [first..first + usize::from(self.unwound.n_frames) + usize::from(self.n_user_fp_frames)]
    }

    /// Returns a slice that starts with the values of [`Registers::others`].
    #[inline]
    pub fn other_registers<'a>(&self, words: &'a [u64]) -> &'a [u64] {
        let frames = usize::from(self.n_kernel_frames)
            + usize::from(self.unwound.n_frames)
            + usize::from(self.n_user_fp_frames);
        &words[self.first_word + frames + self.n_stack_words as usize..]
    }
}

/// The result of the module's table-based unwinding of a user stack.
#[derive(Clone, Copy, Debug, Default)]
pub struct InKernelUnwind {
    /// 0 if the module stopped early and chose to copy the stack from the innermost frame.
    pub n_frames: u16,
    pub end: UnwindEnd,
    /// If only the two ends of a large stack were copied, the bytes omitted between them.
    pub stack_gap: u32,
    /// Address at which unwinding stopped. For a caller, this is the return address minus one.
    pub address: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum UnwindEnd {
    #[default]
    NotTried,
    Outermost,
    /// Reached the frame limit.
    TooDeep,
    /// The unwind rules for this address have not been uploaded.
    NoTable,
    /// Any other frame that the module leaves to user space.
    Stopped,
}

/// The location of a sample's runtime frames in [`Batch::words`].
#[derive(Clone, Copy, Debug, Default)]
pub struct RuntimeSpan {
    pub first_word: u32,
    pub n_frames: u16,
    pub end: RuntimeEnd,
}

impl RuntimeSpan {
    pub fn append(words: &mut Vec<u64>, frames: &[u64], end: RuntimeEnd) -> Self {
        let first_word = words.len() as u32;
        words.extend_from_slice(frames);
        Self {
            first_word,
            n_frames: (frames.len() / 2) as u16,
            end,
        }
    }

    /// Returns the frames, innermost first: a code object's key, then the position with flags.
    #[inline]
    pub fn frames<'a>(&self, words: &'a [u64]) -> &'a [[u64; 2]] {
        &words[self.first_word as usize..].as_chunks().0[..self.n_frames.into()]
    }
}

/// How the walk of a sample's runtime frames ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RuntimeEnd {
    /// The process is not known to have a runtime.
    #[default]
    NotTried,
    Outermost,
    /// Reached the frame limit.
    TooDeep,
    /// There are no frames.
    Unknown(ReadFailure),
}

impl RuntimeEnd {
    pub fn of_python(end: u8) -> Self {
        match end {
            PYTHON_END_WHOLE => Self::Outermost,
            PYTHON_END_FULL => Self::TooDeep,
            _ => Self::Unknown(ReadFailure::Inconsistent),
        }
    }
}

pub enum Cause {
    /// A timer or counter overflow, with this weight.
    Count(u64),
    /// A major page fault at this address.
    MajorFault(u64),
    Read(Box<FileRead>),
    /// The thread is being switched out. The weight is the time until its next `SwitchIn`.
    Switch,
    /// The thread is still in the wait that its last `Switch` began, and this is its stack.
    Asleep,
    /// The thread, or an IRQ that interrupted it, wakes another thread.
    Wake {
        woken_tid: u32,
        in_interrupt: bool,
    },
}

/// A read of part of a file into the page cache.
pub struct FileRead {
    pub path: Arc<Path>,
    pub offset: u64,
    pub bytes: u64,
    /// Whether a page fault caused the read. The fault gets its own sample if the thread blocked.
    pub in_fault: bool,
}

/// A new memory mapping. It replaces any mapping that it overlaps.
#[derive(Clone)]
pub struct Mapping {
    pub range: Range<u64>,
    /// File offset of the range's start.
    pub offset: u64,
    pub backing: Backing,
}

#[derive(Clone)]
pub enum Backing {
    /// Executable and file-backed.
    Image(Arc<Image>),
    Jit(Arc<JitMap>),
    /// File-backed but not executable.
    Data(Arc<Path>),
    Anonymous,
}
