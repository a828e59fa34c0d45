//! Recognises calls, jumps and PLT stubs in x86 code by byte patterns, without full decoding.
//!
//! This also works backwards from a return address. However, a match may be part of another
//! instruction, and callers must allow for that.

use std::ops::Range;

use super::{disassembly, frame, functions};
use crate::arch::frame_layout::FrameLayouts;
use crate::arch::instruction_set::{Branch, Disassembled, InstructionSet};

pub struct X86Isa {
    /// 64 or 32.
    pub bits: u32,
}

fn rel32(end: u64, distance: [u8; 4]) -> u64 {
    end.wrapping_add_signed(i32::from_le_bytes(distance).into())
}

impl InstructionSet for X86Isa {
    fn stub_extent(&self, plt: Range<u64>, entry_size: u64, address: u64) -> Range<u64> {
        let size = if entry_size == 8 { 8 } else { 16 };
        let start = address - (address - plt.start) % size;
        start..start.saturating_add(size)
    }

    fn plt_got_entry(&self, stub: &[u8], address: u64, _: u64, got: u64) -> Option<u64> {
        (0u64..).zip(stub.windows(6)).find_map(|(at, code)| {
            let operand = *code.last_chunk()?;
            match (self.bits, code[0], code[1]) {
                // `jmp *disp(%rip)`, `jmp *address` and `jmp *disp(%ebx)`.
                (64, 0xff, 0x25) => Some(rel32(address.wrapping_add(at + 6), operand)),
                (32, 0xff, 0x25) => Some(u32::from_le_bytes(operand).into()),
                (32, 0xff, 0xa3) => Some(rel32(got, operand)),
                _ => None,
            }
        })
    }

    fn jump_target(&self, code: &[u8], address: u64) -> Option<u64> {
        let jump = match code {
            [0xf3, 0x0f, 0x1e, 0xfa | 0xfb, after_endbr @ ..] => after_endbr,
            _ => code,
        };
        let end = address.wrapping_add(code.len() as u64);
        match *jump {
            [0xe9, a, b, c, d] => Some(rel32(end, [a, b, c, d])),
            [0xeb, distance] => Some(end.wrapping_add_signed((distance as i8).into())),
            _ => None,
        }
    }

    fn call_ending_at(
        &self,
        code: &[u8],
        end: u64,
        is_code: &dyn Fn(u64) -> bool,
    ) -> Option<Branch> {
        match *code {
            [.., 0xe8, a, b, c, d] if is_code(rel32(end, [a, b, c, d])) => {
                return Some(Branch::Direct(rel32(end, [a, b, c, d])));
            }
            [.., 0xff, 0x15, a, b, c, d] if self.bits == 64 => {
                return Some(Branch::ThroughGot(rel32(end, [a, b, c, d])));
            }
            _ => {}
        }
        let is_call = |start: usize| match code[start..] {
            // An indirect call is opcode `ff /2`.
            [0xff, mod_rm, ref rest @ ..] if mod_rm >> 3 & 7 == 2 => {
                operand_bytes(mod_rm, rest.first().copied()) == rest.len()
            }
            _ => false,
        };
        (0..code.len()).any(is_call).then_some(Branch::Indirect)
    }

    fn called_functions(&self, code: &[u8], address: u64) -> Vec<u64> {
        memchr::memchr_iter(0xe8, code)
            .filter_map(move |at| {
                let (end, &distance) = (at as u64 + 5, code[at + 1..].first_chunk()?);
                // A call of the next instruction only fetches the instruction pointer.
                let target = Some(rel32(end, distance)).filter(|&target| target != end)?;
                let before = code.get(..usize::try_from(target).ok()?)?;
                let follows_terminator = matches!(
                    before,
                    [.., 0xc3 | 0xcc | 0x90] | [.., 0xeb, _] | [.., 0xe8 | 0xe9, _, _, _, _]
                );
                let target = address.wrapping_add(target);
                (follows_terminator || target.is_multiple_of(16)).then_some(target)
            })
            .collect()
    }

    fn jumps(&self, code: &[u8], address: u64) -> Vec<(Branch, bool)> {
        (0..code.len())
            .filter_map(move |at| {
                let end = |length: usize| address.wrapping_add((at + length) as u64);
                // After a byte of `f0` or more, an `ff` is usually the high byte of a negative
                // displacement.
                let in_displacement = at > 0 && code[at - 1] >= 0xf0;
                Some(match code[at..] {
                    [0xe9, a, b, c, d, ..] => (Branch::Direct(rel32(end(5), [a, b, c, d])), false),
                    [0x0f, 0x80..=0x8f, a, b, c, d, ..] => {
                        (Branch::Direct(rel32(end(6), [a, b, c, d])), false)
                    }
                    [0xeb | 0x70..=0x7f, distance, ..] => {
                        let target = end(2).wrapping_add_signed((distance as i8).into());
                        (Branch::Direct(target), true)
                    }
                    [0xff, 0xe0..=0xe7, ..] => (Branch::Indirect, true),
                    [0xff, mod_rm, ..] if mod_rm >> 3 & 7 == 4 && !in_displacement => {
                        (Branch::Indirect, true)
                    }
                    _ => return None,
                })
            })
            .collect()
    }

    /// Matches `jcc rel32` at every byte offset.
    fn far_conditional_jumps(&self, code: &[u8], address: u64) -> Vec<u64> {
        let target = |(bytes, end): (&[u8], u64)| match *bytes {
            [0x0f, 0x80..=0x8f, a, b, c, d] => Some(rel32(address.wrapping_add(end), [a, b, c, d])),
            _ => None,
        };
        code.windows(6).zip(6..).filter_map(target).collect()
    }

    fn is_sigreturn(&self, code: &[u8]) -> bool {
        // `mov $__NR_rt_sigreturn,%rax; syscall`
        self.bits == 64 && code.starts_with(&[0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05])
    }

    /// Matches `xor %ebp,%ebp`, one or two `pop`s and an indirect call. The ABI requires the
    /// outermost frame to clear `bp`, and only that frame pops an argument it never pushed.
    fn ends_with_thread_start(&self, code: &[u8]) -> bool {
        let musl = [0x31, 0xed, 0x5f, 0x41, 0xff, 0xd1];
        let glibc = [0x31, 0xed, 0x58, 0x5f, 0xff, 0xd0];
        self.bits == 64 && (code.ends_with(&musl) || code.ends_with(&glibc))
    }

    fn function_starts(&self, code: &[u8], address: u64) -> Vec<u64> {
        functions::starts(self.bits, code, address)
    }

    fn frame_layouts(&self, code: &[u8], address: u64) -> FrameLayouts {
        frame::layouts(self.bits, code, address)
    }

    fn disassemble(&self, code: &[u8], address: u64) -> Vec<Disassembled> {
        disassembly::disassemble(self.bits, code, address)
    }
}

/// Returns the number of SIB and displacement bytes after a ModRM byte.
fn operand_bytes(mod_rm: u8, next: Option<u8>) -> usize {
    let has_sib = mod_rm & 7 == 4;
    let base = if has_sib { next.unwrap_or(0) } else { mod_rm } & 7;
    let displacement = match mod_rm >> 6 {
        3 => return 0,
        2 => 4,
        1 => 1,
        _ if base == 5 => 4,
        _ => 0,
    };
    usize::from(has_sib) + displacement
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_call_form_is_recognised_from_its_return_address() {
        let call =
            |code: &[u8]| X86Isa { bits: 64 }.call_ending_at(code, 0x1000, &|to| to < 0x2000);
        let (direct, through_got) = ([0x90, 0xe8, 0x10, 0, 0, 0], [0xff, 0x15, 0, 0x20, 0, 0]);
        assert_eq!(call(&direct), Some(Branch::Direct(0x1010)));
        assert_eq!(call(&through_got), Some(Branch::ThroughGot(0x3000)));
        let indirect: [&[u8]; 4] = [
            &[0x41, 0xff, 0xd1],
            &[0xff, 0x50, 0x18],
            &[0xff, 0x54, 0x24, 0x08],
            &[0xff, 0x14, 0xc5, 0, 0x10, 0x40, 0],
        ];
        for code in indirect {
            assert_eq!(call(code), Some(Branch::Indirect), "{code:x?}");
        }
        assert_eq!(call(&[0xe8, 0, 0, 0, 0x40]), None);
        assert_eq!(call(&[0xff, 0xe0]), None);
        assert_eq!(call(&[0xff, 0xd0, 0x90]), None);
    }
}
