//! Shared by all ABI checks: the module's paths, and helpers to open sessions and wait for traces.

use std::fs::{self, File};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};

use super::outcome::{Outcome, skip};
use super::subject::Subject;
use crate::diagnose::raw::{ClassicReader, Record, RingReader, Setup, Trace, clock};
use crate::sys::device::Device;

/// The checks' sampling rate in Hz: fast, but low enough that the module does not throttle it.
pub const RATE: u64 = 500;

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
    pub patience: Duration,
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

    /// Opens a classic session that only its mapping keeps alive.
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

    pub(super) fn may_disrupt(&self, how: &str) -> Result<()> {
        ensure!(
            self.is_disruptive,
            skip(format!("{how}: needs --disruptive"))
        );
        Ok(())
    }

    pub(super) fn apart(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        Outcome::in_child(self.patience * 2, body)?.into_result()
    }

    /// Polls `attempt` until it returns a value.
    pub(super) fn find<T>(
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
                began.elapsed() < self.patience,
                "waited {:?} for {what}",
                self.patience
            );
            sleep(Duration::from_millis(3));
        }
    }

    pub(super) fn until(&self, what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
        self.find(what, || Ok(holds()?.then_some(())))
    }

    /// Polls `source` until it has returned at least `count` items.
    pub(super) fn gather<T>(
        &self,
        count: usize,
        mut source: impl FnMut() -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        let outcome = self.until(&format!("{count} traces"), || {
            all.extend(source()?);
            Ok(all.len() >= count)
        });
        outcome.with_context(|| format!("after {} traces", all.len()))?;
        Ok(all)
    }

    pub(super) fn trace_of(&self, reader: &mut ClassicReader, subject: &Subject) -> Result<Trace> {
        self.find("a trace of a busy process", || {
            Ok(reader
                .drain()?
                .into_iter()
                .find(|trace| subject.is_in(trace)))
        })
    }

    pub(super) fn records_of(
        &self,
        session: &mut RingReader,
        subject: &Subject,
        count: usize,
    ) -> Result<Vec<Record>> {
        self.gather(count, || {
            let mut records = session.drain()?;
            records.retain(|record| subject.is_in_record(record));
            Ok(records)
        })
    }

    pub(super) fn record_of(&self, subject: &Subject, stack_bytes: u32) -> Result<Record> {
        let setup = timer().stack_bytes(stack_bytes);
        Ok(self
            .records_of(&mut self.started(&setup)?, subject, 1)?
            .remove(0))
    }

    /// Waits long enough that any running session would have sampled the workload many times.
    pub(super) fn let_run(&self, subject: &Subject) -> Result<()> {
        let mut witness = self.started(&timer())?;
        self.records_of(&mut witness, subject, 20).map(drop)
    }

    pub(super) fn module_number(&self, file: &str) -> Result<u64> {
        let path = self.module.join(file);
        let text = fs::read_to_string(&path);
        Ok(text
            .map_err(|_| skip(format!("there is no {}", path.display())))?
            .trim()
            .parse()?)
    }
}
