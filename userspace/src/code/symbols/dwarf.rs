//! Looks up inlined calls, source files and lines in DWARF, including split DWARF and dwz files.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use addr2line::{Context, Frame, LookupContinuation, LookupResult, SplitDwarfLoad};
use gimli::{Dwarf, DwarfPackage, EndianArcSlice, SectionId, UnitOffset, UnitRef};
use rustc_hash::FxHashMap;

use super::ResolvedFrame;
use super::debug_files::open_elf;
use super::demangle::demangle;
use super::dwarf_reader::{GuardedReader as Reader, ZeroAddress, with_stack_limit};
use super::scopes::Scopes;
use crate::code::address::ElfAddress;
use crate::code::image::Elf;
use crate::profile::{Name, UNKNOWN};

/// Limit on inlined frames per address, far above real code's.
const MAX_INLINED: usize = 256;

pub struct DebugInfo {
    dwarf: Arc<Dwarf<Reader>>,
    context: Context<Reader>,
    package: Option<DwarfPackage<Reader>>,
    /// Directories to search for `.dwo` files that were moved with the program.
    dirs: Vec<PathBuf>,
    names: NameCache,
}

#[derive(Default)]
struct NameCache {
    /// Keyed by mangled name.
    functions: FxHashMap<Vec<u8>, Name>,
    sources: FxHashMap<String, Name>,
    scopes: Scopes,
}

fn read(elf: &Elf, name: Option<&str>) -> Result<Reader, gimli::Error> {
    static EMPTY: LazyLock<Arc<[u8]>> = LazyLock::new(Arc::default);
    let bytes = name.and_then(|name| elf.read_named(name));
    let bytes = bytes.map_or_else(|| EMPTY.clone(), Arc::from);
    // Only in `.debug_line` does address 0 always mean discarded code. In other sections it is also
    // a valid base address for a compilation unit's ranges.
    let zero = match name {
        Some(".debug_line") => ZeroAddress::Discarded,
        _ => ZeroAddress::Address,
    };
    Ok(Reader(EndianArcSlice::new(bytes, elf.gimli_endian()), zero))
}

/// Reads a section, skipping the large ones that describe only variables, types and macros.
fn section(elf: &Elf, id: SectionId, name: Option<&str>) -> Result<Reader, gimli::Error> {
    let is_needed = !matches!(
        id,
        SectionId::DebugLoc
            | SectionId::DebugLocLists
            | SectionId::DebugMacinfo
            | SectionId::DebugMacro
            | SectionId::DebugNames
            | SectionId::DebugTypes
    );
    read(elf, name.filter(|_| is_needed))
}

impl DebugInfo {
    /// Loads DWARF. `supplementary` is dwz's shared file, and `program` is the binary's path.
    pub fn read(
        elf: &Elf,
        supplementary: Option<&Elf>,
        program: &Path,
        debug_dirs: &[PathBuf],
    ) -> Option<Self> {
        let mut dwarf = Dwarf::load(|id| section(elf, id, Some(id.name()))).ok()?;
        if let Some(supplementary) = supplementary {
            dwarf
                .load_sup(|id| section(supplementary, id, Some(id.name())))
                .ok()?;
        }
        let mut dirs = Vec::from_iter(program.parent().map(Path::to_owned));
        dirs.extend_from_slice(debug_dirs);
        let mut package_name = program.file_name().unwrap_or_default().to_owned();
        package_name.push(".dwp");
        let package = dirs.iter().find_map(|dir| {
            let elf = open_elf(&dir.join(&package_name))?;
            let empty = read(&elf, None).ok()?;
            // Load every section: gimli fails if one that the package's index lists is missing.
            DwarfPackage::load(|id| read(&elf, id.dwo_name()), empty).ok()
        });
        Self::new(dwarf.into(), package, dirs)
    }

    fn new(
        dwarf: Arc<Dwarf<Reader>>,
        package: Option<DwarfPackage<Reader>>,
        dirs: Vec<PathBuf>,
    ) -> Option<Self> {
        Some(Self {
            context: Context::from_arc_dwarf(dwarf.clone()).ok()?,
            dwarf,
            package,
            dirs,
            names: NameCache::default(),
        })
    }

    /// Recreates addr2line's context, which is the only way to free its parsed compilation units.
    pub fn without_parsed_units(self) -> Option<Self> {
        drop((self.context, self.names));
        Self::new(self.dwarf, self.package, self.dirs)
    }

    /// Returns the frames at `address`, outermost first. Unnamed functions get a placeholder.
    pub fn find(&mut self, address: ElfAddress) -> Vec<ResolvedFrame> {
        let load = |unit: &_| split_unit(unit, self.package.as_ref(), &self.dirs).map(Arc::new);
        let Ok(mut lookup) =
            with_stack_limit(|| run_lookup(self.context.find_frames(address.0), load))
        else {
            return Vec::new();
        };
        let innermost_first: Vec<_> = std::iter::from_fn(|| lookup.next().ok()?).collect();
        let die = innermost_first.last().and_then(|frame| frame.dw_die_offset);
        let unit = die.and_then(|_| {
            with_stack_limit(|| run_lookup(self.context.find_dwarf_and_unit(address.0), load))
        });
        if let Some((unit, die)) = unit.zip(die)
            && is_discarded(unit, die) == Ok(true)
        {
            // The innermost line comes from the line table, and is still valid.
            return vec![ResolvedFrame {
                source: self.names.source(&innermost_first[0]),
                ..ResolvedFrame::placeholder(UNKNOWN)
            }];
        }
        let frames = innermost_first.iter().rev().take(MAX_INLINED).enumerate();
        let found = frames.map(|(depth, frame)| ResolvedFrame {
            source: self.names.source(frame),
            inlined: depth > 0,
            ..(self.names.function(frame, unit)).map_or_else(
                || ResolvedFrame::placeholder(UNKNOWN),
                ResolvedFrame::with_name,
            )
        });
        found.collect()
    }
}

impl NameCache {
    fn function(
        &mut self,
        frame: &Frame<'_, Reader>,
        unit: Option<UnitRef<'_, Reader>>,
    ) -> Option<Name> {
        let function = frame.function.as_ref()?;
        let raw = function.name.0.bytes();
        if !raw.starts_with(b"_Z")
            && function.language.is_some_and(is_cpp)
            && let Some((unit, entry)) = unit.zip(frame.dw_die_offset)
            && let Some(name) = self.scopes.name(unit, entry)
        {
            return Some(Name::new(name));
        }
        let cached = self.functions.get(raw).cloned();
        Some(cached.unwrap_or_else(|| {
            let entry = self.functions.entry(raw.into());
            entry.or_insert(demangle(raw)).clone()
        }))
    }

    fn source(&mut self, frame: &Frame<'_, Reader>) -> Option<(Name, u32)> {
        let location = frame.location.as_ref()?;
        let (path, line) = location.file.zip(location.line)?;
        let cached = self.sources.get(path).cloned();
        let path = cached.unwrap_or_else(|| {
            let entry = self.sources.entry(path.into());
            entry.or_insert(Name::new(path)).clone()
        });
        Some((path, line))
    }
}

/// Drives a lookup to completion, loading the split units that it requests.
fn run_lookup<L: LookupContinuation<Buf = Reader>>(
    mut lookup: LookupResult<L>,
    load_unit: impl Fn(&SplitDwarfLoad<Reader>) -> Option<Arc<Dwarf<Reader>>>,
) -> L::Output {
    loop {
        match lookup {
            LookupResult::Output(output) => return output,
            LookupResult::Load { load, continuation } => {
                lookup = continuation.resume(load_unit(&load))
            }
        }
    }
}

/// Returns whether the linker discarded a function. Its DIE remains at address 0, so a large one
/// overlaps the start of the program's code.
fn is_discarded(unit: UnitRef<'_, Reader>, function: UnitOffset) -> gimli::Result<bool> {
    let first = unit.die_ranges(&unit.entry(function)?)?.next()?;
    Ok(first.is_some_and(|range| range.begin == 0))
}

fn is_cpp(language: gimli::DwLang) -> bool {
    (language.static_string()).is_some_and(|name| name.contains("C_plus_plus"))
}

/// Loads a `-gsplit-dwarf` compilation unit from the `.dwp` package or its `.dwo` file.
fn split_unit(
    load: &SplitDwarfLoad<Reader>,
    package: Option<&DwarfPackage<Reader>>,
    dirs: &[PathBuf],
) -> Option<Dwarf<Reader>> {
    if let Some(Ok(Some(unit))) = package.map(|it| it.find_cu(load.dwo_id, &load.parent)) {
        return Some(unit);
    }
    let path = |text: &Reader| PathBuf::from(OsStr::from_bytes(text.0.bytes()));
    let file = path(load.path.as_ref()?);
    let build_dir = load.comp_dir.as_ref().map(path).unwrap_or_default();
    let as_built = build_dir.join(&file);
    let moved = dirs
        .iter()
        .filter_map(|dir| Some(dir.join(file.file_name()?)));
    [as_built].into_iter().chain(moved).find_map(|path| {
        let elf = open_elf(&path)?;
        let mut dwarf = Dwarf::load(|id| section(&elf, id, id.dwo_name())).ok()?;
        dwarf.make_dwo(&load.parent);
        let unit = dwarf.unit(dwarf.units().next().ok()??).ok()?;
        (unit.dwo_id == Some(load.dwo_id)).then_some(dwarf)
    })
}
