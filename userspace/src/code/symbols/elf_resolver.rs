//! Symbolizes addresses in an executable or library, using the file itself and its debug file.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::demangle::demangle;
use super::dwarf::DebugInfo;
use super::table::SymbolTable;
use super::{ResolvedFrame, SearchOptions, debug_files};
use crate::code::address::{ElfAddress, FileOffset};
use crate::code::image::{Elf, GoFunction, GotTarget, Image, VDSO};
use crate::profile::name::CANDIDATE_SEPARATOR;
use crate::profile::{File, Name, Segment, SymbolStatus};

pub struct ElfResolver {
    pub symbol_status: SymbolStatus,
    pub(super) image: Arc<Image>,
    short_name: Name,
    segments: Vec<Segment>,
    symbols: SymbolTable,
    debug_info: Option<DebugInfo>,
}

/// Returns the image for a profile's file entry, to be opened from its recorded path.
pub fn image_of(file: &File) -> Image {
    Image::recorded(file.path.clone(), file.build_id().into(), file.stamp())
}

/// Returns whether symbolizing the file again could give better results.
pub fn may_improve(file: &File, search: &SearchOptions, notes: &mut Vec<Name>) -> bool {
    let image = image_of(file);
    let was_missing = matches!(
        file.symbol_status,
        SymbolStatus::Missing | SymbolStatus::Changed
    );
    // Without a build ID or size and mtime, the file now at the path cannot be verified.
    let elf = image
        .elf()
        .ok()
        .filter(|_| !file.build_id().is_empty() || file.stamp().is_some());
    // An unstripped build may have replaced a stripped one.
    let is_better = |elf: &Elf| was_missing || elf.section(".symtab").is_some();
    file.symbol_status != SymbolStatus::Found && elf.is_some_and(is_better)
        || debug_files::find(&file.path, file.build_id(), elf, search, notes).is_some()
}

impl ElfResolver {
    pub fn new(
        file: &File,
        image: Arc<Image>,
        search: &SearchOptions,
        notes: &mut Vec<Name>,
    ) -> Self {
        let is_unknown = file.build_id().is_empty() && file.stamp().is_none();
        let image = match file.symbol_status {
            // The recorder could not open or identify the file, so don't trust what is at its path.
            status @ (SymbolStatus::Missing | SymbolStatus::Changed) if is_unknown => {
                Image::opened(file.path.clone(), Err(status)).into()
            }
            _ if image.was_overwritten() => image_of(file).into(),
            _ => image,
        };
        let elf = image.elf();
        let program = elf.ok();
        let debug = match program {
            Some(elf) if elf.has_dwarf() => None,
            _ => debug_files::find(&file.path, file.build_id(), program, search, notes),
        };
        let mut symbols = SymbolTable::default();
        let mut sources = debug.iter().chain(program);
        let mut has_symbols = sources.clone().any(|elf| symbols.add(elf, ".symtab"));
        if !has_symbols && let Some(program) = program {
            symbols.add(program, ".dynsym");
            let mini = debug_files::mini_debug_info(program);
            has_symbols = mini.is_some_and(|mini| symbols.add(&mini, ".symtab"));
            if file.path == Path::new(VDSO) {
                symbols.follow_jumps(|function| jump_target(program, function));
            }
        }
        let debug_info = sources.find(|elf| elf.has_dwarf()).and_then(|elf| {
            let size = elf.estimated_size(".debug_info");
            if search.max_debug_info.is_some_and(|max| size > max) {
                notes.push(Name::new(format!(
                    "{} has no lines or inlined functions: they need `--max-debug-info {}M`.",
                    file.short_name(),
                    size.div_ceil(1 << 20)
                )));
                return None;
            }
            let supplementary = debug_files::supplementary_file(elf, search, notes);
            DebugInfo::read(elf, supplementary.as_ref(), &file.path, &search.debug_dirs)
        });
        let symbol_status = match elf {
            _ if has_symbols || debug_info.is_some() || image.go_table().is_some() => {
                SymbolStatus::Found
            }
            Ok(elf) if elf.section(".symtab").is_some() || elf.has_bad_sections => {
                SymbolStatus::Damaged
            }
            Ok(_) => SymbolStatus::Stripped,
            Err(status) => status,
        };
        Self {
            symbol_status,
            short_name: file.short_name(),
            segments: program.map_or(file.segments(), |elf| &elf.segments).into(),
            image,
            symbols,
            debug_info,
        }
    }

    pub(super) fn clear_lookups(&mut self) {
        self.symbols.clear_demangled();
        self.debug_info = self
            .debug_info
            .take()
            .and_then(DebugInfo::without_parsed_units);
    }

    /// Like [`Self::find`], but returns no frames for an address outside the file's segments.
    pub(super) fn find_address(&mut self, address: ElfAddress) -> Vec<ResolvedFrame> {
        let offset = address.to_offset(&self.segments);
        offset.map_or_else(Vec::new, |offset| self.find(offset))
    }

    /// Returns the function and its inlined calls at `offset`, outermost first.
    pub fn find(&mut self, offset: FileOffset) -> Vec<ResolvedFrame> {
        let placeholder =
            |at: u64| ResolvedFrame::placeholder(format!("{}+{at:#x}", self.short_name));
        let Some(address) = offset.to_elf(&self.segments) else {
            return vec![placeholder(offset.0)];
        };
        if let Ok(elf) = self.image.elf()
            && let Some(function) = self.image.go_table().and_then(|it| it.function(address))
            // Go's internal linker also lists C functions in Go's table, but with only a name.
            && function.frame_sizes().next().is_some()
        {
            return go_frames(elf, &function, address);
        }
        let fde_range = || self.image.eh_frame()?.function(address);
        let symbol = plt_name(&self.image, &mut self.symbols, address)
            .or_else(|| unpadded_trampoline(&self.image, &mut self.symbols, address))
            .or_else(|| self.symbols.find(address, fde_range))
            .or_else(|| signal_trampoline(&self.image, &mut self.symbols, address));
        // After identical code folding, DWARF describes only one of the merged functions.
        if let Some(name) = symbol
            .as_ref()
            .filter(|it| it.contains(CANDIDATE_SEPARATOR))
        {
            return vec![ResolvedFrame::with_name(name.clone())];
        }
        let mut frames = (self.debug_info.as_mut()).map_or_else(Vec::new, |it| it.find(address));
        let outermost = match symbol {
            Some(name) => ResolvedFrame::with_name(name),
            None if frames.first().is_some_and(|frame| frame.has_symbol) => return frames,
            None => placeholder(fde_range().map_or(address.0, |range| range.start)),
        };
        match frames.first_mut() {
            Some(first) => {
                first.name = outermost.name;
                first.has_symbol = outermost.has_symbol;
            }
            None => frames.push(outermost),
        }
        frames
    }
}

fn go_frames(elf: &Elf, function: &GoFunction<'_>, address: ElfAddress) -> Vec<ResolvedFrame> {
    let frames = function.frames(elf, address).into_iter().enumerate();
    let frames = frames.map(|(depth, frame)| ResolvedFrame {
        inlined: depth > 0,
        source: frame.source.map(|(path, line)| (Name::new(path), line)),
        ..ResolvedFrame::with_name(Name::new(frame.name))
    });
    frames.collect()
}

fn plt_name(image: &Image, symbols: &mut SymbolTable, address: ElfAddress) -> Option<Name> {
    let elf = image.elf().ok()?;
    elf.plt_at(address)?;
    let name = match image.got()?.target_of_stub(elf, address) {
        Some(GotTarget::Import(name)) => Some(demangle(name)),
        Some(&GotTarget::Ifunc(resolver)) => symbols.find(resolver, || None),
        None => None,
    };
    Some(Name::new(
        name.map_or("[plt]".into(), |name| format!("{name}@plt")),
    ))
}

/// Symbolizes a signal trampoline. A handler returns to its first byte, so the frame's address (the
/// return address minus one) is in the preceding padding, outside any symbol.
fn signal_trampoline(
    image: &Image,
    symbols: &mut SymbolTable,
    address: ElfAddress,
) -> Option<Name> {
    const NAME: &str = "__restore_rt";
    let start = ElfAddress(address.0.checked_add(1)?);
    let is_trampoline = |name: &Name| name.starts_with("__restore") || name.ends_with("sigreturn");
    let is_sigreturn = || image.elf().is_ok_and(|elf| elf.is_sigreturn_at(start.0));
    let symbol = symbols.find(start, || None).filter(is_trampoline);
    symbol.or_else(|| is_sigreturn().then(|| Name::new(NAME)))
}

/// Symbolizes a signal trampoline on arm64, which may have no padding before it. The frame's
/// address (the return address minus one) is then another function's last byte. No instruction
/// starts there, so the address can only mean the trampoline.
fn unpadded_trampoline(
    image: &Image,
    symbols: &mut SymbolTable,
    address: ElfAddress,
) -> Option<Name> {
    let elf = image.elf().ok().filter(|_| address.0 % 4 == 3)?;
    elf.machine.filter(|it| it.has_link_register())?;
    let next = ElfAddress(address.0.checked_add(1)?);
    let begins_symbol = symbols.find(next, || None) != symbols.find(address, || None);
    let is_trampoline = begins_symbol && elf.is_sigreturn_at(next.0);
    is_trampoline.then(|| signal_trampoline(image, symbols, address))?
}

/// Returns the target if `function` is a single jump. Some of the vDSO's exported functions only
/// jump to code that has no symbol.
fn jump_target(elf: &Elf, function: Range<u64>) -> Option<u64> {
    let size = function.end.checked_sub(function.start)?;
    let code = elf.read_at(function.start, size.min(16))?;
    elf.machine?
        .instruction_set()
        .jump_target(&code, function.start)
}
