//! Finds where one function ends and the next begins, in code that has no symbols and no rows.

use std::ops::Range;

/// An instruction that is not padding.
pub struct Candidate {
    pub address: u64,
    /// Execution never runs into it from the one before.
    pub follows_end: bool,
    /// Where it jumps to, if it is a direct jump.
    pub jump: Option<u64>,
}

/// Where further functions begin in `code`, which begins with one: at the instructions that
/// execution neither runs into nor jumps across.
pub fn find(code: Range<u64>, instructions: impl Iterator<Item = Candidate>) -> Vec<u64> {
    let inside = code.start.saturating_add(1)..code.end;
    let mut starts = Vec::new();
    let mut farthest_target = code.start;
    for instruction in instructions {
        if instruction.follows_end && instruction.address > farthest_target {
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
