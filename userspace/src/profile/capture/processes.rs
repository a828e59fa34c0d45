//! Encodes and decodes a capture's process and wake-up blocks, which are optional.

use anyhow::{Result, ensure};

use super::wire::{Decoder, Encoder, unzigzag, zigzag};
use crate::profile::{Process, ProcessId, Profile, StackId, ThreadId, Wakeup};

/// Encodes `None` as 0 and `Some(n)` as `n + 1`.
fn write_optional(out: &mut Encoder, number: Option<u64>) {
    out.varint(number.map_or(0, |number| number.saturating_add(1)));
}

fn read_optional(input: &mut Decoder<'_>) -> Result<Option<u64>> {
    Ok(input.varint()?.checked_sub(1))
}

/// Writes a process block: (index, process) entries, then (thread, process) index pairs.
pub fn write_processes(
    out: &mut Encoder,
    processes: &[(usize, &Process)],
    threads: &[(usize, ProcessId)],
) {
    out.count(processes.len());
    for &(index, process) in processes {
        out.count(index);
        out.varint(process.pid);
        out.varint(process.parent);
        write_optional(out, process.start);
        write_optional(out, process.end);
        out.bytes(&*process.command_line);
        out.bytes(&*process.cgroup);
    }
    out.count(threads.len());
    for &(thread, process) in threads {
        out.count(thread);
        out.varint(process.0);
    }
}

/// Reads a process block whose leading `count` has already been consumed.
pub fn read_processes(mut input: Decoder<'_>, count: usize, profile: &mut Profile) -> Result<()> {
    for _ in 0..count {
        let index = input.index(profile.processes.len() + 1)? as usize;
        let process = Process {
            pid: input.narrow()?,
            parent: input.narrow()?,
            start: read_optional(&mut input)?,
            end: read_optional(&mut input)?,
            command_line: input.name()?,
            cgroup: input.name()?,
            origin: None,
        };
        match profile.processes.get_mut(index) {
            Some(earlier) => *earlier = process,
            None => profile.processes.push(process),
        }
    }
    for _ in 0..input.varint()? {
        let thread = ThreadId(input.index(profile.threads.len())?);
        let process = ProcessId(input.index(profile.processes.len())?);
        profile.threads[thread].process_id = Some(process);
    }
    Ok(())
}

pub fn write_wakeups(out: &mut Encoder, wakeups: &[Wakeup]) {
    out.count(wakeups.len());
    let mut time = 0;
    for wakeup in wakeups {
        out.varint(zigzag(wakeup.time.wrapping_sub(time)));
        time = wakeup.time;
        out.varint(wakeup.wakee_tid);
        write_optional(out, wakeup.waker.map(|thread| thread.0.into()));
        out.varint(wakeup.stack.one_based());
    }
}

pub fn read_wakeups(mut input: Decoder<'_>, count: usize, profile: &mut Profile) -> Result<()> {
    let mut time = 0u64;
    for _ in 0..count {
        time = time.wrapping_add(unzigzag(input.varint()?));
        let wakee_tid = input.narrow()?;
        let waker = read_optional(&mut input)?;
        ensure!(
            waker.is_none_or(|thread| thread < profile.threads.len() as u64),
            "it refers to a thread that is missing"
        );
        profile.wakeups.push(Wakeup {
            time,
            wakee_tid,
            waker: waker.map(|thread| ThreadId(thread as u32)),
            stack: StackId::from_one_based(input.index(profile.stacks.len() + 1)?),
        });
    }
    Ok(())
}
