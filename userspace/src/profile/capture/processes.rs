//! Encodes and decodes a capture's process and wake-up blocks, which a parser may skip.

use anyhow::{Result, ensure};

use super::wire::{In, Out, unzigzag, zigzag};
use crate::profile::{Process, ProcessId, Profile, StackId, ThreadId, Wake};

/// Encodes `None` as 0 and `Some(n)` as `n + 1`.
fn write_optional(out: &mut Out, number: Option<u64>) {
    out.number(number.map_or(0, |number| number.saturating_add(1)));
}

fn read_optional(input: &mut In<'_>) -> Result<Option<u64>> {
    Ok(input.number()?.checked_sub(1))
}

/// Writes a process block: (index, process) entries, then (thread, process) index pairs.
pub fn write_processes(
    out: &mut Out,
    processes: &[(usize, &Process)],
    threads: &[(usize, ProcessId)],
) {
    out.count(processes.len());
    for &(number, process) in processes {
        out.count(number);
        out.number(process.pid);
        out.number(process.parent);
        write_optional(out, process.start);
        write_optional(out, process.end);
        out.bytes(&*process.command_line);
        out.bytes(&*process.cgroup);
    }
    out.count(threads.len());
    for &(thread, process) in threads {
        out.count(thread);
        out.number(process.0);
    }
}

/// Reads a process block whose leading `count` has already been consumed.
pub fn read_processes(mut input: In<'_>, count: usize, profile: &mut Profile) -> Result<()> {
    for _ in 0..count {
        let number = input.index(profile.processes.len() + 1)? as usize;
        let process = Process {
            pid: input.small()?,
            parent: input.small()?,
            start: read_optional(&mut input)?,
            end: read_optional(&mut input)?,
            command_line: input.name()?,
            cgroup: input.name()?,
            origin: None,
        };
        match profile.processes.get_mut(number) {
            Some(earlier) => *earlier = process,
            None => profile.processes.push(process),
        }
    }
    for _ in 0..input.number()? {
        let thread = ThreadId(input.index(profile.threads.len())?);
        let process = ProcessId(input.index(profile.processes.len())?);
        profile.threads[thread].process_id = Some(process);
    }
    Ok(())
}

pub fn write_wakes(out: &mut Out, wakes: &[Wake]) {
    out.count(wakes.len());
    let mut time = 0;
    for wake in wakes {
        out.number(zigzag(wake.time.wrapping_sub(time)));
        time = wake.time;
        out.number(wake.woken_tid);
        write_optional(out, wake.waker.map(|thread| thread.0.into()));
        out.number(wake.stack.ordinal());
    }
}

pub fn read_wakes(mut input: In<'_>, count: usize, profile: &mut Profile) -> Result<()> {
    let mut time = 0u64;
    for _ in 0..count {
        time = time.wrapping_add(unzigzag(input.number()?));
        let woken_tid = input.small()?;
        let waker = read_optional(&mut input)?;
        ensure!(
            waker.is_none_or(|thread| thread < profile.threads.len() as u64),
            "it refers to a thread that is missing"
        );
        profile.wakes.push(Wake {
            time,
            woken_tid,
            waker: waker.map(|thread| ThreadId(thread as u32)),
            stack: StackId::from_ordinal(input.index(profile.stacks.len() + 1)?),
        });
    }
    Ok(())
}
