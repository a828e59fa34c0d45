// SPDX-License-Identifier: GPL-2.0 OR MIT

//! CPython's frames in a trace: what a reader says of a process, and what it gets back.
//!
//! A trace's Python part lies in the payload ring, before any other payload of that trace:
//!
//! ```text
//! | frames, innermost first: key, place | descriptions of the code objects that are new |
//! ```
//!
//! A code object may be freed, and its process gone, before the reader looks. So its names travel
//! with the first sample that has it, and frames refer to it by a key that depends on those names.

use core::mem::size_of;

/// Processes with an interpreter, in one session. Those whose ids are close may find less room.
pub const MAX_PYTHON_PROCESSES: usize = 4096;
/// Python frames in a trace, with those that only mark a call of the eval loop.
pub const MAX_PYTHON_FRAMES: usize = 512;
/// The size of a trace's Python part.
pub const MAX_PYTHON_BYTES: usize = 64 << 10;
/// The smallest payload ring of a session with [`CONFIG_PYTHON`](super::CONFIG_PYTHON).
pub const MIN_PYTHON_PAYLOAD_BYTES: u32 = 256 << 10;
/// A field of a thread state, a frame or a code object lies within this many bytes of its start.
pub const MAX_PYTHON_OBJECT_BYTES: u32 = 256;
/// A code object that is in use is described again on each CPU after at most this many nanoseconds.
pub const PYTHON_DESCRIPTION_NS: u64 = 1 << 30;

/// A `style`: the process has no interpreter any more.
pub const PYTHON_NONE: u32 = 0;
/// A `style`, that of 3.10: each frame has its own call of the eval loop, and its instruction is a
/// 32-bit index of two-byte units.
pub const PYTHON_FRAME_OBJECTS: u32 = 1;
/// A `style`, that of 3.11: the mark is not zero in the first frame of a call of the eval loop.
pub const PYTHON_ENTRY_FLAG: u32 = 2;
/// A `style`, that of 3.12 and later: a call of the eval loop begins with a frame that has no code,
/// whose mark is 3 or more.
pub const PYTHON_ENTRY_FRAME: u32 = 3;

/// In a frame's place: it is the outermost frame of one call of the eval loop.
pub const PYTHON_IS_ENTRY: u64 = 1 << 32;
/// In a frame's place: it only marks such a call, and is no function's.
pub const PYTHON_NO_CODE: u64 = 1 << 33;

/// How many `offsets` a [`SysprofPython`] has. Those that no [`Field`] names are zero.
pub const N_PYTHON_OFFSETS: usize = 24;

/// The indices of [`SysprofPython::offsets`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Field {
    /// In the runtime: the first interpreter.
    FirstInterpreter,
    /// In an interpreter: the next one.
    NextInterpreter,
    /// In an interpreter: its first thread state.
    FirstThread,
    /// In a thread state: the next one.
    NextThread,
    /// In a thread state: its `pthread_t`, which is the thread pointer.
    ThreadId,
    /// In a thread state: its innermost frame, or what points to that.
    ThreadFrame,
    /// In what [`Self::ThreadFrame`] points to, with [`PYTHON_INDIRECT`]: the innermost frame.
    CFrameFrame,
    /// In a frame: its caller.
    FramePrevious,
    /// In a frame: its code object. The two lowest bits are ignored.
    FrameCode,
    /// In a frame: the instruction that it is at.
    FrameInstruction,
    /// In a frame: the byte that the style goes by.
    FrameMark,
    /// In a code object: its name, a string.
    CodeName,
    /// In a code object: its file's name, a string.
    CodeFile,
    /// In a code object: its line table, a bytes object.
    CodeLines,
    /// In a code object: its first line, 32 bits.
    CodeFirstLine,
    /// In a code object: its first instruction.
    CodeInstructions,
    /// In a compact ASCII string: its text.
    AsciiText,
    /// In any other compact string: its text.
    WideText,
}

/// A flag: a thread state leads to its frame through one more pointer, as in 3.11 and 3.12.
pub const PYTHON_INDIRECT: u32 = 1 << 0;

/// The argument of [`IOCTL_SET_PYTHON`](super::IOCTL_SET_PYTHON): the interpreter of one process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SysprofPython {
    /// The process, by its id in the session's pid namespace.
    pub pid: u32,
    /// One of the styles, such as [`PYTHON_ENTRY_FLAG`].
    pub style: u32,
    /// [`PYTHON_INDIRECT`], or zero.
    pub flags: u32,
    /// Zero.
    pub padding: u32,
    /// The address of `_PyRuntime`.
    pub runtime: u64,
    /// The address of `PyCode_Type`. Anything of another type is no code object.
    pub code_type: u64,
    /// Goes into every key. A random one keeps a process from naming another's code.
    pub salt: u64,
    /// In bytes, by [`Field`].
    pub offsets: [u16; N_PYTHON_OFFSETS],
}

/// The size of a [`SysprofPython`] in words.
pub const PYTHON_WORDS: usize = size_of::<SysprofPython>() / 8;

impl SysprofPython {
    /// The offset of a field.
    #[inline(always)]
    pub fn offset(&self, field: Field) -> usize {
        self.offsets[field as usize].into()
    }

    /// The structure whose memory is these words.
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

    /// Whether the module takes it.
    pub fn is_valid(&self) -> bool {
        use Field::*;
        let is_near = |field, size| {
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
        ];
        let is_index = self.style == PYTHON_FRAME_OBJECTS;
        let unused = &self.offsets[WideText as usize + 1..];
        (1..=i32::MAX as u32).contains(&self.pid)
            && self.style <= PYTHON_ENTRY_FRAME
            && self.flags & !PYTHON_INDIRECT == 0
            && self.padding == 0
            && pointers.into_iter().all(|field| is_near(field, 8))
            && is_near(FrameInstruction, if is_index { 4 } else { 8 })
            && is_near(FrameMark, 1)
            && is_near(CodeFirstLine, 4)
            && unused.iter().all(|&offset| offset == 0)
    }
}

/// A [`SysprofPythonPart`]'s `end`: the outermost frame was reached.
pub const PYTHON_END_WHOLE: u8 = 0;
/// A [`SysprofPythonPart`]'s `end`: there were more than [`MAX_PYTHON_FRAMES`].
pub const PYTHON_END_FULL: u8 = 1;
/// A [`SysprofPythonPart`]'s `end`: a frame could not be read or made no sense, so none is given.
pub const PYTHON_END_BROKEN: u8 = 2;

/// Where a trace's Python part is. With [`SAMPLE_PYTHON`](super::SAMPLE_PYTHON) it lies in the
/// sample's last two `reserved` words.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SysprofPythonPart {
    /// Where it starts, before taking it modulo the payload ring's size.
    pub payload: u64,
    /// The size of the descriptions that follow the frames.
    pub description_bytes: u32,
    /// How many frames it has, of two words each.
    pub n_frames: u16,
    /// One of `PYTHON_END_*`.
    pub end: u8,
    /// Zero.
    pub padding: u8,
}

impl SysprofPythonPart {
    /// The size of the frames and the descriptions.
    #[inline]
    pub fn bytes(&self) -> usize {
        usize::from(self.n_frames) * 16 + self.description_bytes as usize
    }
}

/// The start of a code object's description. Its name, its file's name and its line table follow,
/// each padded to a multiple of 8 bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SysprofPythonCode {
    /// What frames call it. Never 0, which is the key of code whose names could not be read.
    pub key: u64,
    /// The line at which it is defined.
    pub first_line: u32,
    /// The process's `style`, which says how the line table is encoded.
    pub style: u16,
    /// The bytes in a character of the name: 1, 2 or 4.
    pub name_width: u8,
    /// The same for the file's name.
    pub file_width: u8,
    /// The size of the name.
    pub name_bytes: u16,
    /// The size of the file's name.
    pub file_bytes: u16,
    /// The size of as much of the line table as was copied.
    pub line_bytes: u32,
}

/// The size of a [`SysprofPythonCode`] in words.
pub const PYTHON_CODE_WORDS: usize = size_of::<SysprofPythonCode>() / 8;

impl SysprofPythonCode {
    /// Its memory.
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

    /// The structure whose memory is these words.
    pub fn from_words([key, first, sizes]: [u64; PYTHON_CODE_WORDS]) -> Self {
        Self {
            key,
            first_line: first as u32,
            style: (first >> 32) as u16,
            name_width: (first >> 48) as u8,
            file_width: (first >> 56) as u8,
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
