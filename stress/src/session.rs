//! A minimal client of the kernel module. It opens and configures sessions (open files of the
//! device), and drains their rings with the same `Cursor` that sysprof-rs uses.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sysprof_abi::protocol::{Cursor, Shared, Word};
use sysprof_abi::{self as abi, Ring, SysprofConfig, SysprofEvent, SysprofSample, SysprofUnwind};

use crate::kernel;
use crate::sys::forged_regs::{self, Registers};
use crate::sys::memory::Region;
use crate::sys::{self, UserPtr};

pub const DEVICE: &str = "/dev/sysprof-trace";
pub const PROC_FILE: &str = "/proc/sysprof-trace";
pub const AREA_BYTES: usize = abi::AREA_WORDS * 8;
pub const TRACE_BYTES: usize = abi::TRACE_WORDS * 8;

/// The flags that sysprof-rs sets for in-kernel unwinding.
pub const UNWIND_FLAGS: u32 =
    abi::CONFIG_UNWIND | abi::CONFIG_REGISTERS | abi::CONFIG_SWITCH_STACKS;

/// Returns an event with period 1. For perf's events, `config` is a `PERF_COUNT_*` value.
const fn every_occurrence(kind: u32, config: u64) -> SysprofEvent {
    SysprofEvent {
        kind,
        flags: 0,
        config,
        period: 1,
    }
}

/// Unlike a clock, page faults give an exact number of samples at chosen instructions.
pub const FAULTS: SysprofEvent = every_occurrence(abi::KIND_SOFTWARE, 2);
pub const SWITCHES: SysprofEvent = every_occurrence(abi::KIND_SOFTWARE, 3);
pub const MIGRATIONS: SysprofEvent = every_occurrence(abi::KIND_SOFTWARE, 4);
pub const FILE_READS: SysprofEvent = every_occurrence(abi::KIND_FILE_READ, 0);

pub const fn clock(rate: u64) -> SysprofEvent {
    SysprofEvent {
        flags: abi::EVENT_FREQUENCY,
        period: rate,
        ..every_occurrence(abi::KIND_SOFTWARE, 0)
    }
}

pub const fn cycles(period: u64) -> SysprofEvent {
    SysprofEvent {
        period,
        ..every_occurrence(abi::KIND_HARDWARE, 0)
    }
}

#[derive(Clone, Default)]
pub struct Settings {
    pub events: Vec<SysprofEvent>,
    pub threads: Vec<u32>,
    pub flags: u32,
    pub stack_bytes: u32,
    pub cgroup_fd: i32,
}

impl Settings {
    pub fn system(events: &[SysprofEvent]) -> Self {
        Self {
            events: events.to_vec(),
            ..Self::default()
        }
    }

    pub fn threads(threads: &[u32], events: &[SysprofEvent]) -> Self {
        Self {
            threads: threads.to_vec(),
            ..Self::system(events)
        }
    }

    pub fn this_thread(events: &[SysprofEvent]) -> Self {
        Self::threads(&[sys::process::tid()], events)
    }

    pub fn flags(self, flags: u32) -> Self {
        Self { flags, ..self }
    }

    pub fn stack(self, stack_bytes: u32) -> Self {
        Self {
            stack_bytes,
            ..self
        }
    }

    /// Returns random valid settings that are cheap enough for a slow guest.
    pub fn random(random: &mut fastrand::Rng) -> Self {
        let choice = [clock(100), clock(300), FAULTS, SWITCHES, FILE_READS];
        let events: Vec<_> = (0..random.usize(1..=2))
            .map(|_| choice[random.usize(..choice.len())])
            .collect();
        let (system, thread) = (Self::system(&events), Self::this_thread(&events));
        let (settings, required, optional) = match random.u8(..3) {
            0 => (system, abi::CONFIG_KERNEL, abi::CONFIG_INTERRUPTS),
            1 => (thread, abi::CONFIG_INHERIT, abi::CONFIG_CPU_CLOCKS),
            _ => (thread, 0, abi::CONFIG_CPU_CLOCKS),
        };
        let flags = required | (random.u32(..) & (optional | UNWIND_FLAGS));
        settings.flags(flags).stack([0, 8, 1024][random.usize(..3)])
    }

    /// Returns the ioctl argument, whose `threads` pointer refers to `self.threads`.
    pub fn config(&self) -> SysprofConfig {
        let mut config = SysprofConfig {
            size: size_of::<SysprofConfig>() as u32,
            version: abi::ABI_VERSION,
            flags: self.flags,
            stack_bytes: self.stack_bytes,
            n_events: self.events.len() as u32,
            n_threads: self.threads.len() as u32,
            threads: self.threads.as_ptr() as u64,
            cgroup_fd: self.cgroup_fd,
            ..SysprofConfig::default()
        };
        config.events[..self.events.len()].copy_from_slice(&self.events);
        config
    }

    pub fn apply(&self, file: &File) -> io::Result<SysprofConfig> {
        let mut config = self.config();
        sys::configure(file, &mut config).map(|()| config)
    }
}

pub fn start(file: &File) -> io::Result<()> {
    sys::ioctl(file, abi::IOCTL_START, UserPtr::NULL)
}

pub fn stop(file: &File) -> io::Result<()> {
    sys::ioctl(file, abi::IOCTL_STOP, UserPtr::NULL)
}

pub fn fdinfo(file: &File) -> String {
    kernel::read(&format!("/proc/self/fdinfo/{}", file.as_raw_fd()))
}

/// Returns the value of `sysprof-NAME` in the file's `fdinfo`.
pub fn count(file: &File, name: &str) -> u64 {
    kernel::parse_field(&fdinfo(file), &format!("sysprof-{name}:"))
}

/// Returns the error number, or 0 on success.
pub fn errno<T>(result: io::Result<T>) -> i32 {
    result.map_or_else(|error| error.raw_os_error().unwrap(), |_| 0)
}

/// A copy of one sample: its frames, metadata and payload (file name, stack copy, registers).
#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub cpu: usize,
    pub pid: i32,
    pub truncated: bool,
    pub sample: SysprofSample,
    pub unwind: SysprofUnwind,
    pub addresses: Vec<u64>,
    pub payload: Vec<u64>,
}

pub struct Session {
    pub file: File,
    pub config: SysprofConfig,
    pub rings: Vec<(Region, Cursor)>,
}

impl Session {
    /// Opens and configures a session, without starting it.
    pub fn new(settings: &Settings) -> io::Result<Self> {
        let file = File::open(DEVICE)?;
        let config = settings.apply(&file)?;
        let bytes = config.ring_bytes;
        let map = |cpu| Region::read_only(&file, cpu * bytes, bytes as usize);
        let rings = (0..config.n_cpus.into()).map(|cpu| Ok((map(cpu)?, Cursor::default())));
        Ok(Self {
            rings: rings.collect::<io::Result<_>>()?,
            file,
            config,
        })
    }

    pub fn started(settings: &Settings) -> Self {
        let session = Self::new(settings).expect("a new session");
        start(&session.file).expect("START");
        session
    }

    pub fn stop(&self) {
        stop(&self.file).expect("STOP");
    }

    /// Passes each ring's pending samples to `deliver`, and returns their count.
    pub fn drain(&mut self, mut deliver: impl FnMut(&Trace)) -> u64 {
        let copy = |into: &mut Vec<u64>, from: &[AtomicU64]| {
            into.clear();
            into.extend(from.iter().map(|word| word.load(Relaxed)));
        };
        let (mut trace, mut delivered) = (Trace::default(), 0);
        for (cpu, (region, cursor)) in self.rings.iter_mut().enumerate() {
            let ring = Ring::new(region.words()).unwrap();
            let end = ring.produced().get();
            while let Some(number) = cursor.peek(&ring).filter(|&number| number < end) {
                let (slot, sample) = (ring.area.trace(number), ring.sample(number));
                let bytes = sample.payload_bytes();
                (trace.cpu, trace.pid, trace.truncated) = (cpu, slot.pid(), slot.truncated());
                trace.sample = sample;
                trace.unwind = ring.unwind(number);
                copy(&mut trace.addresses, slot.addresses());
                copy(&mut trace.payload, ring.payload(sample.payload, bytes));
                if cursor.confirm(&ring, (bytes != 0).then_some(sample.payload)) {
                    deliver(&trace);
                    delivered += 1;
                }
            }
        }
        delivered
    }

    pub fn lost(&self) -> u64 {
        self.rings.iter().map(|(_, cursor)| cursor.lost).sum()
    }

    pub fn produced_on(&self, cpu: usize) -> u64 {
        let ring = Ring::new(self.rings[cpu].0.words()).unwrap();
        ring.produced().get()
    }

    /// Takes one page fault with these registers, and returns its samples.
    pub fn fault_with(&mut self, registers: Registers) -> Vec<Trace> {
        let page = Region::new(1);
        // Skip older samples: reading them would cause page faults, and so more samples.
        for cpu in 0..self.rings.len() {
            self.rings[cpu].1.current = self.produced_on(cpu);
        }
        forged_regs::run_with(registers, &page.words()[0], 0);
        let (tid, mut traces) = (sys::process::tid(), Vec::new());
        self.drain(|trace| {
            if (trace.sample.tid, trace.sample.data_address) == (tid, page.address()) {
                traces.push(trace.clone());
            }
        });
        traces
    }
}

/// Checks that no rate or session quota has leaked, by allocating each quota in full.
pub fn assert_no_quota_leaked() {
    // These sessions wait for an `exec` that never happens, so they take no samples.
    let on_exec = |rate| Settings::this_thread(&[clock(rate)]).flags(abi::CONFIG_ON_EXEC);
    let fastest = [(); 2].map(|()| Session::new(&on_exec(abi::MAX_RATE)).unwrap());
    for session in &fastest {
        start(&session.file).expect("the maximum total rate");
    }
    assert_eq!(errno(File::open(DEVICE)), libc::EDQUOT);
    drop(fastest);
    let open = |_| File::open(DEVICE).expect("all the sessions");
    let _all: Vec<File> = (0..abi::MAX_SESSIONS).map(open).collect();
    assert_eq!(errno(File::open(DEVICE)), libc::EBUSY);
}
