//! Splices the Python frames into a sample's native frames.
//!
//! ```text
//! native   main  ..  eval            sorted  ..  eval       PyLong_Add
//! Python                  <module> f                  key
//! ```
//!
//! The eval loop is the C function that executes bytecode. Each call of it runs a group of Python
//! frames, whose outermost is flagged as the entry frame. Calls and groups are paired innermost
//! first, since either stack may be truncated. If the Python frames are unknown, one pseudo-frame
//! says so.

use std::convert::identity;
use std::ops::Range;

use rustc_hash::FxHashMap;
use sysprof_abi::python::{PYTHON_DESCRIPTION_NS, PYTHON_IS_ENTRY, PYTHON_NO_CODE};

use super::stacks::Stacks;
use crate::code::cache::CodeCache;
use crate::code::symbols::CodeSource;
use crate::pipeline::event::RuntimeEnd;
use crate::pipeline::unwinder::UserFrames;
use crate::profile::{
    EMPTY_STACK, File, FileId, FileKind, Language, LocationId, ReadFailure, StackCursor, StackId,
    TRUNCATED, UNKNOWN, UnwindStatus,
};
use crate::runtimes::python::{CodeObject, EvalLoop, EvalPart, Interpreter};

/// Lifetime of a cached code object. The walker resends one that is in use much sooner.
const CODE_EXPIRY_NS: u64 = 8 * PYTHON_DESCRIPTION_NS;
/// Limit on cached locations. Each process has its own code object keys, so they keep growing.
const MAX_LOCATIONS: usize = 1 << 18;
/// Maximum depth of native calls from the eval loop's prologue or epilogue.
const MAX_PROLOGUE_DEPTH: usize = 2;

/// State of a thread that has run Python code. Valid for one profile only.
pub struct PythonThread {
    /// The previous sample's native callers, outermost first.
    callers: Vec<LocationId>,
    /// The previous sample's spliced user stack, innermost first.
    frames: Vec<LocationId>,
    cursor: StackCursor,
}

#[derive(Clone, Copy, PartialEq)]
enum FrameRole {
    Unclassified,
    Other,
    Jit,
    /// In the greenlet extension, which starts a new list of Python frames for its callees.
    Greenlet,
    /// Holds the location of the eval loop's first instruction.
    EvalLoop(LocationId, EvalPart),
}

/// Innermost first: a code object's key, then the bytecode offset with flags.
type PythonFrames = [[u64; 2]];

fn is_entry(frame: &[u64; 2]) -> bool {
    frame[1] & PYTHON_IS_ENTRY != 0
}

#[derive(Default)]
pub struct Splicer {
    /// Code objects by key, with the timestamp at which each was received.
    code_objects: FxHashMap<u64, (CodeObject, u64)>,
    last_sweep: u64,
    /// Keyed by code object key and bytecode offset. `None` for a hidden frame.
    locations: FxHashMap<(u64, u32), Option<LocationId>>,
    /// Indexed by [`LocationId`].
    roles: Vec<FrameRole>,
    eval_loops: FxHashMap<FileId, Option<EvalLoop>>,
    /// The eval loop calls of the current greenlet or thread, outermost first, as indices of their native frames.
    calls: Vec<Range<usize>>,
    /// The stack being built, innermost first.
    frames: Vec<LocationId>,
}

impl PythonThread {
    /// Initialises from the cursor that points at the thread's previous native callers.
    pub fn new(stacks: &Stacks, native: &StackCursor) -> Box<Self> {
        let profile = &stacks.builder.profile;
        // Skip the `[truncated]` label, which is not a caller.
        let is_code =
            |&id: &LocationId| profile.files[profile.locations[id].file].kind != FileKind::Pseudo;
        let mut callers: Vec<_> = profile.walk(native.stack()).filter(is_code).collect();
        callers.reverse();
        let mut cursor = StackCursor::default();
        cursor.restart(EMPTY_STACK);
        Box::new(Self {
            callers,
            frames: Vec::new(),
            cursor,
        })
    }
}

impl Splicer {
    /// Adds described code objects, and expires unused ones.
    pub fn add_code_objects(&mut self, mut words: &[u64], now: u64) {
        let now = now.max(self.last_sweep);
        while let Some(code) = CodeObject::parse_next(&mut words) {
            self.code_objects.insert(code.key, (code, now));
        }
        if now.saturating_sub(self.last_sweep) > CODE_EXPIRY_NS {
            self.last_sweep = now;
            let is_recent = |received: u64| now.saturating_sub(received) <= CODE_EXPIRY_NS;
            self.code_objects
                .retain(|_, &mut (_, received)| is_recent(received));
        }
        if self.locations.len() > MAX_LOCATIONS {
            self.locations.clear();
        }
    }

    pub fn clear_profile_caches(&mut self) {
        self.locations.clear();
        self.roles.clear();
        self.eval_loops.clear();
    }

    #[inline(never)]
    pub fn user_stack(
        &mut self,
        stacks: &mut Stacks,
        cache: &CodeCache,
        thread: &mut PythonThread,
        native: &UserFrames<'_>,
        (python, mut end): (&PythonFrames, RuntimeEnd),
    ) -> (StackId, UnwindStatus) {
        let callers = &mut thread.callers;
        callers.truncate(native.shared_depth);
        let changed = native.callers.iter().rev();
        callers.extend(changed.map(|&site| stacks.location(cache, site)));
        callers.push(match native.leaf {
            Some(site) => stacks.location(cache, site),
            None => stacks.pseudo_frame(UNKNOWN),
        });
        self.find_calls(stacks, cache, callers);
        let is_complete = native.status == UnwindStatus::Complete;
        if end == RuntimeEnd::Outermost && !self.fits(callers, is_complete, python) {
            end = RuntimeEnd::Unknown(ReadFailure::Inconsistent);
        }
        let is_too_deep = end == RuntimeEnd::TooDeep;
        match end {
            RuntimeEnd::NotTried => self.frames.extend(callers.iter().rev()),
            RuntimeEnd::Unknown(cause) => self.mark_unknown(stacks, callers, cause),
            _ => self.splice(stacks, callers, python, is_too_deep),
        }
        callers.pop();
        if is_too_deep || native.is_truncated() {
            self.frames.push(stacks.pseudo_frame(TRUNCATED));
        }

        let pairs = thread.frames.iter().rev().zip(self.frames.iter().rev());
        let shared = pairs.take_while(|(old, new)| old == new).count();
        std::mem::swap(&mut thread.frames, &mut self.frames);
        self.frames.clear();
        let changed = &thread.frames[..thread.frames.len() - shared];
        thread.cursor.rewind(shared);
        thread
            .cursor
            .descend(&mut stacks.builder, changed, identity);
        let status = if is_too_deep {
            UnwindStatus::TooDeep
        } else {
            native.status
        };
        (thread.cursor.stack(), status)
    }

    /// Fills `self.calls`. Here and below, `native` is outermost first.
    fn find_calls(&mut self, stacks: &mut Stacks, cache: &CodeCache, native: &[LocationId]) {
        self.calls.clear();
        let mut caller = FrameRole::Other;
        let mut is_new_list = false;
        for (index, &location) in native.iter().enumerate() {
            let role = self.role(stacks, cache, location);
            match (caller, role, self.calls.last_mut()) {
                (
                    FrameRole::EvalLoop(_, EvalPart::Function),
                    FrameRole::EvalLoop(_, EvalPart::Handler),
                    Some(call),
                ) => call.end += 1,
                (_, FrameRole::EvalLoop(..), _) => {
                    if std::mem::take(&mut is_new_list) {
                        self.calls.clear();
                    }
                    self.calls.push(index..index + 1);
                }
                (_, FrameRole::Greenlet, _) => is_new_list = true,
                _ => {}
            }
            caller = role;
        }
    }

    /// Returns whether Python frames that end in null fit the native stack. They do not if the
    /// interpreter was halfway through linking or unlinking a frame.
    fn fits(&self, native: &[LocationId], is_complete: bool, python: &PythonFrames) -> bool {
        let Some(outermost) = python.last().filter(|it| is_entry(it)) else {
            return false;
        };
        let n_groups = python.iter().filter(|it| is_entry(it)).count();
        let Some(n_unpaired) = self.calls.len().checked_sub(n_groups) else {
            return !is_complete;
        };
        // Up to 3.11, a generator that is being unlinked looks like an outermost frame.
        if n_unpaired == 0 || outermost[1] & PYTHON_NO_CODE != 0 {
            return true;
        }
        let is_module = |(code, _): &(CodeObject, u64)| code.name == "<module>";
        let has_root =
            python.len() > 1 || self.code_objects.get(&outermost[0]).is_some_and(is_module);
        has_root && self.is_in_prologue(native, n_groups)
    }

    /// Returns whether the innermost call has no Python frames yet, or none left.
    fn is_in_prologue(&self, native: &[LocationId], n_groups: usize) -> bool {
        self.calls.len() == n_groups + 1
            && native.len() - self.calls[n_groups].end <= MAX_PROLOGUE_DEPTH
    }

    /// Returns whether a call came through a perf trampoline, which names its Python function.
    fn has_trampoline(&self, native: &[LocationId], call: &Range<usize>) -> bool {
        (native[..call.start].last()).is_some_and(|it| self.roles[it.index()] == FrameRole::Jit)
    }

    /// Fills `self.frames` with the native frames, and a pseudo-frame in the innermost call.
    #[cold]
    fn mark_unknown(&mut self, stacks: &mut Stacks, native: &[LocationId], cause: ReadFailure) {
        self.frames.extend(native.iter().rev());
        if let Some(call) = self
            .calls
            .last()
            .filter(|it| !self.has_trampoline(native, it))
        {
            let frame = stacks.pseudo_frame(Language::Python.unknown_frames());
            self.frames.insert(native.len() - call.end, frame);
            *stacks
                .builder
                .profile
                .info
                .failed_reads
                .entry(cause)
                .or_default() += 1;
        }
    }

    /// Fills `self.frames` with the native and Python frames.
    fn splice(
        &mut self,
        stacks: &mut Stacks,
        native: &[LocationId],
        python: &PythonFrames,
        is_too_deep: bool,
    ) {
        let n_groups = python.iter().filter(|it| is_entry(it)).count();
        if !is_too_deep && self.is_in_prologue(native, n_groups) {
            self.calls.pop();
        }
        let mut groups = python.split_inclusive(is_entry).peekable();
        let mut n_left = native.len();
        while groups.peek().is_some()
            && let Some(call) = self.calls.pop()
        {
            self.frames.extend(native[call.end..n_left].iter().rev());
            self.add_python(stacks, groups.next().unwrap_or_default());
            if is_too_deep && groups.peek().is_none() {
                // More native frames would hide that Python frames are missing here.
                return;
            }
            // Use the eval loop's start: its exact position would only multiply the stacks.
            if let FrameRole::EvalLoop(start, _) = self.roles[native[call.start].index()] {
                self.frames.push(start);
            }
            // A perf trampoline would show the function twice.
            n_left = call.start - usize::from(self.has_trampoline(native, &call));
        }
        self.frames.extend(native[..n_left].iter().rev());
        // The native stack ended early. The remaining Python frames are its callers.
        for group in groups {
            self.add_python(stacks, group);
        }
    }

    #[inline(always)]
    fn add_python(&mut self, stacks: &mut Stacks, frames: &PythonFrames) {
        for &[key, position] in frames {
            if position & PYTHON_NO_CODE != 0 {
                continue;
            }
            let location = match self.locations.get(&(key, position as u32)) {
                Some(&location) => location,
                None => self.new_location(stacks, key, position),
            };
            self.frames.extend(location);
        }
    }

    #[cold]
    fn new_location(&mut self, stacks: &mut Stacks, key: u64, position: u64) -> Option<LocationId> {
        // The code object was unreadable, or was sent with a sample that was lost.
        let Some((code, _)) = self.code_objects.get(&key) else {
            return Some(stacks.pseudo_frame(UNKNOWN));
        };
        let location = (!code.is_init_shim()).then(|| {
            let kind = FileKind::runtime(Language::Python, &code.name);
            let file = stacks.builder.file(File::new(kind, &code.path));
            let line = code.line(position).unwrap_or(0);
            stacks.builder.location(file, line.into())
        });
        self.locations.insert((key, position as u32), location);
        location
    }

    #[inline(always)]
    fn role(&mut self, stacks: &mut Stacks, cache: &CodeCache, location: LocationId) -> FrameRole {
        match self.roles.get(location.index()) {
            Some(&role) if role != FrameRole::Unclassified => role,
            _ => self.classify(stacks, cache, location),
        }
    }

    #[cold]
    fn classify(&mut self, stacks: &mut Stacks, cache: &CodeCache, id: LocationId) -> FrameRole {
        let builder = &mut stacks.builder;
        let location = &builder.profile.locations[id];
        let file = &builder.profile.files[location.file];
        let eval_loop = self.eval_loops.entry(location.file).or_insert_with(|| {
            let (_, source) = cache.sampled_files().find(|&(entry, _)| entry == file)?;
            let CodeSource::Image(image) = source else {
                return None;
            };
            Some(Interpreter::of(image).ok()?.eval_loop(image))
        });
        let part = eval_loop
            .as_ref()
            .and_then(|it| Some((it.start, it.part_at(location.offset)?)));
        let role = match part {
            Some((start, part)) => {
                FrameRole::EvalLoop(builder.location(location.file, start), part)
            }
            _ if file.kind.is_jit() => FrameRole::Jit,
            _ if file.short_name().starts_with("_greenlet") => FrameRole::Greenlet,
            _ => FrameRole::Other,
        };
        if id.index() >= self.roles.len() {
            self.roles
                .resize(2 * id.index() + 1, FrameRole::Unclassified);
        }
        self.roles[id.index()] = role;
        role
    }
}
