//! ABI checks of the perf events that the kernel module supports, and their sampling periods.

use std::time::Instant;

use nix::sys::timerfd::{self, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::time::{ClockId, clock_gettime};

use super::config::{invalid, valid};
use super::prelude::*;

pub const CHECKS: &[Check] = &[
    check!(kinds, "an unknown kind or event flag is EINVAL"),
    check!(software, "software events 0 to 8 can be sampled"),
    check!(
        hardware,
        "a hardware event is sampled, or START is ENOENT or EOPNOTSUPP"
    ),
    check!(
        period_limits,
        "a period is from 1 to 2^48, and a rate from 1 to 25,000"
    ),
    check!(period, "`period` is the number of occurrences per sample"),
    check!(
        clock_limit,
        "a clock's period is at least 40,000 nanoseconds"
    ),
    check!(
        clock_is_random,
        "a clock's intervals vary from a half to one and a half periods"
    ),
    check!(
        first_interval,
        "a clock's first interval, in each descendant too, is 0.54 periods"
    ),
];

/// The `config` values of `cpu-clock` and `task-clock`.
pub const CLOCKS: [u64; 2] = [0, 1];

pub fn software_event(config: u64, period: u64) -> Setup {
    Setup::new(&[SysprofEvent {
        kind: abi::KIND_SOFTWARE,
        flags: 0,
        config,
        period,
    }])
}

fn at_rate(kind: u32, config: u64, rate: u64) -> Setup {
    Setup::new(&[SysprofEvent {
        kind,
        config,
        ..clock(rate)
    }])
}

fn kinds(cx: &Context) -> Result<()> {
    for kind in [2, 5, 0xff, u32::MAX] {
        invalid(cx, &format!("kind {kind}"), &at_rate(kind, 0, RATE))?;
    }
    for kind in [abi::KIND_HARDWARE, abi::KIND_HW_CACHE, abi::KIND_RAW] {
        valid(cx, &format!("kind {kind}"), &at_rate(kind, 0, RATE))?;
    }
    let event = SysprofEvent {
        flags: 1 << 31,
        ..Faults::EVENT
    };
    invalid(
        cx,
        "an unknown flag in the second event",
        &Setup::new(&[clock(RATE), event]),
    )
}

fn software(cx: &Context) -> Result<()> {
    for config in 0..=8 {
        cx.started(&software_event(config, 1_000_000))
            .with_context(|| format!("event {config}"))?;
    }
    invalid(cx, "software event 9", &software_event(9, 1))?;
    // Sample context switches (event 3), the only event that fires with scheduler locks held.
    let mut session = cx.started(&software_event(3, 1).main_thread())?;
    cx.collect(100, || session.drain())
        .map(drop)
        .context("context switches")
}

fn hardware(cx: &Context) -> Result<()> {
    let mut session = cx.configured(&at_rate(abi::KIND_HARDWARE, 0, RATE))?;
    match session.device.start() {
        Ok(()) => {
            let workload = Workload::new(BUSY_LOOP)?;
            let record = cx.next_record(&mut session, &workload)?;
            same_words("addresses", &record.trace.addresses, &workload.addresses)
        }
        Err(error) if !crate::record::source::perf::capabilities::is_cycles_unsupported() => {
            Err(error).context("START failed, though perf can sample cycles")
        }
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(()),
        result => fails_with("START", result, Errno::ENOENT),
    }
}

fn period_limits(cx: &Context) -> Result<()> {
    for config in [CLOCKS[0], Faults::EVENT.config] {
        let with_period = |period| software_event(config, period);
        valid(cx, "a period of 2^48", &with_period(1 << 48))?;
        for period in [0, (1 << 48) + 1, u64::MAX] {
            invalid(cx, &format!("a period of {period}"), &with_period(period))?;
        }
        let with_rate = |rate| at_rate(abi::KIND_SOFTWARE, config, rate);
        for (good, bad) in [(1, 0), (25_000, 25_001)] {
            valid(cx, &format!("a rate of {good}"), &with_rate(good))?;
            invalid(cx, &format!("a rate of {bad}"), &with_rate(bad))?;
        }
    }
    Ok(())
}

fn period(cx: &Context) -> Result<()> {
    let (mut setup, faults) = (Faults::self_setup()?, Faults::new(700)?);
    setup.config.events[0].period = 7;
    let records = faults.sample(&mut cx.configured(&setup)?)?;
    // A few unrelated page faults shift the count.
    ensure!(
        records.len().abs_diff(100) <= 3,
        "700 faults gave {} samples",
        records.len()
    );
    records
        .iter()
        .try_for_each(|record| equal("`weight`", record.sample.weight, 7))
}

fn clock_limit(cx: &Context) -> Result<()> {
    CLOCKS.into_iter().try_for_each(|config| {
        valid(cx, "a period of 40,000", &software_event(config, 40_000))?;
        invalid(cx, "a period of 39,999", &software_event(config, 39_999))
    })
}

fn clock_is_random(cx: &Context) -> Result<()> {
    // Not a multiple of a common tick length: a busy host fires a VM's timers on the host's ticks.
    const PERIOD: u64 = 6_000_000;
    let cpu = cpus()?[0];
    let _busy = Workload::new(BUSY_LOOP.cpu(cpu))?;
    let mut session = cx.started(&software_event(CLOCKS[0], PERIOD).cpu(cpu))?;
    let records = cx.collect(200, || session.drain())?;
    let gap = |pair: &[Record]| pair[1].sample.time.abs_diff(pair[0].sample.time);
    let gaps: Vec<_> = records.windows(2).map(gap).collect();
    // A uniform distribution puts a fifth of the intervals within 10% of the period.
    let near = gaps
        .iter()
        .filter(|gap| gap.abs_diff(PERIOD) < PERIOD / 10)
        .count();
    ensure!(
        near * 5 < gaps.len() * 2,
        "{near} of {} intervals are one period",
        gaps.len()
    );
    let mean = gaps.iter().sum::<u64>() / gaps.len() as u64;
    ensure!(
        mean > PERIOD * 85 / 100,
        "the mean interval is {mean} for a period of {PERIOD}"
    );
    Ok(())
}

fn first_interval(cx: &Context) -> Result<()> {
    const PERIOD: Duration = Duration::from_millis(200);
    let setup = software_event(CLOCKS[0], PERIOD.as_nanos() as u64);
    let setup = setup.main_thread().flags(abi::CONFIG_INHERIT);
    let began = Instant::now();
    let session = cx.started(&setup)?;
    cx.in_child(|| {
        let cpu_time = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from);
        while session.produced() == 0 && cpu_time()? < PERIOD.mul_f64(0.7) {}
        let periods = began.elapsed().div_duration_f64(PERIOD);
        ensure!(periods > 0.45, "the first sample took {periods:.2} periods");
        // In a stalled VM, timers fire late but in order. Once this new timer has fired, so has the
        // module's sampling timer, if it was due.
        let timer = TimerFd::new(timerfd::ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK)?;
        let expiry = Expiration::OneShot(Duration::from_millis(1).into());
        timer.set(expiry, TimerSetTimeFlags::empty())?;
        while timer.wait() == Err(Errno::EAGAIN) {}
        ensure!(session.produced() > 0, "no sample came in 0.7 periods");
        Ok(())
    })
}
