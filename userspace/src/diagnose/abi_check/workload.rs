//! Workloads with predictable traces (raw samples), for the ABI checks to sample.
//!
//! A [`Workload`] spins on one instruction with synthetic registers and a synthetic stack, so all
//! its traces must be identical. [`Faults`] produces an exact number of samples.

use std::fs;

use anyhow::{Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::mman::ProtFlags;
use nix::sys::signal::{Signal, raise};
use nix::sys::wait::WaitStatus;
use nix::unistd::{Pid, gettid};
use sysprof_abi::{self as abi, SysprofEvent};

use crate::diagnose::raw::{Record, RingReader, Setup, Trace};
use crate::sys::abi_check::asm::{Loop, Registers};
use crate::sys::abi_check::fork::Fork;
use crate::sys::abi_check::memory::Memory;
use crate::sys::abi_check::spinner::Spinner;
use crate::sys::page_size;

/// The stack's size in pages. An unreadable guard page follows it.
pub const STACK_PAGES: usize = 6;
const FRAME_BYTES: usize = 32;
/// The stack pointer's offset in the stack. It is not 8-byte aligned, as in 32-bit code.
const SP_OFFSET: usize = 12;

/// What the outermost frame's saved frame pointer points to.
#[derive(Clone, Copy)]
pub enum ChainEnd {
    Null,
    Unreadable,
    /// The innermost frame.
    Cycle,
    /// Two more frames, on a stack at a lower address.
    Lower,
}

/// The return addresses of [`ChainEnd::Lower`].
pub const LOWER_RETURNS: [u64; 2] = [0x10e1, 0x10e2];

#[derive(Clone, Copy)]
pub struct Spec {
    pub kind: Loop,
    /// The number of return addresses in the frame-pointer chain; at least one.
    pub frames: usize,
    pub chain_end: ChainEnd,
    pub cpu: Option<usize>,
    /// Spin in a second thread while the main thread sleeps.
    pub in_thread: bool,
    /// The thread pointer, as an offset in the stack.
    pub thread_pointer: Option<usize>,
    /// The index of a non-present stack page above the frames.
    pub hole: Option<usize>,
}

/// A user-mode loop with 20 frames. The methods of [`Spec`] derive other workloads from it.
pub const BUSY_LOOP: Spec = Spec {
    kind: Loop::User,
    frames: 20,
    chain_end: ChainEnd::Null,
    cpu: None,
    in_thread: false,
    thread_pointer: None,
    hole: None,
};

impl Spec {
    pub fn kind(self, kind: Loop) -> Self {
        Self { kind, ..self }
    }

    pub fn frames(self, frames: usize) -> Self {
        Self { frames, ..self }
    }

    pub fn cpu(mut self, cpu: usize) -> Self {
        self.cpu = Some(cpu);
        self
    }

    pub fn in_thread(mut self) -> Self {
        self.in_thread = true;
        self
    }

    pub fn thread_pointer(mut self, offset: usize) -> Self {
        self.thread_pointer = Some(offset);
        self
    }

    pub fn hole(mut self, page: usize) -> Self {
        self.hole = Some(page);
        self
    }
}

/// A child process that spins as described by a [`Spec`].
pub struct Workload {
    pub process: Fork,
    pub registers: Registers,
    /// The expected trace: the instruction pointer, then the return addresses.
    pub addresses: Vec<u64>,
    /// The expected register values, each with its index in a payload.
    pub known_registers: Vec<(usize, u64)>,
    stack: Memory,
    kind: Loop,
}

impl Workload {
    pub fn new(spec: Spec) -> Result<Self> {
        let mut stacks = [
            Memory::low((STACK_PAGES + 1) * page_size())?,
            Memory::low((STACK_PAGES + 1) * page_size())?,
        ];
        stacks.sort_by_key(Memory::address);
        let [lower, stack] = stacks;
        lower.store(0, lower.address() + 16);
        lower.store(8, LOWER_RETURNS[0]);
        lower.store(24, LOWER_RETURNS[1]);
        let base = stack.address();
        for offset in (0..STACK_PAGES * page_size()).step_by(8) {
            stack.store(offset, !(base + offset as u64));
        }
        let spinner = Spinner::new(spec.kind)?;
        let mut addresses = vec![spinner.ip()];
        addresses.extend(write_chain(&stack, &lower, &spec));
        stack.protect(STACK_PAGES, ProtFlags::PROT_NONE)?;
        stack.discard(spec.hole.unwrap_or(STACK_PAGES))?;
        let registers = Registers {
            sp: base + SP_OFFSET as u64,
            bp: base + FRAME_BYTES as u64,
            bx: base ^ 0x0b0b_0b0b,
            thread_pointer: spec.thread_pointer.map_or(0, |offset| base + offset as u64),
        };
        let known_registers = spinner.known_registers(registers);
        let spin = spinner.leak(registers);
        let process = fork_stopped(|| {
            stack.touch_resident();
            lower.touch_resident();
            if spec.in_thread {
                let _ = std::thread::spawn(spin).join();
            } else {
                spin();
            }
        })?;
        if let Some(cpu) = spec.cpu {
            pin(process.pid(), cpu)?;
        }
        process.signal(Signal::SIGCONT)?;
        Ok(Self {
            process,
            registers,
            addresses,
            known_registers,
            stack,
            kind: spec.kind,
        })
    }

    pub fn pid(&self) -> i32 {
        self.process.pid()
    }

    /// Returns the second thread's TID, once it exists.
    pub fn thread(&self) -> Result<Option<i32>> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid()))?;
        let mut ids = tasks.filter_map(|task| task.ok()?.file_name().to_str()?.parse().ok());
        Ok(ids.find(|&id| id != self.pid()))
    }

    /// Returns the stack's words from `sp` (rounded down to 8) up to offset `end`.
    pub fn stack_up_to(&self, end: usize) -> Vec<u64> {
        (SP_OFFSET & !7..end)
            .step_by(8)
            .map(|offset| self.stack.load(offset))
            .collect()
    }

    /// Returns whether a classic (sysprof 1.x) trace is of the loop in its usual CPU mode, user or
    /// kernel. The other mode also occurs: a user loop takes IRQs, and a system call loop returns
    /// to user space.
    pub fn matches(&self, trace: &Trace) -> bool {
        let ip = self.addresses[0];
        match trace.addresses[..] {
            [first, ..] if first == ip => self.kind != Loop::Kernel,
            [_, second, ..] if second == ip => self.kind == Loop::Kernel,
            _ => false,
        }
    }

    /// Like [`Self::matches`], for a configured session.
    pub fn matches_record(&self, record: &Record) -> bool {
        let in_kernel = record.sample.flags & abi::SAMPLE_IN_KERNEL != 0;
        in_kernel == (self.kind == Loop::Kernel)
            && record.trace.addresses.contains(&self.addresses[0])
    }
}

/// Writes the frame-pointer chain. Returns its return addresses, which are unique to this stack.
fn write_chain(stack: &Memory, lower: &Memory, spec: &Spec) -> Vec<u64> {
    let base = stack.address();
    let mut returns = Vec::new();
    for frame in 1..=spec.frames {
        let offset = frame * FRAME_BYTES;
        let saved_bp = match spec.chain_end {
            _ if frame < spec.frames => base + (offset + FRAME_BYTES) as u64,
            ChainEnd::Null => 0,
            ChainEnd::Unreadable => base + (STACK_PAGES * page_size()) as u64,
            ChainEnd::Lower => lower.address(),
            ChainEnd::Cycle => base + FRAME_BYTES as u64,
        };
        let mut address = base + frame as u64;
        if spec.kind == Loop::User32 {
            stack.store(offset, address << 32 | saved_bp);
        } else {
            // Stay within arm64's smallest address space: higher bits hold the PAC signature.
            address ^= 0xa << 32;
            stack.store(offset, saved_bp);
            stack.store(offset + 8, address);
        }
        returns.push(address);
    }
    returns
}

/// Forks a child that runs `body` after `SIGCONT`.
pub fn fork_stopped(body: impl FnOnce()) -> Result<Fork> {
    let mut child = Fork::new(|| {
        pause();
        body();
    })?;
    let status = child.wait()?;
    ensure!(
        matches!(status, WaitStatus::Stopped(..)),
        "a child did not start: {status:?}"
    );
    Ok(child)
}

/// Stops the calling child until its parent calls [`resume`].
pub fn pause() {
    let _ = raise(Signal::SIGSTOP);
}

/// Continues a child, and waits until it pauses or exits.
pub fn resume(child: &mut Fork) -> Result<()> {
    child.signal(Signal::SIGCONT)?;
    child.wait()?;
    Ok(())
}

pub fn cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count())
        .filter(|&cpu| set.is_set(cpu) == Ok(true))
        .collect())
}

/// Pins a thread to one CPU. TID 0 is the caller.
pub fn pin(tid: i32, cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu)?;
    Ok(sched_setaffinity(Pid::from_raw(tid), &set)?)
}

/// Untouched pages, each of which causes one page fault at a known address.
pub struct Faults {
    memory: Memory,
    count: usize,
}

impl Faults {
    /// The `page-faults` event with period 1.
    pub const EVENT: SysprofEvent = SysprofEvent {
        kind: abi::KIND_SOFTWARE,
        flags: 0,
        config: 2,
        period: 1,
    };

    pub fn new(count: usize) -> Result<Self> {
        Ok(Self {
            memory: Memory::low(count * page_size())?,
            count,
        })
    }

    /// Pins the caller to one CPU, and returns a setup that samples its page faults into one ring.
    pub fn self_setup() -> Result<Setup> {
        let cpu = cpus()?[0];
        pin(0, cpu)?;
        Ok(Setup::new(&[Self::EVENT])
            .thread(gettid().as_raw())
            .cpu(cpu))
    }

    pub fn touch(&self, page: usize) {
        self.memory.store(page * page_size(), 1);
    }

    pub fn touch_all(&self) {
        (0..self.count).for_each(|page| self.touch(page));
    }

    pub fn addresses(&self) -> Vec<u64> {
        (0..self.count)
            .map(|page| self.memory.address() + (page * page_size()) as u64)
            .collect()
    }

    /// Runs a stopped session while touching every page, and returns the records of those faults.
    pub fn sample(&self, session: &mut RingReader) -> Result<Vec<Record>> {
        session.start()?;
        self.touch_all();
        session.stop()?;
        Ok(self.filter(session.drain()?))
    }

    /// Keeps only the records of faults on these pages.
    pub fn filter(&self, mut records: Vec<Record>) -> Vec<Record> {
        let pages =
            self.memory.address()..self.memory.address() + (self.count * page_size()) as u64;
        records.retain(|record| pages.contains(&record.sample.data_address));
        records
    }
}

pub fn data_addresses(records: &[Record]) -> Vec<u64> {
    records.iter().map(|it| it.sample.data_address).collect()
}
