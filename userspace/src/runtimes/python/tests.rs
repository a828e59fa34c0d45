//! Tests the frame walker and the struct layouts against running Python
//! interpreters.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use sysprof_abi::python::{PYTHON_END_WHOLE, PYTHON_IS_ENTRY, PYTHON_NO_CODE, SysprofPython};
use sysprof_abi::runtimes::python::{WORKSPACE_WORDS, Walk};

use super::interpreter::Unsupported;
use super::{CodeObject, Interpreter};
use crate::code::image::Image;
use crate::record::host::procfs;

/// Prints its thread ID and its stack, as Python reports it, on one line, then waits.
const SCRIPT: &str = "
import os, sys, threading

def frames(frame):
    while frame:
        name = getattr(frame.f_code, 'co_qualname', frame.f_code.co_name)
        yield f'{name}:{frame.f_code.co_filename}:{frame.f_lineno}'
        frame = frame.f_back

def 等(item):
    print(threading.get_ident(), *frames(sys._getframe()), flush=True); os.read(0, 1)

class Größe:
    def __init__(self):
        sorted(
            [1],
            key=等)

def produce():
    yield Größe()

threading.Thread(target=threading.Event().wait, daemon=True).start()
next(produce())
";

fn layout(pid: u32) -> SysprofPython {
    let mut code = procfs::maps(pid).into_iter().filter(|map| map.is_code);
    let layout = code.find_map(|map| {
        let interpreter = Interpreter::of(&Image::trusted(map.file_path()?.into())).ok()?;
        interpreter.layout_in_process(pid, &(map.start..map.end), map.offset)
    });
    layout.unwrap()
}

/// Returns the thread's frames in the script's format, and the number of eval loop calls.
fn walk(pid: u32, thread: u64) -> Option<(Vec<String>, usize)> {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let read = |address, into: &[AtomicU64]| {
        let mut bytes = vec![0; size_of_val(into)];
        let size = memory.read_at(&mut bytes, address).unwrap_or(0);
        let pairs = into.iter().zip(bytes[..size].as_chunks().0);
        let stores = pairs.map(|(to, &word)| to.store(u64::from_le_bytes(word), Relaxed));
        stores.count()
    };
    let layout = layout(pid);
    let workspace: Vec<_> = (0..WORKSPACE_WORDS).map(|_| AtomicU64::new(0)).collect();
    let walked = Walk::new(&layout, &workspace, 0, read)?.of_thread(thread)?;
    (walked.end == PYTHON_END_WHOLE).then_some(())?;
    let copy = |words: &[AtomicU64]| words.iter().map(|it| it.load(Relaxed)).collect::<Vec<_>>();
    let code_words = copy(walked.descriptions);
    let mut rest = &code_words[..];
    let code_objects: Vec<_> = std::iter::from_fn(|| CodeObject::parse_next(&mut rest)).collect();
    let mut frames = Vec::new();
    let mut calls = 0;
    for &[key, position] in copy(walked.frames).as_chunks().0 {
        calls += usize::from(position & PYTHON_IS_ENTRY != 0);
        if position & PYTHON_NO_CODE == 0 {
            let code = code_objects.iter().find(|code| code.key == key)?;
            let line = code.line(position)?;
            frames.push(format!("{}:{}:{line}", code.name, code.path));
        }
    }
    Some((frames, calls))
}

/// Tests the system interpreter and any listed in `SYSPROF_PYTHONS`.
#[test]
#[cfg(target_arch = "x86_64")]
fn the_walk_finds_the_frames_that_python_itself_reports() {
    let more = std::env::var("SYSPROF_PYTHONS").unwrap_or_default();
    for python in std::iter::once("/usr/bin/python3").chain(more.split_whitespace()) {
        let mut command = Command::new(python);
        command.args(["-ISXutf8", "-c", SCRIPT]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut line = String::new();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        output.read_line(&mut line).unwrap();
        let mut words = line.split_whitespace().map(String::from);
        let thread = words.next().unwrap().parse().unwrap();
        let found = walk(child.id(), thread);
        let unknown_thread = walk(child.id(), thread + 8);
        // `wait` closes the child's stdin, which lets it exit.
        assert!(child.wait().unwrap().success());
        assert_eq!(found, Some((words.collect(), 4)), "{python}");
        assert_eq!(unknown_thread, None);
    }
}

#[test]
fn another_program_is_not_an_interpreter() {
    let outcome = Interpreter::of(&Image::trusted("/proc/self/exe".into()));
    assert_eq!(outcome.unwrap_err(), Unsupported::NoRuntime);
}
