//! A fixture for checks of the kernel module's unwinder: a process that spins in file-backed code
//! on a synthetic stack. A check uploads any unwind table for that file and can predict the
//! resulting trace (raw sample). Tables are uploaded in table pages, each for 64 kB of the file.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::Signal;
use nix::time::{ClockId, clock_gettime};
use sysprof_abi as abi;
use sysprof_abi::table::{Base, Row, Rule, TABLE_PAGE_BYTES};

use super::context::Context;
use super::outcome::{equal, skip};
use super::workload::{cpus, fork_stopped, pin};
use crate::diagnose::raw::{Record, RingReader, Setup};
use crate::sys::abi_check::asm::{Loop, Registers};
use crate::sys::abi_check::fork::Fork;
use crate::sys::abi_check::memory::Memory;
use crate::sys::abi_check::spinner::Spinner;
use crate::sys::device::{Device, TableFile, TableId};
use crate::sys::page_size;

pub const FILE_BYTES: u64 = 2 * TABLE_PAGE_BYTES;
/// The file offset of the spin loop, which is the leaf frame. The mapping starts at the loop's
/// page, so the VMA's file offset is usually not 0.
pub const LEAF: u16 = 0x4000;
pub const STACK_BYTES: usize = 4096;
/// A file offset in the second table page, which checks do not upload at first.
pub const FAR_OFFSET: u64 = TABLE_PAGE_BYTES + 0x100;
/// The maximum size of a sample's stack copy.
pub const COPY_BYTES: u32 = 16 << 10;

/// Returns the file offset of a fake caller function. Each is 256 bytes long.
pub const fn function(number: u16) -> u16 {
    0x8000 + number * 0x100
}

/// Returns the rule for a frame of `count` words, including the return address.
pub fn sp_rule(count: u32) -> Rule {
    cfa_rule(Base::Sp, count, 0, 0)
}

pub fn cfa_rule(base: Base, count: u32, bp_slot: u8, bx_slot: u8) -> Rule {
    Rule::Offset {
        base,
        offset: count * 8,
        bp_slot,
        bx_slot,
    }
}

/// Builds a table page with the loop's rule, followed by the rules of functions 0, 1, ...
pub fn table_page(leaf: Rule, callers: &[Rule]) -> Vec<Row> {
    let mut rows = vec![Row::new(0, Rule::Stop), Row::new(LEAF, leaf)];
    for (number, &rule) in (0..).zip(callers) {
        rows.push(Row::new(function(number), rule));
    }
    rows
}

pub fn new_memfd() -> Result<File> {
    let file = File::from(memfd_create(c"abi-check", MFdFlags::MFD_CLOEXEC)?);
    file.set_len(FILE_BYTES)?;
    Ok(file)
}

/// Uploads a table page. Retries on EAGAIN, which the module returns while the file's `ctime` is in
/// the current clock tick.
pub fn upload(device: &Device, file: &File, offset: u64, rows: &[Row]) -> io::Result<TableId> {
    let metadata = file.metadata()?;
    let attempt = || device.add_table_page(TableFile::Open(file.as_fd(), &metadata), offset, rows);
    // The coarsest filesystems have 2-second timestamps.
    for _ in 0..300 {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    attempt()
}

/// Returns a stopped session with table unwinding enabled.
pub fn unwind_session(cx: &Context, setup: Setup) -> Result<RingReader> {
    let session = cx.configured(&setup.cpu(cpus()?[0]).flags(abi::CONFIG_UNWIND))?;
    ensure!(
        session.config.flags & abi::CONFIG_UNWIND != 0,
        skip("the module was built without the table unwinder")
    );
    Ok(session)
}

pub struct Fixture {
    pub file: File,
    pub stack: Memory,
    pub registers: Registers,
    /// The address that corresponds to file offset 0.
    load_base: u64,
    spinner: Option<Spinner>,
    process: Option<Fork>,
}

impl Fixture {
    pub fn new() -> Result<Self> {
        Self::with_file(new_memfd()?, STACK_BYTES)
    }

    /// Maps `file` as code and allocates the stack. `sp` points at the stack's first word, and the
    /// thread pointer at its end, which is how the module finds the top of a thread's stack.
    pub fn with_file(file: File, stack_bytes: usize) -> Result<Self> {
        ensure!(
            nix::sys::prctl::get_dumpable()?,
            skip("tables do not apply to a child of a program that was given capabilities")
        );
        let page_offset = usize::from(LEAF) % page_size();
        let start = usize::from(LEAF) - page_offset;
        let code = Memory::low_code(&file, start as i64, FILE_BYTES as usize - start)
            .map_err(|error| skip(format!("cannot map a file as code: {error}")))?;
        let stack = Memory::low(stack_bytes)?;
        Ok(Self {
            file,
            registers: Registers {
                sp: stack.address(),
                bp: 0xb9,
                bx: 0xb8,
                thread_pointer: stack.address() + stack_bytes as u64,
            },
            stack,
            load_base: code.address() - start as u64,
            spinner: Some(Spinner::in_memory(Loop::User, code, page_offset)?),
            process: None,
        })
    }

    /// Returns the address of a file offset.
    pub fn code(&self, offset: impl Into<u64>) -> u64 {
        self.load_base + offset.into()
    }

    pub fn ip(&self) -> u64 {
        self.code(LEAF)
    }

    /// Returns a return address in the middle of function `number`.
    pub fn caller(&self, number: u16) -> u64 {
        self.code(function(number) + 0x80)
    }

    /// Returns the loop's address, then return addresses in the first `count` functions.
    pub fn frames(&self, count: u16) -> Vec<u64> {
        let callers = (0..count).map(|number| self.caller(number));
        [self.ip()].into_iter().chain(callers).collect()
    }

    /// Returns the address of a stack word.
    pub fn stack_at(&self, index: usize) -> u64 {
        self.stack.address() + index as u64 * 8
    }

    pub fn set_word(&self, index: usize, value: u64) {
        self.stack.store(index * 8, value);
    }

    /// Starts the process with the current stack and registers, and a session that samples it.
    /// Uploads `rows`, if any, as the file's first table page.
    pub fn run(&mut self, cx: &Context, setup: Setup, rows: &[Row]) -> Result<RingReader> {
        let spinner = self
            .spinner
            .take()
            .context("the fixture is already running")?;
        let spin = spinner.leak(self.registers);
        let process = fork_stopped(|| {
            self.stack.touch_resident();
            spin();
        })?;
        pin(process.pid(), cpus()?[0])?;
        let setup = setup.thread(process.pid()).stack_bytes(COPY_BYTES);
        let session = unwind_session(cx, setup.flags(abi::CONFIG_REGISTERS))?;
        if !rows.is_empty() {
            upload(&session.device, &self.file, 0, rows).context("ADD_TABLE failed")?;
        }
        process.signal(Signal::SIGCONT)?;
        self.process = Some(process);
        session.start()?;
        Ok(session)
    }

    /// Returns a fresh trace of the loop. Also checks that the next trace, which the module unwinds
    /// from its rule cache, is the same.
    pub fn record(&self, cx: &Context, session: &mut RingReader) -> Result<Record> {
        let now = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_nanos() as u64;
        let is_wanted = |record: &Record| {
            record.sample.time > now && record.trace.addresses.first() == Some(&self.ip())
        };
        let mut records = cx.collect(2, || {
            Ok(session.drain()?.into_iter().filter(is_wanted).collect())
        })?;
        let summary = |it: &Record| (it.trace.addresses.clone(), it.unwind, it.sample.sp);
        equal("a second trace", summary(&records[1]), summary(&records[0]))?;
        Ok(records.swap_remove(0))
    }
}
