//! Calls and jumps in x86 code, found by their bytes alone.
//!
//! That works backwards from a return address too. But each may also be a part of some other
//! instruction, and callers allow for that.

use super::Machine;

/// The longest call: `call *disp32(base, index, scale)`, without its prefixes.
pub const MAX_CALL_BYTES: u64 = 7;

/// Where a call or a jump goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Branch {
    Direct(u64),
    /// To what is stored at this address.
    ThroughSlot(u64),
    Indirect,
}

fn relative(end: u64, distance: [u8; 4]) -> u64 {
    end.wrapping_add_signed(i32::from_le_bytes(distance).into())
}

impl Machine {
    /// The address of the slot through which the PLT stub at `address` jumps.
    pub fn plt_slot(self, stub: &[u8], address: u64, got: u64) -> Option<u64> {
        (0u64..).zip(stub.windows(6)).find_map(|(at, code)| {
            let operand = *code.last_chunk()?;
            match (self, code[0], code[1]) {
                (Self::X86_64, 0xff, 0x25) => Some(relative(address.wrapping_add(at + 6), operand)),
                (Self::I386, 0xff, 0x25) => Some(u32::from_le_bytes(operand).into()),
                (Self::I386, 0xff, 0xa3) => Some(relative(got, operand)),
                _ => None,
            }
        })
    }

    /// Where the function at `address` goes, if it is nothing but a jump.
    pub fn jump_target(self, code: &[u8], address: u64) -> Option<u64> {
        let jump = match code {
            [0xf3, 0x0f, 0x1e, 0xfa | 0xfb, after_endbr @ ..] => after_endbr,
            _ => code,
        };
        let end = address.wrapping_add(code.len() as u64);
        match *jump {
            [0xe9, a, b, c, d] => Some(relative(end, [a, b, c, d])),
            [0xeb, distance] => Some(end.wrapping_add_signed((distance as i8).into())),
            _ => None,
        }
    }

    /// The call that `code` ends with. `end` is the address after it, and `is_code` tells a direct
    /// call from the operand of another instruction.
    pub fn call_ending(
        self,
        code: &[u8],
        end: u64,
        is_code: impl Fn(u64) -> bool,
    ) -> Option<Branch> {
        match *code {
            [.., 0xe8, a, b, c, d] if is_code(relative(end, [a, b, c, d])) => {
                return Some(Branch::Direct(relative(end, [a, b, c, d])));
            }
            [.., 0xff, 0x15, a, b, c, d] if self == Self::X86_64 => {
                return Some(Branch::ThroughSlot(relative(end, [a, b, c, d])));
            }
            _ => {}
        }
        let is_call = |start: usize| match code[start..] {
            // Opcode ff with 2 in the middle field of ModRM.
            [0xff, mod_rm, ref rest @ ..] if mod_rm >> 3 & 7 == 2 => {
                operand_bytes(mod_rm, rest.first().copied()) == rest.len()
            }
            _ => false,
        };
        (0..code.len()).any(is_call).then_some(Branch::Indirect)
    }

    /// The targets of the direct calls within `code`, where they look like starts of functions.
    pub fn called_functions(self, code: &[u8], address: u64) -> impl Iterator<Item = u64> {
        memchr::memchr_iter(0xe8, code).filter_map(move |at| {
            let (end, &distance) = (at as u64 + 5, code[at + 1..].first_chunk()?);
            // A call of the next instruction only fetches its address.
            let target = Some(relative(end, distance)).filter(|&target| target != end)?;
            let before = code.get(..usize::try_from(target).ok()?)?;
            let follows_an_end = matches!(
                before,
                [.., 0xc3 | 0xcc | 0x90] | [.., 0xeb, _] | [.., 0xe8 | 0xe9, _, _, _, _]
            );
            let target = address.wrapping_add(target);
            (follows_an_end || target.is_multiple_of(16)).then_some(target)
        })
    }

    /// All that may be jumps in `code`, each with whether it is too short to be told from noise.
    pub fn jumps(self, code: &[u8], address: u64) -> impl Iterator<Item = (Branch, bool)> {
        (0..code.len()).filter_map(move |at| {
            let end = |length: usize| address.wrapping_add((at + length) as u64);
            // An `ff` after such a byte is mostly the top of a negative distance.
            let follows_distance = at > 0 && code[at - 1] >= 0xf0;
            Some(match code[at..] {
                [0xe9, a, b, c, d, ..] => (Branch::Direct(relative(end(5), [a, b, c, d])), false),
                [0x0f, 0x80..=0x8f, a, b, c, d, ..] => {
                    (Branch::Direct(relative(end(6), [a, b, c, d])), false)
                }
                [0xeb | 0x70..=0x7f, distance, ..] => {
                    let target = end(2).wrapping_add_signed((distance as i8).into());
                    (Branch::Direct(target), true)
                }
                [0xff, 0xe0..=0xe7, ..] => (Branch::Indirect, true),
                [0xff, mod_rm, ..] if mod_rm >> 3 & 7 == 4 && !follows_distance => {
                    (Branch::Indirect, true)
                }
                _ => return None,
            })
        })
    }

    /// Whether `code` starts with the system call to which a signal handler returns.
    pub fn is_sigreturn(self, code: &[u8]) -> bool {
        self == Self::X86_64 && code.starts_with(&[0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05])
    }

    /// Whether `code` ends with the call by which `clone` starts a thread. The ABI has the outermost
    /// frame clear `bp`, and only that frame pops an argument which it never pushed.
    pub fn starts_thread(self, code: &[u8]) -> bool {
        let musl = [0x31, 0xed, 0x5f, 0x41, 0xff, 0xd1];
        let glibc = [0x31, 0xed, 0x58, 0x5f, 0xff, 0xd0];
        self == Self::X86_64 && (code.ends_with(&musl) || code.ends_with(&glibc))
    }
}

/// How many bytes of SIB and displacement follow a ModRM byte.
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
    fn each_form_of_call_is_known_by_its_last_bytes() {
        let call = |code: &[u8]| Machine::X86_64.call_ending(code, 0x1000, |to| to < 0x2000);
        assert_eq!(
            call(&[0x90, 0xe8, 0x10, 0, 0, 0]),
            Some(Branch::Direct(0x1010))
        );
        assert_eq!(
            call(&[0xff, 0x15, 0, 0x20, 0, 0]),
            Some(Branch::ThroughSlot(0x3000))
        );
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
