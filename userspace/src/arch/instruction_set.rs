//! The per-architecture interface for analysing calls, jumps, PLT stubs and prologues.

use std::ops::Range;

use super::frame_layout::FrameLayouts;

/// Bytes of code before a return address needed to recognise the call.
pub const MAX_CALL_BYTES: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Branch {
    Direct(u64),
    /// Indirect through the pointer at this address, such as a GOT entry.
    ThroughGot(u64),
    Indirect,
}

pub struct Disassembled {
    pub address: u64,
    pub text: String,
    pub target: Option<u64>,
    /// Fixed address, usually a GOT entry, from which an indirect call or jump loads its target.
    pub got_entry: Option<u64>,
}

/// In each method, `address` is that of the first byte of `code`.
pub trait InstructionSet: Sync {
    /// Returns the PLT range to decode for the stub at `address`. `entry_size` is `sh_entsize`.
    fn stub_extent(&self, plt: Range<u64>, entry_size: u64, address: u64) -> Range<u64>;

    /// Returns the address of the GOT entry that a stub jumps through. `code` covers its
    /// [`Self::stub_extent`], `in_stub` is any address in the stub, and `got` is the GOT's address.
    fn plt_got_entry(&self, code: &[u8], address: u64, in_stub: u64, got: u64) -> Option<u64>;

    /// Returns the part of the lazy-binding stub (PLT0) that has 16 bytes pushed but no CFI.
    fn lazy_stub_frame(&self, _code: &[u8], address: u64) -> Range<u64> {
        address..address
    }

    /// Returns the calls into C in Go's `asmcgocall`. During these, the top of the stack holds the
    /// values that lead back to the goroutine's stack. Empty on architectures where the frame
    /// pointer leads there.
    fn cgo_calls(&self, _code: &[u8], _address: u64) -> Vec<Range<u64>> {
        Vec::new()
    }

    /// Returns the target if the function consists of a single jump.
    fn jump_target(&self, code: &[u8], address: u64) -> Option<u64>;

    /// Decodes the call that `code` ends with. `end` is the return address. `is_code` validates a
    /// direct call's target, to rule out bytes that are another instruction's operand.
    fn call_ending_at(
        &self,
        code: &[u8],
        end: u64,
        is_code: &dyn Fn(u64) -> bool,
    ) -> Option<Branch>;

    /// Returns the targets of direct calls in `code` that look like function starts.
    fn called_functions(&self, code: &[u8], address: u64) -> Vec<u64>;

    /// Returns every possible jump in `code`, each with a flag that is set if its encoding is so
    /// short that it may be part of another instruction.
    fn jumps(&self, code: &[u8], address: u64) -> Vec<(Branch, bool)>;

    /// Returns the possible targets of conditional jumps that can reach another part of the file.
    fn far_conditional_jumps(&self, code: &[u8], address: u64) -> Vec<u64>;

    /// Returns whether `code` starts with the `rt_sigreturn` system call.
    fn is_sigreturn(&self, code: &[u8]) -> bool;

    /// Returns whether `code` ends with `clone`'s call of a new thread's start function.
    fn ends_with_thread_start(&self, code: &[u8]) -> bool;

    /// Returns the sorted function starts in `code` after the one at its beginning.
    fn function_starts(&self, code: &[u8], address: u64) -> Vec<u64>;

    /// Computes a function's frame layouts. `code` starts at its entry point.
    fn frame_layouts(&self, code: &[u8], address: u64) -> FrameLayouts;

    /// Disassembles `code`. Invalid instructions are shown as `(bad)`.
    fn disassemble(&self, code: &[u8], address: u64) -> Vec<Disassembled>;
}
