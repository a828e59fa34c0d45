//! Stack frame layouts inferred from instructions, for unwinding functions that have no CFI.

/// The stack frame just before an instruction executes. Offsets are from the frame's top: the
/// pushed return address or, on architectures with a link register, the CFA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameLayout {
    /// Bytes between the stack pointer and the top. A lower bound unless `is_exact`.
    pub depth: u64,
    pub is_exact: bool,
    /// Offset below the top at which the caller's `bp` is saved.
    pub saved_bp: Option<u64>,
    /// Offset below the top at which the link register is saved. Negative if assembly code saves it
    /// in the caller's frame.
    pub saved_lr: Option<i64>,
    /// `bp` points at the caller's saved `bp`, and the return address is the next word.
    pub has_frame_pointer: bool,
}

impl FrameLayout {
    pub(super) const AT_ENTRY: Self = Self {
        depth: 0,
        is_exact: true,
        saved_bp: None,
        saved_lr: None,
        has_frame_pointer: false,
    };
}

#[derive(Default)]
pub struct FrameLayouts {
    /// Each layout applies from its address up to the next entry's.
    runs: Vec<(u64, FrameLayout)>,
}

impl FrameLayouts {
    /// Takes each instruction's address and layout, if known, and the function's end address.
    /// Unless `is_consistent`, all layouts are marked inexact.
    pub(super) fn new(
        layouts: impl Iterator<Item = (u64, Option<FrameLayout>)>,
        end: u64,
        is_consistent: bool,
    ) -> Self {
        let runs = layouts.chain([(end, None)]).map(|(address, layout)| {
            let mut layout = layout.unwrap_or_default();
            layout.is_exact &= is_consistent;
            (address, layout)
        });
        let mut runs: Vec<_> = runs.collect();
        runs.dedup_by_key(|run| run.1);
        Self { runs }
    }

    /// Returns the layout before the instruction that contains `address`.
    pub fn at(&self, address: u64) -> FrameLayout {
        let before = &self.runs[..self.runs.partition_point(|run| run.0 <= address)];
        before.last().map_or(FrameLayout::default(), |run| run.1)
    }
}
