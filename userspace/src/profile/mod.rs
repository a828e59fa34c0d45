//! A profile: samples, the stacks they share, and the names of the places on those stacks.
//!
//! The recorder and every importer fill one in through [`Builder`]; a capture stores one; every
//! view reads one. Tables refer to one another by index, and every index is valid.
//!
//! ```text
//! Sample -> Node -> Node -> ..        (leaf to root)
//!            `-> Location -> Frame.. -> Function
//!                   `-> File
//! ```

mod builder;
pub mod capture;
mod copier;
mod cursor;
mod ids;
mod info;
mod labels;
pub mod name;
mod node_index;
mod process;
pub mod python;
mod redaction;
mod setup;
mod stamp;
mod totals;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub use builder::Builder;
pub use copier::Copier;
pub use cursor::StackCursor;
pub use ids::{
    EMPTY_STACK, FileId, FunctionId, LocationId, NO_LOCATION, ProcessId, StackId, ThreadId,
};
pub use info::{EventKind, Info, Losses, Tally, Unit, Unwinding};
pub use labels::{Labels, Origin, ThreadLabels, labels_as_text};
pub use name::Name;
pub use process::{Process, Wake};
pub use setup::{Setup, Usage};
pub use stamp::{Anchor, Stamp};
pub use totals::Totals;

/// The label at the root of a stack whose outer frames were cut.
pub const TRUNCATED: &str = "[truncated]";
/// A frame at an address of which nothing is known.
pub const UNKNOWN: &str = "[unknown]";
/// The kernel's file, and its one frame where its addresses are hidden.
pub const KERNEL: &str = "[kernel]";
/// The last frame of a thread that was running a virtual machine's guest.
pub const GUEST: &str = "[guest]";
/// The last frame of a thread that gave up the CPU.
pub const SLEEPING: &str = "[sleeping]";
/// The last frame of a thread that had the CPU taken from it.
pub const PREEMPTED: &str = "[preempted]";
/// The last frame of a fault that read from swap.
pub const SWAP: &str = "[swap]";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub info: Info,
    pub threads: Vec<Thread>,
    pub files: Vec<File>,
    pub functions: Vec<Function>,
    pub locations: Vec<Location>,
    /// A node's parent comes before it.
    pub stacks: Vec<Node>,
    /// Roughly in order of time.
    pub samples: Vec<Sample>,
    /// Empty where the source does not tell of them.
    pub processes: Vec<Process>,
    /// Roughly in order of time. Like samples, they may be taken away once they are written.
    pub wakes: Vec<Wake>,
}

impl Profile {
    /// How many samples it holds, of all events.
    pub fn sample_count(&self) -> u64 {
        let weighed = self.samples.iter().filter(|sample| sample.weight > 0);
        weighed.map(|sample| u64::from(sample.count)).sum()
    }

    /// The locations of a stack, innermost first.
    pub fn walk(&self, stack: StackId) -> impl Iterator<Item = LocationId> + '_ {
        let node = |id: StackId| self.stacks.get(id.index());
        std::iter::successors(node(stack), move |child| node(child.parent))
            .map(|node| node.location)
    }
}

/// How much of a profile a loader has to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Samples alike in thread, CPU, event, stack and end may be merged, and lose their times.
    /// Wakes may be left out.
    Totals,
    /// Every sample, with its time.
    Timeline,
}

/// A thread under the names that it had when it was sampled; after `exec` it is another entry.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Thread {
    pub pid: u32,
    pub tid: u32,
    /// Empty where the source names no process, as in folded text.
    pub process: Name,
    pub name: Name,
    /// Its process's entry, if there is one.
    pub process_id: Option<ProcessId>,
}

/// What a location lies in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct File {
    pub kind: FileKind,
    /// Raw bytes, for opening. Print [`File::name`] or [`File::short_name`].
    pub path: PathBuf,
    /// For a Python function, its qualified name.
    pub build_id: Vec<u8>,
    pub stamp: Stamp,
    /// With these, a debug file alone is enough to name an offset.
    pub segments: Vec<Segment>,
    pub symbol_status: SymbolStatus,
}

/// A `PT_LOAD` program header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Segment {
    pub offset: u64,
    pub size: u64,
    pub address: u64,
}

impl File {
    pub fn new(kind: FileKind, path: impl AsRef<[u8]>) -> Self {
        Self {
            kind,
            path: OsStr::from_bytes(path.as_ref()).into(),
            ..Self::default()
        }
    }

    pub fn name(&self) -> Name {
        Name::new(self.path.as_os_str().as_bytes())
    }

    pub fn short_name(&self) -> Name {
        Name::new(
            self.path
                .file_name()
                .unwrap_or(self.path.as_os_str())
                .as_bytes(),
        )
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum FileKind {
    /// A program, a library or the vDSO. Offsets are file offsets.
    #[default]
    Program,
    /// The kernel and its modules. Offsets are addresses.
    Kernel,
    /// Code generated by one process. Offsets are addresses.
    Jit,
    /// Not code but a remark, such as `[truncated]` or `[unknown]`. The path is its text.
    Label,
    /// A file that was read from disk, as the last frame. Offsets are file offsets.
    Data,
    /// Python's source, as [`python`] describes it. Offsets are lines.
    Python,
}

/// How looking for a file's names went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum SymbolStatus {
    /// Nobody has looked.
    #[default]
    Pending,
    Found,
    /// Only the exported functions have names.
    Stripped,
    Missing,
    /// What is at the path is not what ran.
    Changed,
    Damaged,
    /// The kernel hides its addresses from this user.
    Hidden,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    /// Demangled, without any `_[k]` suffix.
    pub name: Name,
    pub file: FileId,
    /// False for a placeholder such as `libc.so.6+0x27180` or `[unknown]`.
    pub named: bool,
}

/// One instruction; for a caller, a byte of its call instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub file: FileId,
    pub offset: u64,
    /// The function that holds the instruction, then those inlined into it, outermost first.
    /// Empty only until the profile has been given names.
    pub frames: Vec<Frame>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub function: FunctionId,
    pub inlined: bool,
    /// The source file and line that this frame is at.
    pub source: Option<(Name, u32)>,
}

/// A stack: its innermost location, and the stack that called it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub parent: StackId,
    pub location: LocationId,
}

/// One sample, or several alike that were merged because their times are of no interest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// In this order, the fields of the context are one word.
#[repr(C)]
pub struct Sample {
    /// Microseconds since the recording began.
    pub time: u64,
    /// In the event's [`Unit`], for all `count` samples together. Zero if only `bytes` matters.
    pub weight: u64,
    /// Bytes read from disk, where known.
    pub bytes: u64,
    /// Zero for a piece of a wait that goes on from the thread's last piece.
    pub count: u32,
    pub stack: StackId,
    pub thread: ThreadId,
    pub cpu: u16,
    /// An index into [`Info::events`].
    pub event: u8,
    pub end: StackEnd,
}

impl Sample {
    /// One sample of the first event, of weight 1.
    pub fn new(thread: ThreadId, stack: StackId) -> Self {
        let end = StackEnd::Unknown;
        Self {
            time: 0,
            weight: 1,
            bytes: 0,
            count: 1,
            thread,
            stack,
            cpu: 0,
            event: 0,
            end,
        }
    }

    /// Its thread, CPU, event and end, as one number.
    #[inline]
    pub fn context(&self) -> u64 {
        u64::from(self.thread.0)
            | u64::from(self.cpu) << 32
            | u64::from(self.event) << 48
            | (self.end as u64) << 56
    }
}

/// What is known of the outer end of a sample's user stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StackEnd {
    /// A frame-pointer chain or an imported stack: only the names can tell whether it is whole.
    Unknown,
    /// The unwind tables say that the outermost frame has no caller.
    Whole,
    /// There were more frames than the limit.
    TooDeep,
    /// The stack is larger than the part that was copied.
    PastWindow,
    /// Neither tables nor a frame pointer led on.
    Broken,
    /// A kernel thread, or a process in the middle of `exec` or exit.
    NoUserStack,
}
