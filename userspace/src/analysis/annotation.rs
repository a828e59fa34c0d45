//! Attributes a function's samples to its machine instructions, like `perf annotate`.
//!
//! An inlined function has no code of its own, so it is shown within the *physical* (non-inlined)
//! functions that contain it.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::Selection;
use super::lines::WeightSums;
use crate::code::symbols::SearchOptions;
use crate::code::symbols::listing::{Disassembler, Instruction, ListingError};
use crate::profile::{FileId, FileKind, FunctionId, LocationId, Name, Profile};

/// A function's disassembly, with the weight of each instruction.
pub struct Annotation {
    pub function: FunctionId,
    /// Self weight, including inlined code.
    pub self_weight: u64,
    pub total: u64,
    pub instructions: Result<Vec<InstructionCost>, ListingError>,
}

pub struct InstructionCost {
    pub instruction: Instruction,
    pub self_weight: u64,
    /// Includes callees, and signal or IRQ handlers that interrupted this instruction.
    pub total: u64,
    pub locations: Vec<LocationId>,
}

impl Annotation {
    /// Returns the instruction with the highest self weight, breaking ties by total weight.
    pub fn hottest(&self) -> Option<&InstructionCost> {
        let instructions = self.instructions.as_ref().ok()?.iter();
        instructions.min_by_key(|cost| Reverse((cost.self_weight, cost.total)))
    }
}

/// Returns the non-inlined function that contains a location.
pub(super) fn physical_function_at(profile: &Profile, location: LocationId) -> Option<FunctionId> {
    let outermost = profile.locations[location].frames.first();
    outermost.map(|frame| frame.function)
}

/// Returns the physical functions that contain the code of `function`, heaviest first. For `None`,
/// ranks all physical functions by self weight.
pub fn physical_functions(selection: &Selection, function: Option<FunctionId>) -> Vec<FunctionId> {
    let profile = selection.profile;
    let contains_it = |&location: &LocationId| {
        let mut frames = profile.locations[location].frames.iter();
        frames.any(|frame| Some(frame.function) == function)
    };
    let mut weights: FxHashMap<FunctionId, u64> = FxHashMap::default();
    for (stack, weight) in selection.stack_weights() {
        let location = match function {
            Some(_) => profile.walk(stack).find(contains_it),
            None => selection.self_frame(stack).map(|(location, _)| location),
        };
        if let Some(physical) =
            location.and_then(|location| physical_function_at(profile, location))
        {
            *weights.entry(physical).or_default() += weight;
        }
    }
    let heaviest_first = |physical: &FunctionId| (Reverse(weights[physical]), *physical);
    weights
        .keys()
        .copied()
        .sorted_by_key(heaviest_first)
        .collect()
}

/// Annotates functions, opening each binary only once.
pub struct Annotator<'a> {
    search: &'a SearchOptions,
    disassemblers: FxHashMap<FileId, Result<Disassembler, ListingError>>,
}

impl<'a> Annotator<'a> {
    pub fn new(search: &'a SearchOptions) -> Self {
        let disassemblers = FxHashMap::default();
        Self {
            search,
            disassemblers,
        }
    }

    /// `function` must come from [`physical_functions`].
    pub fn annotate(&mut self, selection: &Selection, function: FunctionId) -> Annotation {
        let profile = selection.profile;
        let mut overall = WeightSums::default();
        let mut sampled: FxHashMap<LocationId, WeightSums> = FxHashMap::default();
        for (stack, weight) in selection.stack_weights() {
            // With recursion the leaf location also occurs as a caller. Count it as self only once.
            let mut self_location = selection.self_frame(stack).map(|(location, _)| location);
            for location in profile.walk(stack) {
                let is_self = self_location.take_if(|it| *it == location).is_some();
                if physical_function_at(profile, location) == Some(function) {
                    overall.add(stack, weight, is_self);
                    let sums = sampled.entry(location).or_default();
                    sums.add(stack, weight, is_self);
                }
            }
        }
        Annotation {
            function,
            self_weight: overall.self_weight,
            total: overall.total,
            instructions: self.instructions(profile, function, &sampled),
        }
    }

    /// Returns the instructions of `function` without weights. `locations` must be inside it.
    pub fn instructions_at(
        &mut self,
        profile: &Profile,
        function: FunctionId,
        locations: &[LocationId],
    ) -> Result<Vec<InstructionCost>, ListingError> {
        let unweighted = locations.iter().map(|&id| (id, WeightSums::default()));
        self.instructions(profile, function, &unweighted.collect())
    }

    /// Returns a location's source paths, read from the local binary with the recorded build id.
    pub fn source_paths(&mut self, profile: &Profile, location: LocationId) -> Vec<Name> {
        let location = &profile.locations[location];
        let listing = self.listing(profile, location.file);
        listing.map_or(Vec::new(), |it| it.source_paths(location.offset))
    }

    /// Returns the file's disassembler, opening it on first use.
    fn listing(
        &mut self,
        profile: &Profile,
        file: FileId,
    ) -> Result<&mut Disassembler, ListingError> {
        let open = || Disassembler::open(&profile.files[file], self.search);
        let listing = self.disassemblers.entry(file).or_insert_with(open);
        listing.as_mut().map_err(|why| *why)
    }

    fn instructions(
        &mut self,
        profile: &Profile,
        function: FunctionId,
        sampled: &FxHashMap<LocationId, WeightSums>,
    ) -> Result<Vec<InstructionCost>, ListingError> {
        let offsets = sampled.keys().map(|&id| profile.locations[id].offset);
        let offsets: Vec<u64> = offsets.collect();
        let file = profile.functions[function].file;
        if let FileKind::Runtime { language, .. } = profile.files[file].kind {
            return Err(ListingError::Bytecode(language));
        }
        // A function in a kernel module has that module as its file, whereas its locations have the
        // kernel as theirs.
        if sampled.keys().any(|&id| profile.locations[id].file != file) {
            return Err(ListingError::KernelModule);
        }
        if offsets.iter().all(|&offset| offset == 0) {
            return Err(ListingError::NoAddresses);
        }
        let listing = self.listing(profile, file)?;
        let unweighted = |instruction| InstructionCost {
            instruction,
            self_weight: 0,
            total: 0,
            locations: Vec::new(),
        };
        let instructions = listing.functions_at(&offsets)?.into_iter();
        let mut costs: Vec<_> = instructions.map(unweighted).collect();
        for (&location, sums) in sampled {
            // A caller's address is the last byte of its call instruction, so find the enclosing
            // instruction. If there is none, the function's bounds are unknown (`NoExtent`).
            let address = listing.address(profile.locations[location].offset);
            let after = costs.partition_point(|cost| Some(cost.instruction.address) <= address);
            let cost = &mut costs[after.checked_sub(1).ok_or(ListingError::NoExtent)?];
            cost.locations.push(location);
            cost.self_weight += sums.self_weight;
            cost.total = cost.total.saturating_add(sums.total);
        }
        Ok(costs)
    }
}
