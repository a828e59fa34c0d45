//! Shared by all ABI checks: the kernel module's paths, and helpers that open sessions of its
//! device and wait for traces (raw samples).

use std::fs::{self, File};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};

use super::outcome::{Outcome, skip};
use super::workload::Workload;
use crate::diagnose::raw::{ClassicReader, Record, RingReader, Setup, Trace, clock};
use crate::sys::device::Device;

/// The checks' sampling rate in Hz: fast, but low enough that the module does not throttle it.
pub const RATE: u64 = 500;

/// Returns a setup that samples `cpu-clock` system-wide at [`RATE`].
pub fn timer() -> Setup {
    Setup::new(&[clock(RATE)])
}

pub struct Context {
    pub device: PathBuf,
    pub proc_file: PathBuf,
    /// The module's directory in `/sys/module`.
    pub module: PathBuf,
    /// A writable directory on a disk.
    pub scratch: PathBuf,
    pub timeout: Duration,
    pub is_disruptive: bool,
}

impl Context {
    pub(super) fn open(&self) -> Result<Device> {
        Device::open(&self.device).with_context(|| format!("cannot open {}", self.device.display()))
    }

    pub(super) fn open_proc(&self) -> Result<File> {
        File::open(&self.proc_file)
            .with_context(|| format!("cannot open {}", self.proc_file.display()))
    }

    /// Opens a classic (sysprof 1.x) session that only its mapping keeps alive: the file is closed.
    pub(super) fn classic(&self) -> Result<ClassicReader> {
        ClassicReader::new(&self.open()?)
    }

    pub(super) fn configured(&self, setup: &Setup) -> Result<RingReader> {
        RingReader::new(self.open()?, setup)
    }

    pub(super) fn started(&self, setup: &Setup) -> Result<RingReader> {
        let session = self.configured(setup)?;
        session.start()?;
        Ok(session)
    }

    pub(super) fn require_disruptive(&self, how: &str) -> Result<()> {
        ensure!(
            self.is_disruptive,
            skip(format!("{how}: needs --disruptive"))
        );
        Ok(())
    }

    pub(super) fn in_child(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        Outcome::in_child(self.timeout * 2, body)?.into_result()
    }

    /// Polls `attempt` until it returns a value.
    pub(super) fn wait_for<T>(
        &self,
        what: &str,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let began = Instant::now();
        loop {
            if let Some(value) = attempt()? {
                return Ok(value);
            }
            ensure!(
                began.elapsed() < self.timeout,
                "waited {:?} for {what}",
                self.timeout
            );
            sleep(Duration::from_millis(3));
        }
    }

    pub(super) fn wait_until(
        &self,
        what: &str,
        mut condition: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        self.wait_for(what, || Ok(condition()?.then_some(())))
    }

    /// Polls `source` until it has returned at least `count` items.
    pub(super) fn collect<T>(
        &self,
        count: usize,
        mut source: impl FnMut() -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        let outcome = self.wait_until(&format!("{count} traces"), || {
            all.extend(source()?);
            Ok(all.len() >= count)
        });
        outcome.with_context(|| format!("after {} traces", all.len()))?;
        Ok(all)
    }

    pub(super) fn trace_of(
        &self,
        reader: &mut ClassicReader,
        workload: &Workload,
    ) -> Result<Trace> {
        self.wait_for("a trace of a busy process", || {
            Ok(reader.drain()?.into_iter().find(|it| workload.matches(it)))
        })
    }

    pub(super) fn records_of(
        &self,
        session: &mut RingReader,
        workload: &Workload,
        count: usize,
    ) -> Result<Vec<Record>> {
        self.collect(count, || {
            let mut records = session.drain()?;
            records.retain(|record| workload.matches_record(record));
            Ok(records)
        })
    }

    pub(super) fn next_record(
        &self,
        session: &mut RingReader,
        workload: &Workload,
    ) -> Result<Record> {
        Ok(self.records_of(session, workload, 1)?.remove(0))
    }

    /// Samples the workload in a new session.
    pub(super) fn record_of(&self, workload: &Workload, stack_bytes: u32) -> Result<Record> {
        let mut session = self.started(&timer().stack_bytes(stack_bytes))?;
        self.next_record(&mut session, workload)
    }

    /// Waits long enough that any running session would have sampled the workload many times.
    pub(super) fn wait_for_samples(&self, workload: &Workload) -> Result<()> {
        let mut control = self.started(&timer())?;
        self.records_of(&mut control, workload, 20).map(drop)
    }

    pub(super) fn module_number(&self, file: &str) -> Result<u64> {
        let path = self.module.join(file);
        let text = fs::read_to_string(&path);
        let text = text.map_err(|_| skip(format!("there is no {}", path.display())))?;
        Ok(text.trim().parse()?)
    }
}
