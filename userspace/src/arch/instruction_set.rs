//! What is asked of a processor's machine code.

use std::ops::Range;

use super::frame_shape::FrameShapes;

/// How much code before a return address tells of its call.
pub const MAX_CALL_BYTES: u64 = 8;

/// Where a call or a jump goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Branch {
    Direct(u64),
    /// To what is stored at this address.
    ThroughSlot(u64),
    Indirect,
}

pub struct Decoded {
    pub address: u64,
    pub text: String,
    /// Where a direct call or jump goes.
    pub target: Option<u64>,
    /// The slot in memory that an indirect call or jump takes its target from, if that is fixed.
    pub slot: Option<u64>,
}

/// In each method, `address` is that of the first byte of `code`.
pub trait InstructionSet: Sync {
    /// The part of a PLT that has the stub at `address` for its first. `entry_size` is the section's.
    fn stub_extent(&self, plt: Range<u64>, entry_size: u64, address: u64) -> Range<u64>;

    /// The address of the slot through which a stub jumps. `code` is its [`Self::stub_extent`], and
    /// `within` any address in it.
    fn plt_slot(&self, code: &[u8], address: u64, within: u64, got: u64) -> Option<u64>;

    /// The part of a PLT's first stub that runs with 16 bytes pushed, where no rows say so.
    fn lazy_stub_frame(&self, _code: &[u8], address: u64) -> Range<u64> {
        address..address
    }

    /// The calls in Go's `asmcgocall` that have the way back to their goroutine on top of the stack,
    /// where the frame pointer does not lead there.
    fn cgo_calls(&self, _code: &[u8], _address: u64) -> Vec<Range<u64>> {
        Vec::new()
    }

    /// Where the function goes, if it is nothing but a jump.
    fn jump_target(&self, code: &[u8], address: u64) -> Option<u64>;

    /// The call that `code` ends with. `end` is the address after it, and `is_code` tells a direct
    /// call from the operand of another instruction.
    fn call_ending(&self, code: &[u8], end: u64, is_code: &dyn Fn(u64) -> bool) -> Option<Branch>;

    /// The targets of the direct calls within `code`, where they look like starts of functions.
    fn called_functions(&self, code: &[u8], address: u64) -> Vec<u64>;

    /// All that may be jumps in `code`, each with whether it is too short to be told from noise.
    fn jumps(&self, code: &[u8], address: u64) -> Vec<(Branch, bool)>;

    /// Where the conditional jumps may lead that can reach another part of the file.
    fn far_conditional_jumps(&self, code: &[u8], address: u64) -> Vec<u64>;

    /// Whether `code` starts with the system call to which a signal handler returns.
    fn is_sigreturn(&self, code: &[u8]) -> bool;

    /// Whether `code` ends with the call by which `clone` starts a thread.
    fn starts_thread(&self, code: &[u8]) -> bool;

    /// The addresses, in order, at which further functions begin in `code`, which begins with one.
    /// Those are the places that execution neither runs into nor jumps across.
    fn function_starts(&self, code: &[u8], address: u64) -> Vec<u64>;

    /// `code` is a function from its entry on.
    fn frame_shapes(&self, code: &[u8], address: u64) -> FrameShapes;

    /// Bytes that are no instruction read `(bad)`.
    fn disassemble(&self, code: &[u8], address: u64) -> Vec<Decoded>;
}
