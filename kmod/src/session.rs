// SPDX-License-Identifier: GPL-2.0

//! `/dev/sysprof-trace`: each open file is a session, classic until an ioctl configures it.

use core::sync::atomic::{AtomicU8, Ordering::*};

use kernel::mm::virt::VmaNew;
use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::sync::{Arc, Mutex, SetOnce};
use kernel::uaccess::{UserSlice, UserSliceWriter};
use kernel::{new_mutex, seq_print};

use crate::abi::protocol::{Shared, Word};
use crate::abi::{self, Ring};
use crate::classic::{ClassicRing, ClassicSampler};
use crate::config::{self, Plan};
use crate::limits::Share;
use crate::rings::Rings;
use crate::sampler::Sampler;
use crate::sys::counter::Callback;
use crate::sys::device::{Device, Readable};
use crate::sys::hotplug;
use crate::sys::pages::Page;
use crate::sys::waker::Waker;

/// A session's `kind`. It leaves `UNDECIDED` once, at the first `mmap` or configuration; an atomic
/// settles their race, since `mmap` may not wait for a lock under which counters are made.
const UNDECIDED: u8 = 0;
const CLASSIC: u8 = 1;
const CONFIGURED: u8 = 2;

enum Sampling {
    Classic {
        _timers: ClassicSampler,
    },
    Configured {
        plan: Plan,
        running: Option<Sampler>,
    },
}

#[pin_data]
pub(crate) struct Session {
    #[pin]
    sampler: Mutex<Sampling>,
    kind: AtomicU8,
    classic: Arc<Callback<ClassicRing>>,
    /// Set soon after `kind` becomes `CONFIGURED`.
    rings: SetOnce<Arc<Rings>>,
    _admission: Share,
}

impl Session {
    fn configure(&self, argument: UserPtr) -> Result {
        let mut config = config::fetch(argument)?;
        if self.kind.load(Relaxed) != UNDECIDED {
            return Err(EBUSY);
        }
        let (plan, shape) = config::check(&mut config, &self.classic.namespace)?;
        let rings = Rings::new(
            shape,
            self.classic.namespace.clone(),
            self.classic.signal.clone(),
        )?;
        (config.ring_bytes, config.n_cpus) = (rings.ring_bytes as u64, hotplug::cpu_limit() as u32);
        let rings = Arc::new(rings, GFP_KERNEL)?;
        // The last step that can fail for the caller's reasons, while the session is unchanged.
        UserSlice::new(argument, size_of_val(&config))
            .writer()
            .write(&config)?;

        let mut sampler = self.sampler.lock();
        self.kind
            .compare_exchange(UNDECIDED, CONFIGURED, Relaxed, Relaxed)
            .map_err(|_| EBUSY)?;
        *sampler = Sampling::Configured {
            plan,
            running: None,
        };
        self.classic.signal.clear();
        self.rings.populate(rings);
        Ok(())
    }

    /// Starting a running session, or stopping a stopped one, changes nothing.
    fn set_running(&self, wanted: bool) -> Result {
        let mut sampler = self.sampler.lock();
        let (Sampling::Configured { plan, running }, Some(rings)) =
            (&mut *sampler, self.rings.as_ref())
        else {
            return Err(EINVAL);
        };
        if !wanted {
            *running = None;
        } else if running.is_none() {
            *running = Some(Sampler::start(plan, rings)?);
        }
        Ok(())
    }
}

impl Readable for Session {
    fn open() -> Result<Pin<KBox<Self>>> {
        let admission = Share::session()?;
        let (classic, _timers) = ClassicRing::start()?;
        let session = pin_init!(Self {
            sampler <- new_mutex!(Sampling::Classic { _timers }),
            kind: AtomicU8::new(UNDECIDED),
            classic,
            rings: SetOnce::new(),
            _admission: admission,
        });
        KBox::pin_init(session, GFP_KERNEL)
    }

    fn read(&self, _: UserSliceWriter) -> Result<usize> {
        self.classic.signal.clear();
        Ok(0)
    }

    fn waker(&self) -> &Waker {
        &self.classic.signal.waker
    }

    fn is_ready(&self) -> bool {
        self.classic.signal.is_raised()
    }
}

impl Device for Session {
    fn ioctl(&self, command: u32, argument: UserPtr) -> Result {
        match command {
            abi::IOCTL_CONFIGURE => self.configure(argument),
            abi::IOCTL_START => self.set_running(true),
            abi::IOCTL_STOP => self.set_running(false),
            _ => Err(ENOTTY),
        }
    }

    fn mmap(&self, vma: &VmaNew, first_page: usize) -> Result {
        vma.try_clear_maywrite()
            .and_then(|()| vma.try_clear_mayexec())
            .map_err(|_| EPERM)?;
        vma.set_dontdump();
        // This keeps `mlock` from treating the pages as ones that could be reclaimed.
        vma.set_dontexpand();
        if let Some(rings) = self.rings.as_ref() {
            return rings.page(first_page).map(|_| ()).ok_or(EINVAL);
        }
        if first_page != 0 {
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
            Some(rings) => rings.page(index),
            None => self.classic.page(index),
        }
    }

    fn fdinfo(&self, out: &SeqFile) {
        let (kind, running) = match &*self.sampler.lock() {
            Sampling::Classic { .. } => ("classic", true),
            Sampling::Configured { running, .. } => ("configured", running.is_some()),
        };
        let (produced, nested, throttled) = match self.rings.as_ref() {
            None => (self.classic.produced(), 0, self.classic.throttled()),
            Some(rings) => {
                let sum = |count: fn(Ring<'_>) -> u64| {
                    let all = (0..hotplug::cpu_limit()).filter_map(|cpu| rings.ring(cpu));
                    all.map(count).fold(0, u64::wrapping_add)
                };
                (
                    sum(|r| r.produced().get()),
                    sum(|r| r.nested().get()),
                    sum(|r| r.throttled().get()),
                )
            }
        };
        seq_print!(
            out,
            "sysprof-session:\t{}\nsysprof-running:\t{}\n",
            kind,
            u8::from(running)
        );
        seq_print!(
            out,
            "sysprof-produced:\t{}\nsysprof-nested:\t{}\n",
            produced,
            nested
        );
        seq_print!(out, "sysprof-throttled:\t{}\n", throttled);
    }
}
