//! The in-memory profile: samples, their deduplicated stacks, and the symbols of their frames.
//!
//! The recorder and every importer fill one in through [`Builder`], a capture (our file format)
//! stores one, and every view reads one. Tables refer to each other by index, always in bounds.
//!
//! ```text
//! Sample -> Node -> Node -> ..        (leaf to root)
//!            `-> Location -> Frame.. -> Function
//!                   `-> File
//! ```

mod builder;
pub mod capture;
mod clip;
mod copier;
mod cursor;
mod file;
mod ids;
mod info;
mod labels;
pub mod language;
pub mod name;
mod node_index;
mod process;
mod redaction;
mod setup;
mod totals;

pub use builder::Builder;
pub use copier::Copier;
pub use cursor::StackCursor;
pub use file::{File, FileKind, FileStamp, RelocSymbol, Segment, SymbolStatus};
pub use ids::{
    EMPTY_STACK, FileId, FunctionId, LocationId, NO_LOCATION, ProcessId, StackId, ThreadId,
};
pub use info::{
    ALL_PROCESSES, EventKind, Info, Losses, RecordingStats, Semantics, Unit, UnwindStats,
};
pub use labels::{Labels, Origin, ThreadLabels, labels_as_text};
pub use language::{Language, ReadFailure};
pub use name::Name;
pub use process::{Process, Wakeup};
pub use setup::{Setup, Usage};
pub use totals::Totals;

/// Pseudo-frame at the root of a stack whose outer frames are missing.
pub const TRUNCATED: &str = "[truncated]";
/// Pseudo-frame for an address that cannot be attributed to any file.
pub const UNKNOWN: &str = "[unknown]";
/// Pseudo-frame in place of the stack of a wait that could not be read.
pub const UNREAD: &str = "[stack not read]";
/// Path of the kernel's [`File`], and the only kernel frame if kernel addresses are hidden.
pub const KERNEL: &str = "[kernel]";
/// Leaf pseudo-frame of a thread that was running a VM guest.
pub const GUEST: &str = "[guest]";
/// Leaf pseudo-frame of a thread that blocked.
pub const SLEEPING: &str = "[sleeping]";
/// Leaf pseudo-frame of a thread that was preempted.
pub const PREEMPTED: &str = "[preempted]";
/// Leaf pseudo-frame of a page fault that read from swap.
pub const SWAP: &str = "[swap]";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub info: Info,
    pub threads: Vec<Thread>,
    pub files: Vec<File>,
    pub functions: Vec<Function>,
    pub locations: Vec<Location>,
    /// The prefix tree of all stacks. Parents precede their children.
    pub stacks: Vec<Node>,
    /// Roughly in timestamp order.
    pub samples: Vec<Sample>,
    /// Empty if the input has no process information.
    pub processes: Vec<Process>,
    /// Roughly in timestamp order. Like samples, they may be removed once written to a capture.
    pub wakeups: Vec<Wakeup>,
}

impl Profile {
    /// Returns the number of samples, over all events.
    pub fn sample_count(&self) -> u64 {
        let weighted = self.samples.iter().filter(|sample| sample.weight > 0);
        weighted.map(|sample| u64::from(sample.count)).sum()
    }

    /// Iterates over the locations of a stack, innermost first.
    pub fn walk(&self, stack: StackId) -> impl Iterator<Item = LocationId> + '_ {
        let node = |id: StackId| self.stacks.get(id.index());
        std::iter::successors(node(stack), move |child| node(child.parent))
            .map(|node| node.location)
    }
}

/// How much per-sample detail a loader must keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Samples that differ only in timestamp may be aggregated, and wake-ups may be omitted.
    Totals,
    /// Every sample is kept, with its timestamp.
    Timeline,
}

/// A thread and its comm at the time of sampling. After `exec` it gets a new entry.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Thread {
    pub pid: u32,
    pub tid: u32,
    /// The process's comm. Empty if the input has none, as in folded stacks.
    pub process: Name,
    pub name: Name,
    pub process_id: Option<ProcessId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    /// Demangled, without any `_[k]` suffix.
    pub name: Name,
    pub file: FileId,
    /// False for a placeholder such as `libc.so.6+0x27180` or `[unknown]`.
    pub has_symbol: bool,
}

/// One instruction. For a caller, the offset points into its call instruction.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub file: FileId,
    pub offset: u64,
    /// The containing function, then its inlined callees, outermost first. Empty until symbolized.
    pub frames: Vec<Frame>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub function: FunctionId,
    pub inlined: bool,
    /// Source file and line number.
    pub source: Option<(Name, u32)>,
}

/// A stack, stored as its innermost location and its caller's stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub parent: StackId,
    pub location: LocationId,
}

/// One sample, or an aggregate of samples that differ only in timestamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// This field order lets `packed_fields` compile to a single load.
#[repr(C)]
pub struct Sample {
    /// Microseconds since the recording began.
    pub time: u64,
    /// Total weight of all `count` samples, in the event's [`Unit`]. Zero in a sample that only
    /// reports `bytes`.
    pub weight: u64,
    /// Bytes read from disk, if known.
    pub bytes: u64,
    /// Number of samples. Zero if this continues the thread's previous wait (off-CPU interval).
    pub count: u32,
    pub stack: StackId,
    pub thread: ThreadId,
    pub cpu: u16,
    /// An index into [`Info::events`].
    pub event: u8,
    pub status: UnwindStatus,
}

impl Sample {
    /// Returns one sample of the first event, with weight 1.
    pub fn new(thread: ThreadId, stack: StackId) -> Self {
        let status = UnwindStatus::Unknown;
        Self {
            time: 0,
            weight: 1,
            bytes: 0,
            count: 1,
            thread,
            stack,
            cpu: 0,
            event: 0,
            status,
        }
    }

    /// Packs `thread`, `cpu`, `event` and `status` into one word, for fast comparison.
    #[inline]
    pub fn packed_fields(&self) -> u64 {
        u64::from(self.thread.0)
            | u64::from(self.cpu) << 32
            | u64::from(self.event) << 48
            | (self.status as u64) << 56
    }
}

/// Why unwinding of a sample's user stack stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnwindStatus {
    /// The stack was imported, or follows a frame-pointer chain, so only its symbols show whether
    /// it is complete.
    Unknown,
    /// The CFI marks the outermost frame as having no caller.
    Complete,
    /// The frame limit was reached.
    TooDeep,
    /// The stack extends beyond the stack copy.
    PastStackCopy,
    /// Neither CFI nor a frame pointer led to a caller.
    Broken,
    /// A kernel thread, or a process in the middle of `exec` or exit.
    NoUserStack,
}
