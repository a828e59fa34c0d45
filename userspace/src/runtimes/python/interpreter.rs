//! Detects CPython in an executable or library, even if renamed or stripped, and determines the
//! struct layout that is needed to walk its frames.

use std::fmt;
use std::ops::Range;

use rustc_hash::FxHashMap;
use sysprof_abi::python::{self as abi, SysprofPython};

use super::layouts::{LAYOUTS, Offset};
use crate::code::address::ElfAddress;
use crate::code::image::{Elf, Image};

/// CPython's bytecode interpreter loop.
pub const EVAL_LOOP: &str = "_PyEval_EvalFrameDefault";
const HANDLER_PREFIX: &str = "_TAIL_CALL_";
/// Since 3.10, `_PyRuntime` has its own section so that tools can find it.
const RUNTIME_SECTION: &str = ".PyRuntime";
/// `_Py_DebugOffsets` starts with this cookie, the version and a free-threaded flag.
const DEBUG_OFFSETS_COOKIE: u64 = u64::from_le_bytes(*b"xdebugpy");
const FREE_THREADED_OFFSET: usize = 16;
/// A real eval loop is about 60 kB.
const MAX_EVAL_BYTES: u64 = 4 << 20;

/// An interpreter whose frames can be walked.
#[derive(Clone, Debug)]
pub struct Interpreter {
    /// Holds ELF addresses, not yet relocated for a process.
    layout: SysprofPython,
    eval_loop: Range<u64>,
    eval_offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsupported {
    /// Older than 3.10, or not a Python interpreter.
    NoRuntime,
    /// Holds the minor version.
    TooNew(u8),
    Not64Bit,
    NoSymbols,
    /// `_Py_DebugOffsets` does not match the layout expected for its version.
    BadOffsets,
}

/// The file offset ranges of the eval loop, the C function that executes Python bytecode.
pub struct EvalLoop {
    pub start: u64,
    parts: Vec<(Range<u64>, EvalPart)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvalPart {
    /// [`EVAL_LOOP`] itself.
    Function,
    /// In a tail-calling build, the function for one opcode. Each jumps to the next, so a call of
    /// the eval loop has one on the stack. Its caller is [`EVAL_LOOP`], unless that was inlined.
    Handler,
}

#[derive(Default)]
struct Symbols {
    eval_loop: Option<Range<u64>>,
    code_type: Option<u64>,
    /// `Py_Version`, exported since 3.11.
    version: Option<u64>,
}

impl Symbols {
    fn of(elf: &Elf) -> Self {
        let mut found = Self::default();
        // A program that embeds Python may not export these symbols.
        for table in [".dynsym", ".symtab"] {
            elf.symbols(table, |symbol| match symbol.name {
                _ if symbol.address == 0 => {}
                b"PyCode_Type" => found.code_type = Some(symbol.address),
                b"Py_Version" => found.version = Some(symbol.address),
                name if name == EVAL_LOOP.as_bytes() => {
                    let size = symbol.size.min(MAX_EVAL_BYTES);
                    found.eval_loop = Some(symbol.address..symbol.address.saturating_add(size));
                }
                _ => {}
            });
            if found.eval_loop.is_some() && found.code_type.is_some() {
                break;
            }
        }
        found
    }
}

fn word_at(elf: &Elf, address: u64) -> Option<u64> {
    let offset = ElfAddress(address).to_offset(&elf.segments)?;
    let bytes = elf.contents.read(offset.0, 8)?;
    Some(u64::from_le_bytes(*bytes.first_chunk()?))
}

impl Interpreter {
    /// Detects an interpreter. For any other file, only the headers are read.
    pub fn of(image: &Image) -> Result<Self, Unsupported> {
        let elf = image.elf().map_err(|_| Unsupported::NoRuntime)?;
        let runtime = elf.sections.iter().find(|it| it.name == RUNTIME_SECTION);
        let runtime = runtime.ok_or(Unsupported::NoRuntime)?.address;
        if !elf.is_64_bit {
            return Err(Unsupported::Not64Bit);
        }
        let symbols = Symbols::of(elf);
        let (Some(eval_loop), Some(code_type)) = (symbols.eval_loop, symbols.code_type) else {
            return Err(Unsupported::NoSymbols);
        };
        let debug_offset = |at: usize| word_at(elf, runtime.wrapping_add(at as u64));
        let has_debug_offsets = debug_offset(0) == Some(DEBUG_OFFSETS_COOKIE);
        let is_free_threaded = has_debug_offsets && debug_offset(FREE_THREADED_OFFSET) != Some(0);
        let version = if has_debug_offsets {
            debug_offset(8)
        } else {
            symbols.version.and_then(|address| word_at(elf, address))
        };
        let minor = version.map_or(10, |version| (version >> 16) as u8);
        let fields = LAYOUTS.iter().find(|&&(known, _)| known == minor);
        let (_, fields) = fields.ok_or(Unsupported::TooNew(minor))?;

        let mut layout = SysprofPython {
            // A dummy PID, to pass `is_valid` below.
            pid: 1,
            style: match minor {
                10 => abi::PYTHON_FRAME_OBJECTS,
                11 => abi::PYTHON_ENTRY_FLAG,
                _ => abi::PYTHON_ENTRY_FRAME,
            },
            runtime,
            code_type,
            ..SysprofPython::default()
        };
        for &(field, offset) in *fields {
            if field == abi::Field::CFrameFrame {
                layout.flags |= abi::PYTHON_INDIRECT;
            }
            layout.offsets[field as usize] = match offset {
                Offset::Fixed(offset) => offset,
                Offset::InTable(at) => (debug_offset(at).filter(|_| has_debug_offsets))
                    .and_then(|offset| offset.try_into().ok())
                    .ok_or(Unsupported::BadOffsets)?,
            };
        }
        // A string that is not ASCII has two more words in its header, or three up to 3.11.
        let wide_header = if minor < 12 { 24 } else { 16 };
        let ascii_text = layout.offsets[abi::Field::AsciiText as usize];
        layout.offsets[abi::Field::WideText as usize] = ascii_text.saturating_add(wide_header);
        if is_free_threaded {
            layout.flags |= abi::PYTHON_LONG_HEADER;
        }
        if is_free_threaded && minor >= 14 {
            layout.flags |= abi::PYTHON_INTERNED_BYTE;
        }
        if !layout.is_valid() {
            return Err(Unsupported::BadOffsets);
        }
        let eval_offset = ElfAddress(eval_loop.start).to_offset(&elf.segments);
        Ok(Self {
            layout,
            eval_offset: eval_offset.ok_or(Unsupported::NoSymbols)?.0,
            eval_loop,
        })
    }

    /// Returns the layout, relocated for a process whose address range
    /// `mapped` starts at file offset `offset`. `None` unless that range has the eval loop.
    pub fn layout_in_process(
        &self,
        pid: u32,
        mapped: &Range<u64>,
        offset: u64,
    ) -> Option<SysprofPython> {
        let eval_loop = (mapped.start).checked_add(self.eval_offset.checked_sub(offset)?)?;
        let bias = eval_loop.wrapping_sub(self.eval_loop.start);
        mapped.contains(&eval_loop).then(|| SysprofPython {
            pid,
            runtime: self.layout.runtime.wrapping_add(bias),
            code_type: self.layout.code_type.wrapping_add(bias),
            salt: fastrand::u64(..),
            ..self.layout
        })
    }

    /// Returns the eval loop's code, including the cold parts that the compiler split off.
    pub fn eval_loop(&self, image: &Image) -> EvalLoop {
        let mut functions = self.cold_parts(image).unwrap_or_default();
        functions.push(self.eval_loop.clone());
        let mut parts: Vec<_> = functions
            .into_iter()
            .map(|it| (it, EvalPart::Function))
            .collect();
        let elf = image.elf().ok();
        if let Some(elf) = elf {
            elf.symbols(".symtab", |symbol| {
                let code = symbol.address..symbol.address.saturating_add(symbol.size);
                if symbol.name.starts_with(HANDLER_PREFIX.as_bytes()) {
                    parts.push((code, EvalPart::Handler));
                } else if symbol.name.starts_with(EVAL_LOOP.as_bytes()) {
                    // BOLT splits it into `.warm` and `.cold` parts.
                    parts.push((code, EvalPart::Function));
                }
            });
        }
        let in_file = |(code, part): (Range<u64>, EvalPart)| {
            let start = ElfAddress(code.start).to_offset(&elf?.segments)?.0;
            Some((
                start..start.saturating_add(code.end.saturating_sub(code.start)),
                part,
            ))
        };
        EvalLoop {
            start: self.eval_offset,
            parts: parts.into_iter().filter_map(in_file).collect(),
        }
    }

    /// Finds the eval loop's cold parts. A stripped file has no symbols for them, but they have
    /// their own FDEs, and the eval loop jumps into the middle of no other function.
    fn cold_parts(&self, image: &Image) -> Option<Vec<Range<u64>>> {
        let Range { start, end } = self.eval_loop;
        let code = (image.elf().ok()?.contents).read(self.eval_offset, end - start)?;
        let cfi = image.eh_frame()?;
        let isa = image.elf().ok()?.machine?.instruction_set();
        let mut targets = isa.far_conditional_jumps(&code, start);
        targets.retain(|target| !self.eval_loop.contains(target));
        targets.sort_unstable();
        targets.dedup();
        let mut entries: FxHashMap<Range<u64>, usize> = FxHashMap::default();
        for target in targets {
            if let Some(function) = cfi.function(ElfAddress(target)) {
                *entries.entry(function).or_default() += 1;
            }
        }
        // A cold part has at least three distinct jump targets. Bytes that only look like a jump
        // rarely point into a function at all, and all tail calls to a function share one target.
        entries.retain(|_, count| *count >= 3);
        Some(entries.into_keys().collect())
    }
}

impl EvalLoop {
    pub fn part_at(&self, offset: u64) -> Option<EvalPart> {
        let found = self.parts.iter().find(|(code, _)| code.contains(&offset));
        found.map(|&(_, part)| part)
    }
}

/// Points `layout` at the variables of libpython that the dynamic linker moved into `program`,
/// because that refers to them directly. `entry` is the run-time address of its entry point.
pub fn apply_copy_relocations(layout: &mut SysprofPython, program: &Image, entry: u64) {
    let Ok(elf) = program.elf() else {
        return;
    };
    let bias = entry.wrapping_sub(elf.entry);
    elf.symbols(".dynsym", |symbol| match symbol.name {
        _ if symbol.address == 0 => {}
        b"PyCode_Type" => layout.code_type = symbol.address.wrapping_add(bias),
        b"_PyRuntime" => layout.runtime = symbol.address.wrapping_add(bias),
        _ => {}
    });
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRuntime => write!(f, "is older than Python 3.10"),
            Self::TooNew(minor) => write!(f, "is Python 3.{minor}, which is too new"),
            Self::Not64Bit => write!(f, "is a 32-bit build"),
            Self::NoSymbols => write!(f, "has none of Python's symbols"),
            Self::BadOffsets => write!(f, "is a build whose layout is not known"),
        }
    }
}
