//! Parses an ELF file's headers, and reads its sections, symbols and relocations on demand.
//!
//! Each part is read separately, so corruption in one leaves the others usable.

mod dynamic;

use std::ops::Range;

use object::read::elf::{
    CompressionHeader, FileHeader, NoteIterator, ProgramHeader, Rel, Rela, SectionHeader, Sym,
};
use object::{CompressedData, CompressionFormat, Endian, Endianness, ReadCache, elf, pod};

use super::contents::{Contents, Cursor, MAX_READ_BYTES, max_expanded_size};
use crate::arch::Machine;
use crate::code::address::ElfAddress;
use crate::profile::Segment;

type Header32 = elf::FileHeader32<Endianness>;
type Header64 = elf::FileHeader64<Endianness>;

/// Limit on notes and on `.shstrtab`, which normally take a few kB at most.
const MAX_METADATA_BYTES: u64 = 16 << 20;
/// Limit on section headers and on program headers. A linked file has dozens.
const MAX_HEADERS: u64 = 1 << 18;
/// Limit on total symbol name length, as a multiple of the tables' size. Names can overlap in the
/// string table, so their total can exceed its size.
const MAX_NAME_SHARING: usize = 8;

pub struct Elf {
    pub contents: Contents,
    pub is_64_bit: bool,
    pub endian: Endianness,
    pub machine: Option<Machine>,
    pub entry: u64,
    pub build_id: Vec<u8>,
    pub segments: Vec<Segment>,
    /// Address ranges of the executable segments.
    pub code: Vec<Range<u64>>,
    pub eh_frame_hdr: Option<Segment>,
    /// Synthesised from the dynamic segment if the file has no section headers.
    pub sections: Vec<Section>,
    has_section_headers: bool,
    /// The file declares section headers, but they are unreadable.
    pub has_bad_sections: bool,
}

pub struct Section {
    pub name: String,
    pub address: u64,
    pub size: u64,
    pub entry_size: u64,
    pub is_code: bool,
    pub(super) kind: elf::SectionType,
    pub(super) offset: u64,
    pub(super) link: u32,
    pub(super) is_compressed: bool,
}

pub struct ElfSymbol<'a> {
    pub name: &'a [u8],
    pub address: u64,
    pub size: u64,
    pub is_local: bool,
    pub is_weak: bool,
    /// `STT_GNU_IFUNC`: the dynamic linker calls it to select the implementation.
    pub is_ifunc: bool,
    /// The containing section, if the symbol is a function or a label in code.
    pub code_section: Option<&'a Section>,
}

/// A dynamic relocation. The word at `address` receives the address of the `.dynsym` symbol with
/// index `symbol` or, if that is 0, a value derived from `addend`, such as an IFUNC's result.
pub struct Relocation {
    pub address: u64,
    pub symbol: u32,
    pub addend: u64,
}

pub(super) fn string_at(strings: &[u8], offset: u32) -> &[u8] {
    let rest = strings.get(offset as usize..).unwrap_or_default();
    std::ffi::CStr::from_bytes_until_nul(rest).map_or(rest, |text| text.to_bytes())
}

/// Casts a table's bytes to its complete entries, regardless of alignment.
fn entries<T: pod::Pod>(bytes: &[u8]) -> &[T] {
    pod::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(entries, _)| entries)
}

impl Elf {
    pub fn parse(contents: Contents) -> Option<Self> {
        Self::parse_as::<Header64>(&contents).or_else(|| Self::parse_as::<Header32>(&contents))
    }

    fn parse_as<H: FileHeader<Endian = Endianness>>(contents: &Contents) -> Option<Self> {
        let data = &ReadCache::new(Cursor {
            contents,
            position: 0,
        });
        let header = H::parse(data).ok()?;
        let endian = header.endian().ok()?;
        let phdrs = (header.phnum(endian, data).ok())
            .filter(|&count| u64::from(count) <= MAX_HEADERS)
            .and_then(|_| header.program_headers(endian, data).ok())
            .unwrap_or_default();
        let of_kind = |kind| {
            let found = phdrs.iter().filter(move |p| p.p_type(endian) == kind);
            found.map(|program| Segment {
                offset: program.p_offset(endian).into(),
                size: program.p_filesz(endian).into(),
                address: program.p_vaddr(endian).into(),
            })
        };
        let read_metadata =
            |(offset, size)| contents.read(offset, u64::min(size, MAX_METADATA_BYTES));
        let headers = (header.shnum(endian, data).ok())
            .filter(|&count| u64::from(count) <= MAX_HEADERS)
            .and_then(|_| header.section_headers(endian, data).ok());
        let has_bad_sections = headers.is_none();
        let headers = headers.unwrap_or_default();
        let names = (header.shstrndx(endian, data).ok())
            .and_then(|index| read_metadata(headers.get(index as usize)?.file_range(endian)?))
            .unwrap_or_default();
        let section = |section: &H::SectionHeader| {
            let rest = names.get(section.sh_name(endian) as usize..);
            let rest = rest.unwrap_or_default();
            let name = string_at(&rest[..rest.len().min(64)], 0);
            Section {
                name: String::from_utf8_lossy(name).into(),
                address: section.sh_addr(endian).into(),
                size: section.sh_size(endian).into(),
                entry_size: section.sh_entsize(endian).into(),
                is_code: section.sh_flags(endian).contains(elf::SHF_EXECINSTR),
                kind: section.sh_type(endian),
                offset: section.sh_offset(endian).into(),
                link: section.sh_link(endian),
                is_compressed: section.sh_flags(endian).contains(elf::SHF_COMPRESSED),
            }
        };
        // A debug file has its notes in sections; a file without sections has them in segments.
        let in_sections = (headers
            .iter()
            .filter(|s| s.sh_type(endian) == elf::SHT_NOTE))
        .filter_map(|s| Some((s.file_range(endian)?, s.sh_addralign(endian))));
        let in_segments = (phdrs.iter().filter(|p| p.p_type(endian) == elf::PT_NOTE))
            .map(|p| (p.file_range(endian), p.p_align(endian)));
        let build_id = (in_sections.chain(in_segments).take(64))
            .find_map(|(range, align)| find_build_id::<H>(endian, align, &read_metadata(range)?));
        let is_code = |program: &&H::ProgramHeader| {
            program.p_type(endian) == elf::PT_LOAD && program.p_flags(endian).contains(elf::PF_X)
        };
        let code = phdrs.iter().filter(is_code).map(|program| {
            let start: u64 = program.p_vaddr(endian).into();
            start..start.saturating_add(program.p_filesz(endian).into())
        });
        let mut file = Self {
            contents: contents.clone(),
            is_64_bit: header.is_type_64(),
            endian,
            machine: Machine::of_elf(header.e_machine(endian)),
            entry: header.e_entry(endian).into(),
            build_id: build_id.unwrap_or_default(),
            segments: of_kind(elf::PT_LOAD).take(256).collect(),
            eh_frame_hdr: of_kind(elf::PT_GNU_EH_FRAME).next(),
            sections: headers.iter().map(section).collect(),
            has_section_headers: !headers.is_empty(),
            has_bad_sections,
            code: code.take(256).collect(),
        };
        if !file.has_section_headers
            && let Some(dynamic) = of_kind(elf::PT_DYNAMIC).next()
        {
            file.sections = dynamic::sections(&file, dynamic).unwrap_or_default();
        }
        Some(file)
    }

    pub fn word_size(&self) -> u8 {
        if self.is_64_bit { 8 } else { 4 }
    }

    /// Reads `size` bytes at `address`, or fewer if the segment ends first.
    pub fn read_at(&self, address: u64, size: u64) -> Option<Vec<u8>> {
        self.segments.iter().find_map(|segment| {
            let delta = address.checked_sub(segment.address)?;
            let rest = segment.size.checked_sub(delta).filter(|&rest| rest > 0)?;
            (self.contents).read(segment.offset.checked_add(delta)?, rest.min(size))
        })
    }

    /// Returns whether the code at `address` is the `rt_sigreturn` system call.
    pub fn is_sigreturn_at(&self, address: u64) -> bool {
        let code = self.read_at(address, 16).unwrap_or_default();
        (self.machine).is_some_and(|it| it.instruction_set().is_sigreturn(&code))
    }

    pub fn code_at(&self, address: u64) -> Option<&Range<u64>> {
        self.code.iter().find(|code| code.contains(&address))
    }

    pub fn plt_at(&self, address: ElfAddress) -> Option<&Section> {
        (self.sections.iter()).find(|it| it.contains(address.0) && it.is_plt())
    }

    /// Extracts the build ID from the contents of `/sys/kernel/notes`.
    pub fn build_id_in_notes(notes: &[u8]) -> Option<Vec<u8>> {
        find_build_id::<Header32>(Endianness::default(), 4, notes)
    }

    pub fn has_dwarf(&self) -> bool {
        self.section(".debug_info").is_some() || self.section(".zdebug_info").is_some()
    }

    /// Compares build IDs, allowing for perf's zero padding of short ones to 20 bytes.
    pub fn has_build_id(&self, wanted: &[u8]) -> bool {
        let padding = wanted.strip_prefix(&self.build_id[..]);
        !self.build_id.is_empty() && padding.is_some_and(|rest| rest.iter().all(|&byte| byte == 0))
    }

    pub fn gimli_endian(&self) -> gimli::RunTimeEndian {
        match self.endian {
            Endianness::Little => gimli::RunTimeEndian::Little,
            Endianness::Big => gimli::RunTimeEndian::Big,
        }
    }

    /// Finds a section by name, ignoring `SHT_NOBITS` sections.
    pub fn section(&self, name: &str) -> Option<&Section> {
        (self.sections.iter())
            .find(|section| section.name == name && section.kind != elf::SHT_NOBITS)
    }

    /// Reads a section by name, decompressing it if needed.
    pub fn read_named(&self, name: &str) -> Option<Vec<u8>> {
        if let Some(section) = self.section(name) {
            return self.read(section);
        }
        // The legacy format, from before SHF_COMPRESSED: a `.zdebug_*` name and a "ZLIB" header.
        let bytes = self.read(self.section(&format!(".z{}", name.strip_prefix('.')?))?)?;
        let (size, data) = bytes.strip_prefix(b"ZLIB")?.split_first_chunk()?;
        inflate(CompressionFormat::Zlib, data, u64::from_be_bytes(*size))
    }

    /// Estimates the size of [`Self::read_named`]'s result without reading the section.
    pub fn estimated_size(&self, name: &str) -> u64 {
        /// Typical zlib compression ratio for DWARF.
        const RATIO: u64 = 3;
        if let Some(section) = self.section(name).filter(|it| !it.is_compressed) {
            return section.size;
        }
        let old_name = format!(".z{}", name.trim_start_matches('.'));
        let compressed = self.section(name).or(self.section(&old_name));
        compressed.map_or(0, |section| section.size.saturating_mul(RATIO))
    }

    pub fn read(&self, section: &Section) -> Option<Vec<u8>> {
        let bytes = self.contents.read(section.offset, section.size)?;
        if !section.is_compressed {
            Some(bytes)
        } else if self.is_64_bit {
            self.decompress::<Header64>(&bytes)
        } else {
            self.decompress::<Header32>(&bytes)
        }
    }

    fn decompress<H: FileHeader<Endian = Endianness>>(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let (header, data) = pod::from_bytes::<H::CompressionHeader>(bytes).ok()?;
        let format = match header.ch_type(self.endian) {
            elf::ELFCOMPRESS_ZLIB => CompressionFormat::Zlib,
            elf::ELFCOMPRESS_ZSTD => CompressionFormat::Zstandard,
            _ => return None,
        };
        inflate(format, data, header.ch_size(self.endian).into())
    }

    /// Returns the debug file name and CRC-32 from `.gnu_debuglink`.
    pub fn debuglink(&self) -> Option<(Vec<u8>, u32)> {
        let bytes = self.read_named(".gnu_debuglink")?;
        let name = string_at(&bytes, 0);
        let crc = bytes.get((name.len() + 1).next_multiple_of(4)..)?;
        Some((name.to_vec(), self.endian.read_u32(*crc.first_chunk()?)))
    }

    /// Calls `visit` on each entry of `.symtab` or `.dynsym` in order. Returns false if unreadable.
    pub fn symbols(&self, table: &str, visit: impl FnMut(ElfSymbol<'_>)) -> bool {
        let read = |table: &Section| {
            let strings = self.read(self.sections.get(table.link as usize)?)?;
            Some((self.read(table)?, strings))
        };
        let Some((table, strings)) = self.section(table).and_then(read) else {
            return false;
        };
        if self.is_64_bit {
            self.visit_symbols::<Header64>(&table, &strings, visit);
        } else {
            self.visit_symbols::<Header32>(&table, &strings, visit);
        }
        true
    }

    fn visit_symbols<H: FileHeader<Endian = Endianness>>(
        &self,
        table: &[u8],
        strings: &[u8],
        mut visit: impl FnMut(ElfSymbol<'_>),
    ) {
        let mut budget = MAX_NAME_SHARING * (strings.len() + table.len());
        for symbol in entries::<H::Sym>(table) {
            let name = string_at(strings, symbol.st_name(self.endian));
            let Some(left) = budget.checked_sub(name.len()) else {
                return;
            };
            budget = left;
            let may_be_code = [elf::STT_FUNC, elf::STT_GNU_IFUNC, elf::STT_NOTYPE];
            let address = symbol.st_value(self.endian).into();
            let index = usize::from(symbol.st_shndx(self.endian).0);
            let section = if self.has_section_headers {
                self.sections.get(index)
            } else {
                // Without section headers, the index only shows whether the symbol is undefined.
                let mut code = self.sections.iter().filter(|it| it.is_code && index != 0);
                code.find(|it| it.contains(address))
            };
            // Arm mapping symbols mark the starts of code and data.
            let is_mapping_symbol =
                matches!(name, [b'$', b'x' | b'd'] | [b'$', b'x' | b'd', b'.', ..]);
            visit(ElfSymbol {
                name,
                address,
                is_ifunc: symbol.st_type() == elf::STT_GNU_IFUNC,
                size: symbol.st_size(self.endian).into(),
                is_local: symbol.is_local(),
                is_weak: symbol.is_weak(),
                code_section: section.filter(|s| {
                    s.is_code && may_be_code.contains(&symbol.st_type()) && !is_mapping_symbol
                }),
            });
        }
    }

    /// Returns the dynamic relocations, including those of the GOT entries used by the PLT.
    pub fn relocations(&self) -> Vec<Relocation> {
        if self.is_64_bit {
            self.relocations_as::<Header64>()
        } else {
            self.relocations_as::<Header32>()
        }
    }

    fn relocations_as<H: FileHeader<Endian = Endianness>>(&self) -> Vec<Relocation> {
        let endian = self.endian;
        let mut all = Vec::new();
        for name in [".rela.plt", ".rela.dyn"] {
            let bytes = self.read_named(name).unwrap_or_default();
            all.extend(entries::<H::Rela>(&bytes).iter().map(|entry| Relocation {
                address: entry.r_offset(endian).into(),
                symbol: entry.r_sym(endian, false),
                addend: Into::<i64>::into(entry.r_addend(endian)) as u64,
            }));
        }
        for name in [".rel.plt", ".rel.dyn"] {
            let bytes = self.read_named(name).unwrap_or_default();
            all.extend(entries::<H::Rel>(&bytes).iter().map(|entry| Relocation {
                address: entry.r_offset(endian).into(),
                symbol: entry.r_sym(endian),
                addend: 0,
            }));
        }
        all
    }
}

impl Section {
    pub fn contains(&self, address: u64) -> bool {
        (address.checked_sub(self.address)).is_some_and(|delta| delta < self.size)
    }

    pub fn is_plt(&self) -> bool {
        self.name.starts_with(".plt") || self.name == ".iplt"
    }
}

fn inflate(format: CompressionFormat, data: &[u8], uncompressed_size: u64) -> Option<Vec<u8>> {
    let max_size = max_expanded_size(data.len() as u64).min(MAX_READ_BYTES);
    let compressed = CompressedData {
        format,
        data,
        uncompressed_size,
    };
    (uncompressed_size <= max_size).then(|| Some(compressed.decompress().ok()?.into_owned()))?
}

fn find_build_id<H: FileHeader>(
    endian: H::Endian,
    align: H::Word,
    notes: &[u8],
) -> Option<Vec<u8>> {
    let mut notes = NoteIterator::<H>::new(endian, align, notes).ok()?;
    loop {
        let note = notes.next().ok()??;
        if note.name() == elf::ELF_NOTE_GNU && note.n_type(endian) == elf::NT_GNU_BUILD_ID {
            return Some(note.desc().to_vec()).filter(|id| id.len() <= 64);
        }
    }
}
