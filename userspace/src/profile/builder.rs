//! Builds a [`Profile`], interning its threads, files, functions, locations and stacks.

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
    // Each map gives an entry's index in the profile's table.
    threads: FxHashMap<Thread, u32>,
    processes: FxHashMap<(u32, Option<u64>), u32>,
    files: FxHashMap<File, u32>,
    functions: FxHashMap<Function, u32>,
    by_offset: FxHashMap<(FileId, u64), u32>,
    /// Locations that are identified by their frames, not their address: imported ones, and JIT
    /// addresses that were reused for other code.
    symbolic: FxHashMap<Location, u32>,
    stacks: NodeIndex,
}

/// Returns the index of `key`, first appending `make(key)` to `table` if the key is new.
fn intern<K: Eq + Hash, T>(
    indices: &mut FxHashMap<K, u32>,
    table: &mut Vec<T>,
    key: K,
    make: impl FnOnce(&K) -> T,
) -> u32 {
    *indices.entry(key).or_insert_with_key(|key| {
        table.push(make(key));
        (table.len() - 1) as u32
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
        let table = &mut self.profile.threads;
        ThreadId(intern(&mut self.threads, table, thread, Clone::clone))
    }

    /// Adds a process, or replaces the entry with the same pid and start time.
    pub fn process(&mut self, process: Process) -> ProcessId {
        let (table, key) = (&mut self.profile.processes, (process.pid, process.start));
        let index = intern(&mut self.processes, table, key, |_| Process::default());
        table[index as usize] = process;
        ProcessId(index)
    }

    /// Returns whether [`Self::process`] would replace an existing entry.
    pub fn has_process(&self, process: &Process) -> bool {
        self.processes.contains_key(&(process.pid, process.start))
    }

    pub fn file(&mut self, file: File) -> FileId {
        let table = &mut self.profile.files;
        FileId(intern(&mut self.files, table, file, Clone::clone))
    }

    pub fn find_file(&self, file: &File) -> Option<FileId> {
        self.files.get(file).copied().map(FileId)
    }

    pub fn function(&mut self, function: Function) -> FunctionId {
        let table = &mut self.profile.functions;
        FunctionId(intern(&mut self.functions, table, function, Clone::clone))
    }

    /// Interns the location at `offset` in `file`, to be symbolized later.
    pub fn location(&mut self, file: FileId, offset: u64) -> LocationId {
        let unresolved = |_: &_| Location {
            file,
            offset,
            frames: Vec::new(),
        };
        let (table, key) = (&mut self.profile.locations, (file, offset));
        LocationId(intern(&mut self.by_offset, table, key, unresolved))
    }

    /// Interns a location by its function, for formats that have symbols but no addresses.
    pub fn symbolic_location(&mut self, function: Function, inlined: bool) -> LocationId {
        let file = function.file;
        let frame = Frame {
            function: self.function(function),
            inlined,
            source: None,
        };
        self.intern_symbolic(Location {
            file,
            offset: 0,
            frames: vec![frame],
        })
    }

    /// Interns a location from another profile, keeping its frames if it is symbolized already.
    pub(super) fn copy_location(&mut self, location: Location) -> LocationId {
        let id = self.location(location.file, location.offset);
        let existing = &mut self.profile.locations[id];
        if existing.frames.is_empty() {
            *existing = location;
        } else if *existing != location {
            return self.intern_symbolic(location);
        }
        id
    }

    fn intern_symbolic(&mut self, location: Location) -> LocationId {
        let table = &mut self.profile.locations;
        LocationId(intern(&mut self.symbolic, table, location, Clone::clone))
    }

    pub fn pseudo_frame(&mut self, text: &str) -> LocationId {
        let file = File::new(FileKind::Pseudo, text);
        let function = Function {
            name: file.name(),
            file: self.file(file),
            has_symbol: text != UNKNOWN,
        };
        self.symbolic_location(function, false)
    }

    /// Extends `stack` by a run of nodes that are contiguous in the table, which needs no hashing.
    /// Returns the number of frames consumed. `frames` is innermost first, and is consumed from the
    /// end. The run ends at a frame that has no location, or whose node neither directly follows
    /// its parent nor can be appended there. `stack.after(n)` is the id `stack + n`.
    #[inline(always)]
    pub fn extend_run<T: Copy>(
        &mut self,
        stack: StackId,
        frames: &[T],
        locate: impl Fn(T) -> LocationId,
    ) -> usize {
        let nodes = &mut self.profile.stacks;
        let following = &nodes[stack.one_based() as usize..];
        let n_existing = following.len().min(frames.len());
        let (new_frames, existing_frames) = frames.split_at(frames.len() - n_existing);
        let following = &following[..n_existing];
        for count in 0..n_existing {
            // No node has `NO_LOCATION`, so a frame without a location fails the comparison too.
            let location = locate(existing_frames[n_existing - 1 - count]);
            if following[count].location != location
                || following[count].parent != stack.after(count)
            {
                return count;
            }
        }
        let mut count = n_existing;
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

    /// Interns the stack in which `parent` calls `location`.
    ///
    /// A new stack's nodes are appended consecutively, so most directly follow their parent and are
    /// found by position. Only the others go into the hash index.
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
        fn stacks_are_interned(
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
