//! Parses a `perf script` frame, `ADDRESS SYMBOL+0xOFFSET (FILE)`. Only the address is required.

use super::header::first_word;
use crate::code::symbols::demangle;
use crate::profile::{Builder, File, FileKind, Function, KERNEL, LocationId, Name, UNKNOWN};

/// Width of the `ip` field in a header line, including the leading space.
const ADDRESS_WIDTH: usize = 17;

#[derive(Debug, PartialEq)]
pub struct Frame<'a> {
    address: u64,
    pub symbol: &'a str,
    pub file: &'a str,
}

fn parse_address(word: &str) -> Option<u64> {
    u64::from_str_radix(word, 16)
        .ok()
        .filter(|_| !word.starts_with('+'))
}

fn is_kernel_address(address: u64) -> bool {
    address >> 48 == 0xffff
}

/// Returns the contents of the parentheses that `text` starts with. A path in them may have more.
fn parenthesized(text: &str) -> Option<&str> {
    let inside = text.strip_prefix('(')?;
    let mut depth = 1;
    let closes = |c: char| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        depth == 0
    };
    Some(&inside[..inside.find(closes).or(inside.rfind(')'))?])
}

/// Detects a field that follows the frame: registers, branch stack, instruction, IPC or page size.
fn starts_trailing_field(word: &str) -> bool {
    let is_page_size = word
        .strip_suffix(['K', 'M', 'G'])
        .is_some_and(|it| it.parse::<u32>().is_ok());
    ["ABI:", "ilen:", "insn:", "IPC:", "N/A"]
        .iter()
        .any(|it| word.starts_with(it))
        || is_page_size
        || word.contains("/-/")
}

impl<'a> Frame<'a> {
    /// Parses a frame, ignoring any text after the file.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (address, rest) = first_word(text);
        let address = parse_address(address)?;
        let offset = rest.match_indices("+0x").find_map(|(at, _)| {
            let after = rest[at + 3..].trim_start_matches(|c: char| c.is_ascii_hexdigit());
            (after.is_empty() || after.starts_with([' ', '\t'])).then_some((&rest[..at], after))
        });
        let (symbol, after) = offset.unwrap_or_else(|| {
            // C++ and JavaScript symbols may contain ` (`. Kernel symbols don't, but their file may
            // be a BPF program's name rather than a path.
            let starts = [" (/", " ([", " (inlined)"].map(|start| rest.rfind(start));
            let start = match is_kernel_address(address) {
                true => rest.find(" ("),
                false => starts.into_iter().flatten().max(),
            };
            rest.split_at(start.unwrap_or(rest.len()))
        });
        Some(Self {
            address,
            symbol: symbol.trim_ascii(),
            file: parenthesized(after.trim_ascii_start()).unwrap_or(""),
        })
    }

    /// Extracts the frame from the rest of a sample's header line, where perf prints it if there is
    /// no callchain. Drops the surrounding fields.
    pub fn in_header(rest: &str) -> &str {
        // A branch's target follows the arrow.
        let rest = rest.split(" => ").next().unwrap_or(rest);
        // Skip the data address (which has its own symbol), the data source and the weights.
        let (mut frame, mut n_trailing, mut remaining) = (rest, 0, rest);
        while let (word, after) = first_word(remaining)
            && !word.is_empty()
        {
            let is_wide = remaining.len() - after.len() >= ADDRESS_WIDTH;
            // Don't mistake a data source, `1e05 |OP LOAD|LVL L1 hit|SNP N/A|..`, for a frame.
            if is_wide && parse_address(word).is_some() || word == "|OP" || word.contains("|SNP") {
                frame = remaining;
            } else if starts_trailing_field(word) && parse_address(first_word(frame).0).is_some() {
                n_trailing = remaining.len();
                break;
            }
            remaining = after;
        }
        let frame = frame[..frame.len() - n_trailing].trim_ascii_start();
        // If the frame has no offset or file, only padding separates it from a physical address.
        frame.split("   ").next().unwrap_or(frame)
    }

    pub fn locate(&self, builder: &mut Builder) -> LocationId {
        let Self {
            address,
            symbol,
            file: path,
        } = *self;
        let in_kernel = is_kernel_address(address);
        let file = match path {
            _ if path.starts_with("[kernel.") || path.contains("/vmlinux") => {
                File::new(FileKind::KERNEL, KERNEL)
            }
            "" | "inlined" | UNKNOWN if in_kernel => File::new(FileKind::KERNEL, KERNEL),
            "" | "inlined" | UNKNOWN => File::new(FileKind::ELF, ""),
            _ if in_kernel => File::new(FileKind::KERNEL, path),
            _ if path.contains("/perf-") && path.ends_with(".map") => {
                File::new(FileKind::JIT, path)
            }
            _ => File::new(FileKind::ELF, path),
        };
        let has_symbol = !matches!(symbol, "" | UNKNOWN);
        let name = match &file.kind {
            FileKind::Jit { .. } if has_symbol => Name::new(symbol),
            _ if has_symbol && symbol.starts_with('_') && !symbol.contains('@') => {
                demangle(symbol.as_bytes())
            }
            _ if has_symbol => Name::new(symbol),
            FileKind::Kernel { .. } => Name::new(KERNEL),
            _ if file.short_name().is_empty() => return builder.pseudo_frame(UNKNOWN),
            _ => Name::new(format!("{}+{address:#x}", file.short_name())),
        };
        let function = Function {
            name,
            file: builder.file(file),
            has_symbol,
        };
        builder.symbolic_location(function, path == "inlined")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbol_and_file_are_separated() {
        for (text, symbol, file) in [
            ("10 f(int (*)(char))", "f(int (*)(char))", ""),
            ("10 f+0x1 (app)", "f", "app"),
            (
                "10 f (/opt/my (old)/app (deleted))",
                "f",
                "/opt/my (old)/app (deleted)",
            ),
            (
                "10 JS:*run (/a.js) (/tmp/perf-7.map)",
                "JS:*run (/a.js)",
                "/tmp/perf-7.map",
            ),
            ("10 work (a.py:1)", "work (a.py:1)", ""),
            ("10 (/opt/app)", "", "/opt/app"),
            (
                "ffffffffc0100000 bpf_prog_1_f+0x4 (bpf_prog_1_f)",
                "bpf_prog_1_f",
                "bpf_prog_1_f",
            ),
            (
                "ffffffffc0100000 bpf_prog_1_f (bpf_prog_1_f)",
                "bpf_prog_1_f",
                "bpf_prog_1_f",
            ),
        ] {
            let frame = Frame::parse(text).unwrap();
            assert_eq!((frame.symbol, frame.file), (symbol, file), "{text}");
        }
    }

    #[test]
    fn a_header_frame_is_found_among_other_fields() {
        let address = format!(" {:>16}", "55d0a1bb");
        for (before, after) in [
            ("", " insn: 48 83 c0 01"),
            ("", " ABI:2    AX:0x2f878                0 4K"),
            ("", "               0 N/A"),
            ("", " 0x55d0/0x55e0/P/-/-/0  0x55d0/0x55e0/P/-/-/0"),
            ("", " =>             55e0 other (/a)"),
            ("     7ffd1bbc2188 table+0x8 (/a)", ""),
            (
                "       1e05080021 |OP N/A|LVL N/A or N/A|BLK  N/A               0",
                "",
            ),
            (
                "                0      1e05080021 |OP N/A|LVL N/A|SNP N/A|BLK  N/A",
                "",
            ),
            (" prev_comm=a prev_pid=1", ""),
        ] {
            for frame in ["face", "face+0x1f", "face (/a)", "face+0x1f (/a)"] {
                let rest = format!("{before}{address} {frame}{after}");
                let found = Frame::parse(Frame::in_header(&rest)).unwrap();
                assert_eq!(
                    (found.address, found.symbol),
                    (0x55d0_a1bb, "face"),
                    "{rest}"
                );
            }
        }
    }
}
