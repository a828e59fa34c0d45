//! Decodes the arm64 instructions that affect control flow or the stack frame. The masks come from
//! the "index by encoding" in the Arm Architecture Reference Manual.

pub const FRAME_POINTER: u8 = 29;
pub const LR: u8 = 30;
/// Register 31 is `sp` as a base register or in arithmetic, and the zero register elsewhere.
pub const SP: u8 = 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    /// The target is `None` for an indirect call or jump.
    Call(Option<u64>),
    Jump(Option<u64>),
    ConditionalJump(u64),
    Return,
    Trap,
    /// `nop`, `bti`, and pointer authentication of the link register.
    Hint,
    /// `add` or `sub` with an immediate, including the aliases `mov` to and from `sp`.
    Add {
        to: u8,
        from: u8,
        amount: i64,
    },
    /// Any other write to `sp`.
    SetsSp,
    /// A load or store at `sp + offset`, after which `sp` has changed by `writeback`.
    Stack {
        is_store: bool,
        /// The 64-bit general registers transferred, by ascending address.
        registers: [Option<u8>; 2],
        offset: i64,
        writeback: i64,
    },
    Adrp {
        to: u8,
        page: u64,
    },
    /// A 64-bit `ldr` whose base is not `sp`.
    Load {
        to: u8,
        base: u8,
        offset: u64,
    },
    Other,
}

pub fn decode_all(code: &[u8], address: u64) -> impl Iterator<Item = (u64, Instruction)> {
    (0u64..).zip(code.as_chunks().0).map(move |(index, &word)| {
        let address = address.wrapping_add(4 * index);
        (address, decode(u32::from_le_bytes(word), address))
    })
}

pub fn decode(word: u32, address: u64) -> Instruction {
    let has_bits = |mask: u32, value: u32| word & mask == value;
    let field = |low: u32, bits: u32| word >> low & ((1 << bits) - 1);
    let signed = |low: u32, bits: u32| i64::from((word << (32 - low - bits)) as i32 >> (32 - bits));
    let target = |low, bits| address.wrapping_add_signed(4 * signed(low, bits));
    // Rd or Rt, and Rn, in the manual's terms.
    let (rt, base) = (field(0, 5) as u8, field(5, 5) as u8);
    match () {
        _ if has_bits(0xfc00_0000, 0x9400_0000) => Instruction::Call(Some(target(0, 26))),
        _ if has_bits(0xfc00_0000, 0x1400_0000) => Instruction::Jump(Some(target(0, 26))),
        // b.cond, then cbz and cbnz, then tbz and tbnz.
        _ if has_bits(0xff00_0000, 0x5400_0000) || has_bits(0x7e00_0000, 0x3400_0000) => {
            Instruction::ConditionalJump(target(5, 19))
        }
        _ if has_bits(0x7e00_0000, 0x3600_0000) => Instruction::ConditionalJump(target(5, 14)),
        // br, blr and ret, including their pointer authentication forms.
        _ if has_bits(0xfeff_f000, 0xd61f_0000) => Instruction::Jump(None),
        _ if has_bits(0xfeff_f000, 0xd63f_0000) => Instruction::Call(None),
        _ if has_bits(0xffff_f000, 0xd65f_0000) => Instruction::Return,
        // brk and udf.
        _ if has_bits(0xffe0_001f, 0xd420_0000) || has_bits(0xffff_0000, 0) => Instruction::Trap,
        _ if has_bits(0xffff_f01f, 0xd503_201f) => Instruction::Hint,
        _ if has_bits(0xbf80_0000, 0x9100_0000) => {
            let amount = i64::from(field(10, 12) << (12 * field(22, 1)));
            Instruction::Add {
                to: rt,
                from: base,
                amount: if field(30, 1) == 1 { -amount } else { amount },
            }
        }
        // add and sub of a register, `and` with an immediate, and SVE's addvl and addpl.
        _ if rt == SP
            && (has_bits(0xbfe0_0000, 0x8b20_0000)
                || has_bits(0xff80_0000, 0x9200_0000)
                || has_bits(0xffa0_f800, 0x0420_5000)) =>
        {
            Instruction::SetsSp
        }
        _ if has_bits(0x9f00_0000, 0x9000_0000) => {
            let pages = signed(5, 19) << 2 | i64::from(field(29, 2));
            Instruction::Adrp {
                to: rt,
                page: (address & !0xfff).wrapping_add_signed(pages << 12),
            }
        }
        _ if base != SP && has_bits(0xffc0_0000, 0xf940_0000) => Instruction::Load {
            to: rt,
            base,
            offset: u64::from(field(10, 12)) * 8,
        },
        _ if base != SP => Instruction::Other,
        // ldp and stp.
        _ if has_bits(0x3a00_0000, 0x2800_0000) => {
            let (size, is_vector) = (field(30, 2), field(26, 1) == 1);
            let scale = match size {
                _ if is_vector => 2 + size,
                // stgp, which also stores a tag.
                1 if field(22, 1) == 0 => 4,
                _ => 2 + size / 2,
            };
            let pair = [rt, field(10, 5) as u8].map(|it| (size == 2 && !is_vector).then_some(it));
            stack_access(word, pair, signed(15, 7) << scale, field(23, 2))
        }
        // ldr and str with a signed offset, of any register.
        _ if has_bits(0x3b20_0000, 0x3800_0000) => {
            let register = has_bits(0xc480_0000, 0xc000_0000).then_some(rt);
            stack_access(word, [register, None], signed(12, 9), field(10, 2))
        }
        // ldr and str with an unsigned offset, of a 64-bit general register.
        _ if has_bits(0xff80_0000, 0xf900_0000) => {
            stack_access(word, [Some(rt), None], i64::from(field(10, 12)) * 8, 0)
        }
        _ => Instruction::Other,
    }
}

/// Decodes an `sp`-based access. `mode` is 1 for post-index and 3 for pre-index addressing.
fn stack_access(word: u32, registers: [Option<u8>; 2], imm: i64, mode: u32) -> Instruction {
    Instruction::Stack {
        is_store: word >> 22 & 1 == 0,
        registers,
        offset: if mode == 1 { 0 } else { imm },
        writeback: if mode & 1 == 1 { imm } else { 0 },
    }
}
