//! Breaks a function's weight down by source line, or by address if there is no line information.

use rustc_hash::FxHashMap;

use super::Selection;
use crate::code::address::FileOffset;
use crate::profile::{Frame, FunctionId, Location, LocationId, Name, StackId};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Position {
    Line(Name, u32),
    /// An ELF virtual address, as a disassembler shows it. 0 if the profile has no addresses.
    Address(u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PositionCost {
    pub position: Position,
    pub self_weight: u64,
    pub total: u64,
}

/// Accumulates self and total weight. A stack that is added several times in a row, because of
/// recursion, counts once towards the total.
#[derive(Default)]
pub(super) struct WeightSums {
    pub self_weight: u64,
    pub total: u64,
    last_stack: Option<StackId>,
}

impl WeightSums {
    pub fn add(&mut self, stack: StackId, weight: u64, is_self: bool) {
        if self.last_stack.replace(stack) != Some(stack) {
            self.total += weight;
        }
        if is_self {
            self.self_weight += weight;
        }
    }
}

/// Returns the weights of each sampled position in `function`, in source order. The list is empty
/// for a pseudo-frame such as a process.
pub fn hot_lines(selection: &Selection, function: FunctionId) -> Vec<PositionCost> {
    let profile = selection.profile;
    let is_wanted = |frame: &Frame| frame.function == function;
    let has_function: Vec<bool> = (profile.locations.iter())
        .map(|location| location.frames.iter().any(is_wanted))
        .collect();
    let position = |location: LocationId, frame: &Frame| match &frame.source {
        Some((file, line)) => Position::Line(file.clone(), *line),
        None => {
            let Location { file, offset, .. } = profile.locations[location];
            let address = FileOffset(offset).to_elf(profile.files[file].segments());
            Position::Address(address.map_or(offset, |address| address.0))
        }
    };

    let mut costs: FxHashMap<Position, WeightSums> = FxHashMap::default();
    for (stack, weight) in selection.stack_weights() {
        for location in profile.walk(stack).filter(|&id| has_function[id.index()]) {
            for frame in selection.frames(location).filter(|frame| is_wanted(frame)) {
                let sums = costs.entry(position(location, frame)).or_default();
                sums.add(stack, weight, false);
            }
        }
        if let Some((location, frame)) = selection.self_frame(stack)
            && is_wanted(frame)
        {
            costs
                .entry(position(location, frame))
                .or_default()
                .self_weight += weight;
        }
    }
    let mut costs: Vec<_> = (costs.into_iter())
        .map(
            |(
                position,
                WeightSums {
                    self_weight, total, ..
                },
            )| PositionCost {
                position,
                self_weight,
                total,
            },
        )
        .collect();
    costs.sort_by(|a, b| a.position.cmp(&b.position));
    costs
}
