//! How to get from a frame's registers to its caller's, and where a file says that.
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

use std::ops::Range;

use gimli::{CfaRule, RegisterRule};

use crate::arch::Machine;
use crate::code::address::ElfAddress;
use crate::code::image::{Elf, GoFunction, Image, Row, RowScratch, VDSO};
use crate::code::symbols::installed_debug_file;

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

    /// The rule for an instruction. `keep` is given a row that fits no simpler one.
    pub fn find(
        image: &Image,
        address: ElfAddress,
        scratch: &mut RowScratch,
        keep: impl FnMut(Row) -> u32,
    ) -> Self {
        let next = ElfAddress(address.0.saturating_add(1));
        let runs = Self::runs(image, address..next, scratch, keep);
        runs.first().map_or(Self::Unlisted, |&(_, rule)| rule)
    }

    /// The rules for a range of code, each with the first address that it holds for. The first
    /// starts the range, and neighbours differ.
    pub fn runs(
        image: &Image,
        range: Range<ElfAddress>,
        scratch: &mut RowScratch,
        keep: impl FnMut(Row) -> u32,
    ) -> Vec<(ElfAddress, Self)> {
        let elf = image.elf().ok();
        let Some((elf, machine)) = elf.and_then(|elf| Some((elf, elf.machine?))) else {
            return vec![(range.start, Self::FramePointer)];
        };
        let mut list = RunList {
            runs: Vec::new(),
            keep,
        };
        let mut next = range.start.0;
        while next < range.end.0 {
            next = list.extend(image, elf, machine, next..range.end.0, scratch);
        }
        list.runs
    }

    /// The rule at a function's first instruction.
    fn at_entry(machine: Machine) -> Self {
        if machine.has_link_register() {
            Self::Linked(Link::leaf(0))
        } else {
            Self::frameless(machine.word().into())
        }
    }

    fn plain(row: &Row) -> Option<Self> {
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

/// The result of [`Rule::runs`], as it grows.
struct RunList<K> {
    runs: Vec<(ElfAddress, Rule)>,
    keep: K,
}

impl<K: FnMut(Row) -> u32> RunList<K> {
    fn push(&mut self, start: u64, rule: Rule) {
        if self.runs.last().is_none_or(|&(_, last)| last != rule) {
            self.runs.push((ElfAddress(start), rule));
        }
    }

    fn push_row(&mut self, start: u64, row: Row) {
        let rule = if row.ip == RegisterRule::Undefined {
            Rule::Outermost
        } else {
            Rule::plain(&row).unwrap_or_else(|| Rule::Interpreted((self.keep)(row)))
        };
        self.push(start, rule);
    }

    /// Adds rules from the start of `range` on, and returns where they end. The sources are asked
    /// in turn; each that has no answer ends the range where it may have its next.
    fn extend(
        &mut self,
        image: &Image,
        elf: &Elf,
        machine: Machine,
        mut range: Range<u64>,
        scratch: &mut RowScratch,
    ) -> u64 {
        let start = range.start;
        if let Some(table) = image.frames() {
            let push = |start, row| self.push_row(start, row);
            if let Some(end) = table.rows(machine, range.clone(), scratch, push) {
                return end;
            }
            // A signal handler returns to the very start of its trampoline, which no call precedes.
            let next = table.next_function(ElfAddress(start));
            if next == start + 1 {
                let mut first = None;
                let only_first = next..next.saturating_add(1);
                table.rows(machine, only_first, scratch, |_, row| first = Some(row));
                if let Some(row) = first.filter(|row| row.is_signal_frame) {
                    self.push_row(start, row);
                    return next;
                }
            }
            range.end = range.end.min((next - 1).max(start + 1));
        }
        if let Some(table) = image.go_table() {
            let function = table.function(ElfAddress(start));
            if let Some(end) = function.and_then(|it| self.extend_go(&it, machine, range.clone())) {
                return end;
            }
            range.end = range
                .end
                .min(table.next_function(ElfAddress(start)).max(start + 1));
        }
        if let Some(table) = image.debug_frames(|| installed_debug_file(&image.path, elf)) {
            let push = |start, row| self.push_row(start, row);
            if let Some(end) = table.rows(machine, range.clone(), scratch, push) {
                return end;
            }
            range.end = range.end.min(table.next_function(ElfAddress(start)));
        }
        // The dynamic linker's entry point has no row, and nor has musl's.
        let of_entry = image
            .frames()
            .and_then(|it| it.function_before(ElfAddress(elf.entry)));
        let lacks_row = elf.entry != 0 && !of_entry.is_some_and(|it| it.contains(&elf.entry));
        let entry = lacks_row.then_some((elf.entry, ENTRY_CODE_BYTES, Rule::Outermost));
        // lld and mold write no rows for their stubs, and no linker does on arm64.
        let plts = elf.sections.iter().filter(|it| it.is_plt());
        let lazy_stubs = plts
            .clone()
            .filter(|_| machine.has_link_register())
            .map(|it| {
                let code = elf.read_at(it.address, 8).unwrap_or_default();
                let pushed = machine.instructions().lazy_stub_frame(&code, it.address);
                (
                    pushed.start,
                    pushed.end - pushed.start,
                    Rule::Linked(Link::leaf(16)),
                )
            });
        let stubs = plts.map(|it| (it.address, it.size, Rule::at_entry(machine)));
        // Its rule begins a byte early, where a caller's is looked up.
        let trampoline = vdso_trampoline(image, elf, machine).map(|it| (it - 1, 9, Rule::Signal));
        let mut rule = Rule::Unlisted;
        let known = entry
            .into_iter()
            .chain(trampoline)
            .chain(lazy_stubs)
            .chain(stubs);
        for (address, size, its_rule) in known {
            if start < address {
                range.end = range.end.min(address);
            } else if start - address < size {
                range.end = range.end.min(address.saturating_add(size));
                rule = its_rule;
                break;
            }
        }
        self.push(start, rule);
        range.end
    }

    /// Like [`Self::extend`]. Nothing in the padding after the function.
    fn extend_go(
        &mut self,
        function: &GoFunction<'_>,
        machine: Machine,
        range: Range<u64>,
    ) -> Option<u64> {
        let word = machine.word();
        // Go keeps frame pointers on 64-bit machines alone.
        let has_frame_pointers = word == 8;
        let name = function.name();
        let mut next = range.start;
        for (end, size) in function
            .frame_sizes()
            .skip_while(|&(end, _)| end <= range.start)
        {
            let offset = size.saturating_add(word.into());
            let has_frame = size > 0 && has_frame_pointers;
            let rule = match name {
                _ if function.is_outermost() => Rule::Outermost,
                // These leave the goroutine for good, and begin the scheduler's stack anew.
                b"runtime.mcall" | b"runtime.morestack" => Rule::Outermost,
                _ if machine.has_link_register() => self.go_rule_with_link(function, machine, size),
                // These come back. They have had a frame since Go 1.21.
                b"runtime.systemstack" | b"runtime.asmcgocall"
                    if !has_frame && has_frame_pointers =>
                {
                    if function.frame_sizes().all(|(_, size)| size == 0) {
                        Rule::OnOtherStack
                    } else {
                        Rule::frameless(offset)
                    }
                }
                _ if function.switches_stack() && has_frame => Rule::Plain {
                    base: Base::Bp,
                    offset: 16,
                    bp: -16,
                    bx: 0,
                    extra: Extra::FRAME_POINTER,
                },
                _ if function.switches_stack() => Rule::Unlisted,
                // A signal handler makes it look as if the interrupted instruction had called these.
                b"runtime.asyncPreempt" | b"runtime.sigpanic" => {
                    Rule::Interpreted((self.keep)(interrupting_row(machine, offset, has_frame)))
                }
                _ if has_frame => Rule::Plain {
                    base: Base::Sp,
                    offset,
                    bp: -16,
                    bx: 0,
                    extra: Extra::FRAME_POINTER,
                },
                _ => Rule::frameless(offset),
            };
            self.push(next, rule);
            next = end.min(range.end);
            if next == range.end {
                break;
            }
        }
        (next > range.start).then_some(next)
    }

    /// On arm64 a frame has its return address at `sp`, and the caller's `bp` in the word below that.
    fn go_rule_with_link(
        &mut self,
        function: &GoFunction<'_>,
        machine: Machine,
        size: i32,
    ) -> Rule {
        let Ok(size) = u32::try_from(size) else {
            return Rule::Unlisted;
        };
        let link = match function.name() {
            // A signal handler has pushed the link register, and put the interrupted `ip` in it.
            b"runtime.asyncPreempt" | b"runtime.sigpanic" => {
                return Rule::Interpreted((self.keep)(interrupting_link_row(machine, size)));
            }
            _ if function.switches_stack() => return Rule::Unlisted,
            _ if size > 0 => Link::with_record(size, size),
            _ => Link::leaf(0),
        };
        Rule::Linked(link)
    }
}

/// Where arm64's vDSO has the code that signal handlers return to.
fn vdso_trampoline(image: &Image, elf: &Elf, machine: Machine) -> Option<u64> {
    if !machine.has_link_register() || image.path.as_os_str() != VDSO {
        return None;
    }
    let mut found = None;
    elf.symbols(".dynsym", |symbol| {
        if symbol.name == b"__kernel_rt_sigreturn" && symbol.address != 0 {
            found = Some(symbol.address);
        }
    });
    found
}

/// [`interrupting_row`] for arm64, of a function whose frame has this size.
fn interrupting_link_row(machine: Machine, size: u32) -> Row {
    let (numbers, offset) = (machine.dwarf(), i64::from(size) + 16);
    let mut row = Row {
        machine,
        cfa: CfaRule::RegisterAndOffset {
            register: numbers.sp,
            offset,
        },
        ip: RegisterRule::Register(numbers.bx),
        registers: vec![(numbers.bx, RegisterRule::Offset(-16))],
        expressions: Vec::new(),
        is_signal_frame: true,
    };
    if size > 0 {
        row.ip = RegisterRule::Offset(-offset);
        row.registers
            .push((numbers.bp, RegisterRule::Offset(-offset - 8)));
    }
    row
}

/// The row of a Go function whose "return address" is an interrupted instruction.
fn interrupting_row(machine: Machine, offset: i32, saves_bp: bool) -> Row {
    let word = i64::from(machine.word());
    let bp = (machine.dwarf().bp, RegisterRule::Offset(-2 * word));
    Row {
        machine,
        cfa: CfaRule::RegisterAndOffset {
            register: machine.dwarf().sp,
            offset: offset.into(),
        },
        ip: RegisterRule::Offset(-word),
        registers: saves_bp.then_some(bp).into_iter().collect(),
        expressions: Vec::new(),
        is_signal_frame: true,
    }
}
