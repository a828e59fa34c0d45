//! ABI checks of the lifetime, isolation and `fdinfo` of sessions (opens of the kernel module's
//! device). A session is classic (sysprof 1.x's interface) until configured, and writes traces (raw
//! samples) to its own rings.

use std::fs;

use super::prelude::*;
use crate::sys::device::Device;

pub const CHECKS: &[Check] = &[
    check!(
        independent,
        "reading, configuring or closing a session does not affect another"
    ),
    check!(fresh, "a new session holds no old traces"),
    check!(
        mapping_counts,
        "a live mapping keeps a session running after close"
    ),
    check!(ends, "nothing runs after the last release"),
    check!(
        idle,
        "with O_EXCL, nothing runs or can be mapped before CONFIGURE"
    ),
    check!(
        fdinfo_state,
        "fdinfo gives the session's kind, and whether it runs"
    ),
    check!(fdinfo_counts, "fdinfo gives the sums of the rings' counts"),
];

fn independent(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP)?;
    let (first, second) = (cx.open()?, cx.open()?);
    let mut reader = ClassicReader::new(&first)?;
    cx.wait_until("a trace", || is_ready(&first))?;
    second.mark_seen()?;
    ensure!(is_ready(&first)?, "a read cleared another file's poll");
    timer().apply(&second)?;
    second.start()?;
    second.stop()?;
    drop(second);
    reader.drain()?;
    cx.trace_of(&mut reader, &workload).map(drop)
}

fn fresh(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP)?;
    let mut old = cx.classic()?;
    cx.trace_of(&mut old, &workload)?;
    let pid = workload.pid();
    drop(workload);
    // An exiting process still runs briefly after its parent has reaped it.
    std::thread::sleep(Duration::from_millis(50));
    let concurrent = cx.classic()?;
    drop(old);
    for reader in [concurrent, cx.classic()?] {
        for slot in 0..256 {
            let trace = reader.slot(slot)?;
            let is_old = trace.pid == pid && trace.addresses.len() > 1;
            ensure!(!is_old, "slot {slot} has a trace from before `open`");
        }
    }
    Ok(())
}

fn mapping_counts(cx: &Context) -> Result<()> {
    let device = cx.open()?;
    let mut reader = ClassicReader::new(&device)?;
    drop(device);
    cx.trace_of(&mut reader, &Workload::new(BUSY_LOOP)?)
        .map(drop)
}

/// Counts perf's armed hrtimers.
fn timers() -> Result<usize> {
    let list = fs::read_to_string("/proc/timer_list");
    let list = list.map_err(|_| skip("cannot read /proc/timer_list"))?;
    Ok(list.matches("perf_swevent_hrtimer").count())
}

fn ends(cx: &Context) -> Result<()> {
    // A timer is not listed while it fires, so take the maximum of several reads.
    let peak = || (0..5).try_fold(0, |peak, _| timers().map(|count| count.max(peak)));
    let before = peak()?;
    let sessions = (cx.classic()?, cx.open_proc()?, cx.started(&timer())?);
    ensure!(
        peak()? > before,
        skip("the module's timers are not in /proc/timer_list")
    );
    drop(sessions);
    equal("the number of armed timers", peak()?, before)
}

fn idle(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP)?;
    let device = Device::open_stopped(&cx.device)?;
    // Use a second, classic session to wait until a running one would have produced a trace.
    cx.trace_of(&mut cx.classic()?, &workload)?;
    expect_fdinfo(&device, "produced", "0")?;
    expect_fdinfo(&device, "session", "idle")?;
    fails_with("mmap", device.map(0, 1), Errno::EINVAL)?;
    let mut session = RingReader::new(device, &timer())?;
    session.start()?;
    cx.records_of(&mut session, &workload, 1).map(drop)
}

fn fdinfo_state(cx: &Context) -> Result<()> {
    let device = cx.open()?;
    let expect = |kind: &str, running: &str| {
        expect_fdinfo(&device, "session", kind)?;
        expect_fdinfo(&device, "running", running)
    };
    expect("classic", "1")?;
    timer().apply(&device)?;
    expect("configured", "0")?;
    device.start()?;
    expect("configured", "1")?;
    device.stop()?;
    expect("configured", "0")
}

fn fdinfo_counts(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP)?;
    let mut session = cx.started(&timer().stack_bytes(64))?;
    cx.records_of(&mut session, &workload, 20)?;
    session.stop()?;
    let bytes: u64 = fdinfo(&session.device, "ring-bytes")?.parse()?;
    let mapped = session.rings.len() as u64 * session.config.ring_bytes;
    ensure!(
        (mapped..2 * mapped).contains(&bytes),
        "ring-bytes is {bytes} for rings of {mapped}"
    );
    for (key, sum) in [
        ("produced", session.produced()),
        ("nested", session.sum(|ring| ring.nested().get())),
        ("throttled", session.sum(|ring| ring.throttled().get())),
        ("payload-bytes", session.sum(|ring| ring.reserved().get())),
        ("rings", session.rings.len() as u64),
    ] {
        equal(key, fdinfo(&session.device, key)?, sum.to_string())?;
    }
    Ok(())
}
