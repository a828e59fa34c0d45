//! The names of a program or library, from the file itself and from its debug file.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::dwarf::{DebugInfo, has_dwarf};
use super::plt::{Slots, Target};
use super::table::SymbolTable;
use super::{Found, Search, debug_files};
use crate::code::address::{ElfAddress, FileOffset};
use crate::code::image::{Elf, Image, VDSO};
use crate::profile::{File, Name, Segment, SymbolStatus};

pub struct ProgramNames {
    pub symbol_status: SymbolStatus,
    image: Arc<Image>,
    short_name: Name,
    segments: Vec<Segment>,
    symbols: SymbolTable,
    debug_info: Option<DebugInfo>,
    slots: Option<Slots>,
}

/// The file that a profile's entry describes, if it is still at its path.
pub fn image_of(file: &File) -> Image {
    Image::recorded(file.path.clone(), file.build_id.clone(), file.stamp)
}

/// Whether naming the file again could give more than last time.
pub fn may_gain(file: &File, search: &Search, notes: &mut Vec<Name>) -> bool {
    let image = image_of(file);
    let was_absent = matches!(
        file.symbol_status,
        SymbolStatus::Missing | SymbolStatus::Changed
    );
    // With nothing to know it by, what is at the path now may be anything.
    let elf = image
        .elf()
        .ok()
        .filter(|_| !file.build_id.is_empty() || file.stamp != (0, 0));
    // An unstripped build may have taken the place of a stripped one.
    let is_better = |elf: &Elf| was_absent || elf.section(".symtab").is_some();
    file.symbol_status != SymbolStatus::Found && elf.is_some_and(is_better)
        || debug_files::find(&file.path, &file.build_id, elf, search, notes).is_some()
}

impl ProgramNames {
    pub fn new(file: &File, image: Arc<Image>, search: &Search, notes: &mut Vec<Name>) -> Self {
        let is_unknown = file.build_id.is_empty() && file.stamp == (0, 0);
        let image = match file.symbol_status {
            // What the recorder could not open is not to be replaced by whatever has its path.
            why @ (SymbolStatus::Missing | SymbolStatus::Changed) if is_unknown => {
                Image::held(file.path.clone(), Err(why)).into()
            }
            _ if image.was_overwritten() => image_of(file).into(),
            _ => image,
        };
        let elf = image.elf();
        let program = elf.ok();
        let debug = match program {
            Some(elf) if has_dwarf(elf) => None,
            _ => debug_files::find(&file.path, &file.build_id, program, search, notes),
        };
        let mut symbols = SymbolTable::default();
        let mut sources = debug.iter().chain(program);
        let mut has_names = sources.clone().any(|elf| symbols.add(elf, ".symtab"));
        if !has_names && let Some(program) = program {
            symbols.add(program, ".dynsym");
            let mini = debug_files::mini_debug_info(program);
            has_names = mini.is_some_and(|mini| symbols.add(&mini, ".symtab"));
            if file.path == Path::new(VDSO) {
                symbols.follow_jumps(|function| jump_target(program, function));
            }
        }
        let debug_info = sources.find(|elf| has_dwarf(elf)).and_then(|elf| {
            let shared = debug_files::shared_part(elf, search, notes);
            DebugInfo::read(elf, shared.as_ref(), &file.path, &search.debug_dirs)
        });
        let symbol_status = match elf {
            _ if has_names || debug_info.is_some() => SymbolStatus::Found,
            Ok(elf) if elf.section(".symtab").is_some() || elf.has_lost_sections => {
                SymbolStatus::Damaged
            }
            Ok(_) => SymbolStatus::Stripped,
            Err(why) => why,
        };
        Self {
            symbol_status,
            short_name: file.short_name(),
            segments: program.map_or(&file.segments, |elf| &elf.segments).clone(),
            image,
            symbols,
            debug_info,
            slots: None,
        }
    }

    /// The frames at an instruction, outermost first.
    pub fn find(&mut self, offset: FileOffset) -> Vec<Found> {
        let placeholder = |at: u64| Found::placeholder(format!("{}+{at:#x}", self.short_name));
        let Some(address) = offset.to_elf(&self.segments) else {
            return vec![placeholder(offset.0)];
        };
        let function = || self.image.frames()?.function(address);
        let stub = || {
            stub_name(
                self.image.elf().ok()?,
                &mut self.slots,
                &mut self.symbols,
                address,
            )
        };
        let symbol = { stub }().or_else(|| self.symbols.find(address, function));
        let mut frames = (self.debug_info.as_mut()).map_or_else(Vec::new, |it| it.find(address));
        let outermost = match symbol {
            Some(name) => Found::named(name),
            None if frames.first().is_some_and(|frame| frame.named) => return frames,
            None => placeholder(function().map_or(address.0, |function| function.start)),
        };
        match frames.first_mut() {
            Some(first) => (first.name, first.named) = (outermost.name, outermost.named),
            None => frames.push(outermost),
        }
        frames
    }
}

fn stub_name(
    elf: &Elf,
    slots: &mut Option<Slots>,
    symbols: &mut SymbolTable,
    address: ElfAddress,
) -> Option<Name> {
    let section = (elf.sections.iter()).find(|it| it.contains(address.0) && it.is_plt())?;
    let name = match slots
        .get_or_insert_with(|| Slots::read(elf))
        .target(elf, section, address)
    {
        Some(Target::Import(name)) => Some(name.clone()),
        Some(&Target::Chosen(chooser)) => symbols.find(chooser, || None),
        None => None,
    };
    Some(Name::new(
        name.map_or("[plt]".into(), |name| format!("{name}@plt")),
    ))
}

/// The vDSO's exported functions jump to code that has no symbol.
fn jump_target(elf: &Elf, function: Range<u64>) -> Option<u64> {
    let offset = ElfAddress(function.start).to_offset(&elf.segments)?;
    let code = elf.contents.read(
        offset.0,
        (function.end.checked_sub(function.start)?).min(16),
    )?;
    elf.machine?.jump_target(&code, function.start)
}
