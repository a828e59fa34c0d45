//! Decodes the few CFI instructions that compilers typically emit, directly into the kernel
//! module's unwind rules.
//!
//! This duplicates gimli for speed: a recording converts tens of thousands of rows for each large
//! program, and this takes a tenth of the instructions. See "Fast paths" in `docs/benchmarks.md`.

use gimli::{AArch64, Register, X86_64, constants as dw};
use sysprof_abi::table as abi;

use crate::code::image::SimpleFde;

/// The part of a CFI row that the kernel module tracks. A method returns `None` if the module's
/// rules cannot express the change.
pub trait CfiState: Copy {
    const AT_ENTRY: Self;
    /// Whether `DW_CFA_AARCH64_negate_ra_state` (pointer authentication) is valid.
    const HAS_PAC: bool;

    fn set_base(&mut self, register: Register) -> Option<()>;

    /// Records that a register is saved `below` bytes below the CFA, or is unchanged if that is 0.
    fn save(&mut self, register: Register, below: u32) -> Option<()>;

    /// Builds the rule for a CFA that is `offset` above the base register.
    fn rule(self, offset: u32) -> Option<abi::Rule>;
}

#[derive(Clone, Copy)]
pub struct X86 {
    base: abi::Base,
    bp_slot: u8,
    bx_slot: u8,
}

impl CfiState for X86 {
    const AT_ENTRY: Self = Self {
        base: abi::Base::Sp,
        bp_slot: 0,
        bx_slot: 0,
    };
    const HAS_PAC: bool = false;

    #[inline]
    fn set_base(&mut self, register: Register) -> Option<()> {
        self.base = match register {
            X86_64::RSP => abi::Base::Sp,
            X86_64::RBP => abi::Base::Bp,
            X86_64::RBX => abi::Base::Bx,
            _ => return None,
        };
        Some(())
    }

    #[inline]
    fn save(&mut self, register: Register, below: u32) -> Option<()> {
        match register {
            X86_64::RBP => self.bp_slot = (below / 8).try_into().ok()?,
            X86_64::RBX => self.bx_slot = (below / 8).try_into().ok()?,
            X86_64::RSP | X86_64::RA => return None,
            _ => {}
        }
        Some(())
    }

    #[inline]
    fn rule(self, offset: u32) -> Option<abi::Rule> {
        Some(abi::Rule::Offset {
            base: self.base,
            offset,
            bp_slot: self.bp_slot,
            bx_slot: self.bx_slot,
        })
    }
}

#[derive(Clone, Copy)]
pub struct Arm64 {
    is_from_bp: bool,
    lr_at: u32,
    bp_at: u32,
}

impl CfiState for Arm64 {
    const AT_ENTRY: Self = Self {
        is_from_bp: false,
        lr_at: 0,
        bp_at: 0,
    };
    const HAS_PAC: bool = true;

    #[inline]
    fn set_base(&mut self, register: Register) -> Option<()> {
        self.is_from_bp = register == AArch64::X29;
        (self.is_from_bp || register == AArch64::SP).then_some(())
    }

    #[inline]
    fn save(&mut self, register: Register, below: u32) -> Option<()> {
        match register {
            AArch64::X29 => self.bp_at = below,
            AArch64::X30 => self.lr_at = below,
            AArch64::SP => return None,
            _ => {}
        }
        Some(())
    }

    #[inline]
    fn rule(self, offset: u32) -> Option<abi::Rule> {
        let saves_bp = self.bp_at != 0;
        let has_frame_record = self.lr_at != 0 && self.bp_at == self.lr_at + 8;
        (has_frame_record || !saves_bp).then_some(abi::Rule::Link {
            is_from_bp: self.is_from_bp,
            offset,
            saved_at: self.lr_at,
            saves_bp,
        })
    }
}

/// Iterates over an FDE's rules, each with its length in bytes of code. Ends at the first
/// unsupported instruction.
pub struct SimpleFdeRows<'a, S> {
    fde: SimpleFde<'a>,
    state: S,
    offset: u32,
    remembered: Option<(S, u32)>,
}

impl<'a, S: CfiState> SimpleFdeRows<'a, S> {
    pub fn new(fde: SimpleFde<'a>) -> Self {
        Self {
            fde,
            state: S::AT_ENTRY,
            offset: fde.cie.cfa_offset.into(),
            remembered: None,
        }
    }

    /// Executes instructions up to the next row, and returns this row's length in code alignment
    /// units.
    #[inline]
    fn run_to_next_row(&mut self) -> Option<u64> {
        let code = &mut self.fde.instructions;
        let unit = u32::from(self.fde.cie.data_align);
        // Reject a register saved at the CFA itself, since an offset of 0 means "not saved".
        let below = |code: &mut &[u8]| Some(uleb128(code).filter(|&it| it != 0)? * unit);
        let register = |code: &mut &[u8]| Some(Register(uleb128(code)?.try_into().ok()?));
        while let Some(&opcode) = code.split_off_first() {
            // Three instructions have their first operand in the low six bits.
            let operand = opcode & 0x3f;
            match gimli::DwCfa(if opcode >= 0x40 {
                opcode & 0xc0
            } else {
                opcode
            }) {
                dw::DW_CFA_advance_loc => return Some(operand.into()),
                dw::DW_CFA_advance_loc1 => return Some(u8::from_le_bytes(take(code)?).into()),
                dw::DW_CFA_advance_loc2 => return Some(u16::from_le_bytes(take(code)?).into()),
                dw::DW_CFA_advance_loc4 => return Some(u32::from_le_bytes(take(code)?).into()),
                dw::DW_CFA_def_cfa_offset => self.offset = uleb128(code)?,
                dw::DW_CFA_def_cfa_register => self.state.set_base(register(code)?)?,
                dw::DW_CFA_def_cfa => {
                    self.state.set_base(register(code)?)?;
                    self.offset = uleb128(code)?;
                }
                dw::DW_CFA_offset => self.state.save(Register(operand.into()), below(code)?)?,
                dw::DW_CFA_offset_extended => self.state.save(register(code)?, below(code)?)?,
                dw::DW_CFA_restore => self.state.save(Register(operand.into()), 0)?,
                dw::DW_CFA_restore_extended => self.state.save(register(code)?, 0)?,
                dw::DW_CFA_remember_state if self.remembered.is_none() => {
                    self.remembered = Some((self.state, self.offset));
                }
                dw::DW_CFA_restore_state => (self.state, self.offset) = self.remembered.take()?,
                dw::DW_CFA_GNU_args_size => drop(uleb128(code)?),
                dw::DW_CFA_AARCH64_negate_ra_state if S::HAS_PAC => {}
                dw::DW_CFA_nop => {}
                _ => return None,
            }
        }
        Some(u64::MAX)
    }
}

impl<S: CfiState> Iterator for SimpleFdeRows<'_, S> {
    type Item = (u64, abi::Rule);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let length = self.run_to_next_row()?;
        let bytes = length.saturating_mul(self.fde.cie.code_align.into());
        Some((bytes, self.state.rule(self.offset)?))
    }
}

fn take<const N: usize>(code: &mut &[u8]) -> Option<[u8; N]> {
    code.split_off(..N)?.try_into().ok()
}

/// Reads a ULEB128 of up to three bytes.
#[inline]
fn uleb128(code: &mut &[u8]) -> Option<u32> {
    let mut value = 0;
    for shift in [0, 7, 14] {
        let byte = *code.split_off_first()?;
        value |= u32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
