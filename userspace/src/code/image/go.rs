//! Parses `.gopclntab`, the Go runtime's table of each instruction's frame size, function name,
//! line and inlining. It survives stripping.
//!
//! The Go 1.18 and Go 1.20+ layouts are supported (see `runtime/symtab.go`). Older programs are
//! treated as ordinary native code.

use std::ops::Range;

use gimli::{EndianSlice, LittleEndian, Reader};

use super::Elf;
use super::elf::{Relocation, string_at};
use crate::code::address::ElfAddress;

const MAGIC_1_18: [u8; 4] = 0xffff_fff0u32.to_le_bytes();
const MAGIC_1_20: [u8; 4] = 0xffff_fff1u32.to_le_bytes();

/// Byte offsets of fields in `runtime._func`, Go's per-function struct.
const NAME: usize = 4;
const FRAME_SIZES: usize = 16;
const FILES: usize = 20;
const LINES: usize = 24;
const PCDATA_COUNT: usize = 28;
const CU_OFFSET: usize = 32;
/// Bits of `_func.flag`.
const TOP_FRAME: u8 = 1;
const SP_WRITE: u8 = 2;
/// `PCDATA_InlTreeIndex` and `FUNCDATA_InlTree`.
const INLINE_INDEX_TABLE: usize = 2;
const INLINE_TREE_DATA: usize = 3;

/// Word index of `text` in `runtime.moduledata`.
const MODULEDATA_TEXT: usize = 22;
/// Candidate word indices of `gofunc`, the base address of funcdata. Its index differs between Go
/// versions.
const MODULEDATA_GOFUNC: Range<usize> = 38..48;

/// Limit on inlining depth, far above real code's. A corrupt tree may contain a cycle.
const MAX_INLINED: usize = 256;

pub struct GoTable {
    bytes: Vec<u8>,
    /// Go 1.20 added a field to `_func` and changed the inline tree.
    is_1_20: bool,
    /// Unit of PC deltas in bytes: the minimum instruction size (Go's "quantum").
    quantum: u64,
    n_functions: usize,
    /// Start address of the text. Functions' entry offsets are relative to it.
    text_start: u64,
    /// Offsets of the sub-tables in `bytes`.
    names: usize,
    cu_table: usize,
    files: usize,
    pc_tables: usize,
    functions: usize,
    /// Base address of inline trees (`gofunc`).
    function_data: Option<u64>,
}

pub struct GoFunction<'a> {
    table: &'a GoTable,
    pub extent: Range<u64>,
    /// The bytes from its `_func` to the end of the table.
    func_struct: &'a [u8],
}

pub struct GoFrame<'a> {
    pub name: &'a [u8],
    pub source: Option<(&'a [u8], u32)>,
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn word_at(bytes: &[u8], index: usize, size: usize) -> Option<u64> {
    let word = bytes.get(index * size..)?.get(..size)?;
    Some((word.iter().rev()).fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

impl GoTable {
    pub fn read(elf: &Elf) -> Option<Self> {
        let dedicated = (elf.section(".gopclntab")).or(elf.section(".data.rel.ro.gopclntab"));
        if let Some(section) = dedicated {
            return Self::parse(elf, section.address, elf.read(section)?);
        }
        // In a PIE, an external linker merges the table into `.data.rel.ro`.
        elf.section(".go.buildinfo")?;
        let section = elf.section(".data.rel.ro")?;
        let bytes = elf.read(section)?;
        let is_header = |&at: &usize| {
            matches!(
                bytes[at..],
                [0xf0 | 0xf1, 0xff, 0xff, 0xff, 0, 0, 1 | 2 | 4, 4 | 8, ..]
            )
        };
        let mut starts = (0..bytes.len()).step_by(4).filter(is_header).take(4);
        starts.find_map(|at| {
            let address = section.address.checked_add(at as u64)?;
            Self::parse(elf, address, bytes[at..].to_vec())
        })
    }

    fn parse(elf: &Elf, address: u64, bytes: Vec<u8>) -> Option<Self> {
        let (&[a, b, c, d, _, _, quantum, word_size], header) = bytes.split_first_chunk()?;
        let magic = [a, b, c, d];
        if magic != MAGIC_1_18 && magic != MAGIC_1_20 || word_size != elf.word_size() {
            return None;
        }
        let field = |index| word_at(header, index, word_size.into());
        let table_offset = |index| {
            usize::try_from(field(index)?)
                .ok()
                .filter(|&at| at < bytes.len())
        };
        let names = table_offset(3)?;
        let moduledata = find_moduledata(elf, address, address.wrapping_add(names as u64));
        // The header holds the text address only before Go 1.26.
        let text_start = moduledata.get(MODULEDATA_TEXT).copied().or(field(2));
        let mut table = Self {
            is_1_20: magic == MAGIC_1_20,
            quantum: quantum.into(),
            n_functions: table_offset(0)?,
            text_start: text_start.filter(|&text_start| text_start != 0)?,
            names,
            cu_table: table_offset(4)?,
            files: table_offset(5)?,
            pc_tables: table_offset(6)?,
            functions: table_offset(7)?,
            function_data: None,
            bytes,
        };
        // The index has 8 bytes per function, followed by the last function's end.
        u32_at(&table.bytes, table.functions + 8 * table.n_functions)?;
        let candidates = moduledata.get(MODULEDATA_GOFUNC).unwrap_or_default();
        let is_valid = |&base: &u64| table.has_inline_trees_at(elf, base);
        table.function_data = candidates.iter().copied().find(is_valid);
        Some(table)
    }

    /// Returns whether the first few inline trees are valid with `base` as the funcdata base.
    fn has_inline_trees_at(&self, elf: &Elf, base: u64) -> bool {
        let functions = (0..self.n_functions).filter_map(|index| self.function_at_index(index));
        let mut inlining = functions.filter(|it| it.inline_tree().is_some()).take(16);
        let starts_a_name = |at| at > 0 && self.bytes.get(self.names + at as usize - 1) == Some(&0);
        inlining.all(|function| {
            let first = function.inlined_call(elf, base, 0);
            first.is_some_and(|(name, call)| starts_a_name(name) && function.extent.contains(&call))
        })
    }

    fn start_of(&self, index: usize) -> u64 {
        let offset = u32_at(&self.bytes, self.functions + 8 * index).unwrap_or(u32::MAX);
        self.text_start.saturating_add(offset.into())
    }

    /// Counts the function starts, plus the last function's end, at or before `address`.
    fn starts_up_to(&self, address: ElfAddress) -> usize {
        let mut range = 0..self.n_functions + 1;
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            if self.start_of(middle) <= address.0 {
                range.start = middle + 1;
            } else {
                range.end = middle;
            }
        }
        range.start
    }

    fn function_at_index(&self, index: usize) -> Option<GoFunction<'_>> {
        let offset = u32_at(&self.bytes, self.functions + 8 * index + 4)?;
        (index < self.n_functions).then_some(GoFunction {
            table: self,
            extent: self.start_of(index)..self.start_of(index + 1),
            func_struct: self.bytes.get(self.functions + offset as usize..)?,
        })
    }

    /// Returns the function that contains `address`, including its trailing padding.
    pub fn function(&self, address: ElfAddress) -> Option<GoFunction<'_>> {
        self.function_at_index(self.starts_up_to(address).checked_sub(1)?)
    }

    /// Returns the next function boundary after `address`, or `u64::MAX`.
    pub fn next_function(&self, address: ElfAddress) -> u64 {
        match self.starts_up_to(address) {
            next if next <= self.n_functions => self.start_of(next),
            _ => u64::MAX,
        }
    }

    fn name(&self, offset: u32) -> &[u8] {
        string_at(&self.bytes[self.names..], offset)
    }
}

/// Finds `runtime.moduledata`, which starts with the addresses of the table and of its function
/// names. Returns its words, or an empty list.
fn find_moduledata(elf: &Elf, table: u64, names: u64) -> Vec<u64> {
    let size = usize::from(elf.word_size());
    let search = |name: &str, apply_relocations: bool| {
        let section = elf.section(name)?;
        let bytes = elf.read(section)?;
        let mut words: Vec<u64> = (0..)
            .map_while(|index| word_at(&bytes, index, size))
            .collect();
        if apply_relocations {
            let is_relative = |it: &Relocation| it.symbol == 0 && it.addend != 0;
            for relocation in elf.relocations().into_iter().filter(is_relative) {
                let index = relocation.address.wrapping_sub(section.address) / size as u64;
                if let Some(word) = words.get_mut(index as usize) {
                    *word = relocation.addend;
                }
            }
        }
        let start = words.windows(2).position(|pair| pair == [table, names])?;
        words.truncate(start + MODULEDATA_GOFUNC.end);
        Some(words.split_off(start))
    };
    // lld leaves pointers that need relocation as 0 in the file.
    let in_section = |name: &str| search(name, false).or_else(|| search(name, true));
    let found = [".go.module", ".noptrdata", ".data"]
        .into_iter()
        .find_map(in_section);
    found.unwrap_or_default()
}

impl<'a> GoFunction<'a> {
    fn field(&self, offset: usize) -> u32 {
        u32_at(self.func_struct, offset).unwrap_or(0)
    }

    /// Returns the size of the fixed part of `_func`. It ends with four bytes: `funcID`, `flag`,
    /// padding and `nfuncdata`.
    fn fixed_bytes(&self) -> usize {
        if self.table.is_1_20 { 44 } else { 40 }
    }

    fn flags(&self) -> u8 {
        self.field(self.fixed_bytes() - 4).to_le_bytes()[1]
    }

    pub fn name(&self) -> &'a [u8] {
        self.table.name(self.field(NAME))
    }

    /// Returns whether this is the entry function of a goroutine or thread.
    pub fn is_outermost(&self) -> bool {
        self.flags() & TOP_FRAME != 0
    }

    /// Returns whether the function overwrites `sp`, so its frame sizes cannot locate the caller.
    pub fn switches_stack(&self) -> bool {
        self.flags() & SP_WRITE != 0
    }

    /// Decodes the `pcsp` table. Yields consecutive address ranges from the function's entry, each
    /// as its end and the distance in bytes from `sp` to the return address.
    pub fn frame_sizes(&self) -> impl Iterator<Item = (u64, i32)> + use<'a> {
        self.pc_values(self.field(FRAME_SIZES))
    }

    /// Decodes a PC-value table: (zigzag value delta, PC delta) pairs, ended by a value delta of 0.
    fn pc_values(&self, offset: u32) -> impl Iterator<Item = (u64, i32)> + use<'a> {
        let table = self.table;
        let start = Some(table.pc_tables + offset as usize).filter(|_| offset != 0);
        let bytes = start.and_then(|at| table.bytes.get(at..));
        let mut bytes = EndianSlice::new(bytes.unwrap_or_default(), LittleEndian);
        let mut varint = move || bytes.read_uleb128_u32().ok();
        let Range { start, end: limit } = self.extent;
        let mut end = start;
        let mut value = -1i32;
        std::iter::from_fn(move || {
            let delta = varint().filter(|&delta| delta != 0 || end == start)?;
            value = value.wrapping_add((delta >> 1) as i32 ^ -((delta & 1) as i32));
            let length = u64::from(varint()?) * table.quantum;
            if end >= limit {
                return None;
            }
            end = end.saturating_add(length).min(limit);
            Some((end, value))
        })
    }

    /// Returns a PC-value table's value at `address`, unless it is negative.
    fn value(&self, offset: u32, address: u64) -> Option<u32> {
        let (_, value) = self.pc_values(offset).find(|&(end, _)| address < end)?;
        value.try_into().ok()
    }

    fn source(&self, address: u64) -> Option<(&'a [u8], u32)> {
        let table = self.table;
        let number =
            self.value(self.field(FILES), address)? as usize + self.field(CU_OFFSET) as usize;
        let offset = u32_at(&table.bytes, table.cu_table + 4 * number)?;
        let path = string_at(&table.bytes[table.files..], offset);
        let line = self.value(self.field(LINES), address)?;
        (!path.is_empty()).then_some((path, line))
    }

    /// Returns the offsets of the function's inline index table and inline tree.
    fn inline_tree(&self) -> Option<(u32, u32)> {
        let n_pcdata = self.field(PCDATA_COUNT) as usize;
        let n_funcdata = usize::from(self.field(self.fixed_bytes() - 4).to_le_bytes()[3]);
        let indices = self.field(self.fixed_bytes() + 4 * INLINE_INDEX_TABLE);
        let tree = self.field(self.fixed_bytes() + 4 * (n_pcdata + INLINE_TREE_DATA));
        (n_pcdata > INLINE_INDEX_TABLE && n_funcdata > INLINE_TREE_DATA && tree != u32::MAX)
            .then_some((indices, tree))
    }

    /// Reads an inline tree entry. Returns the offset of the callee's name, and an address whose
    /// source position is that of the call site.
    fn inlined_call(&self, elf: &Elf, base: u64, index: u32) -> Option<(u32, u64)> {
        let (size, name_at) = if self.table.is_1_20 {
            (16, 4)
        } else {
            (20, 12)
        };
        let offset = u64::from(self.inline_tree()?.1) + u64::from(index) * size;
        let entry = elf.read_at(base.checked_add(offset)?, size)?;
        let (name, call) = (u32_at(&entry, name_at)?, u32_at(&entry, name_at + 4)?);
        Some((name, self.extent.start.checked_add(call.into())?))
    }

    /// Returns the function and its inlined calls at an address, outermost first.
    pub fn frames(&self, elf: &Elf, ElfAddress(mut address): ElfAddress) -> Vec<GoFrame<'a>> {
        let mut frames = Vec::new();
        while frames.len() < MAX_INLINED
            && let Some(base) = self.table.function_data
            && let Some((indices, _)) = self.inline_tree()
            && let Some(index) = self.value(indices, address)
            && let Some((name, call)) = self.inlined_call(elf, base, index)
        {
            frames.push(GoFrame {
                name: self.table.name(name),
                source: self.source(address),
            });
            address = call;
        }
        frames.push(GoFrame {
            name: self.name(),
            source: self.source(address),
        });
        frames.reverse();
        frames
    }
}
