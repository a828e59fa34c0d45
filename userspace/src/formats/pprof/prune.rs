//! Applies `drop_frames` and `keep_frames` as pprof does: a matching frame is removed with all its
//! callees, so that a heap profile attributes bytes to the allocator's callers.

use anyhow::{Context, Result};
use regex_lite::{Regex, RegexBuilder};

use crate::formats::limits::{Budget, Resource};
use crate::profile::{Name, Profile, StackId};

/// How much of a location is pruned, provided that one of its callers is kept.
#[derive(Clone, Copy, PartialEq)]
enum Prune {
    None,
    /// An inlined frame matched: the location keeps its outer frames and becomes the leaf.
    Callees,
    All,
}

pub fn prune(profile: &mut Profile, drop: &[u8], keep: &[u8], budget: &Budget) -> Result<()> {
    let (dropped, kept) = (compile(drop)?, compile(keep)?);
    // Matching takes up to (pattern length × name length) steps. Charge one token per 64 steps.
    let tokens_per_byte = (drop.len() + keep.len()).div_ceil(64);
    let mut is_dropped = Vec::new();
    for function in &profile.functions {
        let name = without_parameters(&function.name);
        budget.spend(Resource::Tokens, name.len() * tokens_per_byte)?;
        is_dropped.push(function.has_symbol && dropped.is_match(name) && !kept.is_match(name));
    }
    let mut actions = Vec::new();
    for location in &mut profile.locations {
        let frames = &mut location.frames;
        actions.push(
            match frames.iter().position(|it| is_dropped[it.function.index()]) {
                None => Prune::None,
                Some(0) => Prune::All,
                Some(first) => {
                    frames.truncate(first);
                    Prune::Callees
                }
            },
        );
    }

    // Per stack: the pruned stack, and whether it has a non-matching frame. Matches before the
    // first such frame are kept, or the stack would become empty.
    let mut pruned: Vec<(StackId, bool)> = Vec::with_capacity(profile.stacks.len());
    for (id, node) in (0..).map(StackId).zip(&profile.stacks) {
        let parent = pruned.get(node.parent.index()).copied();
        let (remaining, has_caller) = parent.unwrap_or((node.parent, false));
        let action = actions[node.location.index()];
        let parent_is_leaf = has_caller
            && (remaining != node.parent
                || actions[profile.stacks[remaining].location.index()] != Prune::None);
        pruned.push(match parent_is_leaf || has_caller && action == Prune::All {
            true => (remaining, true),
            false => (id, has_caller || action == Prune::None),
        });
    }
    for sample in &mut profile.samples {
        sample.stack = pruned
            .get(sample.stack.index())
            .map_or(sample.stack, |it| it.0);
    }
    Ok(())
}

/// Compiles `pattern`, anchored at both ends.
fn compile(pattern: &[u8]) -> Result<Regex> {
    let anchored = format!("^(?:{})$", String::from_utf8_lossy(pattern));
    // Counted repetition could otherwise make a short pattern slow.
    let size_limit = 4096 + 128 * anchored.len();
    let regex = RegexBuilder::new(&anchored).size_limit(size_limit).build();
    regex.with_context(|| {
        format!(
            "its drop_frames or keep_frames, `{}`, is not supported: have `pprof -proto` apply it",
            Name::new(&pattern[..pattern.len().min(80)])
        )
    })
}

fn without_parameters(name: &str) -> &str {
    let is_part_of_name = |at: usize| {
        name[at..].starts_with("(anonymous namespace)")
            || name[..at].ends_with("operator") && name[at..].starts_with("()")
    };
    let mut openings = name.match_indices('(').map(|(at, _)| at);
    let end = openings.find(|&at| !is_part_of_name(at));
    &name[..end.unwrap_or(name.len())]
}
