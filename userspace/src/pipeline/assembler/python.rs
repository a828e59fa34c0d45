//! Splices the Python frames that the module walked into a sample's native frames.
//!
//! ```text
//! native   main  ..  eval            sorted  ..  eval       PyLong_Add
//! Python                  <module> f                  key
//! ```
//!
//! Each call of the eval loop runs a stretch of Python frames, whose outermost one is marked. Calls
//! and stretches are paired from the inner end, since the outer end of either may be missing.

use std::convert::identity;

use rustc_hash::FxHashMap;
use sysprof_abi::python::{PYTHON_DESCRIPTION_NS, PYTHON_IS_ENTRY, PYTHON_NO_CODE};

use super::stacks::Stacks;
use crate::code::cache::CodeCache;
use crate::code::python::{Description, EvalLoop, Interpreter};
use crate::code::symbols::CodeSource;
use crate::pipeline::event::PythonFrames;
use crate::pipeline::unwinder::UserFrames;
use crate::profile::{
    EMPTY_STACK, FileId, FileKind, LocationId, StackCursor, StackEnd, StackId, TRUNCATED, UNKNOWN,
    python,
};

/// The module describes code that is in use again well within this time.
const DESCRIPTION_LIFE_NS: u64 = 8 * PYTHON_DESCRIPTION_NS;
/// Keys differ from process to process, so in a long recording those that are known have to go.
const MAX_PLACES: usize = 1 << 18;
/// While the eval loop is being entered or left, it calls no deeper than this.
const MAX_PROLOGUE_DEPTH: usize = 2;

/// What is remembered of a thread that has run Python. It holds for one profile only.
pub struct PythonThread {
    /// Its last native callers, outermost first.
    callers: Vec<LocationId>,
    /// Its last user stack, innermost first.
    frames: Vec<LocationId>,
    cursor: StackCursor,
}

/// What a native frame is to the splicing.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Unexamined,
    Other,
    Generated,
    /// With the location of the loop's start.
    EvalLoop(LocationId),
}

#[derive(Default)]
pub struct Splicer {
    /// By key, with the time at which each came.
    descriptions: FxHashMap<u64, (Description, u64)>,
    last_sweep: u64,
    /// By a frame's key and instruction. Nothing for a frame that is not shown.
    places: FxHashMap<(u64, u32), Option<LocationId>>,
    /// By [`LocationId`].
    roles: Vec<Role>,
    eval_loops: FxHashMap<FileId, Option<EvalLoop>>,
    /// The stack at hand, innermost first.
    frames: Vec<LocationId>,
}

impl PythonThread {
    /// Takes over from a cursor that is at the thread's last native callers.
    pub fn new(stacks: &Stacks, native: &StackCursor) -> Box<Self> {
        let profile = &stacks.builder.profile;
        // The label of a truncated stack is no caller.
        let is_code =
            |&id: &LocationId| profile.files[profile.locations[id].file].kind != FileKind::Label;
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
    /// Takes in descriptions of code objects, and forgets those that are out of use.
    pub fn learn(&mut self, mut words: &[u64], now: u64) {
        while let Some(description) = Description::take(&mut words) {
            self.descriptions
                .insert(description.key, (description, now));
        }
        if now.saturating_sub(self.last_sweep) > DESCRIPTION_LIFE_NS {
            self.last_sweep = now;
            let is_recent = |came: u64| now.saturating_sub(came) <= DESCRIPTION_LIFE_NS;
            self.descriptions
                .retain(|_, &mut (_, came)| is_recent(came));
        }
        if self.places.len() > MAX_PLACES {
            self.places.clear();
        }
    }

    pub fn forget_profile(&mut self) {
        self.places.clear();
        self.roles.clear();
        self.eval_loops.clear();
    }

    /// The sample's user stack, and how it ends.
    #[inline(never)]
    pub fn user_stack(
        &mut self,
        stacks: &mut Stacks,
        cache: &CodeCache,
        thread: &mut PythonThread,
        native: &UserFrames<'_>,
        python: PythonFrames<'_>,
    ) -> (StackId, StackEnd) {
        let callers = &mut thread.callers;
        callers.truncate(native.shared);
        let changed = native.callers.iter().rev();
        callers.extend(changed.map(|&site| stacks.location(cache, site)));
        callers.push(match native.leaf {
            Some(site) => stacks.location(cache, site),
            None => stacks.label(UNKNOWN),
        });
        self.splice(stacks, cache, callers, python);
        callers.pop();
        if python.is_cut || native.is_truncated() {
            self.frames.push(stacks.label(TRUNCATED));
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
        let end = if python.is_cut {
            StackEnd::TooDeep
        } else {
            native.end
        };
        (thread.cursor.stack(), end)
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
            if matches!(self.role(stacks, cache, location), Role::EvalLoop(_)) {
                n_calls += 1;
                innermost_call = index;
            }
        }
        let is_entry = |frame: &[u64; 2]| frame[1] & PYTHON_IS_ENTRY != 0;
        let n_stretches = python.frames.iter().filter(|it| is_entry(it)).count();
        // A call that has only begun, or is about to return, has no frames in the thread's list.
        let is_between_frames = n_calls == n_stretches + 1
            && !python.is_cut
            && native.len() - 1 - innermost_call <= MAX_PROLOGUE_DEPTH;
        let paired = if is_between_frames {
            innermost_call
        } else {
            native.len()
        };
        self.frames.extend(native[paired..].iter().rev());

        let mut stretches = python.frames.split_inclusive(is_entry).peekable();
        let mut is_after_call = false;
        for &location in native[..paired].iter().rev() {
            let role = self.roles[location.index()];
            if let Role::EvalLoop(start) = role
                && let Some(stretch) = stretches.next()
            {
                self.add_python(stacks, stretch);
                if python.is_cut && stretches.peek().is_none() {
                    // Further native frames would hide that Python's are missing here.
                    return;
                }
                // Where in the loop it was says nothing of the program, and would multiply stacks.
                self.frames.push(start);
                is_after_call = true;
                continue;
            }
            // The process's own trampoline for perf would show the function twice.
            if !(is_after_call && role == Role::Generated) {
                self.frames.push(location);
            }
            is_after_call = false;
        }
        // The native stack ended early, but these are callers of all of it.
        for stretch in stretches {
            self.add_python(stacks, stretch);
        }
    }

    #[inline(always)]
    fn add_python(&mut self, stacks: &mut Stacks, frames: &[[u64; 2]]) {
        for &[key, place] in frames {
            if place & PYTHON_NO_CODE != 0 {
                continue;
            }
            let location = match self.places.get(&(key, place as u32)) {
                Some(&location) => location,
                None => self.new_place(stacks, key, place),
            };
            self.frames.extend(location);
        }
    }

    #[cold]
    fn new_place(&mut self, stacks: &mut Stacks, key: u64, place: u64) -> Option<LocationId> {
        // Its names were unreadable, or came with a sample that was lost.
        let Some((code, _)) = self.descriptions.get(&key) else {
            return Some(stacks.label(UNKNOWN));
        };
        let location = (!code.is_internal()).then(|| {
            let file = (stacks.builder).file(python::function_file(&code.name, &code.path));
            let line = code.line(place).unwrap_or(0);
            stacks.builder.location(file, line.into())
        });
        self.places.insert((key, place as u32), location);
        location
    }

    #[inline(always)]
    fn role(&mut self, stacks: &mut Stacks, cache: &CodeCache, location: LocationId) -> Role {
        match self.roles.get(location.index()) {
            Some(&role) if role != Role::Unexamined => role,
            _ => self.examine(stacks, cache, location),
        }
    }

    #[cold]
    fn examine(&mut self, stacks: &mut Stacks, cache: &CodeCache, id: LocationId) -> Role {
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
                Role::EvalLoop(builder.location(location.file, eval_loop.start))
            }
            _ if file.kind == FileKind::Jit => Role::Generated,
            _ => Role::Other,
        };
        if id.index() >= self.roles.len() {
            self.roles.resize(2 * id.index() + 1, Role::Unexamined);
        }
        self.roles[id.index()] = role;
        role
    }
}
