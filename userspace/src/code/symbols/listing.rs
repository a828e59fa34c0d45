//! The instructions of a function, each with its source line and the name of what it calls.
//!
//! They are read from the file on this machine, and only if that is the one that ran.

use std::ops::Range;
use std::sync::Arc;

use super::program::{ProgramNames, image_of};
use super::{Search, debug_files, demangle, kernel};
use crate::arch::Decoded;
use crate::code::address::{ElfAddress, FileOffset};
use crate::code::image::{Elf, Image, SlotTarget};
use crate::profile::{File, FileKind, Name, Stamp, SymbolStatus};

/// The most code that is listed for one function. Generated parsers reach a tenth of it.
const MAX_CODE_BYTES: u64 = 4 << 20;

/// Why a function's code cannot be shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoCode {
    /// The profile came from a format that holds only names.
    NoAddresses,
    /// It is not code from a file.
    NoFile,
    File(SymbolStatus),
    OtherProcessor,
    NeedsVmlinux,
    /// What is wrong with the file, as words to follow its name.
    BadVmlinux(&'static str),
    KernelModule,
    /// Neither a symbol nor an unwind table says where the function starts and ends.
    NoExtent,
}

pub struct Instruction {
    /// In the file, as `objdump` shows it.
    pub address: ElfAddress,
    pub text: String,
    /// The function that it calls, or jumps to outside its own.
    pub target: Option<Name>,
    pub source: Option<(Name, u32)>,
    /// The innermost inlined function that it belongs to.
    pub inlined: Option<Name>,
}

/// A program, a library or a vmlinux, open for listing.
pub struct Listing {
    image: Arc<Image>,
    names: ProgramNames,
    /// Of a kernel, how far the one that ran was moved from the file's addresses.
    kernel_shift: Option<u64>,
    /// The functions that have a symbol with a size.
    extents: Vec<Range<u64>>,
}

impl Listing {
    pub fn open(file: &File, search: &Search) -> Result<Self, NoCode> {
        // The report has told of any trouble with debug files already.
        let notes = &mut Vec::new();
        let (names, image, kernel_shift) = match file.kind {
            FileKind::Kernel => {
                let path = search.vmlinux.as_ref().ok_or(NoCode::NeedsVmlinux)?;
                let vmlinux = kernel::open_vmlinux(path, file, search, notes);
                let (names, image, shift) = vmlinux.map_err(NoCode::BadVmlinux)?;
                (names, image, Some(shift))
            }
            FileKind::Program => {
                let image = Arc::new(image_that_ran(file)?);
                let names = ProgramNames::new(file, image.clone(), search, notes);
                (names, image, None)
            }
            _ => return Err(NoCode::NoFile),
        };
        let elf = image.elf().map_err(NoCode::File)?;
        if elf.machine.is_none() {
            return Err(NoCode::OtherProcessor);
        }
        let mut extents = sized_symbols(elf, ".symtab");
        if extents.is_empty() {
            let debug = debug_files::find(&file.path, &file.build_id, Some(elf), search, notes);
            extents.extend(debug.iter().flat_map(|it| sized_symbols(it, ".symtab")));
            extents.extend(sized_symbols(elf, ".dynsym"));
        }
        Ok(Self {
            image,
            names,
            kernel_shift,
            extents,
        })
    }

    /// Where the file has the instruction of a location's offset.
    pub fn address(&self, offset: u64) -> Option<ElfAddress> {
        match self.kernel_shift {
            Some(shift) => Some(ElfAddress(offset.wrapping_sub(shift))),
            None => FileOffset(offset).to_elf(&self.image.elf().ok()?.segments),
        }
    }

    /// The source files that the file's own debug information gives for a location's offset.
    pub fn source_paths(&mut self, offset: u64) -> Vec<Name> {
        let segments = self.image.elf().map_or(&[][..], |elf| &elf.segments);
        let offset = self.address(offset).and_then(|it| it.to_offset(segments));
        let frames = offset.into_iter().flat_map(|it| self.names.find(it));
        frames.filter_map(|frame| Some(frame.source?.0)).collect()
    }

    /// The instructions of the functions that hold these offsets, in order of address. Static
    /// functions of one name are one function in a profile, so there may be several.
    pub fn functions_at(&mut self, offsets: &[u64]) -> Result<Vec<Instruction>, NoCode> {
        let mut extents: Vec<Range<u64>> = Vec::new();
        for &offset in offsets {
            let address = self.address(offset).ok_or(NoCode::NoExtent)?;
            if !extents.iter().any(|extent| extent.contains(&address.0)) {
                extents.push(self.extent(address).ok_or(NoCode::NoExtent)?);
            }
        }
        let image = self.image.clone();
        let elf = image.elf().map_err(NoCode::File)?;
        let set = elf.machine.ok_or(NoCode::OtherProcessor)?.instructions();
        let (mut instructions, mut room) = (Vec::new(), MAX_CODE_BYTES);
        for extent in extents {
            let size = extent.end - extent.start;
            room = room.checked_sub(size).ok_or(NoCode::NoExtent)?;
            let code = elf.read_at(extent.start, size);
            let code = code.ok_or(NoCode::File(SymbolStatus::Damaged))?;
            for decoded in set.disassemble(&code, extent.start) {
                instructions.push(self.describe(decoded, &extent, elf));
            }
        }
        instructions.sort_by_key(|instruction| instruction.address);
        Ok(instructions)
    }

    fn extent(&self, address: ElfAddress) -> Option<Range<u64>> {
        let around = self.extents.iter().filter(|it| it.contains(&address.0));
        let smallest = around.min_by_key(|it| it.end - it.start).cloned();
        let in_go = || Some(self.image.go_table()?.function(address)?.extent);
        let in_frames = || self.image.frames()?.function(address);
        smallest.or_else(in_go).or_else(in_frames)
    }

    fn describe(&mut self, decoded: Decoded, extent: &Range<u64>, elf: &Elf) -> Instruction {
        let mut frames_at = |address: u64| {
            let offset = ElfAddress(address).to_offset(&elf.segments);
            offset.map_or_else(Vec::new, |offset| self.names.find(offset))
        };
        // A jump to the function's own start is a recursive call, or one made into a loop.
        let elsewhere = |target: &u64| !extent.contains(target) || *target == extent.start;
        let direct = decoded.target.filter(elsewhere).map(&mut frames_at);
        let direct = direct.and_then(|frames| frames.into_iter().next());
        let innermost = frames_at(decoded.address).pop();
        let imported = || match self.image.slots()?.of_slot(decoded.slot?)? {
            SlotTarget::Import(name) => Some(demangle(name)),
            SlotTarget::Chosen(_) => None,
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

/// The file at the recorded path, if its build id or else its size and time show it to be the same.
fn image_that_ran(file: &File) -> Result<Image, NoCode> {
    let image = image_of(file);
    image.elf().map_err(NoCode::File)?;
    let has_its_stamp =
        || std::fs::metadata(&file.path).is_ok_and(|it| Stamp::of_file(&it) == file.stamp);
    if file.build_id.is_empty() && !has_its_stamp() {
        return Err(NoCode::File(SymbolStatus::Pending));
    }
    Ok(image)
}

fn sized_symbols(elf: &Elf, table: &str) -> Vec<Range<u64>> {
    let mut extents = Vec::new();
    elf.symbols(table, |symbol| {
        if symbol.code.is_some() && symbol.size > 0 {
            extents.push(symbol.address..symbol.address.saturating_add(symbol.size));
        }
    });
    extents
}
