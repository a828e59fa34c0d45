//! Heuristically finds x86 function boundaries in code that has neither symbols nor CFI.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};

use crate::arch::function_starts::{self, Candidate};

/// Returns whether `last` never falls through to `next`, the first instruction after any padding.
fn ends_flow(before_last: Mnemonic, last: &Instruction, next: &Instruction) -> bool {
    let is_terminator = |it| {
        matches!(
            it,
            Mnemonic::Ret | Mnemonic::Jmp | Mnemonic::Ud2 | Mnemonic::Hlt
        )
    };
    let is_padded = last.next_ip() != next.ip();
    let looks_like_entry =
        is_padded && matches!(next.mnemonic(), Mnemonic::Push | Mnemonic::Endbr64);
    // A `noreturn` call, such as to `__stack_chk_fail`, is usually a basic block of its own.
    is_terminator(last.mnemonic())
        || last.mnemonic() == Mnemonic::Call && (is_terminator(before_last) || looks_like_entry)
}

/// Decodes `code`, skipping padding.
pub fn instructions(bits: u32, code: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    let decoder = Decoder::with_ip(bits, code, address, DecoderOptions::NONE);
    let is_padding = |it: &Instruction| matches!(it.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
    decoder.into_iter().filter(move |it| !is_padding(it))
}

pub fn starts(bits: u32, code: &[u8], address: u64) -> Vec<u64> {
    let end = address.saturating_add(code.len() as u64);
    let (mut before_last, mut last) = (Mnemonic::INVALID, Instruction::default());
    let candidates = instructions(bits, code, address).map(|next| {
        let follows_terminator = ends_flow(before_last, &last, &next);
        (before_last, last) = (last.mnemonic(), next);
        Candidate {
            address: next.ip(),
            follows_terminator,
            jump: (next.mnemonic() != Mnemonic::Call).then(|| next.near_branch_target()),
        }
    });
    function_starts::find(address..end, candidates)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_return_ends_a_function_unless_a_jump_crosses_it() {
        let starts = |code: &[u8]| starts(64, code, 0x100);
        // push %rbx; pop %rbx; ret; nop; then xor %eax, %eax; ret
        assert_eq!(starts(&[0x53, 0x5b, 0xc3, 0x90, 0x31, 0xc0, 0xc3]), [0x104]);
        // je over the ret
        assert!(starts(&[0x74, 0x01, 0xc3, 0x31, 0xc0, 0xc3]).is_empty());
        // A switch case that jumps back to the epilogue.
        assert!(starts(&[0x53, 0x5b, 0xc3, 0x31, 0xc0, 0xeb, 0xfa]).is_empty());
    }
}
