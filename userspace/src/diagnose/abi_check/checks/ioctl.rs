//! ABI checks of the kernel module's CONFIGURE, START and STOP ioctls.
//!
//! Until CONFIGURE, a session (an open of the device) is classic: it has sysprof 1.x's interface.
//! `produced` counts its traces (raw samples).

use nix::sys::signal::Signal;

use super::prelude::*;

pub const CHECKS: &[Check] = &[
    check!(
        configure,
        "CONFIGURE ends classic sampling, and leaves the session stopped"
    ),
    check!(start, "START starts sampling, and the counts are not reset"),
    check!(stop, "when STOP returns, the counts are final"),
    check!(stop_descendants, "STOP stops sampling in descendants too"),
    check!(
        repeated,
        "starting a running session or stopping a stopped one does nothing"
    ),
    check!(on_classic, "START and STOP are EINVAL on a classic session"),
    check!(unknown, "any other ioctl is ENOTTY"),
    check!(
        from_32_bit,
        "a 32-bit program uses the same numbers and structure"
    ),
];

const CONFIGURE: u32 = 0xd501;
const START: u32 = 0xd502;
const STOP: u32 = 0xd503;

fn configure(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP)?;
    let device = cx.open()?;
    cx.wait_until("a classic trace", || Ok(produced(&device)? > 0))?;
    let session = RingReader::new(device, &timer())?;
    cx.wait_for_samples(&workload)?;
    equal("`produced` before START", session.produced(), 0)?;
    ensure!(!is_ready(&session.device)?, "poll is ready before START");
    Ok(())
}

fn start(cx: &Context) -> Result<()> {
    let mut session = cx.configured(&Faults::self_setup()?)?;
    for _ in 0..3 {
        let (faults, before) = (Faults::new(10)?, session.produced());
        let records = faults.sample(&mut session)?;
        equal("the number of traces for 10 faults", records.len(), 10)?;
        ensure!(records[0].number >= before, "the count was reset");
    }
    Ok(())
}

/// Stops a session that is sampling `workload`, and checks that it produces no more traces.
fn expect_stop(cx: &Context, mut session: RingReader, workload: &Workload) -> Result<()> {
    cx.records_of(&mut session, workload, 5)?;
    session.stop()?;
    let count = session.produced();
    cx.wait_for_samples(workload)?;
    equal("`produced`, a while after STOP,", session.produced(), count)
}

fn stop(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP)?;
    expect_stop(cx, cx.started(&timer())?, &workload)?;
    expect_stop(cx, cx.started(&timer().thread(workload.pid()))?, &workload)
}

fn stop_descendants(cx: &Context) -> Result<()> {
    let session = cx.started(&timer().main_thread().flags(abi::CONFIG_INHERIT))?;
    expect_stop(cx, session, &Workload::new(BUSY_LOOP)?)
}

fn repeated(cx: &Context) -> Result<()> {
    let (mut session, faults) = (cx.configured(&Faults::self_setup()?)?, Faults::new(20)?);
    session.stop()?;
    session.start()?;
    session.start()?;
    (0..10).for_each(|page| faults.touch(page));
    session.stop()?;
    (10..20).for_each(|page| faults.touch(page));
    session.stop()?;
    equal(
        "the number of traces for 10 faults",
        faults.filter(session.drain()?).len(),
        10,
    )
}

fn on_classic(cx: &Context) -> Result<()> {
    let (device, argument) = (cx.open()?, Memory::low(page_size())?);
    fails_with("START", argument.ioctl(&device, START, 0), Errno::EINVAL)?;
    fails_with("STOP", argument.ioctl(&device, STOP, 0), Errno::EINVAL)
}

fn unknown(cx: &Context) -> Result<()> {
    let (device, argument) = (cx.open()?, Memory::low(page_size())?);
    // The last is CONFIGURE's number with size and direction bits set.
    for number in [0xd500, 0xd5ff, libc::TCGETS as u32, 0xc100_0000 | CONFIGURE] {
        fails_with(
            &format!("ioctl {number:#x}"),
            argument.ioctl(&device, number, 0),
            Errno::ENOTTY,
        )?;
    }
    Ok(())
}

pub fn needs_32_bit(cx: &Context) -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        skip("only on x86-64 can this program run 32-bit code")
    );
    let (device, argument) = (cx.open()?, Memory::low(page_size())?);
    let signal = fatal_signal(|| _ = argument.ioctl_32(&device, STOP))?;
    ensure!(
        signal != Some(Signal::SIGSEGV),
        skip("this kernel runs no 32-bit programs")
    );
    Ok(())
}

fn from_32_bit(cx: &Context) -> Result<()> {
    needs_32_bit(cx)?;
    let (device, argument) = (cx.open()?, Memory::low(page_size())?);
    let _busy = Workload::new(BUSY_LOOP)?;
    argument.store_config(0, super::config::default_config());
    argument.ioctl_32(&device, CONFIGURE).context("CONFIGURE")?;
    ensure!(argument.load(240) != 0, "`ring_bytes` was not set");
    argument.ioctl_32(&device, START).context("START")?;
    cx.wait_until("a trace", || Ok(produced(&device)? > 0))?;
    argument.ioctl_32(&device, STOP).context("STOP")
}
