//! Probes what this process may profile, for `doctor`. Loads, changes and downloads nothing.

use std::path::Path;
use std::{env, fs, io};

use nix::errno::Errno;
use sysprof_abi::{self as abi, SysprofConfig, SysprofEvent};

use crate::code::symbols;
use crate::record::host::kernel::Kernel;
use crate::record::host::privileges::Privileges;
use crate::record::host::procfs::sysctl;
use crate::record::host::tracefs;
use crate::sys::device::{self, Device};
use crate::sys::perf::{self, Attr, Counter, PerfTarget};

/// The result of a trial system call.
pub type Probe = Result<(), Errno>;

#[derive(Clone)]
pub struct Machine {
    pub release: String,
    pub is_root: bool,
    pub has_apt: bool,

    /// The result of configuring a session of the kernel module: `Ok(true)` if it may also sample
    /// kernel frames.
    pub module: Result<bool, Errno>,
    pub is_module_installed: bool,
    pub kernel: Kernel,
    /// Whether the kernel loads only signed modules.
    pub needs_signature: bool,

    /// Whether perf can sample this process, every process, the kernel, and the `cycles` event.
    pub perf_own: Probe,
    pub perf_system: Probe,
    pub perf_kernel: Probe,
    pub cycles: Probe,
    pub privileges: Privileges,
    pub tracefs: Result<(), tracefs::Unavailable>,

    pub has_kallsyms: bool,
    pub can_read_kallsyms: bool,
    pub kptr_restrict: Option<i64>,
    pub is_locked_down: bool,

    /// Whether libc has full symbols. It serves as a proxy for all system libraries.
    pub has_libc_symbols: bool,
    pub has_debuginfod: bool,
}

impl Machine {
    pub fn examine() -> Self {
        let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
        let release = read("/proc/sys/kernel/osrelease").trim().to_owned();
        let lockdown = read("/sys/kernel/security/lockdown");
        let this_thread = PerfTarget::Thread(0);
        let clock = perf::abi::PERF_TYPE_SOFTWARE;
        Self {
            is_root: nix::unistd::geteuid().is_root(),
            has_apt: Path::new("/etc/debian_version").exists(),
            module: try_module().map_err(|error| {
                if device::is_module_missing(&error) {
                    return Errno::ENOENT;
                }
                errno(error)
            }),
            is_module_installed: device::modprobe(&["--dry-run"]),
            kernel: Kernel::examine(Path::new("/"), &release),
            needs_signature: read("/sys/module/module/parameters/sig_enforce").starts_with('Y')
                || !lockdown.is_empty() && !lockdown.contains("[none]"),
            perf_own: try_perf(clock, this_thread, false),
            perf_system: try_perf(clock, PerfTarget::All, false),
            perf_kernel: try_perf(clock, this_thread, true),
            cycles: try_perf(perf::abi::PERF_TYPE_HARDWARE, this_thread, false),
            privileges: Privileges::current(),
            tracefs: tracefs::events_dir().map(drop),
            has_kallsyms: Path::new("/proc/kallsyms").exists(),
            can_read_kallsyms: symbols::running_kernel().relocation().is_some(),
            kptr_restrict: sysctl("kptr_restrict"),
            is_locked_down: lockdown.contains("[confidentiality]"),
            has_libc_symbols: libc_path(&read("/proc/self/maps"))
                .is_some_and(symbols::has_local_symbols),
            has_debuginfod: env::var("DEBUGINFOD_URLS").is_ok_and(|urls| !urls.trim().is_empty()),
            release,
        }
    }

    pub fn can_load_module(&self) -> bool {
        self.module == Err(Errno::ENOENT) && self.is_module_installed && self.is_root
    }

    pub fn has_module(&self) -> bool {
        self.module.is_ok() || self.can_load_module()
    }

    /// Returns the backend that `record` selects by default.
    pub fn backend(&self) -> Option<&'static str> {
        if self.has_module() {
            return Some("the module");
        }
        self.perf_own.is_ok().then_some("perf")
    }
}

fn errno(error: io::Error) -> Errno {
    Errno::from_raw(error.raw_os_error().unwrap_or_default())
}

fn try_module() -> io::Result<bool> {
    let mut config = SysprofConfig {
        flags: abi::CONFIG_KERNEL,
        n_events: 1,
        ..SysprofConfig::default()
    };
    config.events[0] = SysprofEvent {
        kind: abi::KIND_SOFTWARE,
        flags: abi::EVENT_FREQUENCY,
        config: 0,
        period: 1,
    };
    Device::open_stopped(device::PATH)?.configure(&mut config, &[], /* CPU mask */ &[1])?;
    Ok(config.flags & abi::CONFIG_KERNEL != 0)
}

/// Opens event 0 of a perf type (`cpu-clock` or `cycles`) without enabling it.
fn try_perf(kind: u32, target: PerfTarget<'_>, in_kernel: bool) -> Probe {
    let mut attr = Attr {
        type_: kind,
        ..Attr::default()
    };
    attr.sample_period = 1_000_000;
    attr.sample_type = perf::abi::PERF_SAMPLE_CALLCHAIN.into();
    attr.set_disabled(1);
    attr.set_exclude_kernel((!in_kernel).into());
    attr.set_exclude_callchain_kernel(attr.exclude_kernel());
    let cpu = nix::sched::sched_getcpu()? as u16;
    Counter::open(attr, target, cpu, None)
        .map(drop)
        .map_err(errno)
}

fn libc_path(maps: &str) -> Option<&Path> {
    let mut paths = maps
        .lines()
        .filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    paths.find(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ["libc.so", "libc-", "ld-musl-"]
            .iter()
            .any(|start| name.starts_with(start))
    })
}
