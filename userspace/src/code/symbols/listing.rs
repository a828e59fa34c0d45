//! Disassembles functions for annotation, with each instruction's source line and call target.
//!
//! The code is read from the local file, and only if that is the file that was profiled.

use std::ops::Range;
use std::sync::Arc;

use super::elf_resolver::{ElfResolver, image_of};
use super::{SearchOptions, debug_files, demangle, kernel};
use crate::arch::Disassembled;
use crate::code::address::{ElfAddress, FileOffset};
use crate::code::image::{Elf, GotTarget, Image};
use crate::profile::{File, FileKind, FileStamp, Language, Name, SymbolStatus};

/// Limit on the code listed for one function. Even generated parsers reach only a tenth of it.
const MAX_CODE_BYTES: u64 = 4 << 20;

/// Why a function cannot be disassembled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListingError {
    /// The profile was imported from a format without addresses.
    NoAddresses,
    NoFile,
    /// The function is executed by a runtime, and has no machine code of its own.
    Bytecode(Language),
    File(SymbolStatus),
    UnsupportedArch,
    NeedsVmlinux,
    /// The problem with the file, as a phrase that follows its name.
    BadVmlinux(&'static str),
    KernelModule,
    /// No symbol or FDE gives the function's address range.
    NoExtent,
}

pub struct Instruction {
    /// The address that `objdump` would show.
    pub address: ElfAddress,
    pub text: String,
    /// The function that it calls or jumps to, unless it is a local jump.
    pub target: Option<Name>,
    pub source: Option<(Name, u32)>,
    /// The innermost inlined function that contains it.
    pub inlined: Option<Name>,
}

/// An executable, library or vmlinux, opened for disassembly.
pub struct Disassembler {
    image: Arc<Image>,
    resolver: ElfResolver,
    kaslr_offset: Option<u64>,
    /// Address ranges of the function symbols that have a size.
    extents: Vec<Range<u64>>,
}

impl Disassembler {
    pub fn open(file: &File, search: &SearchOptions) -> Result<Self, ListingError> {
        // Discard the warnings: the report has already shown any problems with debug files.
        let notes = &mut Vec::new();
        let (image, resolver, kaslr_offset) = match &file.kind {
            FileKind::Kernel { .. } => {
                let path = search.vmlinux.as_ref().ok_or(ListingError::NeedsVmlinux)?;
                let vmlinux = kernel::open_vmlinux(path, file, search, notes);
                let (resolver, kaslr_offset) = vmlinux.map_err(ListingError::BadVmlinux)?;
                (resolver.image.clone(), resolver, Some(kaslr_offset))
            }
            FileKind::Elf { .. } => {
                let image = Arc::new(verified_image(file)?);
                let resolver = ElfResolver::new(file, image.clone(), search, notes);
                (image, resolver, None)
            }
            _ => return Err(ListingError::NoFile),
        };
        let elf = image.elf().map_err(ListingError::File)?;
        if elf.machine.is_none() {
            return Err(ListingError::UnsupportedArch);
        }
        let mut extents = sized_symbols(elf, ".symtab");
        if extents.is_empty() {
            let debug = debug_files::find(&file.path, file.build_id(), Some(elf), search, notes);
            extents.extend(debug.iter().flat_map(|it| sized_symbols(it, ".symtab")));
            extents.extend(sized_symbols(elf, ".dynsym"));
        }
        Ok(Self {
            image,
            resolver,
            kaslr_offset,
            extents,
        })
    }

    pub fn address(&self, offset: u64) -> Option<ElfAddress> {
        match self.kaslr_offset {
            Some(kaslr_offset) => Some(ElfAddress(offset.wrapping_sub(kaslr_offset))),
            None => FileOffset(offset).to_elf(&self.image.elf().ok()?.segments),
        }
    }

    /// Returns the source paths for a location's offset, from the file's own debug information.
    pub fn source_paths(&mut self, offset: u64) -> Vec<Name> {
        let address = self.address(offset).into_iter();
        let frames = address.flat_map(|it| self.resolver.find_address(it));
        frames.filter_map(|frame| Some(frame.source?.0)).collect()
    }

    /// Disassembles the functions that contain `offsets`, sorted by address. There can be several,
    /// since a profile merges static functions that have the same name.
    pub fn functions_at(&mut self, offsets: &[u64]) -> Result<Vec<Instruction>, ListingError> {
        let mut extents: Vec<Range<u64>> = Vec::new();
        for &offset in offsets {
            let address = self.address(offset).ok_or(ListingError::NoExtent)?;
            if !extents.iter().any(|extent| extent.contains(&address.0)) {
                extents.push(self.extent(address).ok_or(ListingError::NoExtent)?);
            }
        }
        let image = self.image.clone();
        let elf = image.elf().map_err(ListingError::File)?;
        let isa = elf
            .machine
            .ok_or(ListingError::UnsupportedArch)?
            .instruction_set();
        let (mut instructions, mut budget) = (Vec::new(), MAX_CODE_BYTES);
        for extent in extents {
            let size = extent.end - extent.start;
            budget = budget.checked_sub(size).ok_or(ListingError::NoExtent)?;
            let code = elf.read_at(extent.start, size);
            let code = code.ok_or(ListingError::File(SymbolStatus::Damaged))?;
            for decoded in isa.disassemble(&code, extent.start) {
                instructions.push(self.describe(decoded, &extent));
            }
        }
        instructions.sort_by_key(|instruction| instruction.address);
        Ok(instructions)
    }

    fn extent(&self, address: ElfAddress) -> Option<Range<u64>> {
        let around = self.extents.iter().filter(|it| it.contains(&address.0));
        let smallest = around.min_by_key(|it| it.end - it.start).cloned();
        let in_go = || Some(self.image.go_table()?.function(address)?.extent);
        let in_cfi = || self.image.eh_frame()?.function(address);
        smallest.or_else(in_go).or_else(in_cfi)
    }

    fn describe(&mut self, decoded: Disassembled, extent: &Range<u64>) -> Instruction {
        let mut frames_at = |address| self.resolver.find_address(ElfAddress(address));
        // A jump to the function's own start is a recursive call or tail call.
        let is_nonlocal = |target: &u64| !extent.contains(target) || *target == extent.start;
        let direct = decoded.target.filter(is_nonlocal).map(&mut frames_at);
        let direct = direct.and_then(|frames| frames.into_iter().next());
        let innermost = frames_at(decoded.address).pop();
        let imported = || match self.image.got()?.target_of_entry(decoded.got_entry?)? {
            GotTarget::Import(name) => Some(demangle(name)),
            GotTarget::Ifunc(_) => None,
        };
        Instruction {
            address: ElfAddress(decoded.address),
            target: direct.map(|frame| frame.name).or_else(imported),
            source: innermost.as_ref().and_then(|frame| frame.source.clone()),
            inlined: innermost.filter(|it| it.inlined).map(|frame| frame.name),
            text: decoded.text,
        }
    }
}

/// Opens the recorded path, verifying the file by its build ID or else its size and mtime.
fn verified_image(file: &File) -> Result<Image, ListingError> {
    let image = image_of(file);
    image.elf().map_err(ListingError::File)?;
    let is_same_file =
        || std::fs::metadata(&file.path).is_ok_and(|it| Some(FileStamp::of(&it)) == file.stamp());
    if file.build_id().is_empty() && !is_same_file() {
        return Err(ListingError::File(SymbolStatus::Pending));
    }
    Ok(image)
}

fn sized_symbols(elf: &Elf, table: &str) -> Vec<Range<u64>> {
    let mut extents = Vec::new();
    elf.symbols(table, |symbol| {
        if symbol.code_section.is_some() && symbol.size > 0 {
            extents.push(symbol.address..symbol.address.saturating_add(symbol.size));
        }
    });
    extents
}
