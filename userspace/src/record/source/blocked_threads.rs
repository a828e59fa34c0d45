//! Synthesises samples for threads that are already blocked when an `off-cpu` recording starts.
//!
//! Such a thread produces no sample until it runs and blocks again, which a hung thread never does.
//! So its sample is built from `/proc/TID`, without disturbing it: `syscall` has its user SP and
//! IP, `mem` its user stack and Python frames, and `stack` its kernel frames.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use rustc_hash::FxHashMap;

use super::interpreters::{FrameReader, Frames, Interpreters};
use super::target_scope::TargetScope;
use super::{SourceInfo, memory_budget};
use crate::arch::{Machine, RegisterSet, Registers};
use crate::pipeline::event::{Batch, Cause, EventData, InKernelUnwind, RawSample, RuntimeSpan};
use crate::pipeline::perf_record::MapEntry;
use crate::profile::ReadFailure;
use crate::record::host::clock::now;
use crate::record::host::kallsyms::KernelFunctions;
use crate::record::host::{cgroup, procfs};
use crate::record::settings::{EventType, Settings, Unwind};

/// The stack copy size. It can be large, because these copies do not pass through a ring.
const DEFAULT_STACK_BYTES: u32 = 128 << 10;

pub struct BlockedThreads {
    /// Index of the `off-cpu` event.
    event: u8,
    /// Empty unless kernel stacks are readable, which requires `CAP_SYS_ADMIN`.
    kernel_functions: KernelFunctions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct UserRegs {
    sp: u64,
    ip: u64,
}

impl BlockedThreads {
    /// Does the slow kallsyms read before the rings start. Returns `None` if no sample is needed.
    pub fn prepare(settings: &Settings) -> Option<Self> {
        let event = settings.event_index(EventType::OffCpu)?;
        // A command that the recorder launches has no threads from before the recording.
        if settings.launched_command.is_some() {
            return None;
        }
        let kernel_functions = fs::read("/proc/thread-self/stack").map(|_| KernelFunctions::read());
        Some(Self {
            event,
            kernel_functions: kernel_functions.unwrap_or_default(),
        })
    }

    /// Adds a sample per blocked thread. Call it once context switches are being recorded, or a
    /// wake-up could be missed.
    pub fn add_threads(
        &self,
        settings: &Settings,
        scope: &TargetScope,
        interpreters: Option<&Interpreters>,
        batch: &mut Batch,
        info: &mut SourceInfo,
    ) {
        let threads = threads(scope);
        let max_bytes = memory_budget::heap_budget() / threads.len().max(1);
        let stack_bytes = max_bytes.min(settings.stack_copy_bytes(DEFAULT_STACK_BYTES) as usize);
        let mut maps: FxHashMap<u32, Vec<MapEntry>> = FxHashMap::default();
        let mut was_denied = false;
        let mut reader = None;
        for (pid, tid) in threads {
            // Read the clock first, so that a later context switch ends this off-CPU interval.
            let time = now();
            let python = interpreters.and_then(|it| it.process(pid));
            let python = python.map(|process| (process, procfs::context_switches(tid)));
            let Some(stat) = procfs::thread_stat(pid, tid) else {
                continue;
            };
            let cpu = stat.processor.unwrap_or(0) as u16;
            if matches!(stat.state, 'R' | 'Z' | 'X') || !scope.cpus.contains(&cpu) {
                continue;
            }
            let syscall = fs::read_to_string(format!("/proc/{tid}/syscall"));
            let user_regs = match syscall.map(|line| parse_user_regs(&line)) {
                Ok(None) => continue,
                Ok(user_regs) => user_regs.filter(|it| it.sp != 0),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    was_denied = true;
                    None
                }
                Err(_) => continue,
            };
            let mut sample = self.kernel_sample(tid, cpu, &mut batch.words);
            if let Some(user_regs) = user_regs {
                batch.words.push(user_regs.ip);
                sample.n_user_fp_frames = 1;
            }
            if let Some(user_regs) = user_regs.filter(|_| settings.unwind != Unwind::Fp) {
                let maps = maps.entry(pid).or_insert_with(|| procfs::maps(tid));
                let stack = copy_stack(tid, user_regs.sp, stack_bytes, maps);
                let is_32_bit = maps.last().is_some_and(|last| last.end <= 1 << 32);
                sample.n_stack_words = stack.len() as u32;
                sample.stack_base = user_regs.sp;
                sample.registers = Machine::NATIVE.of_task(is_32_bit).map(|machine| Registers {
                    ip: user_regs.ip,
                    sp: user_regs.sp,
                    bp: Registers::UNKNOWN,
                    bx: Registers::UNKNOWN,
                    machine,
                    others: RegisterSet::NONE,
                });
                batch.words.extend(stack);
            }
            if let Some((process, switches)) = python {
                let reader = reader.get_or_insert_with(FrameReader::new);
                let mut frames = reader.read(&process, tid, |_| {});
                batch.python_code.append(&mut reader.descriptions);
                // If the thread has run, it is still running or has been switched out again.
                let is_blocked = procfs::thread_stat(pid, tid).is_some_and(|it| it.state != 'R');
                if !is_blocked || procfs::context_switches(tid) != switches {
                    frames = Frames::unknown(ReadFailure::ShortWait);
                }
                sample.runtime = RuntimeSpan::append(&mut batch.words, &frames.words, frames.end);
            }
            batch.push(time, pid, tid, EventData::Sample(sample));
        }
        if was_denied {
            info.note(
                "Threads that were blocked before the recording began have no stacks, as reading \
                 them requires ptrace permission: run as root, or see kernel.yama.ptrace_scope.",
            );
        }
    }

    /// Appends the thread's kernel frames to `words`, and returns a sample with only those.
    fn kernel_sample(&self, tid: u32, cpu: u16, words: &mut Vec<u64>) -> RawSample {
        let first_word = words.len();
        // Each line is a return address, printed as `[<0>] NAME+0xOFFSET/0xSIZE`.
        let text = fs::read_to_string(format!("/proc/{tid}/stack")).unwrap_or_default();
        let address = |line: &str| self.kernel_functions.address(line.split(' ').nth(1)?);
        words.extend(text.lines().map_while(address));
        // A sample's first frame is an IP, not a return address, so move it back into the call.
        if let Some(first) = words.get_mut(first_word) {
            *first -= 1;
        }
        let n_kernel_frames = (words.len() - first_word) as u16;
        RawSample {
            event: self.event,
            cpu,
            cause: Cause::Switch,
            in_kernel: n_kernel_frames != 0,
            first_word,
            n_kernel_frames,
            unwound: InKernelUnwind::default(),
            runtime: Default::default(),
            n_user_fp_frames: 0,
            n_stack_words: 0,
            fp_chain_truncated: false,
            stack_copy_ended_early: false,
            registers: None,
            stack_base: 0,
        }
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
    let is_sampled = |tid| scope.inherits || scope.is_per_cpu() || scope.threads.contains(&tid);
    let threads = scope.current_processes().into_iter().flat_map(of_process);
    threads.filter(|&(_, tid)| is_sampled(tid)).collect()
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

fn copy_stack(tid: u32, sp: u64, max_bytes: usize, maps: &[MapEntry]) -> Vec<u64> {
    let mapping = maps.get(maps.partition_point(|entry| entry.end <= sp));
    let above_sp = mapping.map_or(0, |entry| entry.end - sp);
    let mut bytes = vec![0; above_sp.min(max_bytes as u64) as usize];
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
