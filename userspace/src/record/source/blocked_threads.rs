//! Reads the stack of a blocked thread from `/proc/TID`, without disturbing it: `syscall` has its
//! user SP and IP, `mem` its user stack and Python frames, and `stack` its kernel frames.
//!
//! A thread that is already blocked when an `off-cpu` recording starts produces no sample until it
//! runs and blocks again, which a hung thread never does. So its sample is built this way.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustc_hash::FxHashMap;

use super::interpreters::{FrameReader, Frames, Interpreters};
use super::memory_budget;
use super::target_scope::TargetScope;
use crate::arch::{Machine, RegisterSet, Registers};
use crate::pipeline::event::{Batch, Cause, Event, EventData, RawSample, RuntimeSpan};
use crate::profile::{Name, ReadFailure};
use crate::record::host::clock::now;
use crate::record::host::kallsyms::KernelFunctions;
use crate::record::host::{cgroup, procfs};
use crate::record::settings::{EventType, Settings};

/// The stack copy size. It can be large, because these copies do not pass through a ring.
const DEFAULT_STACK_BYTES: u32 = 128 << 10;

pub struct BlockedThreads {
    /// Index of the `off-cpu` event.
    pub event: u8,
    /// `None` unless kernel stacks are wanted and readable, which requires `CAP_SYS_ADMIN`.
    kernel_functions: Option<KernelFunctions>,
    stack_bytes: usize,
    /// By pid. They may be stale, and are reread if none contains a thread's SP.
    mappings: FxHashMap<u32, Vec<Range<u64>>>,
    /// By pid, the timestamps of the first and the last denied read. The kernel may log each, so
    /// the time between attempts doubles.
    denied: FxHashMap<u32, (u64, u64)>,
    frame_reader: Option<FrameReader>,
}

/// A thread's sample, with its own storage for [`Batch::words`].
pub struct Snapshot {
    pid: u32,
    tid: u32,
    sample: RawSample,
    words: Vec<u64>,
}

impl Snapshot {
    pub fn new(pid: u32, tid: u32, sample: RawSample) -> Self {
        let words = Vec::new();
        Self {
            pid,
            tid,
            sample,
            words,
        }
    }

    pub fn add_to(mut self, batch: &mut Batch, time: u64) {
        self.sample.first_word = batch.words.len();
        self.sample.runtime.first_word += batch.words.len() as u32;
        batch.words.append(&mut self.words);
        batch.push(time, self.pid, self.tid, EventData::Sample(self.sample));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct UserRegs {
    sp: u64,
    ip: u64,
}

impl BlockedThreads {
    /// Does the slow kallsyms read before the rings start. Returns `None` without `off-cpu`.
    pub fn prepare(settings: &Settings) -> Option<Self> {
        let event = settings.event_index(EventType::OffCpu)?;
        // A command that the recorder launches has no threads from before the recording.
        let has_kernel_stacks =
            settings.launched_command.is_none() && fs::read("/proc/thread-self/stack").is_ok();
        Some(Self {
            event,
            kernel_functions: has_kernel_stacks.then(KernelFunctions::read),
            stack_bytes: settings.stack_copy_bytes(DEFAULT_STACK_BYTES) as usize,
            mappings: FxHashMap::default(),
            denied: FxHashMap::default(),
            frame_reader: None,
        })
    }

    /// Adds a sample per blocked thread. Call it once context switches are being recorded, or a
    /// wake-up could be missed.
    pub fn add_threads(
        &mut self,
        scope: &TargetScope,
        interpreters: Option<&Interpreters>,
        batch: &mut Batch,
    ) {
        let threads = threads(scope);
        let max_bytes = memory_budget::heap_budget() / threads.len().max(1);
        self.stack_bytes = self.stack_bytes.min(max_bytes);
        for (pid, tid) in threads {
            // Read the clock first, so that a later context switch ends this off-CPU interval.
            let time = now();
            let python = interpreters.and_then(|it| it.process(pid));
            let switches = python.map(|_| procfs::context_switches(tid));
            let Some(stat) = procfs::thread_stat(pid, tid) else {
                continue;
            };
            let cpu = stat.processor.unwrap_or(0) as u16;
            if matches!(stat.state, 'R' | 'Z' | 'X') || !scope.samples(tid, cpu) {
                continue;
            }
            let sample = RawSample::without_frames(self.event, cpu, Cause::Switch);
            let Some(mut snapshot) = self.read(pid, tid, sample, interpreters, batch) else {
                continue;
            };
            // If the thread has run, it is still running or has been switched out again.
            let is_blocked = || procfs::thread_stat(pid, tid).is_some_and(|it| it.state != 'R');
            if switches.is_some_and(|it| !is_blocked() || procfs::context_switches(tid) != it) {
                let Frames { words, end } = Frames::unknown(ReadFailure::ShortWait);
                snapshot.sample.runtime = RuntimeSpan::append(&mut snapshot.words, &words, end);
            }
            snapshot.add_to(batch, time);
        }
    }

    /// Gives `sample` the thread's frames. Returns `None` if the thread is runnable or gone. The
    /// caller must establish that it did not run meanwhile.
    pub fn read(
        &mut self,
        pid: u32,
        tid: u32,
        sample: RawSample,
        interpreters: Option<&Interpreters>,
        batch: &mut Batch,
    ) -> Option<Snapshot> {
        let user_regs = self.user_regs(pid, tid, batch)?;
        let mut snapshot = Snapshot::new(pid, tid, sample);
        let Snapshot { sample, words, .. } = &mut snapshot;
        *words = self.kernel_frames(tid);
        sample.n_kernel_frames = words.len() as u16;
        sample.in_kernel = !words.is_empty();
        let Some(UserRegs { sp, ip }) = user_regs else {
            return Some(snapshot);
        };
        words.push(ip);
        sample.n_user_fp_frames = 1;
        if self.stack_bytes > 0 {
            let mappings = self.mappings.entry(pid).or_default();
            if bytes_above(sp, mappings).is_none() {
                let entries = procfs::maps(tid).into_iter();
                *mappings = entries.map(|it| it.start..it.end).collect();
            }
            let bytes = bytes_above(sp, mappings).unwrap_or(0);
            let stack = copy_stack(tid, sp, bytes.min(self.stack_bytes));
            let is_32_bit = mappings.last().is_some_and(|last| last.end <= 1 << 32);
            sample.n_stack_words = stack.len() as u32;
            sample.stack_base = sp;
            sample.registers = Machine::NATIVE.of_task(is_32_bit).map(|machine| Registers {
                ip,
                sp,
                bp: Registers::UNKNOWN,
                bx: Registers::UNKNOWN,
                machine,
                others: RegisterSet::NONE,
            });
            words.extend(stack);
        }
        if let Some(process) = interpreters.and_then(|it| it.process(pid)) {
            let reader = self.frame_reader.get_or_insert_with(FrameReader::new);
            let frames = reader.read(&process, tid, |_| {});
            batch.python_code.append(&mut reader.descriptions);
            sample.runtime = RuntimeSpan::append(words, &frames.words, frames.end);
        }
        Some(snapshot)
    }

    /// Forgets the processes that have exited or called `exec`.
    pub fn observe(&mut self, side_band: &[Event]) {
        for event in side_band.iter().filter(|event| event.pid == event.tid) {
            if matches!(event.data, EventData::Exit | EventData::Exec(_)) {
                self.mappings.remove(&event.pid);
                self.denied.remove(&event.pid);
            }
        }
    }

    /// Returns `None` unless the thread is blocked, and `Some(None)` if it has no readable
    /// registers.
    fn user_regs(&mut self, pid: u32, tid: u32, batch: &mut Batch) -> Option<Option<UserRegs>> {
        let time = now();
        if (self.denied.get(&pid)).is_some_and(|&(first, last)| time - last < last - first) {
            return Some(None);
        }
        match fs::read_to_string(format!("/proc/{tid}/syscall")) {
            Ok(line) => Some(Some(parse_user_regs(&line)?).filter(|it| it.sp != 0)),
            // The files of a thread that is exiting belong to root.
            Err(error)
                if error.kind() == io::ErrorKind::PermissionDenied && procfs::has_memory(tid) =>
            {
                self.denied.entry(pid).or_insert((time, time)).1 = time;
                batch.notes.push(Name::new(
                    "Some blocked threads have no stacks, as reading them requires ptrace \
                     permission: run as root, or see kernel.yama.ptrace_scope.",
                ));
                Some(None)
            }
            Err(error) => (error.kind() == io::ErrorKind::PermissionDenied).then_some(None),
        }
    }

    fn kernel_frames(&self, tid: u32) -> Vec<u64> {
        let Some(functions) = &self.kernel_functions else {
            return Vec::new();
        };
        // Each line is a return address, printed as `[<0>] NAME+0xOFFSET/0xSIZE`.
        let text = fs::read_to_string(format!("/proc/{tid}/stack")).unwrap_or_default();
        let address = |line: &str| functions.address(line.split(' ').nth(1)?);
        let mut frames: Vec<u64> = text.lines().map_while(address).collect();
        // A sample's first frame is an IP, not a return address, so move it back into the call.
        if let Some(first) = frames.first_mut() {
            *first -= 1;
        }
        frames
    }
}

fn threads(scope: &TargetScope) -> Vec<(u32, u32)> {
    if scope.cgroup.is_some() {
        let threads = cgroup::threads(&scope.cgroup_path).into_iter();
        return threads
            .filter_map(|tid| Some((procfs::process_of(tid)?, tid)))
            .collect();
    }
    let of_process = |pid| procfs::threads(pid).into_iter().map(move |tid| (pid, tid));
    let threads = scope.current_processes().into_iter().flat_map(of_process);
    threads.collect()
}

/// Parses `/proc/TID/syscall`: `NUMBER [ARGUMENT..] SP IP`, or `running`, which gives `None`. SP
/// and IP are 0 for a kernel thread.
fn parse_user_regs(line: &str) -> Option<UserRegs> {
    let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
    let mut words = line.split_whitespace().rev();
    let ip = hex(words.next()?)?;
    let sp = hex(words.next()?)?;
    Some(UserRegs { sp, ip })
}

/// Returns the size of the rest of the mapping that contains `sp`.
fn bytes_above(sp: u64, mappings: &[Range<u64>]) -> Option<usize> {
    let mapping = mappings.get(mappings.partition_point(|it| it.end <= sp))?;
    mapping.contains(&sp).then(|| (mapping.end - sp) as usize)
}

fn copy_stack(tid: u32, sp: u64, size: usize) -> Vec<u64> {
    let mut bytes = vec![0; size];
    let memory = File::open(format!("/proc/{tid}/mem"));
    let count = memory.and_then(|memory| memory.read_at(&mut bytes, sp));
    let (words, _) = bytes[..count.unwrap_or(0)].as_chunks();
    words.iter().copied().map(u64::from_ne_bytes).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sp_and_ip_are_parsed_in_and_outside_a_syscall() {
        let user_regs = Some(UserRegs { sp: 0x70, ip: 0x41 });
        for line in ["7 0x1 0x2 0x3 0x4 0x5 0x6 0x70 0x41\n", "-1 0x70 0x41\n"] {
            assert_eq!(parse_user_regs(line), user_regs);
        }
        assert_eq!(parse_user_regs("running\n"), None);
    }
}
