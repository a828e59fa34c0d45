//! Resource limits for imports and exports, which guard against decompression bombs.
//!
//! Compression, shared stack prefixes, inlining and weights all let a few bytes describe a huge
//! profile. Each [`Resource`] therefore has a base allowance plus an amount per byte of the file.
//! `docs/formats.md` lists the values.

use std::cell::Cell;
use std::io::{self, Read};
use std::rc::Rc;

use anyhow::{Result, bail, ensure};

use crate::profile::{Info, Location, Profile, Sample, capture};

pub const MAX_DEPTH: usize = 16_384;
/// This and `MAX_SAMPLES` apply regardless of file size, and cap memory at several gigabytes.
pub const MAX_NODES: usize = 100_000_000;
const MAX_SAMPLES: usize = 200_000_000;

/// Environment variable that, if set to 1, lifts the limits derived from file size.
const TRUST_VARIABLE: &str = "SYSPROF_TRUST_INPUT";

#[derive(Clone, Copy)]
pub enum Resource {
    /// Bytes decompressed from gzip, zstd or xz.
    Decompressed,
    /// Bytes decompressed from `perf record -z`, where identical idle stacks compress very well.
    PerfRecords,
    /// Bytes that must be in memory at once for decoding.
    Buffered,
    /// Lines, frames and XML tags: a measure of parsing time.
    Tokens,
    /// Samples and other records, before aggregation.
    Records,
    /// Entries in the location, function or thread table.
    Entries,
    /// Bytes in the names of distinct functions.
    Names,
    /// Call tree nodes, after expanding inlined frames and giving each process name its own tree.
    Nodes,
    /// Like `Nodes`, with one tree per thread.
    ThreadNodes,
    /// Frames in all distinct stacks of all threads, with no prefix shared.
    Frames,
    /// Bytes in the names of those frames.
    FrameNames,
    /// Bytes of an export that repeats whole stacks.
    Output,
}

const RESOURCES: usize = Resource::Output as usize + 1;

impl Resource {
    /// Returns the base allowance, the allowance per input byte, and the unit.
    fn limit(self) -> (u64, u64, &'static str) {
        match self {
            Self::Decompressed => (64 << 20, 2000, "decompressed bytes"),
            Self::PerfRecords => (16 << 20, 10_000, "bytes of decompressed records"),
            Self::Buffered => (12 << 20, 100, "bytes to decode in memory"),
            Self::Tokens => (10_000_000, 200, "lines, frames and tags"),
            Self::Records => (500_000, 8, "samples and records"),
            Self::Entries => (30_000, 1, "locations, functions or threads"),
            Self::Names => (16 << 20, 200, "bytes of function names"),
            Self::Nodes => (1_000_000, 16, "call tree nodes"),
            Self::ThreadNodes => (3_000_000, 16, "nodes in its threads' call trees"),
            Self::Frames => (10_000_000, 100, "frames in its distinct stacks"),
            Self::FrameNames => (256 << 20, 16_000, "bytes of names in its distinct stacks"),
            Self::Output => (256 << 20, 4000, "bytes of output"),
        }
    }
}

/// Tracks one input file's resource use against its limits. Clones share their counters.
#[derive(Clone, Default)]
pub struct Budget(Rc<Counts>);

#[derive(Default)]
struct Counts {
    file_bytes: Cell<u64>,
    spent: [Cell<u64>; RESOURCES],
    /// Number of functions whose names have been charged.
    functions: Cell<usize>,
}

impl Budget {
    pub fn new(file_bytes: u64) -> Self {
        let is_trusted = std::env::var_os(TRUST_VARIABLE).is_some_and(|it| it == "1");
        let budget = Self::default();
        (budget.0.file_bytes).set(if is_trusted { u64::MAX } else { file_bytes });
        budget
    }

    /// Returns the budget for exporting a profile. A live recording has no limits.
    pub fn of(info: &Info) -> Self {
        Self::new(info.file_bytes.unwrap_or(u64::MAX))
    }

    /// Wraps a pipe, whose size is unknown, so that the budget grows with each byte read.
    pub fn metered<R: Read>(&self, pipe: R) -> impl Read + use<R> {
        Metered(pipe, self.clone())
    }

    pub fn file_bytes(&self) -> u64 {
        self.0.file_bytes.get()
    }

    #[inline]
    pub fn limit(&self, resource: Resource) -> u64 {
        let (base, per_byte, _) = resource.limit();
        base.saturating_add(per_byte.saturating_mul(self.file_bytes()))
    }

    #[inline]
    pub fn check(&self, resource: Resource, amount: u64) -> Result<()> {
        if amount <= self.limit(resource) {
            return Ok(());
        }
        self.exceeded(resource)
    }

    /// Like [`Self::check`], but for the running total over all calls.
    #[inline]
    pub fn spend(&self, resource: Resource, amount: usize) -> Result<()> {
        let spent = &self.0.spent[resource as usize];
        spent.set(spent.get().saturating_add(amount as u64));
        self.check(resource, spent.get())
    }

    #[cold]
    fn exceeded(&self, resource: Resource) -> Result<()> {
        let (base, per_byte, unit) = resource.limit();
        bail!(
            "the profile expands to more than the limit of {} {unit} ({base} plus {per_byte} \
             per byte of the input file): if you trust the file and have the resources, set \
             {TRUST_VARIABLE}=1",
            self.limit(resource)
        )
    }

    /// Checks the tables of a profile that is being built. Call it after each stack.
    pub fn check_tables(&self, profile: &Profile) -> Result<()> {
        let (nodes, functions) = (profile.stacks.len(), &profile.functions);
        ensure!(
            nodes <= MAX_NODES && profile.samples.len() <= MAX_SAMPLES,
            "it has more than the limit of {MAX_NODES} call tree nodes or {MAX_SAMPLES} samples: \
             split the recording"
        );
        self.check(Resource::Nodes, nodes as u64)?;
        let entries = (functions.len().max(profile.locations.len())).max(profile.threads.len());
        self.check(Resource::Entries, entries as u64)?;
        let new = functions
            .iter()
            .skip(self.0.functions.replace(functions.len()));
        self.spend(Resource::Names, new.map(|it| it.name.len()).sum())
    }

    /// Checks the size that a finished profile will have once the views expand it.
    pub fn check_expansion(&self, profile: &Profile) -> Result<()> {
        let max_nodes = self.limit(Resource::Nodes).try_into();
        if !capture::call_tree_fits(profile, max_nodes.unwrap_or(usize::MAX)) {
            return self.exceeded(Resource::Nodes);
        }
        self.check_frames(profile, || profile.samples.iter())?;
        let name_bytes = |location: &Location| {
            let names = location.frames.iter();
            (names.map(|frame| profile.functions[frame.function].name.len())).sum()
        };
        let sizes = stack_sums(profile, name_bytes);
        self.check_stacks(Resource::FrameNames, &sizes, || profile.samples.iter())
    }

    /// Checks the number of frames in these samples' distinct stacks, each written out in full.
    pub fn check_frames<'a, I: Iterator<Item = &'a Sample>>(
        &self,
        profile: &Profile,
        samples: impl Fn() -> I,
    ) -> Result<()> {
        self.check_stacks(Resource::Frames, &depths(profile), samples)
    }

    fn check_stacks<'a, I: Iterator<Item = &'a Sample>>(
        &self,
        resource: Resource,
        sizes: &[u32],
        samples: impl Fn() -> I,
    ) -> Result<()> {
        let size = |stack: usize| sizes.get(stack).map_or(0, |&size| u64::from(size));
        // Fast path: nearly every profile fits even with duplicates counted, which avoids the sort.
        if samples().map(|it| size(it.stack.index())).sum::<u64>() <= self.limit(resource) {
            return Ok(());
        }
        let mut distinct: Vec<_> = samples().map(|it| (it.thread, it.stack)).collect();
        distinct.sort_unstable();
        distinct.dedup();
        self.check(resource, distinct.iter().map(|it| size(it.1.index())).sum())
    }
}

/// Returns each stack's depth, including inlined frames.
pub fn depths(profile: &Profile) -> Vec<u32> {
    stack_sums(profile, |location| location.frames.len().max(1))
}

/// Returns, for each stack, the saturating sum of `size` over its locations.
fn stack_sums(profile: &Profile, size: impl Fn(&Location) -> usize) -> Vec<u32> {
    let sizes = profile.locations.iter().map(size);
    let sizes: Vec<u32> = sizes.map(|it| it.try_into().unwrap_or(u32::MAX)).collect();
    let mut sums: Vec<u32> = Vec::with_capacity(profile.stacks.len());
    for node in &profile.stacks {
        let of_parent = sums.get(node.parent.index()).copied().unwrap_or(0);
        sums.push(of_parent.saturating_add(sizes[node.location.index()]));
    }
    sums
}

struct Metered<R>(R, Budget);

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let total = self.1.file_bytes().saturating_add(count as u64);
        self.1.0.file_bytes.set(total);
        Ok(count)
    }
}
