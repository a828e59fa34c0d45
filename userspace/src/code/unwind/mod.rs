//! Unwinds a sample's user stack from its registers, its stack copy and its frame-pointer chain.
//!
//! The stack copy is the top of the user stack, copied when the sample was taken. Each step uses
//! CFI where the code has it, and validated heuristics where it doesn't. Beyond the end of the
//! copy, the kernel's frame-pointer chain is used, up to the first function without a frame
//! pointer.

mod arm64;
#[cfg(test)]
mod arm64_tests;
mod chain;
mod fast;
mod frame;
mod go;
mod heuristics;
mod lookup;
mod rule;
mod simple_fde;
mod stack_copy;
mod table;
#[cfg(test)]
mod tests;

use fast::unwind_fast;
use frame::{Frame, UnwindError};
use heuristics::Lookahead;
pub use rule::{CalleeSavedSlots, CompactRule, Rule};
pub use stack_copy::StackCopy;
use sysprof_abi::table::{self as abi, Base};
pub use table::table_page;

use crate::arch::{Machine, Registers};
use crate::code::address::{Address, ElfAddress};
use crate::code::image::{CfiRow, CodeAnalyzer, Reachability};
use crate::profile::UnwindStatus;

/// Maximum number of user frames in a stack.
pub const MAX_FRAMES: usize = 512;

/// Identifies a site: a cached PC (leaf or caller) from a sample. Valid while its file is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SiteId(pub u32);

impl SiteId {
    #[inline]
    pub fn new(index: usize) -> Self {
        Self(index as u32)
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy)]
pub struct Site {
    pub id: SiteId,
    pub rule: Rule,
}

/// The file and address at which an instruction can be decoded.
pub enum CodeLocation<'a> {
    File(CodeAnalyzer<'a>, ElfAddress),
    /// JIT code, or a file that is no longer available.
    Unreadable,
}

/// Looks up addresses in the sampled process. Each method returns `None` where no code is mapped.
pub trait CodeLookup {
    /// Returns the ID and unwind rule of the instruction at `address`.
    fn site_at(&mut self, address: Address) -> Option<Site>;
    /// Looks only in the address cache; never reads a file.
    fn cached_sites<'a>(&'a self) -> impl Fn(Address) -> Option<&'a Site>;
    /// Returns the CFI row of a [`Rule::Interpreted`].
    fn row(&self, number: u32) -> Option<&CfiRow>;
    /// Finds the file that holds an address. It creates no site, so it may be called on any value
    /// found on the stack.
    fn locate(&self, address: Address) -> Option<CodeLocation<'_>>;
}

pub struct UserStack<'a> {
    pub registers: Registers,
    /// The values of [`Registers::others`].
    pub other_registers: &'a [u64],
    /// True if the kernel module already unwound the inner frames, so `ip` is a return address.
    pub starts_at_caller: bool,
    pub copy: StackCopy<'a>,
    /// The frame-pointer chain: the instruction pointer, then return addresses.
    pub chain: &'a [u64],
    pub fp_chain_truncated: bool,
}

impl UserStack<'_> {
    /// Appends the callers, innermost first. `first_rule` is the rule at the instruction pointer.
    pub fn unwind(
        &self,
        code: &mut impl CodeLookup,
        first_rule: Rule,
        callers: &mut Vec<SiteId>,
    ) -> UnwindStatus {
        let before = callers.len();
        let mut frame = self.first_frame();
        if let Some(end) = self.walk(code, first_rule, &mut frame, callers) {
            return end;
        }
        // Few stacks need more than `ip`, `sp`, `bp` and `bx`, so only this retry tracks the rest.
        callers.truncate(before);
        self.unwind_with_all_registers(code, first_rule, callers)
    }

    #[inline]
    fn first_frame(&self) -> Frame {
        Frame {
            registers: self.registers,
            all_registers: None,
            is_interrupted: !self.starts_at_caller,
            // Becomes true after a function without CFI, which may have clobbered `bp`.
            is_bp_suspect: false,
            is_sp_inexact: false,
        }
    }

    #[cold]
    fn unwind_with_all_registers(
        &self,
        code: &mut impl CodeLookup,
        first_rule: Rule,
        callers: &mut Vec<SiteId>,
    ) -> UnwindStatus {
        let mut frame = Frame {
            all_registers: Some(self.registers.by_dwarf_number(self.other_registers)),
            ..self.first_frame()
        };
        let status = self.walk(code, first_rule, &mut frame, callers);
        status.unwrap_or(UnwindStatus::Broken)
    }

    /// Returns `None` if a CFI row needs a register that `frame` doesn't track.
    #[inline]
    fn walk(
        &self,
        code: &mut impl CodeLookup,
        mut rule: Rule,
        frame: &mut Frame,
        callers: &mut Vec<SiteId>,
    ) -> Option<UnwindStatus> {
        let copy = &self.copy;
        loop {
            let is_x86_64 = frame.registers.machine == Machine::X86_64;
            if is_x86_64 && frame.all_registers.is_none() && !frame.is_bp_suspect {
                let before = callers.len();
                rule = unwind_fast(code, rule, copy, &mut frame.registers, callers);
                frame.is_interrupted &= callers.len() == before;
            }
            if self.is_outermost(code, rule, frame) {
                return Some(UnwindStatus::Complete);
            }
            // With lookahead, a doubtful heuristic step is confirmed by unwinding further frames.
            match self.caller(code, rule, frame, Lookahead::Enabled) {
                Ok(caller) => *frame = caller,
                Err(UnwindError::NeedsAllRegisters) => return None,
                // A null frame pointer ends a chain, but doesn't prove that the stack is complete.
                // Nor does a failure prove that the stack is broken, if `bp` wasn't sampled.
                Err(_) if rule == Rule::FramePointer && frame.registers.bp == 0 => {
                    return Some(UnwindStatus::Unknown);
                }
                Err(UnwindError::NoCaller) if frame.registers.bp == Registers::UNKNOWN => {
                    return Some(UnwindStatus::Unknown);
                }
                Err(error) => {
                    return Some(self.continue_by_chain(code, rule, *frame, error, callers));
                }
            }
            let Some(site) = code.site_at(frame.address()) else {
                // Some runtimes end their stacks with a null return address.
                let is_null = frame.registers.ip == 0;
                return Some(if is_null {
                    UnwindStatus::Unknown
                } else {
                    UnwindStatus::Broken
                });
            };
            if callers.len() + 1 >= MAX_FRAMES {
                return Some(UnwindStatus::TooDeep);
            }
            callers.push(site.id);
            rule = site.rule;
        }
    }

    /// Takes one unwind step: returns the caller of `frame`.
    fn caller(
        &self,
        code: &mut impl CodeLookup,
        rule: Rule,
        frame: &Frame,
        lookahead: Lookahead,
    ) -> Result<Frame, UnwindError> {
        match rule {
            // `row` is a packed row of the ABI's unwind table; `rule()` decodes its CFA rule.
            Rule::Compact(rule) => match rule.row.rule() {
                abi::Rule::Offset { base, .. } if frame.base(base) == Registers::UNKNOWN => {
                    self.guess_caller(code, frame, lookahead)
                }
                abi::Rule::Offset { base, bp_slot, .. } => {
                    let mut caller = frame.caller(rule, &self.copy)?;
                    caller.is_bp_suspect = frame.is_bp_suspect && bp_slot == 0;
                    // The CFA came from a possibly clobbered `bp`. Accept the caller only if its
                    // call instruction could (`Maybe`) or does lead to this frame's function.
                    if frame.is_bp_suspect && base == Base::Bp {
                        return heuristics::validate_caller(
                            code,
                            frame,
                            caller,
                            Reachability::Maybe,
                        );
                    }
                    Ok(caller)
                }
                _ => self.caller_arm64(code, rule, frame, lookahead),
            },
            Rule::Interpreted(number) => {
                frame.caller_by_row(code.row(number).ok_or(UnwindError::NoCaller)?, &self.copy)
            }
            Rule::NoCfi | Rule::CgoCall(_) => self.guess_caller(code, frame, lookahead),
            Rule::FramePointer if frame.registers.machine.has_link_register() => {
                self.guess_by_frame_record(code, frame)
            }
            Rule::FramePointer => self.guess_jit_caller(code, frame, lookahead),
            // After a stack switch, only the frame-pointer chain leads back to the previous stack.
            Rule::OnOtherStack | Rule::Outermost => Err(UnwindError::NoCaller),
        }
    }
}
