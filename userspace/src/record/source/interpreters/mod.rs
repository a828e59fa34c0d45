//! Finds the processes that run CPython, for both backends, and registers them with the kernel module.
//!
//! Detecting an interpreter means parsing its ELF file, which must not stall the drain. The
//! pipeline thread would do it too late: a short script may have exited before its batch arrives.
//! So a dedicated worker thread does it. It is sent only events about unexamined files and Python
//! processes.

mod memory;
mod reader;

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};
use std::thread::{self, JoinHandle};

pub use memory::RemoteMemory;
use nix::sys::eventfd::{EfdFlags, EventFd};
use reader::Process;
pub use reader::{FrameReader, Frames};
use rustc_hash::{FxHashMap, FxHashSet};
use sysprof_abi::python::{PYTHON_NONE, SysprofPython};

use crate::code::image::Image;
use crate::pipeline::event::{Backing, Event, EventData, Mapping};
use crate::record::host::clock::now;
use crate::record::host::procfs;
use crate::runtimes::python::{Interpreter, apply_copy_relocations};
use crate::sys::device::Device;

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
    /// Dropped once the earlier messages have been handled.
    Flush(#[expect(dead_code, reason = "only its drop matters")] Sender<()>),
}

type Processes = FxHashMap<u32, Arc<Process>>;

/// The live Python processes, shared by all threads that read their frames.
pub struct Interpreters {
    processes: RwLock<Processes>,
    has_news: AtomicBool,
    wake: EventFd,
}

impl Interpreters {
    fn read(&self) -> RwLockReadGuard<'_, Processes> {
        self.processes.read().expect("no writer panics")
    }

    fn write(&self) -> RwLockWriteGuard<'_, Processes> {
        self.processes.write().expect("no writer panics")
    }

    pub fn process(&self, pid: u32) -> Option<Arc<Process>> {
        self.read().get(&pid).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Process>> {
        self.read().values().cloned().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.read().is_empty()
    }

    /// Returns the fd that is readable from [`Self::wake_drain`] until [`Self::take_news`].
    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }

    pub fn wake_drain(&self) {
        let _ = self.wake.write(1);
    }

    /// Returns whether a process has been added since the last call.
    pub fn take_news(&self) -> bool {
        let _ = self.wake.read();
        self.has_news.swap(false, Acquire)
    }

    /// Adds a process unless it is known, and returns its layout.
    fn add(&self, layout: SysprofPython) -> SysprofPython {
        let (denial, found_at) = (OnceLock::new(), now());
        let new = || {
            Arc::new(Process {
                layout,
                found_at,
                denial,
            })
        };
        let layout = self.write().entry(layout.pid).or_insert_with(new).layout;
        self.has_news.store(true, Release);
        self.wake_drain();
        layout
    }

    /// Adds a forked process if its parent is known, and returns its layout.
    fn add_child(&self, pid: u32, parent: u32) -> Option<SysprofPython> {
        Some(self.add(SysprofPython {
            pid,
            salt: fastrand::u64(..),
            ..self.process(parent)?.layout
        }))
    }
}

pub struct InterpreterWatcher {
    pub interpreters: Arc<Interpreters>,
    /// `None` only during `drop`.
    worker: Option<(Sender<Message>, JoinHandle<()>)>,
    /// Keyed by the image's address, which the weak reference protects from reuse.
    detections: FxHashMap<usize, (Weak<Image>, Detection)>,
    /// The pids that have been sent to the worker.
    tracked_pids: FxHashSet<u32>,
}

impl InterpreterWatcher {
    pub fn start() -> Option<Self> {
        let interpreters = Arc::new(Interpreters {
            processes: RwLock::default(),
            has_news: AtomicBool::new(false),
            wake: EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC).ok()?,
        });
        let mut worker = Worker {
            session: None,
            interpreters: interpreters.clone(),
        };
        let (sender, messages) = mpsc::channel();
        let work = move || {
            // Run promptly: a script's samples have no Python frames until it is registered.
            crate::sys::try_to_set_nice(-10);
            for message in messages {
                worker.handle(message);
            }
        };
        let thread = thread::Builder::new().name("sysprof-python".into());
        Some(Self {
            interpreters,
            worker: Some((sender, thread.spawn(work).ok()?)),
            detections: FxHashMap::default(),
            tracked_pids: FxHashSet::default(),
        })
    }

    pub fn set_session(&self, session: Device) {
        self.send(Message::Session(session));
    }

    /// Waits until the worker has handled all events so far.
    pub fn flush(&self) {
        let (sender, done) = mpsc::channel();
        self.send(Message::Flush(sender));
        let _ = done.recv();
    }

    /// Adds the forked processes at once, since their samples may be in the same batch. If the
    /// parent had called `exec` by then, [`Self::observe`] removes the child again.
    pub fn add_children(&mut self, events: &[Event]) {
        for event in events.iter().filter(|event| event.pid == event.tid) {
            if let EventData::Fork { parent_pid, .. } = event.data
                && self.interpreters.add_child(event.pid, parent_pid).is_some()
            {
                self.tracked_pids.insert(event.pid);
            }
        }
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

impl Drop for InterpreterWatcher {
    /// Joins the worker, which holds the session open.
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.worker.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

struct Worker {
    /// The kernel module's session, if that is the backend.
    session: Option<Device>,
    interpreters: Arc<Interpreters>,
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
                if let Some(mut layout) =
                    layout.filter(|_| self.interpreters.process(pid).is_none())
                {
                    if let Some((program, entry)) = program_of(pid) {
                        apply_copy_relocations(&mut layout, &program, entry);
                    }
                    self.register(self.interpreters.add(layout));
                }
            }
            Message::Fork { pid, parent } => {
                if let Some(layout) = self.interpreters.add_child(pid, parent) {
                    self.register(layout);
                }
            }
            Message::Remove(pid) => {
                let removed = self.interpreters.write().remove(&pid);
                if let Some(process) = removed {
                    let style = PYTHON_NONE;
                    self.register(SysprofPython {
                        style,
                        ..process.layout
                    });
                }
            }
            Message::Session(session) => {
                self.session = Some(session);
                for process in self.interpreters.all() {
                    self.register(process.layout);
                }
            }
            Message::Flush(_) => {}
        }
    }

    fn register(&self, layout: SysprofPython) {
        // If the module's table is full, the process just keeps its native stacks.
        let _ = self.session.as_ref().map(|it| it.set_python(layout));
    }
}

/// Returns a process's executable, and the run-time address of its entry point.
fn program_of(pid: u32) -> Option<(Image, u64)> {
    let program = Image::recorded(format!("/proc/{pid}/exe").into(), Vec::new(), None);
    Some((program, procfs::entry_point(pid)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::event::Batch;
    use crate::profile::Name;

    #[test]
    fn only_children_forked_before_an_exec_are_interpreters() {
        let mut watcher = InterpreterWatcher::start().unwrap();
        watcher.tracked_pids.insert(1);
        watcher.interpreters.add(SysprofPython {
            pid: 1,
            ..SysprofPython::default()
        });
        let fork = |parent_pid| EventData::Fork {
            parent_pid,
            parent_tid: parent_pid,
        };
        let exec = EventData::Exec(Name::new("sh"));
        let mut batch = Batch::default();
        for (time, (pid, data)) in (0..).zip([
            (2, fork(1)),
            (3, fork(2)),
            (2, exec),
            (4, fork(2)),
            (5, fork(4)),
        ]) {
            batch.push(time, pid, pid, data);
        }
        watcher.add_children(&batch.events);
        watcher.observe(&batch.events);
        watcher.flush();
        let is_known = [1, 2, 3, 4, 5].map(|pid| watcher.interpreters.process(pid).is_some());
        assert_eq!(is_known, [true, false, true, false, false]);
    }
}
