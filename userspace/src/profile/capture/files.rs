//! Encodes and decodes the entries of a capture's file table.

use std::os::unix::ffi::OsStrExt;

use anyhow::Result;

use super::SYMBOL_STATUSES;
use super::wire::{Decoder, Encoder};
use crate::profile::{File, FileKind, FileStamp, Language, RelocSymbol, Segment};

const ELF: u32 = 0;
const KERNEL: u32 = 1;
const JIT: u32 = 2;
const PSEUDO: u32 = 3;
const DATA: u32 = 4;
const RUNTIME: u32 = 5;

const MAX_SEGMENTS: usize = 256;

pub fn write_file(out: &mut Encoder, file: &File) {
    let (kind, bytes, numbers) = match &file.kind {
        FileKind::Elf {
            build_id, stamp, ..
        } => {
            let numbers = stamp.map_or([0, 0], |it| [it.size, it.modified]);
            (ELF, &build_id[..], numbers)
        }
        FileKind::Kernel {
            build_id,
            relocation,
        } => {
            let numbers = |(symbol, address)| [address, u64::from(symbol == RelocSymbol::Text)];
            (KERNEL, &build_id[..], relocation.map_or([0, 0], numbers))
        }
        &FileKind::Jit { serial, started } => (JIT, &[][..], [serial, started]),
        FileKind::Pseudo => (PSEUDO, &[][..], [0, 0]),
        FileKind::Data => (DATA, &[][..], [0, 0]),
        FileKind::Runtime { language, function } => {
            (RUNTIME, function.as_bytes(), [*language as u64, 0])
        }
    };
    out.varint(kind);
    out.variant(&SYMBOL_STATUSES, file.symbol_status);
    out.bytes(file.path.as_os_str().as_bytes());
    out.bytes(bytes);
    out.varints(numbers);
    out.count(file.segments().len());
    for segment in file.segments() {
        out.varints([segment.offset, segment.size, segment.address]);
    }
}

pub fn read_file(input: &mut Decoder<'_>, version: u32) -> Result<File> {
    let kind = input.index(RUNTIME as usize + 1)?;
    let symbol_status = input.variant(&SYMBOL_STATUSES)?;
    let (path, bytes) = (input.bytes()?, input.bytes()?);
    let numbers = [input.varint()?, input.varint()?];
    let mut segments = Vec::new();
    for _ in 0..input.index(MAX_SEGMENTS + 1)? {
        segments.push(Segment {
            offset: input.varint()?,
            size: input.varint()?,
            address: input.varint()?,
        });
    }
    let kind = match (kind, numbers) {
        (ELF, [size, modified]) => FileKind::Elf {
            build_id: bytes.into(),
            stamp: (numbers != [0, 0]).then_some(FileStamp { size, modified }),
            segments,
        },
        (KERNEL, [address, symbol]) => FileKind::Kernel {
            build_id: bytes.into(),
            relocation: match symbol {
                1 => RelocSymbol::Text.at(address),
                _ => RelocSymbol::Stext.at(address),
            },
        },
        // Format 1 has no kind for a runtime's function.
        (JIT, [u64::MAX, u64::MAX]) if version == 1 => FileKind::runtime(Language::Python, bytes),
        (JIT, [serial, started]) => FileKind::Jit { serial, started },
        (PSEUDO, _) => FileKind::Pseudo,
        (DATA, _) => FileKind::Data,
        (_, [language, _]) => {
            let index = super::wire::checked_index(language, Language::ALL.len())?;
            FileKind::runtime(Language::ALL[index as usize], bytes)
        }
    };
    Ok(File {
        symbol_status,
        ..File::new(kind, path)
    })
}
