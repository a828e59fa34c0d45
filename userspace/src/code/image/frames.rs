//! A file's `.eh_frame`: where each function starts, and how to find its caller's registers.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, Encoding, EndianSlice,
    Endianity, Evaluation, FrameDescriptionEntry, Register, RegisterRule, RunTimeEndian,
    UnwindContext, UnwindContextStorage, UnwindExpression, UnwindSection, UnwindTableRow,
};

use super::Elf;
use crate::arch::Machine;
use crate::code::address::ElfAddress;

type Slice<'a> = EndianSlice<'a, RunTimeEndian>;

pub struct FrameTable {
    bytes: Vec<u8>,
    endian: RunTimeEndian,
    address_size: u8,
    bases: BaseAddresses,
    /// Each function's start and the offset of its entry, in order of address.
    index: Vec<(u64, usize)>,
}

/// What the table says at one instruction. The CFA is the caller's stack pointer at its call.
#[derive(Clone, Debug)]
pub struct Row {
    pub machine: Machine,
    pub cfa: CfaRule<usize>,
    pub ip: Option<RegisterRule<usize>>,
    pub bp: Option<RegisterRule<usize>>,
    pub bx: Option<RegisterRule<usize>>,
    /// The "caller" was interrupted: its `ip` is no return address.
    pub is_signal_frame: bool,
}

/// Where rows are worked out. They are copied about, and gimli's own have room for 192 registers.
#[derive(Default)]
pub struct RowScratch(UnwindContext<usize, SmallRows>);

struct SmallRows;

impl UnwindContextStorage<usize> for SmallRows {
    type Rules = [(Register, RegisterRule<usize>); 32];
    type Stack = Box<[UnwindTableRow<usize, Self>; 4]>;
}

/// How every linker begins `.eh_frame_hdr`: version 1, then a pointer, a count and a table, all of
/// 32-bit numbers. Each pair in the table is a function and its entry, from the header's start.
const USUAL_HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];

impl FrameTable {
    pub fn read(elf: &Elf) -> Option<Self> {
        let (endian, address_size) = (elf.gimli_endian(), if elf.is_64_bit { 8 } else { 4 });
        let header_bytes = (elf.eh_frame_hdr).and_then(|at| elf.contents.read(at.offset, at.size));
        let bases = BaseAddresses::default();
        let bases = bases.set_eh_frame_hdr(elf.eh_frame_hdr.map_or(0, |at| at.address));
        let header = (header_bytes.as_ref()).and_then(|bytes| {
            EhFrameHdr::new(bytes, endian)
                .parse(&bases, address_size)
                .ok()
        });
        let (address, bytes) = match elf.section(".eh_frame") {
            Some(section) => (section.address, elf.read(section)?),
            None => {
                let address = header.as_ref()?.eh_frame_ptr().direct().ok()?;
                (address, rest_of_segment(elf, address)?)
            }
        };
        let mut table = Self {
            bytes,
            endian,
            address_size,
            bases: bases.set_eh_frame(address),
            index: Vec::new(),
        };
        let usual = (header_bytes.as_ref()).and_then(|bytes| bytes.strip_prefix(&USUAL_HEADER));
        if let (Some([_, count, numbers @ ..]), Some(at)) =
            (usual.map(|rest| rest.as_chunks::<4>().0), elf.eh_frame_hdr)
        {
            let place = |bytes: &[u8; 4]| {
                at.address
                    .wrapping_add_signed(endian.read_i32(bytes).into())
            };
            let pairs = numbers
                .as_chunks()
                .0
                .iter()
                .take(endian.read_u32(count) as usize);
            let entry = |[start, entry]: &[_; 2]| {
                (place(start), place(entry).wrapping_sub(address) as usize)
            };
            table.index = pairs.map(entry).collect();
        }
        if table.index.is_empty() {
            table.index = table.scan();
        }
        Some(table)
    }

    fn section(&self) -> EhFrame<Slice<'_>> {
        let mut section = EhFrame::new(&self.bytes, self.endian);
        section.set_address_size(self.address_size);
        section
    }

    /// Builds the index that the linker left out.
    fn scan(&self) -> Vec<(u64, usize)> {
        let section = self.section();
        let mut entries = section.entries(&self.bases);
        let mut index = Vec::new();
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(function) = partial.parse(EhFrame::cie_from_offset)
            {
                index.push((function.initial_address(), function.offset()));
            }
        }
        index.sort_unstable();
        index
    }

    fn entry(&self, address: ElfAddress) -> Option<FrameDescriptionEntry<Slice<'_>>> {
        let after = self.index.partition_point(|&(start, _)| start <= address.0);
        let offset = EhFrameOffset(self.index[after.checked_sub(1)?].1);
        let entry = (self.section()).fde_from_offset(&self.bases, offset, EhFrame::cie_from_offset);
        entry.ok().filter(|entry| entry.contains(address.0))
    }

    /// The extent of the function that holds an instruction.
    pub fn function(&self, address: ElfAddress) -> Option<Range<u64>> {
        (self.entry(address)).map(|entry| entry.initial_address()..entry.end_address())
    }

    pub fn row(
        &self,
        machine: Machine,
        address: ElfAddress,
        RowScratch(context): &mut RowScratch,
    ) -> Option<Row> {
        let entry = self.entry(address)?;
        let row = entry.unwind_info_for_address(&self.section(), &self.bases, context, address.0);
        let (row, numbers) = (row.ok()?, machine.dwarf());
        Some(Row {
            machine,
            cfa: row.cfa().clone(),
            ip: row.register(entry.cie().return_address_register()),
            bp: row.register(numbers.bp),
            bx: row.register(numbers.bx),
            is_signal_frame: entry.is_signal_trampoline(),
        })
    }

    /// An expression of one of this table's rows, ready to run.
    pub fn evaluation(
        &self,
        expression: &UnwindExpression<usize>,
    ) -> Option<Evaluation<Slice<'_>>> {
        let encoding = Encoding {
            address_size: self.address_size,
            format: gimli::Format::Dwarf32,
            version: 4,
        };
        let mut evaluation = expression.get(&self.section()).ok()?.evaluation(encoding);
        evaluation.set_max_iterations(100);
        Some(evaluation)
    }
}

/// With no section headers, the table's end is not known.
fn rest_of_segment(elf: &Elf, address: u64) -> Option<Vec<u8>> {
    elf.segments.iter().find_map(|segment| {
        let into = address.checked_sub(segment.address)?;
        let rest = segment.size.checked_sub(into).filter(|&rest| rest > 0)?;
        elf.contents.read(segment.offset.checked_add(into)?, rest)
    })
}
