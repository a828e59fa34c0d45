//! Copies samples into a new profile, along with only the table entries that they reference.

use super::{
    Builder, EMPTY_STACK, FileId, Frame, Function, Location, LocationId, Profile, Sample, StackId,
    Thread, ThreadId, Wakeup,
};

pub struct Copier<'a> {
    from: &'a Profile,
    pub builder: Builder,
    threads: Vec<Option<ThreadId>>,
    files: Vec<Option<FileId>>,
    locations: Vec<Option<LocationId>>,
    stacks: Vec<Option<StackId>>,
}

impl<'a> Copier<'a> {
    pub fn new(from: &'a Profile) -> Self {
        Self::onto(Builder::new(from.info.clone()), from)
    }

    pub fn onto(builder: Builder, from: &'a Profile) -> Self {
        Self {
            from,
            builder,
            threads: vec![None; from.threads.len()],
            files: vec![None; from.files.len()],
            locations: vec![None; from.locations.len()],
            stacks: vec![None; from.stacks.len()],
        }
    }

    /// Copies all stacks. `threads` holds the builder's existing id for each thread of the source.
    pub fn with_all_stacks(mut self, threads: Vec<ThreadId>) -> Self {
        self.threads = threads.into_iter().map(Some).collect();
        for (index, node) in self.from.stacks.iter().enumerate() {
            let (parent, location) = (self.stack(node.parent), self.location(node.location));
            self.stacks[index] = Some(self.builder.stack(parent, location));
        }
        self
    }

    pub fn with_all_samples(mut self) -> Self {
        for sample in &self.from.samples {
            let sample = self.sample(sample);
            self.builder.profile.samples.push(sample);
        }
        for wakeup in &self.from.wakeups {
            let wakeup = self.wakeup(wakeup);
            self.builder.profile.wakeups.push(wakeup);
        }
        self
    }

    /// Returns `sample` with its ids remapped to the new profile.
    pub fn sample(&mut self, sample: &Sample) -> Sample {
        Sample {
            thread: self.thread(sample.thread),
            stack: self.stack(sample.stack),
            ..*sample
        }
    }

    pub fn wakeup(&mut self, wakeup: &Wakeup) -> Wakeup {
        Wakeup {
            waker: wakeup.waker.map(|thread| self.thread(thread)),
            stack: self.stack(wakeup.stack),
            ..*wakeup
        }
    }

    fn thread(&mut self, id: ThreadId) -> ThreadId {
        *self.threads[id.index()].get_or_insert_with(|| {
            let thread = &self.from.threads[id];
            let process = thread.process_id.map(|id| self.from.processes[id].clone());
            let process_id = process.map(|process| self.builder.process(process));
            self.builder.thread(Thread {
                process_id,
                ..thread.clone()
            })
        })
    }

    fn stack(&mut self, mut id: StackId) -> StackId {
        let mut uncopied = Vec::new();
        while self.stacks.get(id.index()) == Some(&None) {
            uncopied.push(id.index());
            id = self.from.stacks[id].parent;
        }
        let mut copy = self
            .stacks
            .get(id.index())
            .copied()
            .flatten()
            .unwrap_or(EMPTY_STACK);
        for &id in uncopied.iter().rev() {
            let location = self.location(self.from.stacks[id].location);
            copy = self.builder.stack(copy, location);
            self.stacks[id] = Some(copy);
        }
        copy
    }

    fn location(&mut self, id: LocationId) -> LocationId {
        if let Some(copy) = self.locations[id.index()] {
            return copy;
        }
        let location = &self.from.locations[id];
        let frames = location.frames.iter().map(|frame| {
            let function = &self.from.functions[frame.function];
            let file = self.file(function.file);
            Frame {
                function: self.builder.function(Function {
                    file,
                    ..function.clone()
                }),
                ..frame.clone()
            }
        });
        let frames: Vec<Frame> = frames.collect();
        let file = self.file(location.file);
        let copy = self.builder.copy_location(Location {
            file,
            offset: location.offset,
            frames,
        });
        *self.locations[id.index()].insert(copy)
    }

    fn file(&mut self, id: FileId) -> FileId {
        *self.files[id.index()]
            .get_or_insert_with(|| self.builder.file(self.from.files[id].clone()))
    }
}
