//! Fills in a profile, keeping each thread, file, function, location and stack once.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::node_index::NodeIndex;
use super::{
    File, FileId, FileKind, Frame, Function, FunctionId, Info, Location, LocationId, NO_LOCATION,
    Node, Process, ProcessId, Profile, StackId, Thread, ThreadId, UNKNOWN,
};

#[derive(Default)]
pub struct Builder {
    /// Append samples here directly; add to the other tables through the methods.
    pub profile: Profile,
    threads: FxHashMap<Thread, ThreadId>,
    processes: FxHashMap<(u32, Option<u64>), ProcessId>,
    files: FxHashMap<File, FileId>,
    functions: FxHashMap<Function, FunctionId>,
    addresses: FxHashMap<(FileId, u64), LocationId>,
    named: FxHashMap<Frame, LocationId>,
    stacks: NodeIndex,
}

/// The index of `key`, after adding the row that `make` gives if it is new.
fn intern<K: Eq + Hash, T, Id: Copy>(
    index: &mut FxHashMap<K, Id>,
    table: &mut Vec<T>,
    id: impl FnOnce(usize) -> Id,
    key: K,
    make: impl FnOnce(&K) -> T,
) -> Id {
    *index.entry(key).or_insert_with_key(|key| {
        table.push(make(key));
        id(table.len() - 1)
    })
}

impl Builder {
    pub fn new(info: Info) -> Self {
        Self {
            profile: Profile {
                info,
                ..Profile::default()
            },
            ..Self::default()
        }
    }

    pub fn thread(&mut self, thread: Thread) -> ThreadId {
        intern(
            &mut self.threads,
            &mut self.profile.threads,
            ThreadId::new,
            thread,
            Thread::clone,
        )
    }

    /// Adds a process, or replaces the one of the same pid and start with what is known now.
    pub fn process(&mut self, process: Process) -> ProcessId {
        let id = intern(
            &mut self.processes,
            &mut self.profile.processes,
            ProcessId::new,
            (process.pid, process.start),
            |_| Process::default(),
        );
        self.profile.processes[id] = process;
        id
    }

    /// Whether there is an entry that [`Self::process`] would replace.
    pub fn has_process(&self, process: &Process) -> bool {
        self.processes.contains_key(&(process.pid, process.start))
    }

    pub fn file(&mut self, file: File) -> FileId {
        intern(
            &mut self.files,
            &mut self.profile.files,
            FileId::new,
            file,
            File::clone,
        )
    }

    pub fn find_file(&self, file: &File) -> Option<FileId> {
        self.files.get(file).copied()
    }

    pub fn function(&mut self, function: Function) -> FunctionId {
        intern(
            &mut self.functions,
            &mut self.profile.functions,
            FunctionId::new,
            function,
            Function::clone,
        )
    }

    /// The location at an offset in a file, to be named later.
    pub fn location(&mut self, file: FileId, offset: u64) -> LocationId {
        let unnamed = |_: &_| Location {
            file,
            offset,
            frames: Vec::new(),
        };
        intern(
            &mut self.addresses,
            &mut self.profile.locations,
            LocationId::new,
            (file, offset),
            unnamed,
        )
    }

    /// A location known only by its function, as in formats that hold names and no addresses.
    pub fn named_location(&mut self, function: Function, inlined: bool) -> LocationId {
        let file = function.file;
        let frame = Frame {
            function: self.function(function),
            inlined,
            source: None,
        };
        let named = |frame: &Frame| Location {
            file,
            offset: 0,
            frames: vec![frame.clone()],
        };
        intern(
            &mut self.named,
            &mut self.profile.locations,
            LocationId::new,
            frame,
            named,
        )
    }

    /// A location that is a remark, such as [`super::TRUNCATED`].
    pub fn label(&mut self, text: &str) -> LocationId {
        let file = File::new(FileKind::Label, text);
        let function = Function {
            name: file.name(),
            file: self.file(file),
            named: text != UNKNOWN,
        };
        self.named_location(function, false)
    }

    /// Goes on from `stack` through `frames`, from their end, for as long as each has a location
    /// and its stack is the node after the last, or a new one at the table's end. Returns how many
    /// that were.
    #[inline(always)]
    pub fn follow<T: Copy>(
        &mut self,
        stack: StackId,
        frames: &[T],
        locate: impl Fn(T) -> LocationId,
    ) -> usize {
        let nodes = &mut self.profile.stacks;
        let after = &nodes[stack.ordinal() as usize..];
        let known = after.len().min(frames.len());
        let (new_frames, known_frames) = frames.split_at(frames.len() - known);
        let after = &after[..known];
        for count in 0..known {
            // No node has `NO_LOCATION`, so that needs no test of its own.
            let location = locate(known_frames[known - 1 - count]);
            if after[count].location != location || after[count].parent != stack.after(count) {
                return count;
            }
        }
        let mut count = known;
        nodes.reserve(new_frames.len());
        for &frame in new_frames.iter().rev() {
            let location = locate(frame);
            if location == NO_LOCATION {
                break;
            }
            let parent = stack.after(count);
            nodes.push(Node { parent, location });
            count += 1;
        }
        count
    }

    /// The stack in which `parent` calls `location`.
    ///
    /// A new stack's frames are added one after another, so most nodes directly follow their
    /// parent. Those are found by their place, and only the others are indexed.
    #[inline]
    pub fn stack(&mut self, parent: StackId, location: LocationId) -> StackId {
        let nodes = &mut self.profile.stacks;
        let node = Node { parent, location };
        let next = parent.after(1);
        match nodes.get(next.index()) {
            Some(&follower) if follower == node => next,
            Some(_) => self.stacks.intern(nodes, node),
            None => {
                nodes.push(node);
                next
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::profile::EMPTY_STACK;

    #[test]
    fn the_index_keeps_its_stacks_as_it_grows() {
        let mut builder = Builder::default();
        let mut roots = || {
            (0..20_000)
                .map(|it| builder.stack(EMPTY_STACK, LocationId(it)))
                .collect::<Vec<_>>()
        };
        assert_eq!(roots(), roots());
        assert_eq!(builder.profile.stacks.len(), 20_000);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn each_stack_is_kept_once(
            stacks in prop::collection::vec(prop::collection::vec((0..3u32).prop_map(LocationId), 0..6), 0..40),
        ) {
            let mut builder = Builder::default();
            let mut ids = FxHashMap::default();
            for frames in stacks {
                let id = frames.iter().rev().fold(EMPTY_STACK, |parent, &at| builder.stack(parent, at));
                prop_assert!(builder.profile.walk(id).eq(frames.iter().copied()));
                prop_assert_eq!(*ids.entry(frames).or_insert(id), id);
            }
        }
    }
}
