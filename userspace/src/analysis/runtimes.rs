//! Detects which runtime produced a profile's JIT code, and how much of that code is unsymbolized.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::Selection;
use crate::profile::{FileKind, Function, Profile, StackId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Runtime {
    Jvm,
    Node,
    DotNet,
    Unknown,
}

/// Process or file names that identify a runtime. A name that ends in a dot is a prefix.
const SIGNS: [(Runtime, &[&str]); 3] = [
    (Runtime::Jvm, &["java", "libjvm."]),
    (Runtime::Node, &["node", "libnode."]),
    (Runtime::DotNet, &["dotnet", "libcoreclr."]),
];

// Per-stack flags. Bit `i` of the low bits represents `SIGNATURES[i]`.
const NAMED: u8 = 0x40;
const UNNAMED: u8 = 0x80;

/// Counts of the samples with JIT frames on their stack.
#[derive(Clone, Copy, Debug, Default)]
pub struct GeneratedCode {
    pub named: u64,
    /// Samples in which no JIT frame is symbolized.
    pub unnamed: u64,
}

fn signs_in(name: &str) -> u8 {
    let is_sign = |sign: &&str| name == *sign || sign.ends_with('.') && name.starts_with(sign);
    let bits = SIGNS
        .iter()
        .map(|(_, signs)| u8::from(signs.iter().any(is_sign)));
    bits.enumerate().map(|(index, bit)| bit << index).sum()
}

fn mark_stacks(profile: &Profile) -> Vec<u8> {
    let files: Vec<u8> = profile
        .files
        .iter()
        .map(|it| signs_in(&it.short_name()))
        .collect();
    let of_function = |function: &Function| match profile.files[function.file].kind {
        FileKind::Jit if function.named => NAMED,
        FileKind::Jit => UNNAMED,
        _ => files[function.file.index()],
    };
    let mut marks: Vec<u8> = Vec::with_capacity(profile.stacks.len());
    for node in &profile.stacks {
        let frame = profile.locations[node.location].frames.first();
        let own = frame.map_or(0, |it| of_function(&profile.functions[it.function]));
        marks.push(own | marks.get(node.parent.index()).unwrap_or(&0));
    }
    marks
}

pub fn generated_code(selection: &Selection) -> BTreeMap<Runtime, GeneratedCode> {
    let profile = selection.profile;
    let mut runtimes: BTreeMap<Runtime, GeneratedCode> = BTreeMap::new();
    if !profile.files.iter().any(|file| file.kind == FileKind::Jit) {
        return runtimes;
    }
    let marks = mark_stacks(profile);
    let marks_of = |stack: StackId| *marks.get(stack.index()).unwrap_or(&0);
    // A stack truncated in JIT code has no runtime frames, so detect the runtime per process.
    let mut processes: FxHashMap<u32, u8> = FxHashMap::default();
    for thread in &profile.threads {
        *processes.entry(thread.pid).or_default() |= signs_in(&thread.process);
    }
    for sample in &profile.samples {
        *processes
            .entry(profile.threads[sample.thread].pid)
            .or_default() |= marks_of(sample.stack);
    }
    for (sample, _) in selection.samples() {
        let marks = marks_of(sample.stack);
        if marks & (NAMED | UNNAMED) == 0 {
            continue;
        }
        let first_sign = processes[&profile.threads[sample.thread].pid].trailing_zeros();
        let runtime = SIGNS
            .get(first_sign as usize)
            .map_or(Runtime::Unknown, |it| it.0);
        let code = runtimes.entry(runtime).or_default();
        let count = if marks & NAMED != 0 {
            &mut code.named
        } else {
            &mut code.unnamed
        };
        *count = count.saturating_add(selection.count(sample));
    }
    runtimes
}
