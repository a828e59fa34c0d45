//! Detects which runtime produced a profile's JIT code, and how much of that code is unsymbolized.

use std::collections::BTreeMap;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::Selection;
use crate::profile::{File, FileKind, Function, Profile, StackId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Runtime {
    Jvm,
    Node,
    DotNet,
    Unknown,
}

/// Process or file names that identify a runtime. A name that ends in a dot is a prefix.
const SIGNATURES: [(Runtime, &[&str]); 3] = [
    (Runtime::Jvm, &["java", "libjvm."]),
    (Runtime::Node, &["node", "libnode."]),
    (Runtime::DotNet, &["dotnet", "libcoreclr."]),
];

// Per-stack flags. Bit `i` of the low bits represents `SIGNATURES[i]`.
const SYMBOLIZED: u8 = 0x40;
const UNSYMBOLIZED: u8 = 0x80;

/// Counts of the samples with JIT frames on their stack.
#[derive(Clone, Copy, Debug, Default)]
pub struct JitSamples {
    pub symbolized: u64,
    /// Samples in which no JIT frame is symbolized.
    pub unsymbolized: u64,
}

fn runtime_flags(name: &str) -> u8 {
    let is_match = |signature: &&str| {
        name == *signature || signature.ends_with('.') && name.starts_with(signature)
    };
    let matching = SIGNATURES
        .iter()
        .positions(|(_, names)| names.iter().any(is_match));
    matching.map(|index| 1u8 << index).sum()
}

fn stack_flags(profile: &Profile) -> Vec<u8> {
    let of_file = |file: &File| runtime_flags(&file.short_name());
    let files: Vec<u8> = profile.files.iter().map(of_file).collect();
    let of_function = |function: &Function| match &profile.files[function.file].kind {
        FileKind::Jit { .. } if function.has_symbol => SYMBOLIZED,
        FileKind::Jit { .. } => UNSYMBOLIZED,
        _ => files[function.file.index()],
    };
    let mut flags: Vec<u8> = Vec::with_capacity(profile.stacks.len());
    for node in &profile.stacks {
        let frame = profile.locations[node.location].frames.first();
        let frame_flags = frame.map_or(0, |it| of_function(&profile.functions[it.function]));
        flags.push(frame_flags | flags.get(node.parent.index()).unwrap_or(&0));
    }
    flags
}

pub fn jit_samples(selection: &Selection) -> BTreeMap<Runtime, JitSamples> {
    let profile = selection.profile;
    let mut runtimes: BTreeMap<Runtime, JitSamples> = BTreeMap::new();
    if !profile.files.iter().any(|file| file.kind.is_jit()) {
        return runtimes;
    }
    let flags = stack_flags(profile);
    let flags_of = |stack: StackId| *flags.get(stack.index()).unwrap_or(&0);
    // A stack truncated in JIT code has no runtime frames, so detect the runtime per process.
    let mut processes: FxHashMap<u32, u8> = FxHashMap::default();
    for thread in &profile.threads {
        *processes.entry(thread.pid).or_default() |= runtime_flags(&thread.process);
    }
    for sample in &profile.samples {
        let pid = profile.threads[sample.thread].pid;
        *processes.entry(pid).or_default() |= flags_of(sample.stack);
    }
    for (sample, _) in selection.samples() {
        let flags = flags_of(sample.stack);
        if flags & (SYMBOLIZED | UNSYMBOLIZED) == 0 {
            continue;
        }
        let first_match = processes[&profile.threads[sample.thread].pid].trailing_zeros();
        let runtime = SIGNATURES
            .get(first_match as usize)
            .map_or(Runtime::Unknown, |it| it.0);
        let counts = runtimes.entry(runtime).or_default();
        let count = if flags & SYMBOLIZED != 0 {
            &mut counts.symbolized
        } else {
            &mut counts.unsymbolized
        };
        *count = count.saturating_add(selection.count(sample));
    }
    runtimes
}
