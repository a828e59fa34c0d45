//! Runs a command to its end and times it, for `bench` and `compare`.

use std::ffi::OsString;
use std::process::ExitStatus;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once};
use std::time::Instant;

use anyhow::{Context, Result};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::analysis::Timing;
use crate::record::host::procfs;
use crate::sys::child::Child;

/// The least part of the CPU time that the main thread has if it did all the work.
const SINGLE_THREAD_SHARE: f64 = 0.97;

/// Returns user and system time in seconds.
pub fn cpu_seconds(who: UsageWho) -> Result<[f64; 2]> {
    let usage = getrusage(who)?;
    Ok([usage.user_time(), usage.system_time()].map(|it| it.num_microseconds() as f64 / 1e6))
}

/// Releases `child`, which is paused before running `command`.
pub fn time_run(mut child: Child, command: &[OsString]) -> Result<(ExitStatus, Timing)> {
    // If SIGCHLD was inherited as ignored, the kernel would reap the child itself.
    static CATCH_SIGCHLD: Once = Once::new();
    CATCH_SIGCHLD.call_once(|| {
        drop(signal_hook::flag::register(
            libc::SIGCHLD,
            Arc::<AtomicBool>::default(),
        ))
    });
    // The fork's own time is not the command's.
    let forked = procfs::scheduler_times(child.pid());
    let (before, start) = (cpu_seconds(UsageWho::RUSAGE_CHILDREN)?, Instant::now());
    (child.release()).with_context(|| format!("cannot run {}", command[0].display()))?;
    child.await_exit()?;
    let elapsed = start.elapsed().as_secs_f64();
    let exited = procfs::scheduler_times(child.pid());
    let status = child.wait()?;
    let after = cpu_seconds(UsageWho::RUSAGE_CHILDREN)?;
    let [user, system] = [after[0] - before[0], after[1] - before[1]];
    let waiting_for_cpu = forked
        .zip(exited)
        .and_then(|((_, earlier), (ran, waited))| {
            let is_single = ran.as_secs_f64() >= SINGLE_THREAD_SHARE * (user + system);
            is_single.then(|| waited.saturating_sub(earlier).as_secs_f64().min(elapsed))
        });
    let timing = Timing {
        elapsed,
        user,
        system,
        waiting_for_cpu,
    };
    Ok((status, timing))
}
