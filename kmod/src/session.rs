// SPDX-License-Identifier: GPL-2.0

//! File operations of `/dev/sysprof-trace`. Each open file is a session, which uses the classic
//! (sysprof 1.x) ABI until an ioctl configures it.
//!
//! A classic session starts a timer on every CPU. A program that must avoid this opens the device
//! with `O_EXCL`, and the session then stays idle until it is configured.

use core::sync::atomic::{AtomicU8, Ordering::*};

use kernel::fs::file::flags::O_EXCL;
use kernel::mm::virt::VmaNew;
use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::sync::{Arc, Mutex};
use kernel::uaccess::{UserSlice, UserSliceWriter};
use kernel::{new_mutex, seq_print};

use crate::abi::protocol::{Shared, Word};
use crate::abi::{self, Ring};
use crate::classic::{ClassicRing, ClassicSampler};
use crate::config::{self, Plan};
use crate::limits::Charge;
use crate::readiness::PollReadiness;
use crate::rings::{CpuRing, Rings};
use crate::sampler::Sampler;
use crate::sys::compat::{self, SetOnce};
use crate::sys::counter::Callback;
use crate::sys::device::{DeviceOps, FileOps};
use crate::sys::hotplug::{self, Watch};
use crate::sys::pages::Page;
use crate::sys::waker::Waker;
use crate::unwind::Unwinder;

/// Values of `Session::kind`, which is decided once, by the first `mmap` or `IOCTL_CONFIGURE`. It
/// is atomic because `mmap` must not wait for a lock that is held while counters are created.
const UNDECIDED: u8 = 0;
const CLASSIC: u8 = 1;
const CONFIGURED: u8 = 2;

enum Sampling {
    Idle,
    Classic {
        _timers: ClassicSampler,
    },
    Configured {
        plan: Plan,
        running: Option<Sampler>,
        /// Allocates the ring of each CPU that comes online later.
        _late_rings: Option<Watch<Rings>>,
    },
}

#[pin_data]
pub(crate) struct Session {
    #[pin]
    sampler: Mutex<Sampling>,
    kind: AtomicU8,
    /// Opened with `O_EXCL`: the classic ring is never written, so mapping it is rejected.
    opened_idle: bool,
    classic: Arc<Callback<ClassicRing>>,
    /// Set shortly after `kind` becomes `CONFIGURED`.
    rings: SetOnce<Arc<Rings>>,
    _session_charge: Charge,
}

/// Adds rings on CPU hotplug, and for CPUs that came online since the initial rings were allocated.
fn watch_cpus(rings: &Arc<Rings>) -> Result<Watch<Rings>> {
    let watch = Watch::new(rings.clone())?;
    for cpu in 0..hotplug::nr_cpu_ids() {
        rings.add_ring(cpu)?;
    }
    Ok(watch)
}

impl Session {
    fn readiness(&self) -> &PollReadiness {
        match self.rings.as_ref() {
            Some(rings) => &rings.readiness,
            None => &self.classic.readiness,
        }
    }

    fn unwinder(&self) -> Result<&Unwinder> {
        let rings = self.rings.as_ref().ok_or(EINVAL)?;
        rings.unwinder.as_ref().ok_or_else(compat::eopnotsupp)
    }

    fn configure(&self, argument: UserPtr) -> Result {
        let mut config = config::copy_in(argument)?;
        if self.kind.load(Relaxed) != UNDECIDED {
            return Err(EBUSY);
        }
        let (plan, options) = config::check(&mut config, &self.classic.namespace)?;
        let readiness = PollReadiness::new(self.classic.readiness.waker.clone());
        let rings = Rings::new(options, self.classic.namespace.clone(), readiness)?;
        let rings = Arc::new(rings, GFP_KERNEL)?;
        let wants_late_rings = rings.options.late_rings;
        let late_rings = wants_late_rings.then(|| watch_cpus(&rings)).transpose()?;
        // All output fields are in the base struct, which every caller passes.
        let mut reply = config.base;
        reply.ring_bytes = rings.ring_bytes() as u64;
        reply.n_cpus = hotplug::nr_cpu_ids() as u32;
        // The write-back is the last step that bad arguments can fail, so it precedes any state
        // change.
        UserSlice::new(argument, size_of_val(&reply))
            .writer()
            .write(&reply)?;

        let mut sampler = self.sampler.lock();
        self.kind
            .compare_exchange(UNDECIDED, CONFIGURED, Relaxed, Relaxed)
            .map_err(|_| EBUSY)?;
        *sampler = Sampling::Configured {
            plan,
            running: None,
            _late_rings: late_rings,
        };
        self.rings.populate(rings);
        Ok(())
    }

    fn set_python(&self, argument: UserPtr) -> Result {
        let rings = self.rings.as_ref().ok_or(EINVAL)?;
        if !rings.options.python {
            return Err(compat::eopnotsupp());
        }
        let request = crate::python::copy_in(argument)?;
        let _guard = self.sampler.lock();
        rings.interpreters.set(request)
    }

    /// Starts or stops sampling. Idempotent.
    fn set_running(&self, should_run: bool) -> Result {
        let mut sampler = self.sampler.lock();
        let (Sampling::Configured { plan, running, .. }, Some(rings)) =
            (&mut *sampler, self.rings.as_ref())
        else {
            return Err(EINVAL);
        };
        if !should_run {
            *running = None;
        } else if running.is_none() {
            *running = Some(Sampler::start(plan, rings)?);
        }
        Ok(())
    }
}

impl FileOps for Session {
    fn open(flags: u32) -> Result<Pin<KBox<Self>>> {
        let charge = Charge::session()?;
        let classic = ClassicRing::new()?;
        let opened_idle = flags & O_EXCL != 0;
        let sampling = if opened_idle {
            Sampling::Idle
        } else {
            let _timers = ClassicRing::start(&classic)?;
            Sampling::Classic { _timers }
        };
        let session = pin_init!(Self {
            sampler <- new_mutex!(sampling),
            kind: AtomicU8::new(UNDECIDED),
            opened_idle,
            classic,
            rings: SetOnce::new(),
            _session_charge: charge,
        });
        KBox::pin_init(session, GFP_KERNEL)
    }

    fn read(&self, _: UserSliceWriter) -> Result<usize> {
        self.readiness().clear();
        Ok(0)
    }

    fn waker(&self) -> &Waker {
        &self.classic.readiness.waker
    }

    fn is_ready(&self) -> bool {
        self.readiness().is_set()
    }
}

impl DeviceOps for Session {
    fn ioctl(&self, command: u32, argument: UserPtr) -> Result {
        match command {
            abi::IOCTL_CONFIGURE => self.configure(argument),
            abi::IOCTL_START => self.set_running(true),
            abi::IOCTL_STOP => self.set_running(false),
            abi::IOCTL_ADD_TABLE => self.unwinder()?.add_table(argument),
            abi::IOCTL_DROP_TABLES => self.unwinder()?.drop_tables(argument),
            abi::IOCTL_SET_PYTHON => self.set_python(argument),
            _ => Err(ENOTTY),
        }
    }

    fn mmap(&self, vma: &VmaNew, first_page: usize) -> Result {
        vma.try_clear_maywrite()
            .and_then(|()| vma.try_clear_mayexec())
            .map_err(|_| EPERM)?;
        vma.set_dontdump();
        // `VM_DONTEXPAND` also stops `mlock` from treating the pages as reclaimable.
        vma.set_dontexpand();
        if let Some(rings) = self.rings.as_ref() {
            return rings.page(first_page).map(|_| ());
        }
        if first_page != 0 || self.opened_idle {
            return Err(EINVAL);
        }
        match self
            .kind
            .compare_exchange(UNDECIDED, CLASSIC, Relaxed, Relaxed)
        {
            Err(CONFIGURED) => Err(EBUSY),
            _ => Ok(()),
        }
    }

    fn page(&self, index: usize) -> Option<Page<'_>> {
        match self.rings.as_ref() {
            Some(rings) => rings.page(index).ok(),
            None => self.classic.page(index),
        }
    }

    fn fdinfo(&self, out: &SeqFile) {
        let (kind, running) = match &*self.sampler.lock() {
            Sampling::Idle => ("idle", false),
            Sampling::Classic { .. } => ("classic", true),
            Sampling::Configured { running, .. } => ("configured", running.is_some()),
        };
        seq_print!(out, "sysprof-session:\t{}\n", kind);
        let print = |key: &str, value: u64| seq_print!(out, "sysprof-{}:\t{}\n", key, value);
        print("running", running.into());
        let Some(rings) = self.rings.as_ref() else {
            print("produced", self.classic.produced());
            print("nested", 0);
            print("throttled", self.classic.throttled());
            return;
        };
        let sum = |count: fn(Ring<'_>) -> u64| rings.all().map(count).fold(0, u64::wrapping_add);
        print("produced", sum(|ring| ring.produced().get()));
        print("nested", sum(|ring| ring.nested().get()));
        print("throttled", sum(|ring| ring.throttled().get()));
        print("payload-bytes", sum(|ring| ring.reserved().get()));
        let n_rings = sum(|_| 1);
        print("rings", n_rings);
        print("ring-bytes", n_rings * CpuRing::bytes(&rings.options));
        let (n_tables, table_bytes) = self.unwinder().map_or((0, 0), Unwinder::usage);
        print("tables", n_tables.into());
        print("table-bytes", table_bytes);
        for (event, times) in rings.times.iter().enumerate() {
            let (enabled, running) = (times.enabled.get(), times.running.get());
            if enabled != 0 {
                seq_print!(out, "sysprof-time-enabled-{}:\t{}\n", event, enabled);
                seq_print!(out, "sysprof-time-running-{}:\t{}\n", event, running);
            }
        }
    }
}
