//! Unwind rules: how to recover the caller's registers at one instruction.
//!
//! Nearly every CFI row reduces to a [`CompactRule`], which is the ABI's 8-byte rule: the kernel
//! module and user space execute it with the same code. The other rows, such as those of signal
//! frames and PLT stubs, are kept in full and interpreted.

use gimli::{CfaRule, RegisterRule};
use sysprof_abi::table::{self as abi, Base};

use crate::arch::Machine;
use crate::code::image::CfiRow;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Compact(CompactRule),
    /// A full CFI row, identified by the number that [`Rule::find`]'s `store_row` returned.
    Interpreted(u32),
    /// The entry function of a process or thread.
    Outermost,
    /// Code in a readable file that has no CFI.
    NoCfi,
    /// JIT code or an unreadable file, where only the frame pointer can be followed.
    FramePointer,
    /// Go code that has switched stacks without setting up a frame: `bp` is still its caller's.
    OnOtherStack,
    /// arm64: Go's cgo call, from a frame of this many bytes on the goroutine's stack. Only the
    /// module can read that stack; user space treats this like [`Self::NoCfi`].
    CgoCall(u32),
}

/// Packed, so that a [`Rule`] takes 12 bytes in the address caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed)]
pub struct CompactRule {
    pub row: abi::Row,
    pub callee_saved: CalleeSavedSlots,
}

impl CompactRule {
    /// Creates a rule in which the other callee-saved registers' stack slots are unknown.
    pub fn new(rule: abi::Rule) -> Self {
        let (row, callee_saved) = (abi::Row::new(0, rule), CalleeSavedSlots::UNKNOWN);
        Self { row, callee_saved }
    }

    /// arm64: a frame of `offset` bytes that saves no register.
    pub fn leaf(offset: u32) -> Self {
        Self::with_frame_record(false, offset, 0)
    }

    /// arm64: the CFA is `offset` above `bp` or `sp`, and the return address is `saved_at` below
    /// the CFA, in a frame record (the saved pair of frame pointer and link register).
    pub fn with_frame_record(is_from_bp: bool, offset: u32, saved_at: u32) -> Self {
        Self::new(abi::Rule::Link {
            is_from_bp,
            offset,
            saved_at,
            saves_bp: saved_at != 0,
        })
    }
}

/// The stack slots of the [`Machine::callee_saved`] registers, which the module doesn't track.
///
/// Each register has five bits: its distance below the CFA in words. The top bit marks a Go frame,
/// whose `bp` is a frame pointer that may lead to another stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CalleeSavedSlots([u8; 3]);

/// Where the caller's value of a callee-saved register is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saved {
    Unchanged,
    WordsBelowCfa(u32),
    Unknown,
}

impl CalleeSavedSlots {
    pub const NONE: Self = Self([0; 3]);
    pub const UNKNOWN: Self = Self([0xff, 0xff, 0x0f]);
    pub const FRAME_POINTER: Self = Self([0, 0, 0x80]);
    const FIELD_BITS: usize = 5;
    const FIELD_MASK: u32 = (1 << Self::FIELD_BITS) - 1;

    fn of_row(row: &CfiRow) -> Self {
        let mut bits = 0;
        for (index, &number) in row.machine.callee_saved().iter().enumerate() {
            let field = match row.register(number) {
                Some(RegisterRule::Undefined) => None,
                _ => words_below_cfa(row, number),
            };
            bits |= field.map_or(Self::FIELD_MASK, |it| Self::FIELD_MASK.min(it.into()))
                << (Self::FIELD_BITS * index);
        }
        let [low, middle, high, _] = bits.to_le_bytes();
        Self([low, middle, high])
    }

    /// Looks up a register by its index in [`Machine::callee_saved`].
    pub fn saved(self, index: usize) -> Saved {
        let [low, middle, high] = self.0;
        let bits = u32::from_le_bytes([low, middle, high, 0]);
        match bits >> (Self::FIELD_BITS * index) & Self::FIELD_MASK {
            0 => Saved::Unchanged,
            Self::FIELD_MASK => Saved::Unknown,
            words => Saved::WordsBelowCfa(words),
        }
    }
}

/// Returns how many bytes below the CFA a row saves a register, or 0 if it isn't saved.
fn bytes_below_cfa(row: &CfiRow, register: gimli::Register) -> Option<u32> {
    match row.register(register) {
        None | Some(RegisterRule::SameValue | RegisterRule::Undefined) => Some(0),
        Some(&RegisterRule::Offset(offset @ ..0)) => offset.unsigned_abs().try_into().ok(),
        Some(_) => None,
    }
}

fn words_below_cfa(row: &CfiRow, register: gimli::Register) -> Option<u8> {
    let word_size = u32::from(row.machine.word_size());
    let bytes = bytes_below_cfa(row, register).filter(|it| it % word_size == 0)?;
    (bytes / word_size).try_into().ok()
}

impl Rule {
    /// x86: the CFA is `base + offset`. `bp` is saved `bp_slot` words below the CFA (0: not saved).
    pub fn offset(base: Base, offset: u32, bp_slot: u8, callee_saved: CalleeSavedSlots) -> Self {
        let row = abi::Row::new(
            0,
            abi::Rule::Offset {
                base,
                offset,
                bp_slot,
                bx_slot: 0,
            },
        );
        Self::Compact(CompactRule { row, callee_saved })
    }

    /// x86: a frame of `offset` bytes that saves no register.
    pub fn frameless(offset: u32) -> Self {
        Self::offset(Base::Sp, offset, 0, CalleeSavedSlots::NONE)
    }

    /// x86-64: the frame after `push %rbp; mov %rsp,%rbp`.
    pub fn with_frame_pointer() -> Self {
        Self::offset(Base::Bp, 16, 2, CalleeSavedSlots::NONE)
    }

    /// The rule at a function's first instruction.
    pub(super) fn at_entry(machine: Machine) -> Self {
        if machine.has_link_register() {
            Self::Compact(CompactRule::leaf(0))
        } else {
            Self::frameless(machine.word_size().into())
        }
    }

    /// Reduces a CFI row to a compact rule, if it fits one.
    pub(super) fn compact(row: &CfiRow) -> Option<Self> {
        let dwarf = row.machine.dwarf_numbers();
        let CfaRule::RegisterAndOffset { register, offset } = row.cfa else {
            return None;
        };
        let bases = [
            (dwarf.sp, Base::Sp),
            (dwarf.bp, Base::Bp),
            (dwarf.bx, Base::Bx),
        ];
        let base = bases.iter().find(|(number, _)| *number == register)?.1;
        let offset = offset.try_into().ok()?;
        let rule = if row.machine.has_link_register() {
            let saved_at: u32 = match row.ip {
                RegisterRule::Register(register) if register == dwarf.bx => 0,
                RegisterRule::Offset(offset @ ..0) => offset.unsigned_abs().try_into().ok()?,
                _ => return None,
            };
            let bp_at = bytes_below_cfa(row, dwarf.bp)?;
            let saves_bp = bp_at != 0;
            if base == Base::Bx || saves_bp && bp_at.checked_sub(8) != Some(saved_at) {
                return None;
            }
            let is_from_bp = base == Base::Bp;
            CompactRule::new(abi::Rule::Link {
                is_from_bp,
                offset,
                saved_at,
                saves_bp,
            })
        } else if row.ip == RegisterRule::Offset(-i64::from(row.machine.word_size())) {
            let bp_slot = words_below_cfa(row, dwarf.bp)?;
            let bx_slot = words_below_cfa(row, dwarf.bx)?;
            CompactRule {
                row: abi::Row::new(
                    0,
                    abi::Rule::Offset {
                        base,
                        offset,
                        bp_slot,
                        bx_slot,
                    },
                ),
                callee_saved: CalleeSavedSlots::of_row(row),
            }
        } else {
            return None;
        };
        let sp_is_cfa = matches!(
            row.register(dwarf.sp),
            None | Some(RegisterRule::ValOffset(0))
        );
        // `abi::Row::new` turns a rule whose numbers don't fit into `Stop`.
        let fits = rule.row.rule() != abi::Rule::Stop;
        (sp_is_cfa && fits && !row.is_signal_frame).then_some(Self::Compact(rule))
    }

    /// Returns whether the rule shows that `bp` is this x86 frame's frame pointer.
    pub fn keeps_frame_pointer(self, word_size: u8) -> bool {
        let Self::Compact(CompactRule { row, callee_saved }) = self else {
            return false;
        };
        match row.rule() {
            abi::Rule::Offset {
                base: Base::Bp,
                offset,
                bp_slot,
                ..
            } => bp_slot == 2 && offset == 2 * u32::from(word_size),
            _ => callee_saved == CalleeSavedSlots::FRAME_POINTER,
        }
    }
}
