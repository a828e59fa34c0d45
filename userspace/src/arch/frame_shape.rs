//! What a function's instructions show of its frame, where no unwind rows tell.

/// The frame before one instruction. Its top is the return address that the call pushed or, with a
/// link register, the CFA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameShape {
    /// The bytes between the stack pointer and the top; the least, unless it is exact.
    pub depth: u64,
    pub is_exact: bool,
    /// How far below the top the caller's `bp` is saved.
    pub saved_bp: Option<u64>,
    /// The same for the link register. Assembly may have it above, in its caller's frame.
    pub saved_link: Option<i64>,
    /// `bp` points at the caller's `bp`, and the return address is the next word.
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

/// The shapes of one function's frame.
#[derive(Default)]
pub struct FrameShapes {
    /// Each holds from its address up to the next one's.
    runs: Vec<(u64, FrameShape)>,
}

impl FrameShapes {
    /// From each instruction's address and shape, if it has one, and the address after the last.
    /// None is exact unless the function's paths are consistent.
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

    /// The shape before the instruction that holds `address`.
    pub fn at(&self, address: u64) -> FrameShape {
        let before = &self.runs[..self.runs.partition_point(|run| run.0 <= address)];
        before.last().map_or(FrameShape::default(), |run| run.1)
    }
}
