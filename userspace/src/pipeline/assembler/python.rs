//! Splices the Python frames that the kernel module walked into a sample's native frames.
//!
//! ```text
//! native   main  ..  eval            sorted  ..  eval       PyLong_Add
//! Python                  <module> f                  key
//! ```
//!
//! The eval loop is the C function that executes bytecode. Each call of it runs a group of Python
//! frames, whose outermost is flagged as the entry frame. Calls and groups are paired innermost
//! first, since either stack may be truncated.

use std::convert::identity;

use rustc_hash::FxHashMap;
use sysprof_abi::python::{PYTHON_DESCRIPTION_NS, PYTHON_IS_ENTRY, PYTHON_NO_CODE};

use super::stacks::Stacks;
use crate::code::cache::CodeCache;
use crate::code::python::{CodeObject, EvalLoop, Interpreter};
use crate::code::symbols::CodeSource;
use crate::pipeline::event::PythonFrames;
use crate::pipeline::unwinder::UserFrames;
use crate::profile::{
    EMPTY_STACK, FileId, FileKind, LocationId, StackCursor, StackId, TRUNCATED, UNKNOWN,
    UnwindStatus, python,
};

/// Lifetime of a cached code object. The kernel module resends one that is in use much sooner.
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
    /// Holds the location of the eval loop's first instruction.
    EvalLoop(LocationId),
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
    /// Adds code objects from the kernel module, and expires unused ones.
    pub fn add_code_objects(&mut self, mut words: &[u64], now: u64) {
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
        python: PythonFrames<'_>,
    ) -> (StackId, UnwindStatus) {
        let callers = &mut thread.callers;
        callers.truncate(native.shared_depth);
        let changed = native.callers.iter().rev();
        callers.extend(changed.map(|&site| stacks.location(cache, site)));
        callers.push(match native.leaf {
            Some(site) => stacks.location(cache, site),
            None => stacks.pseudo_frame(UNKNOWN),
        });
        self.splice(stacks, cache, callers, python);
        callers.pop();
        if python.is_truncated || native.is_truncated() {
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
        let status = if python.is_truncated {
            UnwindStatus::TooDeep
        } else {
            native.status
        };
        (thread.cursor.stack(), status)
    }

    /// Fills `self.frames`. `native` is outermost first.
    fn splice(
        &mut self,
        stacks: &mut Stacks,
        cache: &CodeCache,
        native: &[LocationId],
        python: PythonFrames<'_>,
    ) {
        self.frames.clear();
        if python.frames.is_empty() {
            return self.frames.extend(native.iter().rev());
        }
        let mut n_calls = 0;
        let mut innermost_call = 0;
        for (index, &location) in native.iter().enumerate() {
            if matches!(self.role(stacks, cache, location), FrameRole::EvalLoop(_)) {
                n_calls += 1;
                innermost_call = index;
            }
        }
        let is_entry = |frame: &[u64; 2]| frame[1] & PYTHON_IS_ENTRY != 0;
        let n_groups = python.frames.iter().filter(|it| is_entry(it)).count();
        // An eval loop call in its prologue or epilogue has no Python frames yet, or none left.
        let is_in_prologue = n_calls == n_groups + 1
            && !python.is_truncated
            && native.len() - 1 - innermost_call <= MAX_PROLOGUE_DEPTH;
        let paired = if is_in_prologue {
            innermost_call
        } else {
            native.len()
        };
        self.frames.extend(native[paired..].iter().rev());

        let mut groups = python.frames.split_inclusive(is_entry).peekable();
        let mut follows_eval = false;
        for &location in native[..paired].iter().rev() {
            let role = self.roles[location.index()];
            if let FrameRole::EvalLoop(start) = role
                && let Some(group) = groups.next()
            {
                self.add_python(stacks, group);
                if python.is_truncated && groups.peek().is_none() {
                    // More native frames would hide that Python frames are missing here.
                    return;
                }
                // Use the eval loop's start: its exact position would only multiply the stacks.
                self.frames.push(start);
                follows_eval = true;
                continue;
            }
            // Skip CPython's perf trampoline, which would show the function twice.
            if !(follows_eval && role == FrameRole::Jit) {
                self.frames.push(location);
            }
            follows_eval = false;
        }
        // The native stack ended early. The remaining Python frames are its callers.
        for group in groups {
            self.add_python(stacks, group);
        }
    }

    #[inline(always)]
    fn add_python(&mut self, stacks: &mut Stacks, frames: &[[u64; 2]]) {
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
            let file = (stacks.builder).file(python::function_file(&code.name, &code.path));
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
        let role = match eval_loop {
            Some(eval_loop) if eval_loop.contains(location.offset) => {
                FrameRole::EvalLoop(builder.location(location.file, eval_loop.start))
            }
            _ if file.kind == FileKind::Jit => FrameRole::Jit,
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
