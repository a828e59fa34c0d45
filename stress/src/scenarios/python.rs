//! Samples fake CPython heaps that are cyclic, corrupt or being torn down.

use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;

use fastrand::Rng;
use sysprof_abi::protocol::{Shared, Word};
use sysprof_abi::python::*;
use sysprof_abi::{self as abi, Ring};

use super::stacks::KERNEL_TEXT;
use crate::session::{FAULTS, SWITCHES, Session, Settings, UNWIND_FLAGS, clock, errno};
use crate::sys::forged_regs::Registers;
use crate::sys::memory::{self, PAGE_WORDS, Region};
use crate::sys::process::Child;
use crate::sys::{self, UserPtr};
use crate::{Run, random_sleep};

const CODE_TYPE: u64 = 0x7777;
/// Size of each heap object.
const OBJECT_WORDS: usize = 8;
/// Indices of the thread state and the innermost frame among the heap objects.
const THREAD: usize = 2;
const FRAME: usize = 3;
const N_OBJECTS: usize = 8;

/// Two pages: a runtime, an interpreter, a thread state, two frames, code, a string and bytes.
struct Heap(Region);

impl Heap {
    fn at(&self, object: usize) -> u64 {
        self.0.address() + (object * OBJECT_WORDS * 8) as u64
    }

    fn word(&self, object: usize, index: usize) -> &AtomicU64 {
        &self.0.words()[object * OBJECT_WORDS + index]
    }

    fn fill(&self, thread: u64) {
        let at = |object| self.at(object);
        let objects: [&[u64]; N_OBJECTS] = [
            &[at(1)],
            &[0, at(THREAD)],
            &[0, thread, at(FRAME)],
            &[at(4), at(5), at(5), 0],
            &[0, at(5), at(5), 1],
            &[1, CODE_TYPE, 0, at(6), at(7), 1],
            &[1, 0, 1, 0, 0x64, 0x66],
            &[1, 0, 2, 0, 0x80],
        ];
        for (object, words) in objects.into_iter().enumerate() {
            for (index, &word) in words.iter().enumerate() {
                self.word(object, index).store(word, Relaxed);
            }
        }
    }

    fn corrupt(&self, random: &mut Rng) {
        let value = match random.u8(..6) {
            0 => random.u64(..),
            1 => random.u64(..300).wrapping_neg(),
            2 => random.u64(..300),
            3 => self.0.address() + random.u64(..self.0.bytes() as u64),
            _ => self.at(random.usize(..N_OBJECTS)),
        };
        let word = self.word(random.usize(..N_OBJECTS), random.usize(..6));
        word.store(value, Relaxed);
    }

    /// Returns a `SysprofPython` for this heap, as words.
    fn layout(&self, pid: u32, style: u32) -> [u64; PYTHON_WORDS] {
        let mut words = [0; PYTHON_WORDS];
        words[0] = u64::from(pid) | u64::from(style) << 32;
        words[2] = self.at(0);
        words[3] = CODE_TYPE;
        for (field, offset) in [
            (Field::FirstThread, 8),
            (Field::ThreadId, 8),
            (Field::ThreadFrame, 16),
            (Field::FrameCode, 8),
            (Field::FrameInstruction, 16),
            (Field::FrameMark, 24),
            (Field::CodeName, 24),
            (Field::CodeFile, 24),
            (Field::CodeLines, 32),
            (Field::CodeFirstLine, 40),
            (Field::AsciiText, 40),
            (Field::WideText, 56),
        ] {
            words[5 + field as usize / 4] |= offset << (field as usize % 4 * 16);
        }
        words
    }
}

fn set_python(session: &Session, words: [u64; PYTHON_WORDS]) -> i32 {
    let argument = Region::populated(1);
    argument.fill(words);
    let target = UserPtr::inside(&argument, 0);
    errno(sys::ioctl(&session.file, abi::IOCTL_SET_PYTHON, target))
}

/// Runs `body` on a new thread, and passes it that thread's thread pointer.
fn with_thread_pointer(body: impl FnOnce(u64) -> String + Send + 'static) -> String {
    let (sender, receiver) = mpsc::channel();
    let thread = thread::spawn(move || body(receiver.recv().unwrap()));
    sender.send(thread.as_pthread_t()).unwrap();
    thread.join().unwrap()
}

/// Returns the headers of the Python stacks in the rings of a stopped or idle session.
fn headers(session: &Session) -> Vec<SysprofPythonPart> {
    let mut headers = Vec::new();
    for (region, _) in &session.rings {
        let ring = Ring::new(region.words()).unwrap();
        let end = ring.produced().get();
        let numbers = end.saturating_sub(Ring::SLOTS)..end;
        let has_python = |&number: &u64| ring.sample(number).flags & abi::SAMPLE_PYTHON != 0;
        headers.extend(numbers.filter(has_python).map(|number| ring.python(number)));
    }
    headers.iter().for_each(check);
    headers
}

fn check(header: &SysprofPythonPart) {
    let n_frames = usize::from(header.n_frames);
    assert!(header.bytes() <= MAX_PYTHON_BYTES, "{header:?}");
    match header.end {
        PYTHON_END_WHOLE => assert!((1..=MAX_PYTHON_FRAMES).contains(&n_frames), "{header:?}"),
        // The frame list is full, so the stack is truncated.
        PYTHON_END_FULL => assert_eq!(n_frames, MAX_PYTHON_FRAMES),
        PYTHON_END_BROKEN => assert_eq!(n_frames, 0),
        _ => panic!("{header:?}"),
    }
}

fn header_of_fault(session: &mut Session) -> Option<SysprofPythonPart> {
    let mut traces = session.fault_with(Registers::default());
    let trace = traces.pop().expect("a fault's trace");
    let ring = Ring::new(session.rings[trace.cpu].0.words()).unwrap();
    let header = ring.python(trace.sample.sequence - 1);
    let header = (trace.sample.flags & abi::SAMPLE_PYTHON != 0).then_some(header);
    header.inspect(check)
}

/// Checks cyclic and invalid heaps with known results, then random heaps and layouts.
pub fn garbage(run: &Run) -> String {
    let mut random = run.random(0);
    let rounds = run.size(400, 10_000);
    with_thread_pointer(move |thread| {
        let heap = Heap(Region::populated(2));
        let settings = Settings::this_thread(&[FAULTS]).flags(abi::CONFIG_PYTHON);
        let mut session = Session::started(&settings);
        let pid = std::process::id();
        assert_eq!(set_python(&session, heap.layout(pid, PYTHON_ENTRY_FLAG)), 0);
        let mut status_after = |object, index, value| {
            heap.fill(thread);
            heap.word(object, index).store(value, Relaxed);
            header_of_fault(&mut session).map(|header| header.end)
        };
        assert_eq!(status_after(THREAD, 0, 0), Some(PYTHON_END_WHOLE));
        assert_eq!(
            status_after(FRAME, 0, heap.at(FRAME)),
            Some(PYTHON_END_FULL)
        );
        assert_eq!(status_after(FRAME, 0, KERNEL_TEXT), Some(PYTHON_END_BROKEN));
        assert_eq!(status_after(FRAME, 1, u64::MAX), Some(PYTHON_END_BROKEN));
        assert_eq!(status_after(THREAD, 1, thread + 4096), None);
        heap.word(THREAD, 0).store(heap.at(THREAD), Relaxed);
        assert_eq!(header_of_fault(&mut session), None);

        let mut by_status = [0; 3];
        for _ in 0..rounds {
            let mut layout = heap.layout(pid, random.u32(1..=3));
            assert_eq!(set_python(&session, layout), 0);
            if random.u8(..4) == 0 {
                layout[random.usize(1..PYTHON_WORDS)] ^= 1 << random.u32(..64);
                assert!(matches!(set_python(&session, layout), 0 | libc::EINVAL));
            }
            heap.fill(thread);
            for _ in 0..random.u8(1..6) {
                heap.corrupt(&mut random);
            }
            if let Some(header) = header_of_fault(&mut session) {
                by_status[usize::from(header.end)] += 1;
            }
        }
        let [complete, truncated, broken] = by_status;
        assert!(complete > 0 && broken > 0, "{by_status:?}");
        format!("{complete} complete, {truncated} truncated and {broken} broken walks")
    })
}

/// Processes with cyclic frames exit or are killed, while a second thread corrupts and discards the
/// heap and the parent rewrites their layouts.
pub fn exits(run: &Run) -> String {
    let mut random = run.random(0);
    let rounds = run.size(12, 200);
    with_thread_pointer(move |thread| {
        let heap = Heap(Region::populated(2));
        let settings = Settings::system(&[clock(300), SWITCHES]).stack(1024);
        let session = Session::started(&settings.flags(abi::CONFIG_PYTHON | UNWIND_FLAGS));
        let mut walks = 0;
        for round in 0..rounds {
            let mut own_random = random.fork();
            let exits_by_itself = round % 2 == 0;
            let child = Child::fork(|| {
                thread::scope(|scope| {
                    scope.spawn(|| {
                        for _ in 0..if exits_by_itself { 20 } else { u64::MAX } {
                            memory::discard(&heap.0.words()[..PAGE_WORDS]);
                            heap.fill(thread);
                            heap.word(FRAME, 0).store(heap.at(FRAME), Relaxed);
                            heap.corrupt(&mut own_random);
                            random_sleep(&mut own_random, 3000);
                        }
                        std::process::exit(0);
                    });
                    loop {
                        thread::sleep(std::time::Duration::from_micros(200));
                    }
                })
            });
            let pid = child.pid as u32;
            for _ in 0..10 {
                assert_eq!(set_python(&session, heap.layout(pid, random.u32(1..=3))), 0);
                random_sleep(&mut random, 20_000);
            }
            if exits_by_itself {
                child.join();
            } else {
                child.kill();
            }
            session.stop();
            walks += headers(&session).len();
            assert_eq!(set_python(&session, heap.layout(pid, PYTHON_NONE)), 0);
            crate::session::start(&session.file).unwrap();
        }
        assert!(walks > 0);
        format!("{rounds} processes, {walks} walks seen")
    })
}
