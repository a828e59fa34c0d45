//! Turns failures to open or map perf counters into messages with a cause and a remedy.

use std::io;

use anyhow::anyhow;
use nix::errno::Errno;

use super::rings::OpenError;
use crate::record::host::fd_limit;
use crate::record::host::kernel;
use crate::record::host::privileges::{DenialReason, Privileges};
use crate::record::settings::{Settings, Target};

pub fn explain(failure: OpenError, settings: &Settings) -> anyhow::Error {
    match failure {
        OpenError::Open(index, error) => explain_counter(index, &error, settings),
        OpenError::Mmap(error) if error.raw_os_error() == Some(libc::ENOMEM) => anyhow!(
            "there is no memory for perf's rings: free some, raise `ulimit -v`, or pick fewer \
             CPUs with -C"
        ),
        OpenError::Mmap(error) => anyhow!(
            "cannot lock memory for perf's rings ({error}): raise `ulimit -l` or \
             kernel.perf_event_mlock_kb, or end other profilers"
        ),
    }
}

/// Returns advice on enabling kernel sampling (paranoid level 1), after a probe got `errno`.
pub fn kernel_advice(errno: Errno) -> String {
    let reason = Privileges::current().denial_reason(errno, 1);
    reason.map_or_else(|| errno.desc().into(), DenialReason::advice)
}

fn explain_counter(index: usize, error: &io::Error, settings: &Settings) -> anyhow::Error {
    let errno = Errno::from_raw(error.raw_os_error().unwrap_or(0));
    let target = &settings.target;
    let is_system_wide = matches!(target, Target::System | Target::Cgroup(_));
    let privileges = Privileges::current();
    let max_paranoid = if is_system_wide { 0 } else { 2 };
    if let Some(reason) = privileges.denial_reason(errno, max_paranoid) {
        // Without `CAP_PERFMON`, attaching also requires ptrace read access to the process.
        let is_attach = !is_system_wide && settings.launched_command.is_none();
        if reason == DenialReason::SecurityModule && is_attach && !privileges.has_perfmon {
            return anyhow!(
                "no permission to profile {target}, which this user may not ptrace: run as \
                 root, or with CAP_PERFMON"
            );
        }
        return permission_error(reason, is_system_wide.then_some(target));
    }
    // Internal counters have indices beyond the user's events, and are reported as the first event.
    let event = &settings.events.get(index).unwrap_or(&settings.events[0]);
    let name = &event.name;
    match errno {
        Errno::ESRCH => anyhow!("{target} has ended"),
        Errno::EMFILE | Errno::ENFILE if is_system_wide => fd_limit::error(),
        Errno::EMFILE | Errno::ENFILE => anyhow!(
            "{}, or record with -a: perf needs one for each thread on each CPU",
            fd_limit::error()
        ),
        Errno::ENOMEM => anyhow!("the kernel has no memory for perf's counters"),
        Errno::ENODEV if !event.is_hardware() => anyhow!("none of the chosen CPUs is online"),
        Errno::ENOENT | Errno::EOPNOTSUPP | Errno::EINVAL
            if matches!(target, Target::Cgroup(_)) && !event.is_hardware() =>
        {
            anyhow!(
                "perf cannot follow {target}: it needs CONFIG_CGROUP_PERF, and some controller \
                 enabled in the root's cgroup.subtree_control{}",
                kernel::why_no_module().map_or("; the module needs neither", |_| "")
            )
        }
        Errno::ENOENT | Errno::EOPNOTSUPP | Errno::ENODEV => anyhow!(
            "this machine cannot sample `{name}`; a VM often has no hardware counters: \
             try -e cpu"
        ),
        Errno::EINVAL if settings.grouped && index > 0 => anyhow!(
            "`{name}` does not fit on the PMU together with the events before it: leave \
             out --group, or an event"
        ),
        _ => anyhow!("the kernel rejected the event `{name}`: {error}"),
    }
}

fn permission_error(reason: DenialReason, system_target: Option<&Target>) -> anyhow::Error {
    let cause = reason.cause();
    let advice = reason.advice();
    match (reason, system_target) {
        (DenialReason::NoPerfEvents | DenialReason::Seccomp | DenialReason::SecurityModule, _) => {
            anyhow!("{cause}: {advice}")
        }
        (DenialReason::Paranoid { found: ..=2, .. }, Some(target)) => anyhow!(
            "{cause}, which forbids profiling {target}: {advice}; or name a command after `--`"
        ),
        (_, Some(target)) => anyhow!("{cause}, which forbids profiling {target}: {advice}"),
        (_, None) => anyhow!("{cause}, which forbids profiling even one's own programs: {advice}"),
    }
}
