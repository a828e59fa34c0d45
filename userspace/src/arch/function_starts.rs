//! Heuristically finds function boundaries in code that has neither symbols nor CFI.

use std::ops::Range;

/// An instruction that is not padding, and so may start a function.
pub struct Candidate {
    pub address: u64,
    /// The previous instruction never falls through to this one.
    pub follows_terminator: bool,
    /// The target, if this is a direct jump.
    pub jump: Option<u64>,
}

/// Returns the function starts in `code`, other than `code.start`. An instruction starts a function
/// if control flow neither falls through to it nor jumps across it.
pub fn find(code: Range<u64>, instructions: impl Iterator<Item = Candidate>) -> Vec<u64> {
    let inside = code.start.saturating_add(1)..code.end;
    let mut starts = Vec::new();
    let mut farthest_target = code.start;
    for instruction in instructions {
        if instruction.follows_terminator && instruction.address > farthest_target {
            starts.push(instruction.address);
        }
        // A jump to the start of a function is a tail call.
        if let Some(target) = instruction.jump
            && inside.contains(&target)
            && starts.binary_search(&target).is_err()
        {
            farthest_target = farthest_target.max(target);
            starts.truncate(starts.partition_point(|&start| start <= target));
        }
    }
    starts
}
