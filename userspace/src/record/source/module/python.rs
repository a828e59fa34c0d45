//! Registers CPython processes with the kernel module, and copies Python frames out of its rings.
//!
//! Detecting an interpreter means parsing its ELF file, which must not stall the drain. The
//! pipeline thread would do it too late: a short script may have exited before its batch arrives.
//! So a dedicated worker thread does it. It is sent only events about unexamined files and Python
//! processes.

use std::ops::Range;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, JoinHandle};

use rustc_hash::{FxHashMap, FxHashSet};
use sysprof_abi::Ring;
use sysprof_abi::python::{PYTHON_END_FULL, PYTHON_NONE, SysprofPython};

use crate::code::image::Image;
use crate::code::python::Interpreter;
use crate::pipeline::event::{Backing, Event, EventData, Mapping, PythonSpan};
use crate::sys::device::{self, Device};

/// Smaller mappings are ignored. Even a size-optimised CPython is larger, and few other files are.
const MIN_CODE_BYTES: u64 = 1 << 20;

/// The interpreter found in a file, if any. Set once by the worker.
type Detection = Arc<OnceLock<Option<Interpreter>>>;

enum Message {
    Map {
        pid: u32,
        range: Range<u64>,
        offset: u64,
        image: Arc<Image>,
        detection: Detection,
    },
    Fork {
        pid: u32,
        parent: u32,
    },
    /// The process has exited or called `exec`.
    Remove(u32),
    Session(Device),
}

pub struct PythonWatcher {
    /// `None` only during `drop`.
    worker: Option<(Sender<Message>, JoinHandle<()>)>,
    /// Keyed by the image's address, which the weak reference protects from reuse.
    detections: FxHashMap<usize, (Weak<Image>, Detection)>,
    /// The pids that have been sent to the worker.
    tracked_pids: FxHashSet<u32>,
}

impl PythonWatcher {
    pub fn start(session: Device) -> Option<Self> {
        let (sender, messages) = mpsc::channel();
        let work = move || {
            // Run promptly: a script's samples have no Python frames until it is registered.
            crate::sys::try_to_set_nice(-10);
            let mut worker = Worker {
                session,
                layouts: FxHashMap::default(),
            };
            for message in messages {
                worker.handle(message);
            }
        };
        let thread = thread::Builder::new().name("sysprof-python".into());
        Some(Self {
            worker: Some((sender, thread.spawn(work).ok()?)),
            detections: FxHashMap::default(),
            tracked_pids: FxHashSet::default(),
        })
    }

    pub fn set_session(&self, session: Device) {
        self.send(Message::Session(session));
    }

    /// Forwards the relevant side-band events to the worker. They need not be sorted.
    pub fn observe(&mut self, events: &[Event]) {
        let is_relevant = |event: &&Event| match &event.data {
            EventData::Map(Mapping { range, .. }) => {
                range.end.saturating_sub(range.start) >= MIN_CODE_BYTES
            }
            EventData::Exec(_) => true,
            EventData::Fork { .. } | EventData::Exit => event.pid == event.tid,
            _ => false,
        };
        let mut events: Vec<&Event> = events.iter().filter(is_relevant).collect();
        events.sort_by_key(|event| event.time);
        for &Event { pid, ref data, .. } in events {
            match data {
                EventData::Map(mapping) => self.map(pid, mapping),
                &EventData::Fork { parent_pid, .. } if self.tracked_pids.contains(&parent_pid) => {
                    self.tracked_pids.insert(pid);
                    let parent = parent_pid;
                    self.send(Message::Fork { pid, parent });
                }
                _ => {
                    if self.tracked_pids.remove(&pid) {
                        self.send(Message::Remove(pid));
                    }
                }
            }
        }
    }

    fn map(&mut self, pid: u32, mapping: &Mapping) {
        let Backing::Image(image) = &mapping.backing else {
            return;
        };
        if self.detections.len() == self.detections.capacity() {
            (self.detections).retain(|_, (image, _)| image.strong_count() > 0);
            self.detections.reserve(self.detections.len());
        }
        let entry = self.detections.entry(Arc::as_ptr(image) as usize);
        let (_, detection) = entry.or_insert_with(|| (Arc::downgrade(image), Detection::default()));
        if matches!(detection.get(), Some(None)) {
            return;
        }
        let message = Message::Map {
            pid,
            range: mapping.range.clone(),
            offset: mapping.offset,
            image: image.clone(),
            detection: detection.clone(),
        };
        self.tracked_pids.insert(pid);
        self.send(message);
    }

    fn send(&self, message: Message) {
        if let Some((sender, _)) = &self.worker {
            // This fails only if the worker has panicked, which has already printed a message.
            let _ = sender.send(message);
        }
    }
}

impl Drop for PythonWatcher {
    /// Joins the worker, which holds the session open.
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.worker.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

/// The worker's state: the interpreter layout of each Python process.
struct Worker {
    session: Device,
    layouts: FxHashMap<u32, SysprofPython>,
}

impl Worker {
    fn handle(&mut self, message: Message) {
        match message {
            Message::Map {
                pid,
                range,
                offset,
                image,
                detection,
            } => {
                let interpreter = detection.get_or_init(|| Interpreter::of(&image).ok());
                let layout =
                    (interpreter.as_ref()).and_then(|it| it.layout_in_process(pid, &range, offset));
                // Keep a process's first interpreter. An extension may also load a libpython, but
                // the executable's symbols override that library's.
                if let Some(layout) = layout.filter(|_| !self.layouts.contains_key(&pid)) {
                    self.add(layout);
                }
            }
            Message::Fork { pid, parent } => {
                if let Some(&layout) = self.layouts.get(&parent) {
                    let salt = fastrand::u64(..);
                    self.add(SysprofPython {
                        pid,
                        salt,
                        ..layout
                    });
                }
            }
            Message::Remove(pid) => {
                if let Some(layout) = self.layouts.remove(&pid) {
                    let style = PYTHON_NONE;
                    self.register(SysprofPython { style, ..layout });
                }
            }
            Message::Session(session) => {
                self.session = session;
                self.layouts
                    .values()
                    .for_each(|&layout| self.register(layout));
            }
        }
    }

    fn add(&mut self, layout: SysprofPython) {
        self.layouts.insert(layout.pid, layout);
        self.register(layout);
    }

    fn register(&self, layout: SysprofPython) {
        // If the module's table is full, the process just keeps its native stacks.
        let _ = self.session.set_python(layout);
    }
}

/// Appends the Python frames of sample `number` to `words`, and puts its code objects' metadata in
/// `descriptions`. Also returns the payload's position, so the caller can check for an overwrite.
#[inline(never)]
pub fn copy_frames(
    ring: &Ring<'_>,
    number: u64,
    words: &mut Vec<u64>,
    descriptions: &mut Vec<u64>,
) -> (PythonSpan, u64) {
    let header = ring.python(number);
    let payload = ring.payload(header.payload, header.bytes());
    let frame_words = 2 * usize::from(header.n_frames);
    let (frames, code_words) = payload.split_at_checked(frame_words).unwrap_or_default();
    device::append_words(words, frames);
    descriptions.clear();
    device::append_words(descriptions, code_words);
    let span = PythonSpan {
        n_frames: (frames.len() / 2) as u16,
        is_truncated: header.end == PYTHON_END_FULL,
    };
    (span, header.payload)
}
