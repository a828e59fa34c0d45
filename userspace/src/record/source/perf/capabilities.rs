//! Probes which perf features this machine and user support, and adapts the settings to them.

use std::fs;

use nix::errno::Errno;

use crate::record::host::procfs;
use crate::record::settings::{EventSpec, EventType, Settings};
use crate::record::source::SourceInfo;
use crate::sys::perf::{Attr, Counter, PerfTarget, abi, dummy_attr};

/// Maximum sampling rate of the kernel's timers, in Hz.
pub const MAX_RATE: u32 = 100_000;

pub struct PerfCapabilities {
    /// Whether perf may sample kernel mode.
    pub kernel_access: Result<(), Errno>,
    /// Empty unless the CPU is hybrid.
    pub hybrid_pmus: Vec<CorePmu>,
}

/// The PMU of one core type of a hybrid CPU.
#[derive(Clone)]
pub struct CorePmu {
    /// The name in sysfs, such as `cpu_atom`.
    pub name: String,
    /// The `perf_event_attr.type` that selects this PMU.
    pub pmu_type: u32,
    pub cpus: Vec<u16>,
}

impl PerfCapabilities {
    pub fn probe() -> Self {
        let mut attr = dummy_attr();
        attr.set_exclude_kernel(0);
        Self {
            kernel_access: try_counter(attr),
            hybrid_pmus: hybrid_pmus(),
        }
    }
}

/// Opens and closes a disabled counter on the calling thread.
fn try_counter(mut attr: Attr) -> Result<(), Errno> {
    attr.set_disabled(1);
    let outcome = Counter::open(attr, PerfTarget::Thread(0), None, None);
    let errno = |error: std::io::Error| Errno::from_raw(error.raw_os_error().unwrap_or(0));
    outcome.map(drop).map_err(errno)
}

/// Lists a hybrid CPU's core PMUs, which are the only PMUs with a `cpus` file in sysfs.
fn hybrid_pmus() -> Vec<CorePmu> {
    let devices = fs::read_dir("/sys/bus/event_source/devices").into_iter();
    let parse_pmu = |device: fs::DirEntry| {
        let text = |name| fs::read_to_string(device.path().join(name)).ok();
        Some(CorePmu {
            name: device.file_name().to_string_lossy().into(),
            cpus: procfs::parse_cpu_list(&text("cpus")?),
            pmu_type: text("type")?.trim().parse().ok()?,
        })
    };
    let pmus: Vec<_> = devices.flatten().flatten().filter_map(parse_pmu).collect();
    if pmus.len() > 1 { pmus } else { Vec::new() }
}

fn try_cycles(excludes_guests: bool) -> Result<(), Errno> {
    let mut attr = dummy_attr();
    attr.type_ = abi::PERF_TYPE_HARDWARE;
    attr.config = abi::PERF_COUNT_HW_CPU_CYCLES.into();
    attr.sample_period = 1 << 30;
    attr.set_exclude_guest(excludes_guests.into());
    try_counter(attr)
}

/// Returns whether hardware events need `exclude_guest`. With KVM's mediated PMU, an event without
/// that flag is rejected while a VM runs, and otherwise stops VMs from starting. So such an event
/// is not opened there, even as a probe.
pub fn must_exclude_guests() -> bool {
    let is_mediated = |module| {
        let path = format!("/sys/module/{module}/parameters/enable_mediated_pmu");
        fs::read(path).is_ok_and(|value| value.starts_with(b"Y"))
    };
    ["kvm_intel", "kvm_amd"].into_iter().any(is_mediated)
        || try_cycles(false) == Err(Errno::EOPNOTSUPP) && try_cycles(true).is_ok()
}

/// Returns whether this machine definitely cannot sample `cycles`.
pub fn is_cycles_unsupported() -> bool {
    matches!(
        try_cycles(must_exclude_guests()),
        Err(Errno::ENOENT | Errno::EOPNOTSUPP | Errno::ENODEV)
    )
}

/// Probes `perf_event_max_sample_rate`, up to [`MAX_RATE`]. The kernel lowers that limit itself
/// when sampling is slow, rejects a higher frequency, and throttles a faster clock event.
fn max_rate() -> Option<u32> {
    let try_rate = |rate: u32| {
        let mut attr = dummy_attr();
        attr.set_freq(1);
        attr.sample_period = rate.into();
        try_counter(attr)
    };
    match try_rate(MAX_RATE) {
        Ok(()) => return Some(MAX_RATE),
        Err(Errno::EINVAL) => try_rate(1).ok()?,
        Err(_) => return None,
    }
    let mut allowed = 1;
    let mut rejected = MAX_RATE;
    while rejected - allowed > 1 {
        let middle = allowed.midpoint(rejected);
        match try_rate(middle) {
            Ok(()) => allowed = middle,
            Err(_) => rejected = middle,
        }
    }
    Some(allowed)
}

/// Returns the settings adapted to this machine, and adds a note to `info` for each change.
pub fn adapt(settings: &Settings, info: &mut SourceInfo) -> Settings {
    let mut settings = settings.clone();
    fall_back_to_clock(&mut settings, info);
    let limit = max_rate();
    // A rate above `MAX_RATE` is a user error, which the backend rejects.
    if let Some(limit) = limit
        && (limit + 1..=MAX_RATE).contains(&settings.rate)
    {
        info.note(format!(
            "The rate is {limit} Hz and not {}, as kernel.perf_event_max_sample_rate allows no more.",
            settings.rate
        ));
        settings.rate = limit;
    }
    // `period_scale` is a random factor near 1. If it would exceed the rate limit, mirror it above
    // 1.
    if f64::from(settings.rate) / settings.period_scale > f64::from(limit.unwrap_or(MAX_RATE)) {
        settings.period_scale = 2.0 - settings.period_scale;
    }
    info.setup.rate = settings.rate;
    info.setup.max_rate = limit.unwrap_or(0);
    info.setup.has_cpu_list = !settings.cpus.is_empty();
    let has_tracepoint = settings.events.iter().any(EventSpec::is_tracepoint);
    info.setup.has_period = settings.period.is_some() || has_tracepoint;
    settings
}

/// Replaces `cycles` with the CPU clock on a machine without hardware counters.
fn fall_back_to_clock(settings: &mut Settings, info: &mut SourceInfo) {
    if !settings.has_event(EventType::CYCLES) || !is_cycles_unsupported() {
        return;
    }
    for event in std::mem::take(&mut settings.events) {
        let event = match event.event_type {
            EventType::CYCLES => event.to_cpu_clock(),
            _ => event,
        };
        if !settings.events.contains(&event) {
            settings.events.push(event);
        }
    }
    if !settings.events.iter().any(EventSpec::takes_period) {
        settings.period = None;
    }
    info.note(
        "This machine has no cycle counter, so the CPU clock (event cpu) was sampled instead.",
    );
}
