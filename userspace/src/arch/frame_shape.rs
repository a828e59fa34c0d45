//! Stack frame layouts inferred from instructions, for unwinding functions that have no CFI.

/// The stack frame just before an instruction executes. Offsets are from the frame's top: the
/// pushed return address or, on architectures with a link register, the CFA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameShape {
    /// Bytes between the stack pointer and the top. A lower bound unless `is_exact`.
    pub depth: u64,
    pub is_exact: bool,
    /// Offset below the top at which the caller's `bp` is saved.
    pub saved_bp: Option<u64>,
    /// Likewise for the link register. Negative if assembly code saves it in the caller's frame.
    pub saved_link: Option<i64>,
    /// `bp` points at the caller's saved `bp`, and the return address is the next word.
    pub has_frame_pointer: bool,
}

impl FrameShape {
    pub(super) const AT_ENTRY: Self = Self {
        depth: 0,
        is_exact: true,
        saved_bp: None,
        saved_link: None,
        has_frame_pointer: false,
    };
}

#[derive(Default)]
pub struct FrameShapes {
    /// Each layout applies from its address up to the next entry's.
    runs: Vec<(u64, FrameShape)>,
}

impl FrameShapes {
    /// Takes each instruction's address and layout, if known, and the function's end address.
    /// Unless `is_consistent`, all layouts are marked inexact.
    pub(super) fn new(
        shapes: impl Iterator<Item = (u64, Option<FrameShape>)>,
        end: u64,
        is_consistent: bool,
    ) -> Self {
        let runs = shapes.chain([(end, None)]).map(|(address, shape)| {
            let mut shape = shape.unwrap_or_default();
            shape.is_exact &= is_consistent;
            (address, shape)
        });
        let mut runs: Vec<_> = runs.collect();
        runs.dedup_by_key(|run| run.1);
        Self { runs }
    }

    /// Returns the layout before the instruction that contains `address`.
    pub fn at(&self, address: u64) -> FrameShape {
        let before = &self.runs[..self.runs.partition_point(|run| run.0 <= address)];
        before.last().map_or(FrameShape::default(), |run| run.1)
    }
}
