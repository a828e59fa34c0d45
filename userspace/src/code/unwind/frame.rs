//! A frame's registers, and the unwind steps that compute its caller's: by a compact rule, by a
//! guessed CFA, or by a full CFI row with DWARF expressions.

use gimli::{CfaRule, EvaluationResult, Register, RegisterRule, UnwindExpression};

use sysprof_abi::table::{self as abi, Base, Step};

use super::Window;
use super::rule::{CompactRule, Saved};
use crate::arch::{GENERAL_REGISTERS, Registers};
use crate::code::address::Address;
use crate::code::image::Row;

/// Limit for a DWARF expression. Real ones have a dozen operations and no loop.
const MAX_OPERATIONS: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stuck {
    /// The stack at this address wasn't copied.
    Unreadable(u64),
    /// The rule needs one of [`Frame::others`], which this walk doesn't track.
    NeedsOthers,
    /// A needed register is unknown, or the step wouldn't move up the stack.
    Lost,
}

#[derive(Clone, Copy)]
pub struct Frame {
    pub registers: Registers,
    /// The general registers by DWARF number, if the walk tracks them. For a register that is in
    /// both, `registers` takes precedence.
    pub others: Option<[u64; GENERAL_REGISTERS]>,
    /// `ip` is the next instruction to run, not a return address.
    pub is_interrupted: bool,
    /// A callee without CFI may have clobbered `bp` since it was last restored.
    pub is_bp_in_doubt: bool,
    /// `sp` is only a lower bound: on arm64 it was derived from a frame pointer.
    pub is_sp_in_doubt: bool,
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
    pub fn caller(&self, rule: CompactRule, window: &Window<'_>) -> Result<Self, Stuck> {
        let Registers {
            ip,
            sp,
            bp,
            bx,
            machine,
            ..
        } = self.registers;
        // A saved register that wasn't copied only becomes unknown.
        let mut unreadable = None;
        let read = |address| {
            window.read(address).or_else(|| {
                unreadable.get_or_insert(address);
                Some(Registers::UNKNOWN)
            })
        };
        let step = rule
            .row
            .step_with_word(window.word, &abi::Frame { ip, sp, bp, bx }, read);
        let (Step::Caller(next) | Step::Interrupted(next)) = step else {
            return Err(Stuck::Lost);
        };
        // Only an interrupted frame may be empty, so the walk always makes progress.
        if next.ip == Registers::UNKNOWN || next.sp == sp && !self.is_interrupted {
            return Err(unreadable.map_or(Stuck::Lost, Stuck::Unreadable));
        }
        let is_interrupted = matches!(step, Step::Interrupted(_));
        let is_link_clobbered = machine.has_link_register() && !is_interrupted;
        let mut caller = Self {
            registers: Registers {
                ip: window.unsigned(next.ip),
                sp: next.sp,
                bp: next.bp,
                bx: if is_link_clobbered {
                    Registers::UNKNOWN
                } else {
                    next.bx
                },
                ..self.registers
            },
            is_interrupted,
            is_bp_in_doubt: false,
            is_sp_in_doubt: false,
            ..*self
        };
        if let Some(others) = &mut caller.others {
            let old = std::mem::replace(others, [Registers::UNKNOWN; GENERAL_REGISTERS]);
            for (index, number) in machine.callee_saved().iter().enumerate() {
                let number = usize::from(number.0);
                others[number] = match rule.callee_saved.saved(index) {
                    Saved::Unchanged => old[number],
                    Saved::WordsBelowCfa(words) => {
                        let slot = next.sp.wrapping_sub(u64::from(words) * window.word);
                        window.restore(slot, old[number])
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
        window: &Window<'_>,
    ) -> Result<Self, Stuck> {
        if cfa <= self.registers.sp {
            return Err(Stuck::Lost);
        }
        let bp = self.registers.bp;
        Ok(Self {
            registers: Registers {
                ip: window.need(cfa.wrapping_sub(window.word))?,
                sp: cfa,
                bp: saved_bp.map_or(bp, |slot| window.restore(slot, bp)),
                ..self.registers
            },
            others: self.others.map(|_| [Registers::UNKNOWN; GENERAL_REGISTERS]),
            is_interrupted: false,
            is_bp_in_doubt: saved_bp.and_then(|slot| window.read(slot)).is_none(),
            ..*self
        })
    }

    /// Returns the caller's frame by interpreting a full CFI row.
    pub fn caller_by_row(&self, row: &Row, window: &Window<'_>) -> Result<Self, Stuck> {
        let callee = RowEvaluator {
            row,
            window,
            frame: self,
        };
        let numbers = row.machine.dwarf();
        let cfa = match &row.cfa {
            CfaRule::RegisterAndOffset { register, offset } => {
                callee.register(*register)?.wrapping_add_signed(*offset)
            }
            CfaRule::Expression(expression) => callee.evaluate(expression, None)?,
        };
        let mut caller = *self;
        caller.is_interrupted = row.is_signal_frame;
        caller.registers.ip = window.unsigned(callee.restore(&row.ip, cfa)?);
        let own_sp = row.register(numbers.sp);
        caller.registers.sp = own_sp.map_or(Ok(cfa), |rule| callee.restore(rule, cfa))?;
        // A signal handler may run on an alternate stack, at any address. `vfork` has popped its
        // return address, so its frame is empty.
        let is_in_register = matches!(row.ip, RegisterRule::Register(_));
        let climbs = cfa > self.registers.sp || cfa == self.registers.sp && is_in_register;
        if !climbs && !row.is_signal_frame && own_sp.is_none() {
            return Err(Stuck::Lost);
        }
        let restore = |number: Register, old: u64| match row.register(number) {
            None | Some(RegisterRule::SameValue) => Ok(old),
            Some(rule) => match callee.restore(rule, cfa) {
                Err(Stuck::Unreadable(slot)) => Ok(window.restore(slot, old)),
                Err(Stuck::Lost) => Ok(Registers::UNKNOWN),
                result => result,
            },
        };
        caller.registers.bp = restore(numbers.bp, self.registers.bp)?;
        let unsaved_bx = if row.machine.has_link_register() {
            Registers::UNKNOWN
        } else {
            self.registers.bx
        };
        caller.registers.bx = restore(numbers.bx, unsaved_bx)?;
        for (number, value) in (0..).map(Register).zip(caller.others.iter_mut().flatten()) {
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
        caller.is_sp_in_doubt = false;
        Ok(caller)
    }
}

/// Evaluates a CFI row's rules against the callee's registers.
struct RowEvaluator<'a> {
    row: &'a Row,
    window: &'a Window<'a>,
    frame: &'a Frame,
}

impl RowEvaluator<'_> {
    fn register(&self, number: Register) -> Result<u64, Stuck> {
        let numbers = self.row.machine.dwarf();
        let registers = &self.frame.registers;
        let value = match number {
            _ if number == numbers.ip => registers.ip,
            _ if number == numbers.sp && self.frame.is_sp_in_doubt => Registers::UNKNOWN,
            _ if number == numbers.sp => registers.sp,
            _ if number == numbers.bp => registers.bp,
            _ if number == numbers.bx => registers.bx,
            Register(number) => {
                let others = self.frame.others.as_ref().ok_or(Stuck::NeedsOthers)?;
                *others.get(usize::from(number)).ok_or(Stuck::Lost)?
            }
        };
        if value == Registers::UNKNOWN {
            return Err(Stuck::Lost);
        }
        Ok(value)
    }

    fn restore(&self, rule: &RegisterRule<usize>, cfa: u64) -> Result<u64, Stuck> {
        match rule {
            RegisterRule::Offset(offset) => self.window.need(cfa.wrapping_add_signed(*offset)),
            RegisterRule::ValOffset(offset) => Ok(cfa.wrapping_add_signed(*offset)),
            RegisterRule::Register(number) => self.register(*number),
            RegisterRule::Expression(expression) => {
                self.window.need(self.evaluate(expression, Some(cfa))?)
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
        let bytes = &self.row.expressions[expression.offset..][..expression.length];
        let encoding = gimli::Encoding {
            address_size: self.row.machine.word(),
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
            state =
                match state.map_err(|_| Stuck::Lost)? {
                    EvaluationResult::Complete => break,
                    EvaluationResult::RequiresMemory { address, .. } => evaluation
                        .resume_with_memory(gimli::Value::Generic(self.window.need(address)?)),
                    EvaluationResult::RequiresRegister { register, .. } => evaluation
                        .resume_with_register(gimli::Value::Generic(self.register(register)?)),
                    _ => return Err(Stuck::Lost),
                };
        }
        match evaluation.as_result().first().map(|piece| &piece.location) {
            Some(&gimli::Location::Address { address }) => Ok(address),
            _ => Err(Stuck::Lost),
        }
    }
}
