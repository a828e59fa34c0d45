//! Decodes the snapshots of Python code objects that the frame walker sends with samples.

use sysprof_abi::python::{PYTHON_FRAME_OBJECTS, SysprofPythonCode};

use super::lines::{find_in_line_table, find_in_location_table};

#[derive(Clone, Debug)]
pub struct CodeObject {
    /// The ID by which sampled frames refer to this code object.
    pub key: u64,
    /// The function's name, which is qualified in Python 3.11 and later.
    pub name: String,
    pub path: String,
    first_line: u32,
    line_table: Vec<u8>,
    /// The table is in Python 3.10's format.
    has_old_line_table: bool,
}

/// Consumes `size` bytes and their padding from `words`.
fn take_bytes(words: &mut &[u64], size: usize) -> Option<Vec<u8>> {
    let taken = words.split_off(..size.div_ceil(8))?;
    let bytes = taken.iter().flat_map(|word| word.to_le_bytes());
    Some(bytes.take(size).collect())
}

/// Decodes a CPython string, whose code points are `width` (1, 2 or 4) bytes each.
fn decode_str(bytes: &[u8], width: u8) -> String {
    let character = |bytes: &[u8]| {
        let point = (bytes.iter().rev()).fold(0, |point, &byte| point << 8 | u32::from(byte));
        char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)
    };
    let width = width.clamp(1, 4).into();
    bytes.chunks_exact(width).map(character).collect()
}

impl CodeObject {
    pub fn parse_next(words: &mut &[u64]) -> Option<Self> {
        let (&header, rest) = words.split_first_chunk()?;
        *words = rest;
        let code = SysprofPythonCode::from_words(header);
        Some(Self {
            key: code.key,
            name: decode_str(&take_bytes(words, code.name_bytes.into())?, code.name_width),
            path: decode_str(&take_bytes(words, code.file_bytes.into())?, code.file_width),
            first_line: code.first_line,
            line_table: take_bytes(words, code.line_bytes as usize)?,
            has_old_line_table: u32::from(code.style) == PYTHON_FRAME_OBJECTS,
        })
    }

    /// Returns the source line for a frame. The low 32 bits of `position` are its bytecode offset.
    /// Returns `None` if that part of the line table was not copied.
    pub fn line(&self, position: u64) -> Option<u32> {
        let Ok(offset) = u32::try_from(position as i32) else {
            // The frame has not started executing.
            return Some(self.first_line);
        };
        if self.has_old_line_table {
            find_in_line_table(&self.line_table, self.first_line, offset)
        } else {
            find_in_location_table(&self.line_table, self.first_line, offset)
        }
    }

    /// Returns whether this is the shim frame that Python 3.13+ inserts between a class's caller
    /// and its `__init__`. Tracebacks omit it too.
    pub fn is_init_shim(&self) -> bool {
        self.name == "__init__" && self.path == "__init__"
    }
}
