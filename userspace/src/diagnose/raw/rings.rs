//! Configures a session of the kernel module and reads traces (raw samples) from its per-CPU rings,
//! for `dump` and `abi-check`.

use std::io;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, ensure};
use sysprof_abi::protocol::{Cursor, Shared, Word};
use sysprof_abi::{
    self as abi, Ring, SysprofConfig, SysprofEvent, SysprofExtendedConfig, SysprofSample,
    SysprofUnwind,
};

use super::Trace;
use crate::sys::device::{Device, Mapping};

/// Returns the `cpu-clock` event at `rate` Hz.
pub fn clock(rate: u64) -> SysprofEvent {
    SysprofEvent {
        kind: abi::KIND_SOFTWARE,
        flags: abi::EVENT_FREQUENCY,
        config: 0,
        period: rate,
    }
}

/// The argument of `CONFIGURE`, with the arrays that it points to.
#[derive(Clone, Default)]
pub struct Setup {
    pub config: SysprofConfig,
    pub threads: Vec<u32>,
    pub cpu_mask: Vec<u8>,
    /// If this and `table_bytes` are 0, the base `SysprofConfig` is passed, not the extended one.
    pub payload_bytes: u32,
    pub table_bytes: u32,
}

impl Setup {
    pub fn new(events: &[SysprofEvent]) -> Self {
        let mut setup = Self::default();
        setup.config.events[..events.len()].copy_from_slice(events);
        setup.config.n_events = events.len() as u32;
        setup
    }

    /// Adds a target thread. The module requires the IDs in ascending order.
    pub fn thread(mut self, tid: i32) -> Self {
        self.threads.push(tid as u32);
        self.threads.sort_unstable();
        self
    }

    pub fn main_thread(self) -> Self {
        self.thread(std::process::id() as i32)
    }

    pub fn cpu(mut self, cpu: usize) -> Self {
        self.cpu_mask
            .resize(self.cpu_mask.len().max(cpu / 8 + 1), 0);
        self.cpu_mask[cpu / 8] |= 1 << (cpu % 8);
        self
    }

    pub fn flags(mut self, flags: u32) -> Self {
        self.config.flags |= flags;
        self
    }

    pub fn stack_bytes(mut self, bytes: u32) -> Self {
        self.config.stack_bytes = bytes;
        self
    }

    /// Calls `CONFIGURE`, and returns the structure as updated by the module.
    pub fn apply(&self, device: &Device) -> io::Result<SysprofConfig> {
        let mut config = SysprofExtendedConfig::default();
        config.base = self.config;
        config.payload_bytes = self.payload_bytes;
        config.table_bytes = self.table_bytes;
        if self.payload_bytes == 0 && self.table_bytes == 0 {
            device.configure(&mut config.base, &self.threads, &self.cpu_mask)?;
        } else {
            device.configure_extended(&mut config, &self.threads, &self.cpu_mask)?;
        }
        Ok(config.base)
    }
}

/// One trace (the addresses of a sample), its metadata and its variable-length payload.
#[derive(Clone, Debug)]
pub struct Record {
    pub cpu: usize,
    pub number: u64,
    pub trace: Trace,
    pub sample: SysprofSample,
    pub unwind: SysprofUnwind,
    /// The payload starts here. `name` is the file's path, for a file-read event.
    pub name: Vec<u8>,
    pub stack: Vec<u64>,
    pub registers: Vec<u64>,
}

pub struct CpuRing {
    pub cpu: usize,
    pub mapping: Mapping,
    pub cursor: Cursor,
}

impl CpuRing {
    pub fn view(&self) -> Ring<'_> {
        view(&self.mapping)
    }

    /// Returns the next trace that was not overwritten while being read, if any.
    pub fn next(&mut self) -> Result<Option<Record>> {
        let ring = view(&self.mapping);
        while let Some(number) = self.cursor.peek(&ring) {
            let trace = Trace::in_slot(self.mapping.words(), (number % 256) as usize);
            let sample = ring.sample(number);
            let name_words = usize::from(sample.name_bytes).div_ceil(8);
            let bytes = sample.payload_bytes();
            let unwind = ring.unwind(number);
            let payload = ring.payload(sample.payload, bytes);
            let mut words: Vec<_> = payload.iter().map(AtomicU64::get).collect();
            if !self
                .cursor
                .confirm(&ring, (bytes != 0).then_some(sample.payload))
            {
                continue;
            }
            ensure!(
                words.len() * 8 == bytes,
                "a payload of {bytes} bytes at {} does not lie in whole words inside the ring",
                sample.payload
            );
            let registers = words.split_off(name_words + sample.stack_bytes as usize / 8);
            let stack = words.split_off(name_words);
            let name = words.into_iter().flat_map(u64::to_le_bytes);
            let name = name.take(sample.name_bytes.into()).collect();
            return Ok(Some(Record {
                cpu: self.cpu,
                number,
                trace: trace?,
                sample,
                unwind,
                name,
                stack,
                registers,
            }));
        }
        Ok(None)
    }
}

fn view(mapping: &Mapping) -> Ring<'_> {
    Ring::new(mapping.words()).expect("`ring_bytes` was checked")
}

pub struct RingReader {
    pub device: Device,
    pub config: SysprofConfig,
    pub rings: Vec<CpuRing>,
}

impl RingReader {
    /// Configures the session and maps its rings, but does not start it.
    pub fn new(device: Device, setup: &Setup) -> Result<Self> {
        let config = setup.apply(&device).context("CONFIGURE failed")?;
        let bytes = config.ring_bytes;
        ensure!(
            bytes >= abi::PAYLOAD_OFFSET as u64,
            "`ring_bytes` is only {bytes}"
        );
        let mut session = Self {
            device,
            config,
            rings: Vec::new(),
        };
        session.map_rings()?;
        ensure!(!session.rings.is_empty(), "no CPU has a ring");
        Ok(session)
    }

    fn map_rings(&mut self) -> Result<()> {
        let bytes = self.config.ring_bytes;
        for cpu in 0..self.config.n_cpus as usize {
            if self.rings.iter().any(|ring| ring.cpu == cpu) {
                continue;
            }
            let offset = bytes.saturating_mul(cpu as u64);
            match self.device.map(offset, bytes as usize) {
                Ok(mapping) => self.rings.push(CpuRing {
                    cpu,
                    mapping,
                    cursor: Cursor::default(),
                }),
                Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENODEV)) => {
                }
                Err(error) => return Err(error).context(format!("cannot map CPU {cpu}'s ring")),
            }
        }
        Ok(())
    }

    pub fn start(&self) -> Result<()> {
        self.device.start().context("START failed")
    }

    pub fn stop(&self) -> Result<()> {
        self.device.stop().context("STOP failed")
    }

    /// Reads each ring in turn, but at most `N_TRACES` from each, in case the module writes faster.
    pub fn drain(&mut self) -> Result<Vec<Record>> {
        if self.rings[0].view().n_rings().get() > self.rings.len() as u64 {
            self.map_rings()?;
        }
        let mut records = Vec::new();
        for ring in &mut self.rings {
            for record in std::iter::from_fn(|| ring.next().transpose()).take(abi::N_TRACES) {
                records.push(record?);
            }
        }
        Ok(records)
    }

    pub fn sum(&self, count: impl Fn(Ring<'_>) -> u64) -> u64 {
        self.rings.iter().map(|ring| count(ring.view())).sum()
    }

    pub fn produced(&self) -> u64 {
        self.sum(|ring| ring.produced().get())
    }

    pub fn lost(&self) -> u64 {
        self.rings.iter().map(|ring| ring.cursor.lost).sum()
    }
}
