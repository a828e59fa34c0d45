// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The ABI for CPython frames: user space supplies struct offsets, and the kernel module returns
//! frames.
//!
//! A trace is one sample in a ring. Its Python data (its "Python part") is stored in the payload
//! ring, which holds variable-length data, before the rest of the trace's payload:
//!
//! ```text
//! | frames, innermost first: key, position | descriptions of new code objects |
//! ```
//!
//! A code object may be freed, or its process may exit, before user space reads the trace. So the
//! first sample that uses it carries a description (name, file name and line table), and frames
//! refer to it by a key that hashes the names. A frame's position word holds its bytecode offset,
//! and flags.

use core::mem::size_of;

/// Maximum Python processes per open device. Collisions in the PID table can lower this.
pub const MAX_PYTHON_PROCESSES: usize = 4096;
/// Maximum Python frames per trace, including frames that only mark an eval loop entry.
pub const MAX_PYTHON_FRAMES: usize = 512;
/// Maximum size of a trace's Python part.
pub const MAX_PYTHON_BYTES: usize = 64 << 10;
/// Minimum payload ring size with [`CONFIG_PYTHON`](super::CONFIG_PYTHON).
pub const MIN_PYTHON_PAYLOAD_BYTES: u32 = 256 << 10;
/// Upper bound on field offsets in thread states, frames and code objects.
pub const MAX_PYTHON_OBJECT_BYTES: u32 = 256;
/// Maximum nanoseconds before a sampled code object is described again on each CPU.
pub const PYTHON_DESCRIPTION_NS: u64 = 1 << 30;

/// `style` that removes the process's entry.
pub const PYTHON_NONE: u32 = 0;
/// `style` of CPython 3.10: each frame runs in its own call of the eval loop, and its instruction
/// field is a 32-bit index of two-byte code units.
pub const PYTHON_FRAME_OBJECTS: u32 = 1;
/// `style` of CPython 3.11: [`Field::FrameMark`] is non-zero in an eval loop call's first frame.
pub const PYTHON_ENTRY_FLAG: u32 = 2;
/// `style` of CPython 3.12 and later: each eval loop call starts with a shim frame that has no code
/// and a [`Field::FrameMark`] of 3 or more.
pub const PYTHON_ENTRY_FRAME: u32 = 3;

/// Flag in a frame's position word: the outermost frame of one eval loop call.
pub const PYTHON_IS_ENTRY: u64 = 1 << 32;
/// Flag in a frame's position word: a shim frame that only marks an eval loop call.
pub const PYTHON_NO_CODE: u64 = 1 << 33;

/// Length of [`SysprofPython::offsets`]. Entries without a [`Field`] must be zero.
pub const N_PYTHON_OFFSETS: usize = 24;

/// Indices into [`SysprofPython::offsets`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Field {
    /// Runtime: the first interpreter.
    FirstInterpreter,
    /// Interpreter: the next interpreter.
    NextInterpreter,
    /// Interpreter: the first thread state.
    FirstThread,
    /// Thread state: the next thread state.
    NextThread,
    /// Thread state: the `pthread_t`, which is matched against the thread pointer.
    ThreadId,
    /// Thread state: the innermost frame, or the `_PyCFrame` with [`PYTHON_INDIRECT`].
    ThreadFrame,
    /// `_PyCFrame`: the innermost frame.
    CFrameFrame,
    /// Frame: the calling frame.
    FramePrevious,
    /// Frame: the code object. The two low bits are ignored.
    FrameCode,
    /// Frame: the current instruction.
    FrameInstruction,
    /// Frame: the byte that marks an eval loop entry (`is_entry` or `owner`, depending on `style`).
    FrameMark,
    /// Code object: the name, a `str`.
    CodeName,
    /// Code object: the file name, a `str`.
    CodeFile,
    /// Code object: the line table, a `bytes`.
    CodeLines,
    /// Code object: the first line number, 32 bits.
    CodeFirstLine,
    /// Code object: the start of the bytecode.
    CodeInstructions,
    /// Compact ASCII string: the character data.
    AsciiText,
    /// Any other compact string: the character data.
    WideText,
    /// Thread state: the sentinel below the outermost frame (3.15 on), or 0 if there is none.
    ThreadBaseFrame,
    /// Code object: the array of thread-local copies of the bytecode, or 0 if there is none.
    CodeCopies,
    /// Frame: the 32-bit index of its bytecode in [`Field::CodeCopies`].
    FrameCopyIndex,
}

/// Flag: the thread state points to its frame through a `_PyCFrame`, as in 3.11 and 3.12.
pub const PYTHON_INDIRECT: u32 = 1 << 0;
/// Flag: every object's header is 16 bytes longer, as in a free-threaded build.
pub const PYTHON_LONG_HEADER: u32 = 1 << 8;
/// Flag: a string's `interned` is a byte and not two bits, as in free-threaded builds from 3.14 on.
pub const PYTHON_INTERNED_BYTE: u32 = 1 << 9;

/// The argument of [`IOCTL_SET_PYTHON`](super::IOCTL_SET_PYTHON): one process's interpreter layout.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SysprofPython {
    /// The process ID in the PID namespace of the process that opened the device.
    pub pid: u32,
    /// The CPython version's frame layout, such as [`PYTHON_ENTRY_FLAG`].
    pub style: u32,
    /// [`PYTHON_INDIRECT`], [`PYTHON_LONG_HEADER`] and [`PYTHON_INTERNED_BYTE`].
    pub flags: u32,
    /// Zero.
    pub padding: u32,
    /// Address of `_PyRuntime`.
    pub runtime: u64,
    /// Address of `PyCode_Type`, used to validate code objects.
    pub code_type: u64,
    /// Hashed into every key. A random salt stops a process from forging another's keys.
    pub salt: u64,
    /// Byte offsets, indexed by [`Field`].
    pub offsets: [u16; N_PYTHON_OFFSETS],
}

/// The size of a [`SysprofPython`] in words.
pub const PYTHON_WORDS: usize = size_of::<SysprofPython>() / 8;

impl SysprofPython {
    /// Returns the byte offset of a field.
    #[inline(always)]
    pub fn offset(&self, field: Field) -> usize {
        self.offsets[field as usize].into()
    }

    /// Decodes the struct from its in-memory words.
    #[inline(always)]
    pub fn from_words(words: [u64; PYTHON_WORDS]) -> Self {
        Self {
            pid: words[0] as u32,
            style: (words[0] >> 32) as u32,
            flags: words[1] as u32,
            padding: (words[1] >> 32) as u32,
            runtime: words[2],
            code_type: words[3],
            salt: words[4],
            offsets: core::array::from_fn(|index| {
                (words[5 + index / 4] >> (index % 4 * 16)) as u16
            }),
        }
    }

    /// Returns whether the module accepts this layout.
    pub fn is_valid(&self) -> bool {
        use Field::*;
        let is_in_object = |field, size| {
            let offset = self.offset(field);
            offset % size == 0 && offset + size <= MAX_PYTHON_OBJECT_BYTES as usize
        };
        let pointers = [
            NextThread,
            ThreadId,
            ThreadFrame,
            FramePrevious,
            FrameCode,
            CodeName,
            CodeFile,
            CodeLines,
            AsciiText,
            WideText,
            ThreadBaseFrame,
            CodeCopies,
        ];
        let has_32_bit_index = self.style == PYTHON_FRAME_OBJECTS;
        let unused = &self.offsets[FrameCopyIndex as usize + 1..];
        (1..=i32::MAX as u32).contains(&self.pid)
            && self.style <= PYTHON_ENTRY_FRAME
            && self.flags & !(PYTHON_INDIRECT | PYTHON_LONG_HEADER | PYTHON_INTERNED_BYTE) == 0
            && self.padding == 0
            && pointers.into_iter().all(|field| is_in_object(field, 8))
            && is_in_object(FrameInstruction, if has_32_bit_index { 4 } else { 8 })
            && is_in_object(FrameMark, 1)
            && is_in_object(CodeFirstLine, 4)
            && is_in_object(FrameCopyIndex, 4)
            && unused.iter().all(|&offset| offset == 0)
    }
}

/// [`SysprofPythonPart::end`]: the walk reached the outermost frame.
pub const PYTHON_END_WHOLE: u8 = 0;
/// [`SysprofPythonPart::end`]: the frame list is full, so the stack is truncated at
/// [`MAX_PYTHON_FRAMES`].
pub const PYTHON_END_FULL: u8 = 1;
/// [`SysprofPythonPart::end`]: a frame was unreadable or invalid, so no frames are returned.
pub const PYTHON_END_BROKEN: u8 = 2;

/// Location and size of a trace's Python part. Stored in the last two `reserved` words of a sample
/// that has [`SAMPLE_PYTHON`](super::SAMPLE_PYTHON).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SysprofPythonPart {
    /// Start in the payload ring, before reduction modulo the ring's size.
    pub payload: u64,
    /// Size of the code descriptions that follow the frames.
    pub description_bytes: u32,
    /// Number of frames, each two words long.
    pub n_frames: u16,
    /// Why the walk ended: one of `PYTHON_END_*`.
    pub end: u8,
    /// Zero.
    pub padding: u8,
}

impl SysprofPythonPart {
    /// Returns the combined size of the frames and descriptions.
    #[inline]
    pub fn bytes(&self) -> usize {
        usize::from(self.n_frames) * 16 + self.description_bytes as usize
    }
}

/// Header of a code object's description. The name, file name and line table follow, each padded to
/// a multiple of 8 bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SysprofPythonCode {
    /// The key that frames refer to. Never 0, which represents code with unreadable names.
    pub key: u64,
    /// The first line number of the definition.
    pub first_line: u32,
    /// The process's `style`, which determines the line table's encoding.
    pub style: u16,
    /// Bytes per character of the name: 1, 2 or 4.
    pub name_width: u8,
    /// Bytes per character of the file name.
    pub file_width: u8,
    /// Size of the name.
    pub name_bytes: u16,
    /// Size of the file name.
    pub file_bytes: u16,
    /// Size of the copied part of the line table.
    pub line_bytes: u32,
}

/// The size of a [`SysprofPythonCode`] in words.
pub const PYTHON_CODE_WORDS: usize = size_of::<SysprofPythonCode>() / 8;

impl SysprofPythonCode {
    /// Encodes the struct as its in-memory words.
    #[inline]
    pub fn to_words(self) -> [u64; PYTHON_CODE_WORDS] {
        [
            self.key,
            u64::from(self.first_line)
                | (u64::from(self.style) << 32)
                | (u64::from(self.name_width) << 48)
                | (u64::from(self.file_width) << 56),
            u64::from(self.name_bytes)
                | (u64::from(self.file_bytes) << 16)
                | (u64::from(self.line_bytes) << 32),
        ]
    }

    /// Decodes the struct from its in-memory words.
    pub fn from_words([key, line_and_widths, sizes]: [u64; PYTHON_CODE_WORDS]) -> Self {
        Self {
            key,
            first_line: line_and_widths as u32,
            style: (line_and_widths >> 32) as u16,
            name_width: (line_and_widths >> 48) as u8,
            file_width: (line_and_widths >> 56) as u8,
            name_bytes: sizes as u16,
            file_bytes: (sizes >> 16) as u16,
            line_bytes: (sizes >> 32) as u32,
        }
    }
}

const _: () = {
    assert!(size_of::<SysprofPython>() == 88);
    assert!(size_of::<SysprofPythonPart>() == 16);
    assert!(size_of::<SysprofPythonCode>() == 24);
};
