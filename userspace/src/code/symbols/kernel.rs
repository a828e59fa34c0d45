//! Symbolizes addresses in the kernel and its modules, from `/proc/kallsyms` or a vmlinux file.

use std::fs;
use std::io::{BufRead, BufReader};
use std::ops::{ControlFlow, Range};
use std::path::Path;

use super::demangle::demangle;
use super::elf_resolver::ElfResolver;
use super::{ResolvedFrame, SearchOptions};
use crate::code::address::ElfAddress;
use crate::code::image::{Elf, Image};
use crate::profile::{File, FileKind, KERNEL, Name, RelocSymbol, SymbolStatus};

const KALLSYMS: &str = "/proc/kallsyms";
/// Limits for an imported, untrusted list. A real kernel has a few hundred thousand short symbols.
const MAX_SYMBOLS: usize = 1 << 21;
const MAX_LINE_BYTES: usize = 16 << 10;
/// kallsyms has no sizes. An address further than this from a symbol is not attributed to it.
const MAX_FUNCTION_BYTES: u64 = 256 << 10;

pub fn boot_id() -> Name {
    Name::new(
        fs::read("/proc/sys/kernel/random/boot_id")
            .unwrap_or_default()
            .trim_ascii(),
    )
}

/// Returns a symbol's address in the running kernel, unless the kernel hides addresses. It scans
/// kallsyms, so it is fast only for symbols near the start.
pub fn kernel_address(name: &[u8]) -> Option<u64> {
    let lines = BufReader::with_capacity(1 << 10, fs::File::open(KALLSYMS).ok()?).split(b'\n');
    let address = |line: Vec<u8>| {
        parse(&line)
            .filter(|it| it.name == name)
            .map(|it| it.address)
    };
    (lines.map_while(Result::ok).find_map(address)).filter(|&address| address != 0)
}

pub fn running_kernel() -> File {
    let symbol_address = kernel_address(RelocSymbol::Stext.name()).unwrap_or(0);
    let notes = fs::read("/sys/kernel/notes").unwrap_or_default();
    let kind = FileKind::Kernel {
        build_id: Elf::build_id_in_notes(&notes).unwrap_or_default(),
        relocation: RelocSymbol::Stext.at(symbol_address),
    };
    File {
        symbol_status: if symbol_address == 0 {
            SymbolStatus::Hidden
        } else {
            SymbolStatus::Pending
        },
        ..File::new(kind, KERNEL)
    }
}

/// Visits each text symbol of a kallsyms file with its address range, which ends at the next
/// symbol. Visits none if the kernel hides addresses. The kernel is slow to generate the file, so
/// `visit` may stop early.
pub fn scan_kallsyms(
    input: impl BufRead,
    mut visit: impl FnMut(&[u8], Range<u64>) -> ControlFlow<()>,
) {
    // The symbols at `start`. They are visited once the next address, their end, is known.
    let mut names: Vec<Vec<u8>> = Vec::new();
    let mut start = 0;
    for text in input.split(b'\n').map_while(Result::ok) {
        let Some(line) = parse(&text).filter(|line| line.is_code) else {
            continue;
        };
        let mut visit = |name: Vec<u8>| visit(&name, start..line.address);
        if line.address == 0
            || line.address != start && names.drain(..).try_for_each(&mut visit).is_break()
        {
            return;
        }
        start = line.address;
        names.push(line.name.into());
    }
    let _ = names.iter().try_for_each(|name| visit(name, start..start));
}

pub fn open_kallsyms() -> Option<BufReader<fs::File>> {
    fs::File::open(KALLSYMS).ok().map(BufReader::new)
}

struct Line<'a> {
    address: u64,
    is_code: bool,
    is_global: bool,
    name: &'a [u8],
    module: Option<&'a [u8]>,
}

fn parse(line: &[u8]) -> Option<Line<'_>> {
    let mut fields = line
        .split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty());
    let address = u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok()?;
    let (kind, name) = (*fields.next()?.first()?, fields.next()?);
    // These mark the end of a text section, but have the same type as functions.
    let is_end = matches!(name, b"_etext" | b"_einittext");
    Some(Line {
        address,
        is_code: matches!(kind, b't' | b'T' | b'w' | b'W') && !is_end,
        is_global: kind.is_ascii_uppercase(),
        name,
        module: fields.next(),
    })
}

struct Symbol {
    address: u64,
    /// Among symbols at one address, the lowest rank is shown.
    rank: u8,
    /// Byte offset of the symbol's line in `Kallsyms::lines`.
    line: usize,
}

/// A kallsyms parser that reads only as far as needed, since the kernel generates the file slowly.
pub struct Kallsyms<R> {
    input: R,
    lines: Vec<u8>,
    symbols: Vec<Symbol>,
    /// Address range of the core kernel symbols read so far. They come first and are sorted.
    covered: Option<(u64, u64)>,
    /// Whether all symbols read so far belong to the core kernel, and none to a loadable module.
    is_in_core_kernel: bool,
}

impl<R: BufRead> Kallsyms<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            lines: Vec::new(),
            symbols: Vec::new(),
            covered: None,
            is_in_core_kernel: true,
        }
    }

    /// Returns whether `address` is in the part of the core kernel read so far.
    fn covers(&self, address: u64) -> bool {
        (self.covered).is_some_and(|(from, to)| (from..to).contains(&address))
    }

    fn read_until_covered(&mut self, lowest: u64, highest: u64) {
        let before = self.symbols.len();
        while !(self.covers(lowest) && self.covers(highest)) {
            let start = self.lines.len();
            let Ok(1..) = self.input.read_until(b'\n', &mut self.lines) else {
                break;
            };
            if self.symbols.len() >= MAX_SYMBOLS {
                self.lines.truncate(start);
                break;
            }
            let raw = Some(&self.lines[start..]).filter(|raw| raw.len() <= MAX_LINE_BYTES);
            let Some(line) = raw.and_then(parse).filter(|line| line.address != 0) else {
                self.lines.truncate(start);
                continue;
            };
            self.is_in_core_kernel &= line.module.is_none();
            if self.is_in_core_kernel && (line.is_code || self.covered.is_some()) {
                self.covered.get_or_insert((line.address, 0)).1 = line.address;
            }
            let is_marker = line.name.ends_with(b"text_start")
                || line.name.ends_with(b"text_end")
                || matches!(line.name, b"_text" | b"_stext" | b"_sinittext")
                || line.name.starts_with(b"__pfx_");
            let order = [
                !line.is_code,
                is_marker,
                line.name.starts_with(b"_"),
                !line.is_global,
            ];
            self.symbols.push(Symbol {
                address: line.address,
                rank: order
                    .iter()
                    .fold(0, |rank, &worse| rank << 1 | u8::from(worse)),
                line: start,
            });
        }
        if self.symbols.len() > before {
            self.symbols
                .sort_by_key(|symbol| (symbol.address, symbol.rank));
            self.symbols.dedup_by_key(|symbol| symbol.address);
        }
    }

    /// Returns the function and module at each address.
    pub fn look_up(&mut self, addresses: &[u64]) -> Vec<Option<(Name, Option<Name>)>> {
        if let Some((&lowest, &highest)) = addresses.iter().min().zip(addresses.iter().max()) {
            self.read_until_covered(lowest, highest);
        }
        let find = |&address: &u64| {
            let symbol = self.symbol_before(address)?;
            let mut rest = self.lines[symbol.line..].split(|&byte| byte == b'\n');
            let line = parse(rest.next()?)?;
            (line.is_code && address - line.address < MAX_FUNCTION_BYTES)
                .then(|| (demangle(line.name), line.module.map(Name::new)))
        };
        addresses.iter().map(find).collect()
    }

    fn symbol_before(&self, address: u64) -> Option<&Symbol> {
        let after = self.symbols.partition_point(|it| it.address <= address);
        self.symbols.get(after.checked_sub(1)?)
    }
}

pub struct KernelResolver {
    /// The vmlinux file's resolver, and the KASLR offset.
    vmlinux: Option<(ElfResolver, u64)>,
    kallsyms: Option<Kallsyms<BufReader<fs::File>>>,
    /// Whether modules or BPF programs may have been loaded or unloaded since `kallsyms` was read.
    pub(super) is_stale: bool,
}

impl KernelResolver {
    pub fn new(
        file: &File,
        search: &SearchOptions,
        is_this_boot: bool,
        notes: &mut Vec<Name>,
    ) -> Self {
        let vmlinux = search.vmlinux.as_ref().and_then(|path| {
            let vmlinux = open_vmlinux(path, file, search, notes);
            let path = path.display();
            let warn = |why| notes.push(Name::new(format!("{path} {why}, and is not used.")));
            vmlinux.map_err(warn).ok()
        });
        let input = is_this_boot.then(open_kallsyms).flatten();
        Self {
            vmlinux,
            kallsyms: input.map(Kallsyms::new),
            is_stale: false,
        }
    }

    pub(super) fn find(&mut self, addresses: &[u64]) -> (SymbolStatus, Vec<Vec<ResolvedFrame>>) {
        let mut found = vec![vec![ResolvedFrame::placeholder(KERNEL)]; addresses.len()];
        if let Some((resolver, kaslr_offset)) = &mut self.vmlinux {
            for (address, found) in addresses.iter().zip(&mut found) {
                let frames = resolver.find_address(ElfAddress(address.wrapping_sub(*kaslr_offset)));
                if frames.first().is_some_and(|frame| frame.has_symbol) {
                    *found = frames;
                }
            }
        }
        if let Some(kallsyms) = &mut self.kallsyms {
            let unnamed = addresses
                .iter()
                .zip(&mut found)
                .filter(|it| !it.1[0].has_symbol);
            let (rest, unnamed): (Vec<u64>, Vec<_>) = unnamed.unzip();
            if self.is_stale
                && !rest.iter().all(|&address| kallsyms.covers(address))
                && let Some(input) = open_kallsyms()
            {
                *kallsyms = Kallsyms::new(input);
                self.is_stale = false;
            }
            let symbols = kallsyms.look_up(&rest).into_iter().zip(rest);
            for (frames, (symbol, address)) in unnamed.into_iter().zip(symbols) {
                if let Some((name, module)) = symbol {
                    frames[0] = ResolvedFrame {
                        module,
                        symbol_start: kallsyms.symbol_before(address).map(|it| it.address),
                        ..ResolvedFrame::with_name(name)
                    };
                }
            }
        }
        let symbol_status = match &self.kallsyms {
            _ if self.vmlinux.is_some() || found.iter().any(|frames| frames[0].has_symbol) => {
                SymbolStatus::Found
            }
            Some(kallsyms) if kallsyms.symbols.is_empty() => SymbolStatus::Hidden,
            _ => SymbolStatus::Missing,
        };
        (symbol_status, found)
    }
}

pub(super) fn open_vmlinux(
    path: &Path,
    kernel: &File,
    search: &SearchOptions,
    notes: &mut Vec<Name>,
) -> Result<(ElfResolver, u64), &'static str> {
    let image = Image::recorded(path.into(), kernel.build_id().into(), None);
    let elf = image.elf().map_err(|why| match why {
        SymbolStatus::Missing => "cannot be read",
        SymbolStatus::Changed => "is not the kernel that ran",
        _ => "is not an uncompressed vmlinux",
    })?;
    let (wanted, running_at) = match kernel.relocation() {
        Some((symbol, address)) => (symbol.name(), Some(address)),
        None => (RelocSymbol::Stext.name(), None),
    };
    let mut symbol_address = None;
    elf.symbols(".symtab", |symbol| {
        if symbol.name == wanted {
            symbol_address = Some(symbol.address);
        }
    });
    let symbol_address = symbol_address.ok_or("has no kernel symbols")?;
    let kaslr_offset = running_at.map_or(0, |address| address.wrapping_sub(symbol_address));
    let resolver = ElfResolver::new(&image.profile_file(), image.into(), search, notes);
    Ok((resolver, kaslr_offset))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "0000000000000000 A fixed_percpu_data\n\
        ffffffff81000000 T _stext\nffffffff81000000 T startup\n\
        ffffffff81000100 t helper\nffffffff81000200 T _etext\nffffffff82000000 D data\n\
        ffffffffa0000100 t late\t[ext4]\nffffffffa0000000 t early\t[ext4]\n";

    fn names(kallsyms: &mut Kallsyms<&[u8]>, addresses: &[u64]) -> Vec<String> {
        let text = |found: Option<(Name, Option<Name>)>| {
            let (name, module) = found.unwrap_or_default();
            format!("{name}{}", module.unwrap_or_default())
        };
        kallsyms.look_up(addresses).into_iter().map(text).collect()
    }

    #[test]
    fn kallsyms_is_read_lazily() {
        let mut kallsyms = Kallsyms::new(TEXT.as_bytes());
        assert_eq!(names(&mut kallsyms, &[0xffffffff810000ff]), ["startup"]);
        assert!(kallsyms.input.starts_with(b"ffffffff81000200"));
        let addresses = [0xffffffff81000100, 0xffffffffa0000050];
        assert_eq!(names(&mut kallsyms, &addresses), ["helper", "early[ext4]"]);
    }

    #[test]
    fn huge_lines_and_excess_symbols_are_skipped() {
        let huge_line = format!("2 T {}\n", "x".repeat(MAX_LINE_BYTES));
        let text = huge_line + &"1 T a\n".repeat(2 * MAX_SYMBOLS);
        let mut kallsyms = Kallsyms::new(text.as_bytes());
        kallsyms.look_up(&[2]);
        assert_eq!(kallsyms.lines.len(), 6 * MAX_SYMBOLS);
    }

    #[test]
    fn addresses_outside_the_text_have_no_symbol() {
        let addresses = [
            5,
            0xffffffff81000200,
            0xffffffff82000001,
            0xffffffffb0000000,
        ];
        assert_eq!(
            names(&mut Kallsyms::new(TEXT.as_bytes()), &addresses),
            [""; 4]
        );
    }
}
