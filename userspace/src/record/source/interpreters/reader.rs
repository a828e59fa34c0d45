//! Reads a thread's Python frames from outside its process, with the kernel module's walker. The
//! caller must establish that the thread did not run meanwhile.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use sysprof_abi::python::SysprofPython;
use sysprof_abi::runtimes::python::{WORKSPACE_WORDS, Walk};

use super::memory::{RemoteMemory, WorkingSet};
use crate::pipeline::event::RuntimeEnd;
use crate::profile::ReadFailure;
use crate::record::host::clock::now;
use crate::record::host::procfs;

/// The cache of threads is emptied at this size, as no exit is reported to it.
const MAX_THREADS: usize = 4096;
/// A thread that runs no Python code is searched for in vain. If that touches more blocks of
/// memory than this, as with many threads, the next search waits for `SEARCH_PAUSE_NS` per block.
const SMALL_SEARCH_BLOCKS: usize = 64;
/// About 50 times what it takes to fetch a block.
const SEARCH_PAUSE_NS: u64 = 75_000;

/// A process that runs an interpreter.
pub struct Process {
    pub layout: SysprofPython,
    /// The timestamp from which holders know the process.
    pub found_at: u64,
    /// Set by the first read that is denied. No other is tried, since the kernel logs each.
    pub denial: OnceLock<ReadFailure>,
}

/// The result of one walk: two words per frame, and how it ended.
pub struct Frames {
    pub words: Vec<u64>,
    pub end: RuntimeEnd,
}

impl Frames {
    pub fn unknown(cause: ReadFailure) -> Self {
        Self {
            words: Vec::new(),
            end: RuntimeEnd::Unknown(cause),
        }
    }
}

#[derive(Default)]
struct Thread {
    /// The ID in the thread's own PID namespace.
    inner_id: Option<u32>,
    state: AtomicU64,
    working_set: WorkingSet,
    next_search: u64,
}

pub struct FrameReader {
    /// The code objects that walks have described, for [`crate::pipeline::event::Batch`].
    pub descriptions: Vec<u64>,
    workspace: Vec<AtomicU64>,
    bytes: Vec<u8>,
    /// Keyed by tid and the process's salt, which changes on `exec`.
    threads: FxHashMap<(u32, u64), Thread>,
}

impl FrameReader {
    pub fn new() -> Self {
        Self {
            descriptions: Vec::new(),
            workspace: (0..WORKSPACE_WORDS).map(|_| AtomicU64::new(0)).collect(),
            bytes: Vec::new(),
            threads: FxHashMap::default(),
        }
    }

    /// Reads a thread's frames. `check` may read more of the memory, in the same system call.
    pub fn read(
        &mut self,
        process: &Process,
        tid: u32,
        check: impl FnOnce(&mut RemoteMemory<'_>),
    ) -> Frames {
        if let Some(&cause) = process.denial.get() {
            return Frames::unknown(cause);
        }
        if self.threads.len() >= MAX_THREADS {
            self.threads.clear();
        }
        let thread = self.threads.entry((tid, process.layout.salt)).or_default();
        let mut memory = RemoteMemory::new(tid, &mut thread.working_set, &mut self.bytes);
        check(&mut memory);
        let began = now();
        let known_state = thread.state.load(Relaxed);
        let mut walk = || {
            if thread.inner_id.is_none() {
                thread.inner_id = Some(procfs::innermost_id(tid)?);
            }
            let read = |address, into: &[AtomicU64]| {
                memory.read(address, into, |to, word| to.store(word, Relaxed))
            };
            let walk = Walk::new(&process.layout, &self.workspace, began, read)?;
            walk.of_thread_id(thread.inner_id?, &thread.state)
        };
        let may_walk = began >= thread.next_search;
        let walked = may_walk.then(&mut walk).flatten();
        if memory.is_denied {
            return Frames::unknown(*process.denial.get_or_init(|| denial_cause(tid)));
        }
        let n_blocks = thread.working_set.n_blocks();
        // A search touches every thread's state, which the next walk does not need.
        if walked.is_none() || thread.state.load(Relaxed) != known_state {
            thread.working_set = WorkingSet::default();
        }
        let Some(walked) = walked else {
            if may_walk {
                let n_extra = n_blocks.saturating_sub(SMALL_SEARCH_BLOCKS) as u64;
                thread.next_search = began + n_extra * SEARCH_PAUSE_NS;
                // The tid may have been reused, by a thread with another inner ID.
                thread.inner_id.take_if(|&mut id| id != tid);
            }
            return Frames::unknown(ReadFailure::Inconsistent);
        };
        let load = |word: &AtomicU64| word.load(Relaxed);
        self.descriptions
            .extend(walked.descriptions.iter().map(load));
        Frames {
            words: walked.frames.iter().map(load).collect(),
            end: RuntimeEnd::of_python(walked.end),
        }
    }
}

/// Yama restricts only access to memory, whereas the other checks also hide `/proc/TID/exe`.
fn denial_cause(tid: u32) -> ReadFailure {
    let is_ours = std::fs::read_link(format!("/proc/{tid}/exe")).is_ok();
    match procfs::sysctl("yama/ptrace_scope") {
        Some(1..) if is_ours => ReadFailure::Yama,
        _ => ReadFailure::Denied,
    }
}
