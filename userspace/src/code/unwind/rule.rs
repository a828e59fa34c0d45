//! How to get from a frame's registers to its caller's.
//!
//! ```text
//!  CFA ->  | the caller's frame |    CFA = sp, bp or bx, plus a constant
//!          | return address     |    always the word below the CFA
//!          | saved bp, bx       |    at constant offsets, if the function saves them
//!   sp ->  | locals             |
//! ```
//!
//! Nearly all rows of `.eh_frame` have this shape, and become a [`Rule::Plain`]. The rest, such as
//! signal frames and PLT stubs, are kept whole and interpreted.

use gimli::{CfaRule, EvaluationResult, Register, RegisterRule, UnwindExpression};

use super::Window;
use crate::arch::{Machine, Registers};
use crate::code::address::ElfAddress;
use crate::code::image::{FrameTable, Image, Row, RowScratch};

/// The start-up code at a file's entry point is shorter than this.
const ENTRY_CODE_BYTES: u64 = 128;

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
    },
    /// The number under which the caller of [`Rule::find`] keeps the row.
    Interpreted(u32),
    /// The first function of a process or thread.
    Outermost,
    /// Code of a file that has no row for it.
    Unlisted,
    /// Generated code, or a file that cannot be read: only a frame pointer can lead on.
    FramePointer,
}

impl Rule {
    /// The rule for an instruction. `keep` is given a row that fits no simpler one.
    pub fn find(
        image: &Image,
        address: ElfAddress,
        context: &mut RowScratch,
        keep: impl FnOnce(Row) -> u32,
    ) -> Self {
        let Some((elf, machine)) = image.elf().ok().and_then(|elf| Some((elf, elf.machine?)))
        else {
            return Self::FramePointer;
        };
        let mut row = |address| image.frames()?.row(machine, address, context);
        // A signal handler returns to the very start of its trampoline, which no call precedes.
        let next = ElfAddress(address.0.wrapping_add(1));
        match row(address).or_else(|| row(next).filter(|row| row.is_signal_frame)) {
            Some(row) if matches!(row.ip, None | Some(RegisterRule::Undefined)) => Self::Outermost,
            Some(row) => Self::plain(&row).unwrap_or_else(|| Self::Interpreted(keep(row))),
            // The dynamic linker's entry point has no row.
            None if elf.entry != 0 && address.0.wrapping_sub(elf.entry) < ENTRY_CODE_BYTES => {
                Self::Outermost
            }
            // lld and mold write no rows for their stubs.
            None if (elf.sections.iter()).any(|it| it.is_plt() && it.contains(address.0)) => {
                Self::Plain {
                    base: Base::Sp,
                    offset: machine.word().into(),
                    bp: 0,
                    bx: 0,
                }
            }
            None => Self::Unlisted,
        }
    }

    fn plain(row: &Row) -> Option<Self> {
        let numbers = row.machine.dwarf();
        let CfaRule::RegisterAndOffset { register, offset } = row.cfa else {
            return None;
        };
        let bases = [
            (numbers.sp, Base::Sp),
            (numbers.bp, Base::Bp),
            (numbers.bx, Base::Bx),
        ];
        let saved = |rule: &Option<RegisterRule<usize>>| match *rule {
            None | Some(RegisterRule::SameValue | RegisterRule::Undefined) => Some(0),
            Some(RegisterRule::Offset(offset)) => i16::try_from(offset).ok(),
            Some(_) => None,
        };
        let below_cfa = RegisterRule::Offset(-i64::from(row.machine.word()));
        (row.ip == Some(below_cfa) && !row.is_signal_frame).then_some(Self::Plain {
            base: bases.iter().find(|(number, _)| *number == register)?.1,
            offset: offset.try_into().ok()?,
            bp: saved(&row.bp)?,
            bx: saved(&row.bx)?,
        })
    }

    /// Whether `bp` is, or has to be taken for, this frame's frame pointer.
    pub fn keeps_frame_pointer(self) -> bool {
        matches!(
            self,
            Self::Plain { base: Base::Bp, .. } | Self::Unlisted | Self::FramePointer
        )
    }
}

/// Why a step failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stuck {
    /// It needs the stack at this address, which was not copied.
    Unreadable(u64),
    /// It needs a register that is not known, or would not lead up the stack.
    Lost,
}

/// A step by the plain rule, whose CFA is known.
#[inline]
pub fn step_to(
    cfa: u64,
    (bp, bx): (i16, i16),
    window: &Window<'_>,
    registers: &mut Registers,
) -> Result<(), Stuck> {
    if cfa <= registers.sp {
        return Err(Stuck::Lost);
    }
    let slot = cfa.wrapping_sub(window.word);
    registers.ip = window.read(slot).ok_or(Stuck::Unreadable(slot))?;
    registers.sp = cfa;
    // In an epilogue, rows go on naming a slot that was popped: it is below the copy, and the
    // register has its value back.
    for (register, offset) in [(&mut registers.bp, bp), (&mut registers.bx, bx)] {
        if offset != 0
            && let Some(value) = window.read(cfa.wrapping_add_signed(offset.into()))
        {
            *register = value;
        }
    }
    Ok(())
}

/// A step by a row of any shape.
pub fn step_by_row(
    table: &FrameTable,
    row: &Row,
    window: &Window<'_>,
    registers: &mut Registers,
) -> Result<(), Stuck> {
    let frame = Interpreter {
        table,
        machine: row.machine,
        window,
        registers: *registers,
    };
    let cfa = match &row.cfa {
        CfaRule::RegisterAndOffset { register, offset } => {
            frame.register(*register)?.wrapping_add_signed(*offset)
        }
        CfaRule::Expression(expression) => frame.evaluate(expression, None)?,
    };
    // A signal handler may run on a stack of its own, anywhere.
    if cfa <= registers.sp && !row.is_signal_frame {
        return Err(Stuck::Lost);
    }
    registers.ip = frame.restore(&row.ip, cfa)?;
    registers.sp = cfa;
    registers.bp = frame.restore(&row.bp, cfa).unwrap_or(registers.bp);
    registers.bx = frame.restore(&row.bx, cfa).unwrap_or(registers.bx);
    Ok(())
}

struct Interpreter<'a> {
    table: &'a FrameTable,
    machine: Machine,
    window: &'a Window<'a>,
    registers: Registers,
}

impl Interpreter<'_> {
    fn register(&self, number: Register) -> Result<u64, Stuck> {
        let (numbers, values) = (self.machine.dwarf(), &self.registers);
        let known = [
            (numbers.ip, values.ip),
            (numbers.sp, values.sp),
            (numbers.bp, values.bp),
            (numbers.bx, values.bx),
        ];
        let found = known.iter().find(|(known, _)| *known == number);
        found.map(|&(_, value)| value).ok_or(Stuck::Lost)
    }

    fn read(&self, address: u64) -> Result<u64, Stuck> {
        self.window.read(address).ok_or(Stuck::Unreadable(address))
    }

    fn restore(&self, rule: &Option<RegisterRule<usize>>, cfa: u64) -> Result<u64, Stuck> {
        match rule.as_ref().ok_or(Stuck::Lost)? {
            RegisterRule::Offset(offset) => self.read(cfa.wrapping_add_signed(*offset)),
            RegisterRule::ValOffset(offset) => Ok(cfa.wrapping_add_signed(*offset)),
            RegisterRule::Register(number) => self.register(*number),
            RegisterRule::Expression(expression) => {
                self.read(self.evaluate(expression, Some(cfa))?)
            }
            RegisterRule::ValExpression(expression) => self.evaluate(expression, Some(cfa)),
            _ => Err(Stuck::Lost),
        }
    }

    fn evaluate(
        &self,
        expression: &UnwindExpression<usize>,
        cfa: Option<u64>,
    ) -> Result<u64, Stuck> {
        let mut evaluation = self.table.evaluation(expression).ok_or(Stuck::Lost)?;
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.map_err(|_| Stuck::Lost)? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresMemory { address, .. } => {
                    evaluation.resume_with_memory(gimli::Value::Generic(self.read(address)?))
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(gimli::Value::Generic(self.register(register)?))
                }
                _ => return Err(Stuck::Lost),
            };
        }
        match evaluation.as_result().first().map(|piece| &piece.location) {
            Some(&gimli::Location::Address { address }) => Ok(address),
            _ => Err(Stuck::Lost),
        }
    }
}
