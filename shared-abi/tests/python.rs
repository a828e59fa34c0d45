//! Tests the CPython frame walker on synthetic heaps.
//!
//! A walk returns two words per frame: a key that identifies the code object, and a bytecode
//! offset. It also describes (sends the names and line table of) each code object whose key is new.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sysprof_abi::python::*;
use sysprof_abi::runtimes::python::{
    Walk, FAILED_COPY_COST, MAX_COPIES, MAX_SEARCH_STEPS, WORKSPACE_WORDS,
};

const BASE: u64 = 0x10_0000;
const THREAD: u64 = 0x7f00_1234;
const CODE_TYPE: u64 = 0x7777;
const COMPACT_ASCII: u64 = 0x64;

struct Heap {
    words: Vec<u64>,
    layout: SysprofPython,
    workspace: Vec<AtomicU64>,
    now: u64,
    reads: Cell<usize>,
}

#[derive(Debug, PartialEq)]
struct WalkResult {
    frames: Vec<[u64; 2]>,
    descriptions: Vec<u64>,
    end: u8,
}

impl Heap {
    /// Creates a heap that starts with the runtime and its only interpreter.
    fn new() -> Self {
        let mut layout = SysprofPython {
            pid: 1,
            style: PYTHON_ENTRY_FRAME,
            runtime: BASE,
            code_type: CODE_TYPE,
            ..SysprofPython::default()
        };
        for (field, offset) in [
            (Field::FirstThread, 8),
            (Field::ThreadId, 8),
            (Field::ThreadFrame, 16),
            (Field::FrameCode, 8),
            (Field::FrameInstruction, 16),
            (Field::FrameMark, 25),
            (Field::CodeName, 24),
            (Field::CodeFile, 32),
            (Field::CodeLines, 40),
            (Field::CodeFirstLine, 52),
            (Field::CodeInstructions, 56),
            (Field::AsciiText, 40),
            (Field::WideText, 56),
        ] {
            layout.offsets[field as usize] = offset;
        }
        assert!(layout.is_valid());
        Self {
            words: vec![BASE + 8, 0, 0],
            layout,
            workspace: (0..WORKSPACE_WORDS).map(|_| AtomicU64::new(0)).collect(),
            now: 0,
            reads: Cell::new(0),
        }
    }

    fn add(&mut self, words: &[u64]) -> u64 {
        let address = BASE + 8 * self.words.len() as u64;
        self.words.extend(words);
        address
    }

    fn word(&mut self, address: u64) -> &mut u64 {
        &mut self.words[(address - BASE) as usize / 8]
    }

    /// Adds a string whose padding bytes are garbage.
    fn string(&mut self, text: &str) -> u64 {
        let address = self.add(&[1, 0, text.len() as u64, 0, COMPACT_ASCII]);
        for chunk in text.as_bytes().chunks(8) {
            let mut bytes = [0xee; 8];
            bytes[..chunk.len()].copy_from_slice(chunk);
            self.words.push(u64::from_le_bytes(bytes));
        }
        address
    }

    fn code(&mut self, name: &str) -> u64 {
        let name = self.string(name);
        let file = self.string("a.py");
        let lines = self.add(&[1, 0, 2, 0, 0x0180]);
        self.add(&[1, CODE_TYPE, 9, name, file, lines, 7 << 32])
    }

    fn frame(&mut self, previous: u64, code: u64, offset: u64) -> u64 {
        self.add(&[previous, code, code + 56 + offset, 0])
    }

    /// Adds a shim frame, which marks a call of the eval loop and has no code.
    fn entry_frame(&mut self, previous: u64) -> u64 {
        self.add(&[previous, 0, 0, 3 << 8])
    }

    fn thread(&mut self, id: u64, frame: u64) -> u64 {
        let state = self.add(&[self.words[2], id, frame]);
        self.words[2] = state;
        state
    }

    fn walk(&self) -> Option<WalkResult> {
        let read = |address: u64, into: &[AtomicU64]| {
            self.reads.set(self.reads.get() + 1);
            let index = address.wrapping_sub(BASE) as usize / 8;
            let words = self.words.get(index..).unwrap_or_default();
            let pairs = into.iter().zip(words);
            pairs.map(|(to, &word)| to.store(word, Relaxed)).count()
        };
        let walk = Walk::new(&self.layout, &self.workspace, self.now, read).unwrap();
        let walked = walk.of_thread(THREAD)?;
        let copy =
            |words: &[AtomicU64]| words.iter().map(|it| it.load(Relaxed)).collect::<Vec<_>>();
        let frames = copy(walked.frames);
        Some(WalkResult {
            frames: frames.chunks(2).map(|it| [it[0], it[1]]).collect(),
            descriptions: copy(walked.descriptions),
            end: walked.end,
        })
    }
}

/// Returns a heap whose thread is in one function, and the addresses of that frame and its code.
fn in_function(name: &str) -> (Heap, u64, u64) {
    let mut heap = Heap::new();
    let code = heap.code(name);
    let entry = heap.entry_frame(0);
    let frame = heap.frame(entry, code, 6);
    heap.thread(THREAD, frame);
    (heap, frame, code)
}

#[test]
fn code_is_described_once_per_epoch() {
    let (mut heap, ..) = in_function("work");
    let first = heap.walk().unwrap();
    let key = first.frames[0][0];
    assert_eq!(first.end, PYTHON_END_WHOLE);
    let entry_frame = [0, PYTHON_IS_ENTRY | PYTHON_NO_CODE];
    assert_eq!(first.frames, [[key, 6], entry_frame]);
    let header = SysprofPythonCode {
        key,
        first_line: 7,
        style: PYTHON_ENTRY_FRAME as u16,
        name_width: 1,
        file_width: 1,
        name_bytes: 4,
        file_bytes: 4,
        line_bytes: 2,
    };
    let texts = [*b"work\0\0\0\0", *b"a.py\0\0\0\0"].map(u64::from_le_bytes);
    let description = [&header.to_words()[..], &texts, &[0x0180]].concat();
    assert_eq!(first.descriptions, description);
    assert_eq!(SysprofPythonCode::from_words(header.to_words()), header);

    assert_eq!(heap.walk().unwrap().descriptions, []);
    heap.now += PYTHON_DESCRIPTION_NS;
    assert_eq!(heap.walk().unwrap(), first);
}

#[test]
fn code_at_a_reused_address_gets_a_new_key() {
    let long = "a name that takes more than the first copy holds ";
    for [old, new] in [
        ["f1", "f2"].map(String::from),
        ["1", "2"].map(|it| [long, it].concat()),
    ] {
        let (mut heap, ..) = in_function(&old);
        let before = heap.walk().unwrap();
        heap.words = in_function(&new).0.words;
        let after = heap.walk().unwrap();
        assert_ne!(before.frames[0], after.frames[0]);
        assert_eq!(after.descriptions[0], after.frames[0][0]);
    }
}

#[test]
fn other_threads_and_frameless_thread_states_are_skipped() {
    let (mut heap, frame, _) = in_function("f");
    let own_state = heap.words[2];
    let entry = heap.entry_frame(0);
    heap.thread(THREAD + 1, entry);
    heap.thread(THREAD, 0);
    assert_eq!(heap.walk().unwrap().frames.len(), 2);
    // The cached thread state now belongs to another thread.
    *heap.word(own_state + 8) = THREAD + 2;
    assert_eq!(heap.walk(), None);
    heap.thread(THREAD, frame);
    assert_eq!(heap.walk().unwrap().frames.len(), 2);
}

#[test]
fn a_sentinel_frame_ends_the_stack_and_is_not_a_frame() {
    let mut heap = Heap::new();
    heap.layout.offsets[Field::ThreadBaseFrame as usize] = 24;
    let code = heap.code("f");
    let base = heap.entry_frame(0);
    let entry = heap.entry_frame(base);
    let frame = heap.frame(entry, code, 6);
    // The thread's first state belongs to an interpreter in which it runs nothing.
    for innermost in [frame, base] {
        heap.thread(THREAD, innermost);
        heap.add(&[base]);
    }
    assert_eq!(heap.walk().unwrap().frames.len(), 2);
}

#[test]
fn an_offset_is_relative_to_the_threads_copy_of_the_bytecode() {
    let mut heap = Heap::new();
    heap.layout.offsets[Field::CodeCopies as usize] = 56;
    heap.layout.offsets[Field::FrameCopyIndex as usize] = 28;
    let code = heap.code("f");
    heap.add(&[code + 64, 3, code + 56, 0x1000, 0x2000]);
    let caller = heap.frame(0, code, 4);
    let frame = heap.add(&[caller, code, 0x2006, 2 << 32]);
    heap.thread(THREAD, frame);
    let offsets: Vec<u64> = heap.walk().unwrap().frames.iter().map(|it| it[1]).collect();
    assert_eq!(offsets, [6, 4]);
}

#[test]
fn an_invalid_frame_discards_the_stack() {
    for corrupted in 0..3 {
        let (mut heap, frame, code) = in_function("f");
        *heap.word([frame, frame + 8, code + 8][corrupted]) = 8;
        let found = heap.walk().unwrap();
        assert_eq!((found.frames.len(), found.end), (0, PYTHON_END_BROKEN));
    }
}

#[test]
fn unreadable_names_leave_a_frame_without_a_key() {
    let (mut heap, _, code) = in_function("f");
    *heap.word(code + 24) = u64::MAX;
    let found = heap.walk().unwrap();
    assert_eq!((found.frames[0], found.end), ([0, 6], PYTHON_END_WHOLE));
}

#[test]
fn cyclic_lists_terminate() {
    let (mut heap, frame, _) = in_function("f");
    *heap.word(frame) = frame;
    let found = heap.walk().unwrap();
    assert_eq!(found.frames.len(), MAX_PYTHON_FRAMES);
    // The frame list is full, so the stack is truncated.
    assert_eq!(found.end, PYTHON_END_FULL);

    let mut heap = Heap::new();
    let state = heap.thread(THREAD + 1, 0);
    *heap.word(state) = state;
    assert_eq!(heap.walk(), None);
    assert!(heap.reads.get() <= 2 * MAX_SEARCH_STEPS + 2);
}

/// Builds a maximum-depth stack with a distinct code object per frame, each passed to `change`.
fn deepest_stack(change: impl Fn(&mut Heap, u64)) -> Heap {
    let mut heap = Heap::new();
    let mut frame = 0;
    for number in 0..MAX_PYTHON_FRAMES {
        let code = heap.code(&format!("f{number}"));
        change(&mut heap, code);
        frame = heap.frame(frame, code, 0);
    }
    heap.thread(THREAD, frame);
    heap.add(&[0; 64]);
    heap
}

#[test]
fn the_deepest_stack_fits_the_copy_budget() {
    let heap = deepest_stack(|_, _| {});
    let found = heap.walk().unwrap();
    assert_eq!(found.end, PYTHON_END_WHOLE);
    assert!(found.frames.iter().all(|&[key, _]| key != 0));
    assert!(heap.reads.get() <= MAX_COPIES);
}

#[test]
fn repeated_faults_exhaust_the_copy_budget() {
    let heap = deepest_stack(|heap, code| {
        let name = code + heap.layout.offset(Field::CodeName) as u64;
        *heap.word(name) = 8;
    });
    assert_eq!(heap.walk().unwrap().end, PYTHON_END_BROKEN);
    assert!(heap.reads.get() <= 4 * MAX_COPIES / FAILED_COPY_COST + 8);
}

#[test]
fn descriptions_that_do_not_fit_are_deferred() {
    let mut heap = Heap::new();
    let lines = heap.add(&[1, 0, u64::MAX, 0]);
    heap.add(&[0; 4096]);
    let mut frame = 0;
    for number in 0..10 {
        let code = heap.code(&format!("f{number}"));
        *heap.word(code + 40) = lines;
        frame = heap.frame(frame, code, 0);
    }
    heap.thread(THREAD, frame);
    let description_words = PYTHON_CODE_WORDS + 2 + 2048;
    let counts = [(); 5].map(|()| heap.walk().unwrap().descriptions.len() / description_words);
    assert_eq!(counts, [3, 3, 3, 1, 0]);
}

#[test]
fn random_heaps_and_layouts_never_panic_or_hang() {
    let seed = std::env::var("SYSPROF_TEST_SEED").map_or(0u64, |text| text.parse().unwrap());
    // A xorshift generator must not start at 0.
    let mut state = seed << 1 | 1;
    let mut random = move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state
    };
    let (mut heap, ..) = in_function("some function");
    let (words, layout) = (heap.words.clone(), heap.layout);
    let mut ends = [0; 3];
    for _ in 0..20_000 {
        heap.words.clone_from(&words);
        heap.layout = layout;
        heap.now = random();
        for _ in 0..3 {
            let inside = BASE + random() % (8 * words.len() as u64);
            let values = [
                inside & !7,
                inside,
                random(),
                random() % 300,
                !(random() % 64),
            ];
            heap.words[random() as usize % words.len()] = values[random() as usize % 5];
        }
        // A sample may read a layout while it is being rewritten.
        heap.layout.style = random() as u32 % 5;
        heap.layout.flags = [0, random() as u32][random() as usize % 2];
        heap.layout.offsets[random() as usize % N_PYTHON_OFFSETS] =
            random() as u16 >> (random() % 16);
        heap.reads.set(0);
        if let Some(found) = heap.walk() {
            assert!(found.frames.len() * 16 + found.descriptions.len() * 8 <= MAX_PYTHON_BYTES);
            ends[usize::from(found.end)] += 1;
        }
        assert!(heap.reads.get() <= MAX_COPIES);
    }
    assert!(ends.iter().all(|&count| count > 0), "{ends:?}");
}
