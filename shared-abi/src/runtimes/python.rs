// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Walks one thread's CPython frames, and describes the code objects that they refer to. A
//! description holds the name, file name and line table, and a frame refers to it by a hashed key.
//!
//! ```text
//! _PyRuntime -> interpreter -> thread state -> frame -> frame -> ..
//!                   |               |            `-> code object -> name, file, line table
//!                  next            next
//! ```
//!
//! The frames cannot change meanwhile: the kernel module runs this in IRQ or NMI context on the
//! sampled thread, and the perf backend while that thread is off its CPU. The process controls
//! every value read, so all loops are bounded and nothing can panic.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::super::python::*;

/// A `pthread_t` is the address of `struct pthread`. On x86-64 it equals the thread pointer. On
/// arm64 the struct ends at the thread pointer; in glibc and musl its size is below this limit, and
/// two threads' structs are always further apart.
const MAX_ID_BELOW_THREAD_POINTER: u64 = if cfg!(target_arch = "aarch64") {
    3072
} else {
    0
};
/// Offsets of the thread ID in musl's and in glibc's `struct pthread`. At musl's offset, glibc has a
/// random guard value on x86-64, and padding on arm64.
const TID_OFFSETS: [u64; 2] = if cfg!(target_arch = "aarch64") {
    [0x20, 0xd0]
} else {
    [0x30, 0x2d0]
};
/// Maximum interpreters and thread states visited in one search.
pub const MAX_SEARCH_STEPS: usize = 1024;
/// Budget of user memory copies per walk: enough for a full search and the deepest stack.
pub const MAX_COPIES: usize = 4096;
/// Budget cost of a copy that faults on a non-present page.
pub const FAILED_COPY_COST: usize = 64;
/// Part of the copy budget that is reserved for frames. Descriptions can wait for a later walk.
const FRAME_COPY_RESERVE: usize = 5 * MAX_PYTHON_FRAMES;
/// Longer names are truncated.
const MAX_TEXT_BYTES: usize = 512;
/// Longer line tables are truncated.
const MAX_LINE_BYTES: usize = 16 << 10;

const OBJECT_WORDS: usize = MAX_PYTHON_OBJECT_BYTES as usize / 8;
const STRING_WORDS: usize = OBJECT_WORDS + MAX_TEXT_BYTES / 8;
const FRAME_WORDS: usize = 2 * MAX_PYTHON_FRAMES;
const DESCRIPTION_WORDS: usize = MAX_PYTHON_BYTES / 8 - FRAME_WORDS;
const SENT_KEY_SLOTS: usize = 4096;
const THREAD_SLOTS: usize = 64;
const CACHE_SLOTS: usize = 8;

// These are the same in every CPython version, as `scripts/python-offsets` asserts. A long header
// moves the four offsets by `LONG_HEADER_BYTES`.
const TYPE_OFFSET: usize = 8;
const SIZE_OFFSET: usize = 16;
const STRING_STATE_OFFSET: usize = 32;
const BYTES_DATA_OFFSET: usize = 32;
const LONG_HEADER_BYTES: usize = 16;
/// Bits of a string's state after `interned`. The lowest three are the bytes per character.
const STRING_IS_COMPACT: u64 = 1 << 3;
const STRING_IS_ASCII: u64 = 1 << 4;
/// Offset of the first entry in a code object's array of bytecode copies.
const COPIES_DATA_OFFSET: u64 = 8;
/// Lowest value of a frame's `owner` that marks a shim frame, which only enters the eval loop.
const FIRST_ENTRY_OWNER: u8 = 3;

/// Most strings are this short, and so are read with their header in one copy.
const USUAL_NAME_WORDS: usize = 3;
const USUAL_FILE_WORDS: usize = 8;

/// Size of the per-CPU workspace, which persists between walks and must start zeroed.
pub const WORKSPACE_WORDS: usize =
    OBJECT_WORDS + STRING_WORDS + FRAME_WORDS + DESCRIPTION_WORDS + SENT_KEY_SLOTS + THREAD_SLOTS;

/// Identifies the thread to walk.
#[derive(Clone, Copy)]
enum Thread {
    Pointer(u64),
    /// The ID in the thread's own PID namespace.
    Id(u32),
}

/// A thread's frame list runs from `innermost` up to `end`, which is a sentinel frame or null.
#[derive(Clone, Copy)]
struct FrameList {
    innermost: u64,
    end: u64,
}

/// The result of a walk.
pub struct Walked<'a> {
    /// Two words per frame: the code object's key, and the bytecode offset with flags.
    pub frames: &'a [AtomicU64],
    /// Descriptions of the code objects that this workspace has not described recently.
    pub descriptions: &'a [AtomicU64],
    /// Why the walk ended: one of `PYTHON_END_*`.
    pub end: u8,
}

/// State of one walk. `read` copies words from a user address and returns how many were readable.
pub struct Walk<'a, F> {
    layout: &'a SysprofPython,
    read: F,
    copies_left: usize,
    /// Bytes by which an object's header is longer than in a build with the GIL.
    extra_header: usize,
    /// Changes whenever all code objects must be described again.
    epoch: u64,
    object: &'a [AtomicU64; OBJECT_WORDS],
    string: &'a [AtomicU64; STRING_WORDS],
    frames: &'a [AtomicU64; FRAME_WORDS],
    descriptions: &'a [AtomicU64; DESCRIPTION_WORDS],
    /// Words used in `descriptions`.
    description_words: usize,
    /// Keys already described, each tagged with its epoch.
    sent_keys: &'a [AtomicU64; SENT_KEY_SLOTS],
    /// Cache of thread state addresses, indexed by a hash of the thread pointer.
    threads: &'a [AtomicU64; THREAD_SLOTS],
    /// Nothing that this thread's frames refer to can be freed during the walk, so these two caches
    /// can identify objects by address.
    codes: HashCache,
    files: HashCache,
}

/// A direct-mapped cache from an object's address to its hash.
#[derive(Default)]
struct HashCache([(u64, u64); CACHE_SLOTS]);

impl HashCache {
    #[inline(always)]
    fn slot(&mut self, address: u64) -> &mut (u64, u64) {
        &mut self.0[hash_index(address, CACHE_SLOTS)]
    }
}

struct Text<'a> {
    /// The last word is zero-padded.
    words: &'a [AtomicU64],
    bytes: usize,
    width: u8,
}

#[derive(Clone, Copy)]
struct Code {
    name: u64,
    file: u64,
    lines: u64,
    first_line: u32,
}

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

#[inline(always)]
fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value).wrapping_mul(GOLDEN_RATIO);
    product ^ (product >> 32)
}

#[inline(always)]
fn hash_index(value: u64, slots: usize) -> usize {
    (value.wrapping_mul(GOLDEN_RATIO) >> 40) as usize % slots
}

/// Returns the word at `offset` in a copied object, or its upper bytes if `offset` is unaligned.
#[inline(always)]
fn field(object: &[AtomicU64; OBJECT_WORDS], offset: usize) -> u64 {
    object[offset / 8 % OBJECT_WORDS].load(Relaxed) >> (offset % 8 * 8)
}

/// Copies `words` to the start of `out`, and returns the rest of `out`.
fn append<'a>(out: &'a [AtomicU64], words: &[AtomicU64]) -> Option<&'a [AtomicU64]> {
    let (slots, rest) = out.split_at_checked(words.len())?;
    for (slot, word) in slots.iter().zip(words) {
        slot.store(word.load(Relaxed), Relaxed);
    }
    Some(rest)
}

impl<'a, F: FnMut(u64, &[AtomicU64]) -> usize> Walk<'a, F> {
    /// Returns `None` if `workspace` is shorter than [`WORKSPACE_WORDS`]. `now` is in nanoseconds.
    #[inline(always)]
    pub fn new(
        layout: &'a SysprofPython,
        workspace: &'a [AtomicU64],
        now: u64,
        read: F,
    ) -> Option<Self> {
        let (object, rest) = workspace.get(..WORKSPACE_WORDS)?.split_first_chunk()?;
        let (string, rest) = rest.split_first_chunk()?;
        let (threads, rest) = rest.split_first_chunk()?;
        let (frames, rest) = rest.split_first_chunk()?;
        let (descriptions, rest) = rest.split_first_chunk()?;
        Some(Self {
            layout,
            read,
            copies_left: MAX_COPIES,
            extra_header: LONG_HEADER_BYTES * usize::from(layout.flags & PYTHON_LONG_HEADER != 0),
            epoch: now / PYTHON_DESCRIPTION_NS,
            object,
            string,
            frames,
            descriptions,
            description_words: 0,
            sent_keys: rest.first_chunk()?,
            threads,
            codes: HashCache::default(),
            files: HashCache::default(),
        })
    }

    /// Walks the frames of the thread with this thread pointer. Returns `None` if it has none.
    #[inline(always)]
    pub fn of_thread(self, pointer: u64) -> Option<Walked<'a>> {
        let cached_state = &self.threads[hash_index(pointer ^ self.layout.salt, THREAD_SLOTS)];
        self.walk(Thread::Pointer(pointer), cached_state)
    }

    /// Like [`Self::of_thread`], given the thread's ID in its own PID namespace. `cached_state`
    /// keeps the address of its thread state between walks, and starts as 0.
    pub fn of_thread_id(self, id: u32, cached_state: &AtomicU64) -> Option<Walked<'a>> {
        self.walk(Thread::Id(id), cached_state)
    }

    #[inline(always)]
    fn walk(mut self, thread: Thread, cached_state: &AtomicU64) -> Option<Walked<'a>> {
        let cached = self.thread_state(cached_state.load(Relaxed), thread);
        let list = match cached.and_then(|(_, list)| list) {
            Some(list) => list,
            None => {
                let (state, list) = self.search(thread)?;
                cached_state.store(state, Relaxed);
                if let Thread::Id(_) = thread {
                    // This search takes three copies per state, and does not run in an IRQ.
                    self.copies_left = MAX_COPIES;
                }
                list
            }
        };
        let (words, end) = self.frames(list).unwrap_or_else(|| {
            // The cached thread state may have been freed.
            cached_state.store(0, Relaxed);
            (0, PYTHON_END_BROKEN)
        });
        Some(Walked {
            frames: self.frames.get(..words)?,
            // Return these even after a failed walk, because they are marked as sent.
            descriptions: self.descriptions.get(..self.description_words)?,
            end,
        })
    }

    /// Copies user memory. Once the budget is spent all copies fail, so the walk ends as broken.
    #[inline(always)]
    fn copy(&mut self, address: u64, into: &[AtomicU64]) -> usize {
        let Some(left) = self.copies_left.checked_sub(1) else {
            return 0;
        };
        self.copies_left = left;
        let copied = (self.read)(address, into);
        if copied < into.len() {
            self.copies_left = left.saturating_sub(FAILED_COPY_COST - 1);
        }
        copied
    }

    /// Copies an object to `self.object`, up to and including the field at offset `last_offset`.
    #[inline(always)]
    fn load_object(&mut self, address: u64, last_offset: usize) -> Option<()> {
        let into = &self.object[..=last_offset / 8 % OBJECT_WORDS];
        (address != 0 && self.copy(address, into) == into.len()).then_some(())
    }

    #[inline(always)]
    fn get(&self, name: Field) -> u64 {
        field(self.object, self.layout.offset(name))
    }

    #[inline(always)]
    fn max_offset<const N: usize>(&self, fields: [Field; N]) -> usize {
        let offsets = fields.into_iter().map(|name| self.layout.offset(name));
        offsets.fold(0, usize::max)
    }

    #[inline(always)]
    fn read_word(&mut self, address: u64) -> Option<u64> {
        self.load_object(address, 0)?;
        Some(field(self.object, 0))
    }

    /// Reads one pointer field, without copying the rest of a possibly large struct.
    #[inline(always)]
    fn read_pointer(&mut self, address: u64, name: Field) -> Option<u64> {
        self.read_word(address.wrapping_add(self.layout.offset(name) as u64))
    }

    /// Returns whether the `pthread_t` belongs to `thread`.
    #[inline(always)]
    fn is_thread(&mut self, pthread: u64, thread: Thread) -> bool {
        match thread {
            Thread::Pointer(pointer) => {
                (0..=MAX_ID_BELOW_THREAD_POINTER).contains(&pointer.wrapping_sub(pthread))
            }
            Thread::Id(id) => {
                let mut id_at = |offset| Some(self.read_word(pthread.wrapping_add(offset))? as u32);
                pthread != 0 && TID_OFFSETS.into_iter().any(|it| id_at(it) == Some(id))
            }
        }
    }

    /// Returns the next thread state, and this state's frames if it has any and is `thread`'s.
    #[inline(always)]
    fn thread_state(&mut self, state: u64, thread: Thread) -> Option<(u64, Option<FrameList>)> {
        use Field::*;
        let last = self.max_offset([NextThread, ThreadId, ThreadFrame, ThreadBaseFrame]);
        self.load_object(state, last)?;
        let next = self.get(NextThread);
        let mut innermost = self.get(ThreadFrame);
        let end = match self.layout.offset(ThreadBaseFrame) {
            0 => 0,
            _ => self.get(ThreadBaseFrame),
        };
        if !self.is_thread(self.get(ThreadId), thread) {
            return Some((next, None));
        }
        if self.layout.flags & PYTHON_INDIRECT != 0 {
            innermost = self.read_pointer(innermost, CFrameFrame).unwrap_or(0);
        }
        let has_frames = innermost != 0 && innermost != end;
        Some((next, has_frames.then_some(FrameList { innermost, end })))
    }

    /// Finds the thread's state and frames. Skips states without a frame, because a new thread's
    /// state has its creator's ID until the thread runs.
    #[inline(never)]
    fn search(&mut self, thread: Thread) -> Option<(u64, FrameList)> {
        let mut interpreter = self.read_pointer(self.layout.runtime, Field::FirstInterpreter)?;
        let mut state = 0;
        for _ in 0..MAX_SEARCH_STEPS {
            if state != 0 {
                match self.thread_state(state, thread)? {
                    (_, Some(list)) => return Some((state, list)),
                    (next, None) => state = next,
                }
            } else if interpreter != 0 {
                state = self.read_pointer(interpreter, Field::FirstThread)?;
                interpreter = self.read_pointer(interpreter, Field::NextInterpreter)?;
            } else {
                break;
            }
        }
        None
    }

    /// Writes the frames, innermost first. Returns the word count and a `PYTHON_END_*`.
    #[inline(always)]
    fn frames(&mut self, list: FrameList) -> Option<(usize, u8)> {
        use Field::*;
        let style = self.layout.style;
        let last = self.max_offset([
            FramePrevious,
            FrameCode,
            FrameInstruction,
            FrameMark,
            FrameCopyIndex,
        ]);
        let mut frame = list.innermost;
        let out = self.frames;
        for index in 0..MAX_PYTHON_FRAMES {
            self.load_object(frame, last)?;
            frame = self.get(FramePrevious);
            let code = self.get(FrameCode) & !3;
            let instruction = self.get(FrameInstruction);
            let mark = self.get(FrameMark) as u8;
            let (key, position) = if style == PYTHON_ENTRY_FRAME && mark >= FIRST_ENTRY_OWNER {
                (0, PYTHON_IS_ENTRY | PYTHON_NO_CODE)
            } else {
                let bytecode = self.bytecode(code)?;
                let (offset, is_entry) = match style {
                    PYTHON_FRAME_OBJECTS => (instruction << 1, true),
                    PYTHON_ENTRY_FLAG => (instruction.wrapping_sub(bytecode), mark != 0),
                    _ => (instruction.wrapping_sub(bytecode), false),
                };
                let flags = if is_entry { PYTHON_IS_ENTRY } else { 0 };
                (self.key(code)?, u64::from(offset as u32) | flags)
            };
            out[2 * index].store(key, Relaxed);
            out[2 * index + 1].store(position, Relaxed);
            // A greenlet's frames may end at null even if there is a sentinel.
            if frame == 0 || frame == list.end {
                return Some((2 * index + 2, PYTHON_END_WHOLE));
            }
        }
        Some((FRAME_WORDS, PYTHON_END_FULL))
    }

    /// Returns the address of the bytecode that the frame in `self.object` executes.
    #[inline(always)]
    fn bytecode(&mut self, code: u64) -> Option<u64> {
        use Field::*;
        if self.layout.offset(CodeCopies) != 0 {
            let index = u64::from(self.get(FrameCopyIndex) as u32);
            // Index 0 is the code object's own bytecode.
            if index != 0 {
                let copies = self.read_pointer(code, CodeCopies)?;
                return self.read_word(copies.wrapping_add(COPIES_DATA_OFFSET + 8 * index));
            }
        }
        Some(code.wrapping_add(self.layout.offset(CodeInstructions) as u64))
    }

    /// Returns a code object's key, and describes it if new. Returns `None` if the object at
    /// `address` is not a code object.
    #[inline(always)]
    fn key(&mut self, address: u64) -> Option<u64> {
        use Field::*;
        let (cached_address, key) = *self.codes.slot(address);
        if cached_address == address && address != 0 {
            return Some(key);
        }
        let last = self.max_offset([CodeName, CodeFile, CodeLines, CodeFirstLine]);
        self.load_object(address, last.max(SIZE_OFFSET + self.extra_header))?;
        if field(self.object, TYPE_OFFSET + self.extra_header) != self.layout.code_type {
            return None;
        }
        let code = Code {
            name: self.get(CodeName),
            file: self.get(CodeFile),
            lines: self.get(CodeLines),
            first_line: self.get(CodeFirstLine) as u32,
        };
        // This field holds the instruction count, or in 3.10 the argument count.
        let size = field(self.object, SIZE_OFFSET + self.extra_header);
        let key = self.compute_key(code, size).unwrap_or(0);
        *self.codes.slot(address) = (address, key);
        Some(key)
    }

    /// Computes a code object's key. The allocator immediately reuses the addresses of freed code
    /// objects and strings, so the key hashes the name and file name, which every walk rereads.
    #[inline(always)]
    fn compute_key(&mut self, code: Code, size: u64) -> Option<u64> {
        let (cached_address, mut file_hash) = *self.files.slot(code.file);
        if cached_address != code.file {
            file_hash = self.hash(self.layout.salt, code.file, USUAL_FILE_WORDS)?;
            *self.files.slot(code.file) = (code.file, file_hash);
        }
        let size_and_line = (size << 32) | u64::from(code.first_line);
        let seed = mix(mix(file_hash, size_and_line), code.lines);
        let key = self.hash(seed, code.name, USUAL_NAME_WORDS)? | 1;
        // `sent_keys` is two-way associative. Otherwise two keys in one stack could evict each
        // other on every walk.
        let index = hash_index(key, SENT_KEY_SLOTS);
        let [newer, older] = [index & !1, index | 1].map(|index| &self.sent_keys[index]);
        let tag = key.wrapping_add(self.epoch << 1);
        let is_sent = newer.load(Relaxed) == tag || older.load(Relaxed) == tag;
        let may_describe = self.copies_left > FRAME_COPY_RESERVE;
        if !is_sent && may_describe && self.describe(key, code).is_some() {
            older.store(newer.load(Relaxed), Relaxed);
            newer.store(tag, Relaxed);
        }
        Some(key)
    }

    #[inline(always)]
    fn hash(&mut self, seed: u64, string: u64, usual_words: usize) -> Option<u64> {
        let text = self.text(string, usual_words)?;
        let words = text.words.iter().map(|word| word.load(Relaxed));
        Some(words.fold(seed, mix))
    }

    /// Copies a compact string to `self.string`. Only `str` subclasses are not compact.
    #[inline(always)]
    fn text(&mut self, address: u64, usual_words: usize) -> Option<Text<'a>> {
        let ascii_start = self.layout.offset(Field::AsciiText) / 8;
        let copied = self.copy(address, self.string.get(..ascii_start + usual_words)?);
        let header = self.string.get(..copied)?;
        let word_at =
            |offset: usize| Some(header.get((offset + self.extra_header) / 8)?.load(Relaxed));
        let has_interned_byte = self.layout.flags & PYTHON_INTERNED_BYTE != 0;
        let state = word_at(STRING_STATE_OFFSET)? >> if has_interned_byte { 8 } else { 2 };
        let length = word_at(SIZE_OFFSET)?;
        let width = state & 7;
        if state & STRING_IS_COMPACT == 0 || !width.is_power_of_two() {
            return None;
        }
        let start = if state & STRING_IS_ASCII != 0 {
            ascii_start
        } else {
            self.layout.offset(Field::WideText) / 8
        };
        let bytes = length.saturating_mul(width).min(MAX_TEXT_BYTES as u64) as usize;
        let with_header = self.string.get(..start + bytes.div_ceil(8))?;
        if with_header.len() > copied && self.copy(address, with_header) != with_header.len() {
            return None;
        }
        let words = with_header.get(start..)?;
        if let Some(last) = words.last().filter(|_| bytes % 8 != 0) {
            let text_bits = !(u64::MAX << (bytes % 8 * 8));
            last.store(last.load(Relaxed) & text_bits, Relaxed);
        }
        Some(Text {
            words,
            bytes,
            width: width as u8,
        })
    }

    /// Appends a code object's description if it fits. Otherwise a later walk appends it.
    #[cold]
    #[inline(never)]
    fn describe(&mut self, key: u64, code: Code) -> Option<()> {
        let out = self.descriptions.get(self.description_words..)?;
        let (header, out) = out.split_first_chunk::<PYTHON_CODE_WORDS>()?;
        let name = self.text(code.name, USUAL_NAME_WORDS)?;
        let out = append(out, name.words)?;
        let file = self.text(code.file, USUAL_FILE_WORDS)?;
        let out = append(out, file.words)?;

        // The line table's page is not present if the process has never touched it.
        let has_lines = self
            .load_object(code.lines, SIZE_OFFSET + self.extra_header)
            .is_some();
        let size =
            field(self.object, SIZE_OFFSET + self.extra_header).min(MAX_LINE_BYTES as u64) as usize;
        let line_bytes = if has_lines { size } else { 0 };
        let into = out.get(..line_bytes.div_ceil(8))?;
        let data = code
            .lines
            .wrapping_add((BYTES_DATA_OFFSET + self.extra_header) as u64);
        let copied = self.copy(data, into).min(into.len());
        let description = SysprofPythonCode {
            key,
            first_line: code.first_line,
            style: self.layout.style as u16,
            name_width: name.width,
            file_width: file.width,
            name_bytes: name.bytes as u16,
            file_bytes: file.bytes as u16,
            line_bytes: line_bytes.min(copied * 8) as u32,
        };
        for (slot, word) in header.iter().zip(description.to_words()) {
            slot.store(word, Relaxed);
        }
        self.description_words = DESCRIPTION_WORDS - out.len() + copied;
        Some(())
    }
}
