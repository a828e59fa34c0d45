//! Measures a profile's quality: the shares of complete stacks and of symbolized leaf frames.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::annotation::physical_function_at;
use super::runtimes::{JitSamples, Runtime, jit_samples};
use super::{Kind, Selection, Toolchain};
use crate::profile::{
    FileId, Function, Language, Profile, StackId, ThreadId, UNREAD, UnwindStatus,
};
use crate::runtimes::python::internal_functions;

/// Functions found only at the root of a process's or thread's stack.
const ENTRY_POINTS: [&str; 9] = [
    "main",
    "start",
    "libc_start_main",
    "libc_start_call_main",
    "start_thread",
    "clone",
    "clone3",
    "runtime.goexit",
    "runtime.main",
];

/// Formats that may hold stacks of any language, so that a complete stack need not start at one of
/// [`ENTRY_POINTS`].
const LANGUAGE_NEUTRAL: [&str; 2] = ["pprof", "folded"];

const SIGNAL_TRAMPOLINES: [&str; 4] = [
    "__restore_rt",
    "__restore",
    "__kernel_rt_sigreturn",
    "__kernel_sigreturn",
];

/// The reason why a sample is unsymbolized, truncated or without inlined functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Defect {
    /// The leaf frame is in this file and is unsymbolized.
    Unsymbolized(FileId),
    /// The stack is truncated, in this file if known.
    Truncated(UnwindStatus, Option<FileId>),
    /// The stack is truncated at a signal frame, because the handler ran on a `sigaltstack`.
    SignalStack,
    /// The leaf frame is in this binary of the user's, whose inlined functions are unknown.
    NoDebugInfo(FileId, Toolchain),
}

/// Counts are numbers of samples, unless they are called weights.
#[derive(Clone, Debug, Default)]
pub struct Quality {
    pub samples: u64,
    pub with_user_stack: u64,
    pub complete: u64,
    pub symbolized: u64,
    /// Largest first.
    pub defects: Vec<(Defect, u64)>,
    pub jit: BTreeMap<Runtime, JitSamples>,
    pub weight: u64,
    /// The weight of the waits whose stack was not read. No other figure includes them.
    pub unread: u64,
    /// The weight of the samples in which a language's frames could not be read. Never 0.
    pub unknown_frames: Vec<(Language, u64)>,
}

impl Quality {
    pub fn new(selection: &Selection) -> Self {
        let profile = selection.profile;
        let prefixes = root_prefixes(profile);
        let mut quality = Self {
            jit: jit_samples(selection),
            unknown_frames: unknown_frames(selection),
            ..Self::default()
        };
        let mut defects: FxHashMap<Defect, u64> = FxHashMap::default();
        let mut with_unknown_root = 0;
        let is_internal = internal_functions(profile);
        let without_debug_info = &selection.ownership().without_debug_info;
        for (sample, weight) in selection.samples() {
            quality.weight += weight;
            if selection.is_wait(sample)
                && leaf_function(profile, sample.stack).is_some_and(|it| &*it.name == UNREAD)
            {
                quality.unread += weight;
                continue;
            }
            let count = selection.count(sample).min(u64::MAX - quality.samples);
            quality.samples += count;
            // An interpreter's internal frames count for their caller, so they need no symbols.
            let ids = profile
                .walk(sample.stack)
                .filter_map(|it| physical_function_at(profile, it));
            let mut functions = ids
                .filter(|id| !is_internal[id.index()])
                .map(|id| &profile.functions[id]);
            match functions.find(|function| !Kind::of(profile, function).is_wait()) {
                Some(function) if function.has_symbol => {
                    quality.symbolized += count;
                    if let Some(&toolchain) = without_debug_info.get(&function.file) {
                        let defect = Defect::NoDebugInfo(function.file, toolchain);
                        *defects.entry(defect).or_default() += count;
                    }
                }
                Some(function) => {
                    let defect = Defect::Unsymbolized(function.file);
                    *defects.entry(defect).or_default() += count;
                }
                None => {}
            }
            let Some(&prefix) = prefixes.get(sample.stack.index()) else {
                continue;
            };
            let mut outer_frames = physical_frames(profile, prefix);
            let (root_callee, root) = match (outer_frames.next(), outer_frames.next()) {
                (Some(root_callee), Some(root)) => (Some(root_callee), root),
                (Some(root), None) => (None, root),
                _ => continue,
            };
            let in_kernel = |function| Kind::of(profile, function) == Kind::Kernel;
            let complete = match sample.status {
                UnwindStatus::NoUserStack => continue,
                UnwindStatus::Unknown if in_kernel(root) => continue,
                // In folded stacks, a kernel thread's comm precedes its frames.
                UnwindStatus::Unknown
                    if looks_like_kernel_thread(profile, sample.thread, root_callee) =>
                {
                    continue;
                }
                UnwindStatus::Unknown => looks_complete(profile, root, root_callee),
                status => status == UnwindStatus::Complete,
            };
            quality.with_user_stack += count;
            if complete {
                quality.complete += count;
            } else {
                let is_code =
                    |it: &Function| it.has_symbol && Kind::of(profile, it) != Kind::Placeholder;
                if is_code(root) && root_callee.is_none_or(is_code) {
                    with_unknown_root += count;
                }
                let defect = if let Kind::Runtime(_) = Kind::of(profile, root) {
                    // A runtime's frames are known beyond the point where unwinding stopped.
                    let is_native = |it: &&Function| !profile.files[it.file].kind.is_runtime();
                    let last = physical_frames(profile, sample.stack)
                        .filter(is_native)
                        .last();
                    truncation(profile, sample.status, last.unwrap_or(root), None)
                } else {
                    truncation(profile, sample.status, root, root_callee)
                };
                *defects.entry(defect).or_default() += count;
            }
        }
        // If most stacks start at an unfamiliar function, completeness cannot be judged.
        if LANGUAGE_NEUTRAL.contains(&&*profile.info.backend)
            && with_unknown_root > quality.with_user_stack / 2
        {
            (quality.with_user_stack, quality.complete) = (0, 0);
        }
        quality.defects = defects.into_iter().collect();
        quality.defects.sort_by_key(|&(defect, count)| {
            let tie = match defect {
                Defect::Truncated(status, file) => (status as u32, file),
                Defect::Unsymbolized(file) | Defect::NoDebugInfo(file, _) => (u32::MAX, Some(file)),
                Defect::SignalStack => (u32::MAX, None),
            };
            (Reverse(count), tie)
        });
        quality
    }

    /// Returns the share of complete stacks among the samples with a user stack, if there are any.
    pub fn complete_stacks(&self) -> Option<f64> {
        (self.with_user_stack > 0).then(|| self.complete as f64 / self.with_user_stack as f64)
    }

    pub fn symbolized_leaves(&self) -> Option<f64> {
        (self.samples > 0).then(|| self.symbolized as f64 / self.samples as f64)
    }
}

fn unknown_frames(selection: &Selection) -> Vec<(Language, u64)> {
    let profile = selection.profile;
    let weigh = |language: Language| {
        let is_marker = |function: &Function| &*function.name == language.unknown_frames();
        profile.functions.iter().any(is_marker).then_some(())?;
        let mut is_marked: Vec<bool> = Vec::with_capacity(profile.stacks.len());
        for node in &profile.stacks {
            let function = physical_function_at(profile, node.location);
            let is_here = function.is_some_and(|id| is_marker(&profile.functions[id]));
            is_marked.push(is_here || is_marked.get(node.parent.index()) == Some(&true));
        }
        let marked =
            (selection.samples()).filter(|(it, _)| is_marked.get(it.stack.index()) == Some(&true));
        Some((language, marked.map(|(_, weight)| weight).sum())).filter(|&(_, weight)| weight > 0)
    };
    Language::ALL.into_iter().filter_map(weigh).collect()
}

/// Classifies a truncated stack by its two outermost functions.
fn truncation(
    profile: &Profile,
    status: UnwindStatus,
    root: &Function,
    root_callee: Option<&Function>,
) -> Defect {
    let outermost = || [Some(root), root_callee].into_iter().flatten();
    let is_trampoline = |function: &Function| SIGNAL_TRAMPOLINES.contains(&&*function.name);
    // The stack copy held the signal frame and the interrupted PC, but not the interrupted stack.
    if matches!(status, UnwindStatus::Broken | UnwindStatus::PastStackCopy)
        && outermost().any(is_trampoline)
    {
        return Defect::SignalStack;
    }
    let code = outermost().find(|function| Kind::of(profile, function).is_user_space());
    let file = code.map(|function| function.file);
    let is_jit = |&file: &FileId| profile.files[file].kind.is_jit();
    match status {
        UnwindStatus::Broken => Defect::Truncated(status, file),
        UnwindStatus::Unknown => Defect::Truncated(status, file.filter(is_jit)),
        _ => Defect::Truncated(status, None),
    }
}

/// Maps each stack to its prefix of two outermost locations.
fn root_prefixes(profile: &Profile) -> Vec<StackId> {
    let mut prefixes: Vec<StackId> = Vec::with_capacity(profile.stacks.len());
    for (id, node) in (0..).map(StackId).zip(&profile.stacks) {
        let grandparent = (profile.stacks.get(node.parent.index()))
            .and_then(|parent| profile.stacks.get(parent.parent.index()));
        prefixes.push(grandparent.map_or(id, |_| prefixes[node.parent.index()]));
    }
    prefixes
}

/// Returns the non-inlined functions of a stack, innermost first.
fn physical_frames(profile: &Profile, stack: StackId) -> impl Iterator<Item = &Function> {
    let ids = profile
        .walk(stack)
        .filter_map(|it| physical_function_at(profile, it));
    ids.map(|id| &profile.functions[id])
}

/// Returns the non-inlined function at the leaf of a stack, skipping pseudo-frames such as
/// `[sleeping]`.
pub fn leaf_function(profile: &Profile, stack: StackId) -> Option<&Function> {
    physical_frames(profile, stack).find(|function| !Kind::of(profile, function).is_wait())
}

fn looks_like_kernel_thread(
    profile: &Profile,
    thread: ThreadId,
    root_callee: Option<&Function>,
) -> bool {
    profile.threads[thread].process.is_empty()
        && root_callee.is_some_and(|function| Kind::of(profile, function) == Kind::Kernel)
}

/// Guesses from its two outermost functions whether a stack is complete, for profiles that do not
/// record how unwinding ended.
fn looks_complete(profile: &Profile, root: &Function, root_callee: Option<&Function>) -> bool {
    let in_libc = |function: &Function| {
        let path = &profile.files[function.file].path;
        let name = path.file_name().and_then(|name| name.to_str());
        name.is_some_and(|name| name.starts_with("libc.so") || name.starts_with("libc-"))
    };
    // In a stripped libc, the caller of `main` or of a thread's start routine is unsymbolized.
    is_entry_point(&root.name)
        || root_callee.is_some_and(|root_callee| {
            is_entry_point(&root_callee.name)
                || !root.has_symbol && in_libc(root) && !in_libc(root_callee)
        })
}

/// Matches `_start` but not plain `start`, and also glibc's aliases, such as `__GI___clone3`.
fn is_entry_point(name: &str) -> bool {
    let bare = name.split('@').next().unwrap_or(name);
    let bare = bare.trim_start_matches("__GI_").trim_start_matches('_');
    name != "start" && ENTRY_POINTS.contains(&bare.trim_end_matches("_impl"))
}
