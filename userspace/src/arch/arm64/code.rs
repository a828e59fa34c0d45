//! Recognises calls, jumps and PLT stubs in arm64 code. Instructions are aligned 32-bit words, so
//! decoding is unambiguous.

use std::ops::Range;

use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::InstDecoder;

use super::decode::{Instruction, decode, decode_all};
use super::frame::frame_layouts;
use crate::arch::frame_layout::FrameLayouts;
use crate::arch::function_starts::{self, Candidate};
use crate::arch::instruction_set::{Branch, Disassembled, InstructionSet};

/// A PLT stub has four instructions, or six with BTI or pointer authentication.
const MAX_STUB_BYTES: u64 = 24;
/// Size of PLT0, the stub that calls the dynamic linker's resolver.
const LAZY_STUB_BYTES: u64 = 32;
/// `stp x16, x30, [sp, #-16]!`
const LAZY_PUSH: u32 = 0xa9bf_7bf0;
/// `mov x8, #139; svc #0`
const SIGRETURN: [u32; 2] = [0xd280_1168, 0xd400_0001];
/// `ldp x1, x0, [sp], #16; blr x1`, in musl's `clone`. glibc's `clone` has CFI.
const THREAD_START: [u32; 2] = [0xa8c1_03e1, 0xd63f_0020];
/// `str xN, [sp, #8]; blr x1` with N masked out: Go's `asmcgocall` saves the goroutine's stack
/// depth, then calls the C function.
const CGO_CALL: [u32; 2] = [0xf900_07e0, 0xd63f_0020];

pub struct Arm64Isa;

impl InstructionSet for Arm64Isa {
    fn stub_extent(&self, plt: Range<u64>, _: u64, address: u64) -> Range<u64> {
        let address = address & !3;
        address.saturating_sub(MAX_STUB_BYTES).max(plt.start)
            ..address.saturating_add(MAX_STUB_BYTES).min(plt.end)
    }

    fn plt_got_entry(&self, code: &[u8], address: u64, in_stub: u64, _: u64) -> Option<u64> {
        let (mut page, mut got_entry) = (None, None);
        for (address, instruction) in decode_all(code, address) {
            match instruction {
                Instruction::Adrp { to, page: value } => page = Some((to, value)),
                Instruction::Load { base, offset, .. } => {
                    let page = page.filter(|&(register, _)| register == base);
                    got_entry = page.map(|(_, page)| page.wrapping_add(offset));
                }
                Instruction::Jump(None) if address >= in_stub & !3 => return got_entry,
                Instruction::Jump(None) => (page, got_entry) = (None, None),
                _ => {}
            }
        }
        None
    }

    fn lazy_stub_frame(&self, code: &[u8], address: u64) -> Range<u64> {
        let mut words = code.as_chunks().0.iter().take(2);
        match words.position(|&word| u32::from_le_bytes(word) == LAZY_PUSH) {
            Some(index) => {
                address.saturating_add(4 * index as u64 + 4)
                    ..address.saturating_add(LAZY_STUB_BYTES)
            }
            None => address..address,
        }
    }

    fn cgo_calls(&self, code: &[u8], address: u64) -> Vec<Range<u64>> {
        let pairs = code.as_chunks().0.windows(2).zip((4..).step_by(4));
        let word = u32::from_le_bytes;
        let calls = pairs.filter(|(pair, _)| [word(pair[0]) & !31, word(pair[1])] == CGO_CALL);
        let extent = |(_, at)| address.saturating_add(at)..address.saturating_add(at + 4);
        calls.map(extent).collect()
    }

    fn jump_target(&self, code: &[u8], address: u64) -> Option<u64> {
        let mut instructions = decode_all(code, address).filter(|it| it.1 != Instruction::Hint);
        match (instructions.next()?.1, instructions.next()) {
            (Instruction::Jump(target), None) => target,
            _ => None,
        }
    }

    fn call_ending_at(
        &self,
        code: &[u8],
        end: u64,
        is_code: &dyn Fn(u64) -> bool,
    ) -> Option<Branch> {
        let word = code.last_chunk().filter(|_| end.is_multiple_of(4))?;
        match decode(u32::from_le_bytes(*word), end.wrapping_sub(4)) {
            Instruction::Call(Some(target)) => is_code(target).then_some(Branch::Direct(target)),
            Instruction::Call(None) => Some(Branch::Indirect),
            _ => None,
        }
    }

    fn called_functions(&self, code: &[u8], address: u64) -> Vec<u64> {
        let within = address..address.saturating_add(code.len() as u64);
        let target = |(_, instruction)| match instruction {
            Instruction::Call(target) => target.filter(|it| within.contains(it)),
            _ => None,
        };
        decode_all(code, address).filter_map(target).collect()
    }

    fn jumps(&self, code: &[u8], address: u64) -> Vec<(Branch, bool)> {
        let jump = |(_, instruction)| match instruction {
            Instruction::Jump(Some(target)) | Instruction::ConditionalJump(target) => {
                Some((Branch::Direct(target), false))
            }
            Instruction::Jump(None) => Some((Branch::Indirect, false)),
            _ => None,
        };
        decode_all(code, address).filter_map(jump).collect()
    }

    /// Includes unconditional jumps: a conditional jump reaches only 1 MB, so for a farther target
    /// compilers pair it with an unconditional one.
    fn far_conditional_jumps(&self, code: &[u8], address: u64) -> Vec<u64> {
        let target = |(jump, _)| match jump {
            Branch::Direct(target) => Some(target),
            _ => None,
        };
        let jumps = self.jumps(code, address);
        jumps.into_iter().filter_map(target).collect()
    }

    fn is_sigreturn(&self, code: &[u8]) -> bool {
        code.starts_with(SIGRETURN.map(u32::to_le_bytes).as_flattened())
    }

    fn ends_with_thread_start(&self, code: &[u8]) -> bool {
        code.ends_with(THREAD_START.map(u32::to_le_bytes).as_flattened())
    }

    fn function_starts(&self, code: &[u8], address: u64) -> Vec<u64> {
        const NOP: u32 = 0xd503_201f;
        let instructions = decode_all(code, address).zip(code.as_chunks().0);
        let is_padding = |&word: &[u8; 4]| matches!(u32::from_le_bytes(word), NOP | 0);
        let mut has_ended = false;
        let candidate = |((address, instruction), _)| {
            let (is_end, jump) = match instruction {
                Instruction::Jump(target) => (true, target),
                Instruction::ConditionalJump(target) => (false, Some(target)),
                Instruction::Return | Instruction::Trap => (true, None),
                _ => (false, None),
            };
            Candidate {
                address,
                follows_terminator: std::mem::replace(&mut has_ended, is_end),
                jump,
            }
        };
        let candidates = instructions.filter(|it| !is_padding(it.1)).map(candidate);
        let end = address.saturating_add(code.len() as u64);
        function_starts::find(address..end, candidates)
    }

    fn frame_layouts(&self, code: &[u8], address: u64) -> FrameLayouts {
        frame_layouts(code, address)
    }

    fn disassemble(&self, code: &[u8], address: u64) -> Vec<Disassembled> {
        let decoder = InstDecoder::default();
        let describe = |((address, instruction), word): (_, &[u8; 4])| {
            let text = decoder.decode(&mut U8Reader::new(word));
            let text = text.map_or("(bad)".into(), |it| it.to_string());
            let target = match instruction {
                Instruction::Call(target) | Instruction::Jump(target) => target,
                Instruction::ConditionalJump(target) => Some(target),
                _ => None,
            };
            let absolute = match instruction {
                Instruction::Adrp { page, .. } => Some(page),
                _ => target,
            };
            // The decoder prints PC-relative targets, as in `$+0x10`.
            let text = match text.split_once('$').zip(absolute) {
                Some(((start, _), absolute)) => format!("{start}{absolute:#x}"),
                None => text,
            };
            Disassembled {
                address,
                text: match text.split_once(' ') {
                    Some((mnemonic, operands)) => format!("{mnemonic:6} {operands}"),
                    None => text,
                },
                target,
                got_entry: None,
            }
        };
        let words = code.as_chunks().0;
        decode_all(code, address).zip(words).map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(words: &[u32]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    #[test]
    fn disassembly_has_text_and_branch_targets() {
        let code = bytes(&[0x8b01_0000, 0x9400_0003, 0xb5ff_ffc0, 0xb000_0010, !0]);
        let decoded = Arm64Isa.disassemble(&code, 0x1000);
        let decoded: Vec<_> = decoded.iter().map(|it| (&*it.text, it.target)).collect();
        let expected = [
            ("add    x0, x0, x1", None),
            ("bl     0x1010", Some(0x1010)),
            ("cbnz   x0, 0x1000", Some(0x1000)),
            ("adrp   x16, 0x2000", None),
            ("(bad)", None),
        ];
        assert_eq!(decoded, expected);
    }

    #[test]
    fn each_call_form_is_recognised() {
        let call = |word, end| Arm64Isa.call_ending_at(&bytes(&[word]), end, &|to| to < 0x2000);
        assert_eq!(call(0x97ff_ffff, 0x1000), Some(Branch::Direct(0xff8)));
        // blr x1, blraaz x1, and blrab x1, x2.
        for word in [0xd63f_0020, 0xd63f_083f, 0xd73f_0c22] {
            assert_eq!(call(word, 0x1000), Some(Branch::Indirect), "{word:x}");
        }
        assert_eq!(call(0xd61f_0020, 0x1000), None);
        assert_eq!(call(0xd63f_0020, 0x1002), None);
    }

    #[test]
    fn bti_plt_stubs_resolve_to_their_got_entries() {
        // bti c; adrp x16, 0x2000; ldr x17, [x16, OFFSET]; add x16, ..; br x17; nop
        let (bti, adrp, nop) = (0xd503_245f, 0xb000_0010, 0xd503_201f);
        let (ldr, add, br) = (0xf940_0211, 0x9100_0210, 0xd61f_0220);
        let stub = |words: u32| [bti, adrp, ldr | words << 10, add, br, nop];
        let plt = bytes(&[stub(1), stub(2), stub(3)].concat());
        for offset in (0..68).step_by(4).filter(|offset| offset % 24 != 20) {
            let extent = Arm64Isa.stub_extent(0x1000..0x1048, 0, 0x1000 + offset);
            let code = &plt[extent.start as usize - 0x1000..extent.end as usize - 0x1000];
            let slot = Arm64Isa.plt_got_entry(code, extent.start, 0x1000 + offset, 0);
            assert_eq!(slot, Some(0x2008 + offset / 24 * 8), "{offset}");
        }
    }

    #[test]
    fn a_cgo_call_is_recognised_by_the_preceding_store() {
        // str x4, [sp, #8]; blr x1; str x4, [sp, #16]; blr x1; str x2, [sp, #8]; blr x1
        let call = 0xd63f_0020;
        let code = bytes(&[0xf900_07e4, call, 0xf900_0be4, call, 0xf900_07e2, call]);
        assert_eq!(
            Arm64Isa.cgo_calls(&code, 0x100),
            [0x104..0x108, 0x114..0x118]
        );
    }

    #[test]
    fn a_return_ends_a_function_unless_a_jump_crosses_it() {
        let (ret, nop, over_next) = (0xd65f_03c0, 0xd503_201f, 0xb400_0040);
        let starts = |words: &[u32]| Arm64Isa.function_starts(&bytes(words), 0);
        assert_eq!(starts(&[ret, nop, ret]), [8]);
        assert!(starts(&[over_next, ret, ret]).is_empty());
    }
}
