//! How to get from a frame's registers to its caller's.
//!
//! ```text
//!  CFA ->  | the caller's frame |    CFA = sp, bp or bx, plus a constant
//!          | return address     |    always the word below the CFA
//!          | saved registers    |    at constant offsets, if the function saves them
//!   sp ->  | locals             |
//! ```
//!
//! Nearly all rows of x86's `.eh_frame` have this shape, and become a [`Rule::Plain`]; arm64's become
//! a [`Rule::Linked`]. The rest, such as signal frames and PLT stubs, are kept whole and interpreted.

use gimli::{CfaRule, RegisterRule};

use crate::arch::Machine;
use crate::code::image::Row;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Sp,
    Bp,
    Bx,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// `bp` and `bx` are where those were saved, from the CFA; 0 if they were not.
    Plain {
        base: Base,
        offset: i32,
        bp: i16,
        bx: i16,
        extra: Extra,
    },
    Linked(Link),
    /// A signal trampoline that has no rows.
    Signal,
    /// The number under which the caller of [`Rule::find`] keeps the row.
    Interpreted(u32),
    /// The first function of a process or thread.
    Outermost,
    /// Code of a file that has no row for it.
    Unlisted,
    /// Generated code, or a file that cannot be read: only a frame pointer can lead on.
    FramePointer,
    /// Go code that has moved to another stack without making a frame: `bp` is still its caller's.
    OnOtherStack,
    /// arm64: Go's call of C code, from a frame of so many bytes on the goroutine's stack. Only the
    /// module can read that stack; for the reader this is like [`Self::Unlisted`].
    LeftGoroutine(u32),
}

/// How to leave a frame on arm64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(2))]
pub struct Link {
    /// From `sp` or `bp` to the CFA.
    pub offset: u32,
    /// How far below the CFA the return address is; 0 if it is in the link register.
    pub saved_at: u32,
    pub is_from_bp: bool,
    /// The word below the return address is the caller's `bp`.
    pub saves_bp: bool,
}

impl Link {
    /// A frame of so many bytes that saves nothing.
    pub const fn leaf(offset: u32) -> Self {
        Self {
            offset,
            saved_at: 0,
            is_from_bp: false,
            saves_bp: false,
        }
    }

    /// A frame of so many bytes, whose return address is `saved_at` in a frame record.
    pub const fn with_record(offset: u32, saved_at: u32) -> Self {
        Self {
            saved_at,
            saves_bp: true,
            ..Self::leaf(offset)
        }
    }

    fn of_row(row: &Row) -> Option<Self> {
        let numbers = row.machine.dwarf();
        let CfaRule::RegisterAndOffset { register, offset } = row.cfa else {
            return None;
        };
        let saved_at = match row.ip {
            RegisterRule::Register(register) if register == numbers.bx => 0,
            RegisterRule::Offset(offset @ ..0) => offset.unsigned_abs().try_into().ok()?,
            _ => return None,
        };
        let saves_bp = match row.register(numbers.bp) {
            None | Some(RegisterRule::SameValue | RegisterRule::Undefined) => false,
            Some(&RegisterRule::Offset(it)) if saved_at != 0 && it == -i64::from(saved_at) - 8 => {
                true
            }
            Some(_) => return None,
        };
        let is_usual = [numbers.sp, numbers.bp].contains(&register)
            && row.register(numbers.sp).is_none()
            && !row.is_signal_frame;
        is_usual.then_some(Self {
            offset: offset.try_into().ok()?,
            saved_at,
            is_from_bp: register == numbers.bp,
            saves_bp,
        })
    }
}

/// What few steps need to know of a [`Rule::Plain`], packed into the bytes that would be padding.
///
/// Each of [`Machine::callee_saved`] has five bits, for how many words below the CFA it is saved.
/// The top bit marks Go's frames: `bp` is a frame pointer, and may lead to another stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extra([u8; 3]);

/// Where a frame has its caller's value of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saved {
    Unchanged,
    WordsBelowCfa(u32),
    /// Somewhere that [`Extra`] cannot express.
    Elsewhere,
}

impl Extra {
    pub const NONE: Self = Self([0; 3]);
    pub const FRAME_POINTER: Self = Self([0, 0, 0x80]);
    const FIELD_BITS: usize = 5;
    const ELSEWHERE: u32 = (1 << Self::FIELD_BITS) - 1;

    fn of_row(row: &Row) -> Self {
        let word = i64::from(row.machine.word());
        let mut bits = 0;
        for (index, &number) in row.machine.callee_saved().iter().enumerate() {
            let field = match row.register(number) {
                None | Some(RegisterRule::SameValue) => 0,
                Some(&RegisterRule::Offset(offset @ ..0)) if offset % word == 0 => {
                    (offset / -word).min(Self::ELSEWHERE.into()) as u32
                }
                Some(_) => Self::ELSEWHERE,
            };
            bits |= field << (Self::FIELD_BITS * index);
        }
        let [low, middle, high, _] = bits.to_le_bytes();
        Self([low, middle, high])
    }

    /// `index` is the register's in [`Machine::callee_saved`].
    pub fn saved(self, index: usize) -> Saved {
        let [low, middle, high] = self.0;
        let bits = u32::from_le_bytes([low, middle, high, 0]);
        match bits >> (Self::FIELD_BITS * index) & Self::ELSEWHERE {
            0 => Saved::Unchanged,
            Self::ELSEWHERE => Saved::Elsewhere,
            words => Saved::WordsBelowCfa(words),
        }
    }
}

impl Rule {
    /// The rule of a function that has this many bytes between `sp` and the CFA, and saves nothing.
    pub const fn frameless(offset: i32) -> Self {
        Self::Plain {
            base: Base::Sp,
            offset,
            bp: 0,
            bx: 0,
            extra: Extra::NONE,
        }
    }

    /// The rule of a function that has pushed `bp` and pointed it there.
    pub const fn framed(word: u8) -> Self {
        Self::Plain {
            base: Base::Bp,
            offset: 2 * word as i32,
            bp: -2 * word as i16,
            bx: 0,
            extra: Extra::NONE,
        }
    }

    /// The rule at a function's first instruction.
    pub(super) fn at_entry(machine: Machine) -> Self {
        if machine.has_link_register() {
            Self::Linked(Link::leaf(0))
        } else {
            Self::frameless(machine.word().into())
        }
    }

    pub(super) fn plain(row: &Row) -> Option<Self> {
        if row.machine.has_link_register() {
            return Link::of_row(row).map(Self::Linked);
        }
        let numbers = row.machine.dwarf();
        let CfaRule::RegisterAndOffset { register, offset } = row.cfa else {
            return None;
        };
        let bases = [
            (numbers.sp, Base::Sp),
            (numbers.bp, Base::Bp),
            (numbers.bx, Base::Bx),
        ];
        let saved = |number| match row.register(number) {
            None | Some(RegisterRule::SameValue | RegisterRule::Undefined) => Some(0),
            Some(&RegisterRule::Offset(offset)) => i16::try_from(offset).ok(),
            Some(_) => None,
        };
        let returns_as_usual = row.ip == RegisterRule::Offset(-i64::from(row.machine.word()))
            && matches!(
                row.register(numbers.sp),
                None | Some(RegisterRule::ValOffset(0))
            )
            && !row.is_signal_frame;
        returns_as_usual.then_some(Self::Plain {
            base: bases.iter().find(|(number, _)| *number == register)?.1,
            offset: offset.try_into().ok()?,
            bp: saved(numbers.bp)?,
            bx: saved(numbers.bx)?,
            extra: Extra::of_row(row),
        })
    }

    /// Whether the rule says that `bp` is this frame's frame pointer.
    pub fn keeps_frame_pointer(self) -> bool {
        match self {
            Self::Plain {
                base: Base::Bp,
                offset,
                bp,
                ..
            } => offset == -i32::from(bp) && offset <= 16,
            Self::Plain { extra, .. } => extra == Extra::FRAME_POINTER,
            _ => false,
        }
    }
}
