//! A frame's registers, and the unwind steps that compute its caller's: by a compact rule, by a
//! guessed CFA, or by a full CFI row with DWARF expressions.

use gimli::{CfaRule, EvaluationResult, Register, RegisterRule, UnwindExpression};
use sysprof_abi::table::{self as abi, Base, Step};

use super::StackCopy;
use super::rule::{CompactRule, Saved};
use crate::arch::{GENERAL_REGISTERS, Registers};
use crate::code::address::Address;
use crate::code::image::CfiRow;

/// Limit for a DWARF expression. Real ones have a dozen operations and no loop.
const MAX_OPERATIONS: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnwindError {
    /// The stack at this address wasn't copied.
    Unreadable(u64),
    /// The rule needs one of [`Frame::all_registers`], which this walk doesn't track.
    NeedsAllRegisters,
    /// A needed register is unknown, or the step wouldn't move up the stack.
    NoCaller,
}

#[derive(Clone, Copy)]
pub struct Frame {
    pub registers: Registers,
    /// The general registers by DWARF number, if the walk tracks them. For a register that is in
    /// both, `registers` takes precedence.
    pub all_registers: Option<[u64; GENERAL_REGISTERS]>,
    /// `ip` is the next instruction to run, not a return address.
    pub is_interrupted: bool,
    /// A callee without CFI may have clobbered `bp` since it was last restored.
    pub is_bp_suspect: bool,
    /// `sp` is only a lower bound: on arm64 it was derived from a frame pointer.
    pub is_sp_inexact: bool,
}

impl Frame {
    /// Returns an address inside the frame's current instruction: for a caller, its call.
    #[inline]
    pub fn address(&self) -> Address {
        if self.is_interrupted {
            Address(self.registers.ip)
        } else {
            Address::of_call(self.registers.ip)
        }
    }

    #[inline]
    pub fn base(&self, base: Base) -> u64 {
        match base {
            Base::Sp => self.registers.sp,
            Base::Bp => self.registers.bp,
            Base::Bx => self.registers.bx,
        }
    }

    /// Returns the caller's frame by a compact rule.
    #[inline]
    pub fn caller(&self, rule: CompactRule, stack: &StackCopy<'_>) -> Result<Self, UnwindError> {
        let Registers {
            ip,
            sp,
            bp,
            bx,
            machine,
            ..
        } = self.registers;
        // A saved register that is outside the stack copy becomes unknown, which is not an error.
        let mut unreadable = None;
        let read = |address| {
            stack.read(address).or_else(|| {
                unreadable.get_or_insert(address);
                Some(Registers::UNKNOWN)
            })
        };
        let step = rule
            .row
            .step_with_word(stack.word_size, &abi::Frame { ip, sp, bp, bx }, read);
        let (Step::Caller(next) | Step::Interrupted(next)) = step else {
            return Err(UnwindError::NoCaller);
        };
        // Only an interrupted frame may have size 0, so the walk always makes progress.
        if next.ip == Registers::UNKNOWN || next.sp == sp && !self.is_interrupted {
            return Err(unreadable.map_or(UnwindError::NoCaller, UnwindError::Unreadable));
        }
        let is_interrupted = matches!(step, Step::Interrupted(_));
        let is_lr_clobbered = machine.has_link_register() && !is_interrupted;
        let mut caller = Self {
            registers: Registers {
                ip: stack.strip_pac(next.ip),
                sp: next.sp,
                bp: next.bp,
                bx: if is_lr_clobbered {
                    Registers::UNKNOWN
                } else {
                    next.bx
                },
                ..self.registers
            },
            is_interrupted,
            is_bp_suspect: false,
            is_sp_inexact: false,
            ..*self
        };
        if let Some(all_registers) = &mut caller.all_registers {
            let old = std::mem::replace(all_registers, [Registers::UNKNOWN; GENERAL_REGISTERS]);
            for (index, number) in machine.callee_saved().iter().enumerate() {
                let number = usize::from(number.0);
                all_registers[number] = match rule.callee_saved.saved(index) {
                    Saved::Unchanged => old[number],
                    Saved::WordsBelowCfa(words) => {
                        let slot = next.sp.wrapping_sub(u64::from(words) * stack.word_size);
                        stack.restore(slot, old[number])
                    }
                    Saved::Unknown => Registers::UNKNOWN,
                };
            }
        }
        Ok(caller)
    }

    /// x86: returns the caller's frame for a guessed CFA and, if known, the address of the saved `bp`.
    pub fn guessed_caller(
        &self,
        cfa: u64,
        saved_bp: Option<u64>,
        stack: &StackCopy<'_>,
    ) -> Result<Self, UnwindError> {
        if cfa <= self.registers.sp {
            return Err(UnwindError::NoCaller);
        }
        let bp = self.registers.bp;
        Ok(Self {
            registers: Registers {
                ip: stack.try_read(cfa.wrapping_sub(stack.word_size))?,
                sp: cfa,
                bp: saved_bp.map_or(bp, |slot| stack.restore(slot, bp)),
                ..self.registers
            },
            all_registers: self
                .all_registers
                .map(|_| [Registers::UNKNOWN; GENERAL_REGISTERS]),
            is_interrupted: false,
            is_bp_suspect: saved_bp.and_then(|slot| stack.read(slot)).is_none(),
            ..*self
        })
    }

    /// Returns the caller's frame by interpreting a full CFI row.
    pub fn caller_by_row(&self, row: &CfiRow, stack: &StackCopy<'_>) -> Result<Self, UnwindError> {
        let evaluator = RowEvaluator {
            row,
            stack,
            frame: self,
        };
        let dwarf = row.machine.dwarf_numbers();
        let cfa = match &row.cfa {
            CfaRule::RegisterAndOffset { register, offset } => {
                evaluator.register(*register)?.wrapping_add_signed(*offset)
            }
            CfaRule::Expression(expression) => evaluator.evaluate(expression, None)?,
        };
        let mut caller = *self;
        caller.is_interrupted = row.is_signal_frame;
        caller.registers.ip = stack.strip_pac(evaluator.restore(&row.ip, cfa)?);
        let sp_rule = row.register(dwarf.sp);
        caller.registers.sp = sp_rule.map_or(Ok(cfa), |rule| evaluator.restore(rule, cfa))?;
        // A signal handler may run on an alternate stack, at any address. `vfork` has popped its
        // return address, so its frame is empty.
        let is_in_register = matches!(row.ip, RegisterRule::Register(_));
        let moves_up = cfa > self.registers.sp || cfa == self.registers.sp && is_in_register;
        if !moves_up && !row.is_signal_frame && sp_rule.is_none() {
            return Err(UnwindError::NoCaller);
        }
        let restore = |number: Register, old: u64| match row.register(number) {
            None | Some(RegisterRule::SameValue) => Ok(old),
            Some(rule) => match evaluator.restore(rule, cfa) {
                Err(UnwindError::Unreadable(slot)) => Ok(stack.restore(slot, old)),
                Err(UnwindError::NoCaller) => Ok(Registers::UNKNOWN),
                result => result,
            },
        };
        caller.registers.bp = restore(dwarf.bp, self.registers.bp)?;
        let unsaved_bx = if row.machine.has_link_register() {
            Registers::UNKNOWN
        } else {
            self.registers.bx
        };
        caller.registers.bx = restore(dwarf.bx, unsaved_bx)?;
        for (number, value) in (0..)
            .map(Register)
            .zip(caller.all_registers.iter_mut().flatten())
        {
            let is_preserved = row.machine.callee_saved().contains(&number);
            *value = restore(
                number,
                if is_preserved {
                    *value
                } else {
                    Registers::UNKNOWN
                },
            )?;
        }
        caller.is_sp_inexact = false;
        Ok(caller)
    }
}

/// Evaluates a CFI row's rules against the callee's registers.
struct RowEvaluator<'a> {
    row: &'a CfiRow,
    stack: &'a StackCopy<'a>,
    frame: &'a Frame,
}

impl RowEvaluator<'_> {
    fn register(&self, number: Register) -> Result<u64, UnwindError> {
        let dwarf = self.row.machine.dwarf_numbers();
        let registers = &self.frame.registers;
        let value = match number {
            _ if number == dwarf.ip => registers.ip,
            _ if number == dwarf.sp && self.frame.is_sp_inexact => Registers::UNKNOWN,
            _ if number == dwarf.sp => registers.sp,
            _ if number == dwarf.bp => registers.bp,
            _ if number == dwarf.bx => registers.bx,
            Register(number) => {
                let all_registers = self
                    .frame
                    .all_registers
                    .as_ref()
                    .ok_or(UnwindError::NeedsAllRegisters)?;
                *all_registers
                    .get(usize::from(number))
                    .ok_or(UnwindError::NoCaller)?
            }
        };
        if value == Registers::UNKNOWN {
            return Err(UnwindError::NoCaller);
        }
        Ok(value)
    }

    fn restore(&self, rule: &RegisterRule<usize>, cfa: u64) -> Result<u64, UnwindError> {
        match rule {
            RegisterRule::Offset(offset) => self.stack.try_read(cfa.wrapping_add_signed(*offset)),
            RegisterRule::ValOffset(offset) => Ok(cfa.wrapping_add_signed(*offset)),
            RegisterRule::Register(number) => self.register(*number),
            RegisterRule::Expression(expression) => {
                self.stack.try_read(self.evaluate(expression, Some(cfa))?)
            }
            RegisterRule::ValExpression(expression) => self.evaluate(expression, Some(cfa)),
            _ => Err(UnwindError::NoCaller),
        }
    }

    fn evaluate(
        &self,
        expression: &UnwindExpression<usize>,
        cfa: Option<u64>,
    ) -> Result<u64, UnwindError> {
        let bytes = &self.row.expressions[expression.offset..][..expression.length];
        let encoding = gimli::Encoding {
            address_size: self.row.machine.word_size(),
            format: gimli::Format::Dwarf32,
            version: 4,
        };
        let bytes = gimli::EndianSlice::new(bytes, gimli::LittleEndian);
        let mut evaluation = gimli::Expression(bytes).evaluation(encoding);
        evaluation.set_max_iterations(MAX_OPERATIONS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.map_err(|_| UnwindError::NoCaller)? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresMemory { address, .. } => evaluation
                    .resume_with_memory(gimli::Value::Generic(self.stack.try_read(address)?)),
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(gimli::Value::Generic(self.register(register)?))
                }
                _ => return Err(UnwindError::NoCaller),
            };
        }
        match evaluation.as_result().first().map(|piece| &piece.location) {
            Some(&gimli::Location::Address { address }) => Ok(address),
            _ => Err(UnwindError::NoCaller),
        }
    }
}
