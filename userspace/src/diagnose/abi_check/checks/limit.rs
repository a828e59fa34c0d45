//! ABI checks of the kernel module's global limits. Nothing else may be using the module.
//!
//! In the descriptions, "is EBUSY" means that the system call fails with that errno.

use std::fs::File;

use super::prelude::*;

pub const CHECKS: &[Check] = &[
    check!(open_files, "the 33rd open file is EBUSY"),
    check!(
        total_rate,
        "more than 50,000 samples per second are EDQUOT, from open or START"
    ),
    check!(
        memory,
        "more than a quarter of the machine's memory is ENOMEM"
    ),
    // Throttling lengthens ("stretches") sampling intervals, and increments the ring's `throttled`.
    check!(
        stretching,
        "expensive clock events are throttled, and count that in `throttled`"
    ),
];

fn open_files(cx: &Context) -> Result<()> {
    let (setup, mut sessions) = (Setup::new(&[clock(1)]).cpu(cpus()?[0]), Vec::new());
    for number in 1..=32 {
        // Stopped sessions do not count towards the total rate limit.
        let session = cx.configured(&setup);
        sessions.push(session.with_context(|| format!("session {number}"))?);
    }
    let expect_busy = |what, path| fails_with(what, File::open(path), Errno::EBUSY);
    expect_busy("a 33rd open of the device", &cx.device)?;
    expect_busy("a 33rd open, in /proc,", &cx.proc_file)?;
    sessions.pop();
    cx.open().map(drop).context("after closing one")
}

fn total_rate(cx: &Context) -> Result<()> {
    // Target a stopped thread, so that the high rates cost no CPU time.
    let sleeper = fork_stopped(|| ())?;
    let at = |rate| cx.configured(&Setup::new(&[clock(rate)]).thread(sleeper.pid()));
    let (first, second, third) = (at(25_000)?, at(25_000)?, at(1)?);
    first.start()?;
    second.start()?;
    fails_with(
        "START of one more sample per second",
        third.device.start(),
        Errno::EDQUOT,
    )?;
    fails_with("open", File::open(&cx.device), Errno::EDQUOT)?;
    second.stop()?;
    third.start().context("after a STOP")
}

fn memory(cx: &Context) -> Result<()> {
    cx.require_disruptive("takes a quarter of the memory")?;
    let quarter = nix::sys::sysinfo::sysinfo()?.ram_total() / 4;
    let setup = Setup::new(&[clock(1)]).stack_bytes(256 << 10);
    let (mut devices, mut per_session) = (Vec::new(), 0);
    while devices.len() < 32 {
        let taken = per_session * devices.len() as u64;
        ensure!(
            taken <= quarter,
            "the rings have {taken} bytes, and a quarter is {quarter}"
        );
        let attempt = crate::sys::device::Device::open(&cx.device)
            .and_then(|device| Ok((setup.apply(&device)?, device)));
        let Ok((config, device)) = attempt else {
            ensure!(
                per_session == 0 || taken + per_session > quarter / 2,
                "rejected with {taken} bytes in use"
            );
            return fails_with("one more session", attempt, Errno::ENOMEM);
        };
        per_session = config.ring_bytes * u64::from(config.n_cpus);
        devices.push(device);
    }
    Err(skip(
        "32 sessions cannot take a quarter of this machine's memory",
    ))
}

/// Checks throttling. Skipped if the sampling overhead is too low to trigger it.
fn stretching(cx: &Context) -> Result<()> {
    // The module throttles when a sample's cost times the total rate of all sessions is too high.
    // Raise that total with a session that targets a stopped thread.
    let sleeper = fork_stopped(|| ())?;
    let extra_rate =
        cx.configured(&Setup::new(&[clock(25_000), clock(20_000)]).thread(sleeper.pid()))?;
    let workload = Workload::new(BUSY_LOOP.frames(511))?;
    let setup = Setup::new(&[clock(5000)]).thread(workload.pid());
    let session = cx.started(&setup.stack_bytes(32 << 10))?;
    extra_rate.start()?;
    cx.wait_until("a throttled interval", || {
        let is_stretched = session.sum(|ring| ring.throttled().get()) > 0;
        ensure!(
            is_stretched || session.produced() < 10_000,
            skip("this machine samples too cheaply")
        );
        Ok(is_stretched)
    })
}
