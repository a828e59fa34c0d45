//! Parses the call frame information (CFI) in `.eh_frame` or `.debug_frame`, to get function ranges
//! and the rules for recovering a caller's registers.

use std::ops::Range;

use gimli::{
    BaseAddresses, CallFrameInstruction, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr,
    EndianSlice, Endianity, FrameDescriptionEntry, Register, RegisterRule, RunTimeEndian,
    UnwindContext, UnwindContextStorage, UnwindExpression, UnwindSection, UnwindTableRow, Vendor,
};
use rustc_hash::FxHashMap;

use super::Elf;
use crate::arch::{GENERAL_REGISTERS, Machine};
use crate::code::address::ElfAddress;

type Slice<'a> = EndianSlice<'a, RunTimeEndian>;
type Fde<'a> = FrameDescriptionEntry<Slice<'a>>;

pub struct CfiTable {
    is_debug_frame: bool,
    bytes: Vec<u8>,
    endian: RunTimeEndian,
    address_size: u8,
    /// arm64 has a vendor CFI instruction for signed return addresses.
    vendor: Vendor,
    bases: BaseAddresses,
    /// Each FDE's start address and section offset, sorted by address.
    index: Vec<(u64, usize)>,
}

/// The CFI rules at one instruction. The CFA is the caller's stack pointer at the call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CfiRow {
    pub machine: Machine,
    pub cfa: CfaRule<usize>,
    pub ip: RegisterRule<usize>,
    /// The general registers that have a rule.
    pub registers: Vec<(Register, RegisterRule<usize>)>,
    /// The bytes that the rules' expressions refer to.
    pub expressions: Vec<u8>,
    /// Whether this is a signal frame. If so, the next frame's `ip` is not a return address.
    pub is_signal_frame: bool,
}

/// A typical compiler-generated FDE: initially nothing is saved and the CFA is based on `sp`.
#[derive(Clone, Copy)]
pub struct SimpleFde<'a> {
    pub instructions: &'a [u8],
    pub cie: SimpleCie,
}

/// The CIE parameters of a [`SimpleFde`], in bytes.
#[derive(Clone, Copy)]
pub struct SimpleCie {
    /// Offset from `sp` to the CFA at a function's entry.
    pub cfa_offset: u8,
    pub code_align: u8,
    /// The negated data alignment factor: saved registers are multiples of it below the CFA.
    pub data_align: u8,
}

/// Scratch space for evaluating CFI. gimli copies rows often, so these hold 32 register rules
/// rather than its default of 192.
#[derive(Default)]
pub struct RowScratch(UnwindContext<usize, SmallRows>);

struct SmallRows;

impl UnwindContextStorage<usize> for SmallRows {
    type Rules = [(Register, RegisterRule<usize>); 32];
    type Stack = Box<[UnwindTableRow<usize, Self>; 4]>;
}

/// The `.eh_frame_hdr` prefix that all linkers emit: version 1, with 32-bit encodings for the
/// pointer, count and table. The table holds (function, FDE) offsets from the header's start.
const STANDARD_HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];

/// Evaluates `$body` with `$section` bound to a `DebugFrame` or an `EhFrame`, as appropriate.
macro_rules! with_section {
    ($table:expr, $section:ident => $body:expr) => {
        if $table.is_debug_frame {
            let mut $section = DebugFrame::new(&$table.bytes, $table.endian);
            $section.set_address_size($table.address_size);
            $section.set_vendor($table.vendor);
            $body
        } else {
            let mut $section = EhFrame::new(&$table.bytes, $table.endian);
            $section.set_address_size($table.address_size);
            $section.set_vendor($table.vendor);
            $body
        }
    };
}

impl CfiTable {
    fn new(elf: &Elf, bytes: Vec<u8>) -> Self {
        Self {
            is_debug_frame: false,
            bytes,
            endian: elf.gimli_endian(),
            address_size: elf.word_size(),
            vendor: match elf.machine {
                Some(Machine::Arm64) => Vendor::AArch64,
                _ => Vendor::Default,
            },
            bases: BaseAddresses::default(),
            index: Vec::new(),
        }
    }

    pub fn of_eh_frame(elf: &Elf) -> Option<Self> {
        let header_address = elf.eh_frame_hdr.map_or(0, |at| at.address);
        let header = (elf.eh_frame_hdr).and_then(|at| elf.contents.read(at.offset, at.size));
        let header = header.unwrap_or_default();
        let bases = BaseAddresses::default().set_eh_frame_hdr(header_address);
        let (address, bytes) = match elf.section(".eh_frame") {
            Some(section) => (section.address, elf.read(section)?),
            None => {
                let parsed =
                    EhFrameHdr::new(&header, elf.gimli_endian()).parse(&bases, elf.word_size());
                let address = parsed.ok()?.eh_frame_ptr().direct().ok()?;
                // Without section headers, the size of `.eh_frame` is unknown.
                (address, elf.read_at(address, u64::MAX)?)
            }
        };
        let mut table = Self::new(elf, bytes);
        table.bases = bases.set_eh_frame(address);
        if let Some(rest) = header.strip_prefix(&STANDARD_HEADER)
            && let [_, count, numbers @ ..] = rest.as_chunks::<4>().0
        {
            let endian = table.endian;
            let absolute =
                |bytes: &[u8; 4]| header_address.wrapping_add_signed(endian.read_i32(bytes).into());
            let entry = |[start, entry]: &[_; 2]| {
                (
                    absolute(start),
                    absolute(entry).wrapping_sub(address) as usize,
                )
            };
            let pairs = numbers.as_chunks().0.iter();
            let count = endian.read_u32(count) as usize;
            table.index = pairs.take(count).map(entry).collect();
        }
        if table.index.is_empty() || !table.index.is_sorted_by_key(|&(start, _)| start) {
            table.scan();
        }
        Some(table)
    }

    /// Reads `.debug_frame`, which covers code built with `-g` but without unwind tables.
    pub fn of_debug_frame(elf: &Elf) -> Option<Self> {
        let mut table = Self::new(elf, elf.read_named(".debug_frame")?);
        table.is_debug_frame = true;
        table.scan();
        Some(table)
    }

    /// Builds the index by scanning all FDEs, when there is no usable `.eh_frame_hdr`.
    fn scan(&mut self) {
        let mut index = Vec::new();
        with_section!(self, section => {
            let mut entries = section.entries(&self.bases);
            while let Ok(Some(entry)) = entries.next() {
                if let CieOrFde::Fde(partial) = entry
                    && let Ok(function) = partial.parse(UnwindSection::cie_from_offset)
                    // FDEs of functions that the linker discarded remain, at address 0.
                    && function.initial_address() != 0
                    && function.len() != 0
                {
                    index.push((function.initial_address(), function.offset()));
                }
            }
        });
        index.sort_unstable();
        self.index = index;
    }

    /// Counts the FDEs that start at or before `address`.
    fn count_until(&self, address: ElfAddress) -> usize {
        self.index.partition_point(|&(start, _)| start <= address.0)
    }

    fn fde_before(&self, address: ElfAddress) -> Option<Fde<'_>> {
        let offset = self.index[self.count_until(address).checked_sub(1)?].1;
        with_section!(self, section => {
            section.fde_from_offset(&self.bases, offset.into(), UnwindSection::cie_from_offset).ok()
        })
    }

    /// Returns the range of the last function that starts at or before `address`.
    pub fn function_before(&self, address: ElfAddress) -> Option<Range<u64>> {
        (self.fde_before(address)).map(|fde| fde.initial_address()..fde.end_address())
    }

    pub fn function(&self, address: ElfAddress) -> Option<Range<u64>> {
        (self.function_before(address)).filter(|function| function.contains(&address.0))
    }

    /// Returns the start of the first function after `address`, or `u64::MAX`.
    pub fn next_function(&self, address: ElfAddress) -> u64 {
        let next = self.index.get(self.count_until(address));
        next.map_or(u64::MAX, |&(start, _)| start)
    }

    /// Calls `visit` with the start address of each row in `range`, within the FDE that covers
    /// `range.start`. Returns the address where the rows end, or `None` if there are none.
    pub fn rows(
        &self,
        machine: Machine,
        range: Range<u64>,
        RowScratch(context): &mut RowScratch,
        mut visit: impl FnMut(u64, CfiRow),
    ) -> Option<u64> {
        let start = ElfAddress(range.start);
        let fde = self.fde_before(start).filter(|it| it.contains(start.0))?;
        let end = (range.end.min(fde.end_address())).min(self.next_function(start));
        let mut next = range.start;
        with_section!(self, section => {
            let mut rows = fde.rows(&section, &self.bases, context).ok()?;
            while next < end && let Ok(Some(row)) = rows.next_row() {
                if row.contains(next) {
                    visit(next, self.owned_row(machine, &fde, row));
                    next = row.end_address().min(end);
                }
            }
        });
        (next > range.start).then_some(next)
    }

    /// Yields the range of each function that overlaps `range`, with its FDE if that is a
    /// [`SimpleFde`]. Any other function is assumed to extend to the start of the next one.
    pub fn entries(
        &self,
        machine: Machine,
        range: Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, Option<SimpleFde<'_>>)> {
        let first_fde = self.count_until(ElfAddress(range.start)).saturating_sub(1);
        let count = if self.is_debug_frame {
            0
        } else {
            self.index.len()
        };
        // A file has only a few CIEs, shared by all its FDEs.
        let mut simple_cies = FxHashMap::default();
        let positions =
            (first_fde..count).take_while(move |&position| self.index[position].0 < range.end);
        positions.map(move |position| {
            let (start, offset) = self.index[position];
            let next = self
                .index
                .get(position + 1)
                .map_or(u64::MAX, |&(start, _)| start);
            let mut parse = || {
                // Length, CIE pointer, start address, size, and a one-byte augmentation length.
                let (header, rest) = self.bytes.get(offset..)?.split_first_chunk::<17>()?;
                let field = |index: usize| self.endian.read_u32(&header[4 * index..]) as usize;
                let cie = (offset + 4).checked_sub(field(1))?;
                let known = simple_cies.entry(cie);
                let cie = (*known.or_insert_with(|| self.simple_cie(machine, cie)))?;
                let instructions = rest.get(usize::from(header[16])..field(0).checked_sub(13)?)?;
                let end = start.saturating_add(field(3) as u64).min(next);
                (header[16] < 0x80).then_some((start..end, Some(SimpleFde { instructions, cie })))
            };
            parse().unwrap_or((start..next, None))
        })
    }

    fn simple_cie(&self, machine: Machine, offset: usize) -> Option<SimpleCie> {
        let section = EhFrame::new(&self.bytes, self.endian);
        let cie = section.cie_from_offset(&self.bases, offset.into()).ok()?;
        let (dwarf, has_lr) = (machine.dwarf_numbers(), machine.has_link_register());
        let (cfa_offset, return_register) = if has_lr { (0, dwarf.bx) } else { (8, dwarf.ip) };
        // On arm64, GCC uses alignment factors of 4 and -8, and LLVM uses 1 and -4.
        let (code_align, data_align) =
            match (cie.code_alignment_factor(), cie.data_alignment_factor()) {
                (1, -8) => (1, 8),
                (code @ (1 | 4), data @ (-4 | -8)) if has_lr => (code as u8, -data as u8),
                _ => return None,
            };
        let cfa = CallFrameInstruction::DefCfa {
            register: dwarf.sp,
            offset: cfa_offset.into(),
        };
        let pushed = (!has_lr).then_some(CallFrameInstruction::Offset {
            register: return_register,
            factored_offset: 1,
        });
        let instructions = cie.instructions(&section, &self.bases).take(16);
        let instructions = instructions.filter(|it| *it != Ok(CallFrameInstruction::Nop));
        let is_simple = cie.fde_address_encoding()
            == Some(gimli::DW_EH_PE_pcrel | gimli::DW_EH_PE_sdata4)
            && cie.return_address_register() == return_register
            && !cie.is_signal_trampoline()
            && instructions.eq([cfa].into_iter().chain(pushed).map(Ok));
        is_simple.then_some(SimpleCie {
            cfa_offset,
            code_align,
            data_align,
        })
    }

    fn owned_row(
        &self,
        machine: Machine,
        fde: &Fde<'_>,
        row: &UnwindTableRow<usize, SmallRows>,
    ) -> CfiRow {
        let mut expressions = Vec::new();
        let mut copy_expression = |expression: &mut UnwindExpression<usize>| {
            let rest = self.bytes.get(expression.offset..).unwrap_or_default();
            let bytes = rest.get(..expression.length).unwrap_or_default();
            expression.offset = expressions.len();
            expression.length = bytes.len();
            expressions.extend_from_slice(bytes);
        };
        let mut cfa = row.cfa().clone();
        if let CfaRule::Expression(expression) = &mut cfa {
            copy_expression(expression);
        }
        let return_column = fde.cie().return_address_register();
        let default_ip = if machine.has_link_register() {
            RegisterRule::Register(return_column)
        } else {
            RegisterRule::Undefined
        };
        let mut ip = default_ip.clone();
        let mut registers = Vec::new();
        for (number, mut rule) in row.registers().cloned() {
            if let RegisterRule::Expression(it) | RegisterRule::ValExpression(it) = &mut rule {
                copy_expression(it);
            }
            if number == return_column {
                ip = if rule == RegisterRule::SameValue {
                    default_ip.clone()
                } else {
                    rule
                };
            } else if usize::from(number.0) < GENERAL_REGISTERS {
                registers.push((number, rule));
            }
        }
        CfiRow {
            machine,
            cfa,
            ip,
            registers,
            expressions,
            is_signal_frame: fde.is_signal_trampoline(),
        }
    }
}

impl CfiRow {
    pub fn register(&self, wanted: Register) -> Option<&RegisterRule<usize>> {
        let found = self.registers.iter().find(|(number, _)| *number == wanted);
        found.map(|(_, rule)| rule)
    }
}
