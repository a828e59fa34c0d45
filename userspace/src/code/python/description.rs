//! A code object, as the module described it at the instant of a sample.

use sysprof_abi::python::{PYTHON_FRAME_OBJECTS, SysprofPythonCode};

use super::lines::{in_line_table, in_location_table};

#[derive(Clone, Debug)]
pub struct Description {
    pub key: u64,
    /// Qualified from 3.11 on.
    pub name: String,
    pub path: String,
    first_line: u32,
    line_table: Vec<u8>,
    has_old_line_table: bool,
}

/// Takes this many bytes, and their padding, off the start of `words`.
fn take_bytes(words: &mut &[u64], size: usize) -> Option<Vec<u8>> {
    let taken = words.split_off(..size.div_ceil(8))?;
    let bytes = taken.iter().flat_map(|word| word.to_le_bytes());
    Some(bytes.take(size).collect())
}

/// CPython stores a string as code points of one, two or four bytes.
fn decode(bytes: &[u8], width: u8) -> String {
    let character = |bytes: &[u8]| {
        let point = (bytes.iter().rev()).fold(0, |point, &byte| point << 8 | u32::from(byte));
        char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)
    };
    let width = width.clamp(1, 4).into();
    bytes.chunks_exact(width).map(character).collect()
}

impl Description {
    /// Takes the next description off the start of `words`.
    pub fn take(words: &mut &[u64]) -> Option<Self> {
        let (&header, rest) = words.split_first_chunk()?;
        *words = rest;
        let code = SysprofPythonCode::from_words(header);
        Some(Self {
            key: code.key,
            name: decode(&take_bytes(words, code.name_bytes.into())?, code.name_width),
            path: decode(&take_bytes(words, code.file_bytes.into())?, code.file_width),
            first_line: code.first_line,
            line_table: take_bytes(words, code.line_bytes as usize)?,
            has_old_line_table: u32::from(code.style) == PYTHON_FRAME_OBJECTS,
        })
    }

    /// The line of the instruction that a frame's place gives. Nothing if that part of the line
    /// table was not copied.
    pub fn line(&self, place: u64) -> Option<u32> {
        let Ok(offset) = u32::try_from(place as i32) else {
            // The frame has yet to begin.
            return Some(self.first_line);
        };
        if self.has_old_line_table {
            in_line_table(&self.line_table, self.first_line, offset)
        } else {
            in_location_table(&self.line_table, self.first_line, offset)
        }
    }

    /// Whether this is the frame that 3.13 and later put between a class's caller and its
    /// `__init__`, which tracebacks leave out too.
    pub fn is_internal(&self) -> bool {
        self.name == "__init__" && self.path == "__init__"
    }
}
