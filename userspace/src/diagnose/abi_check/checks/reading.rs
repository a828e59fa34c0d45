//! ABI checks of reading traces (raw samples) from the kernel module's rings of 256 slots: loss
//! accounting, torn reads and `poll` wake-ups. `produced` counts the traces written.

use nix::poll::PollFlags;

use super::prelude::*;

pub const CHECKS: &[Check] = &[
    check!(
        slots_lost,
        "the writer never waits, and delivered + lost = `produced`"
    ),
    check!(
        payloads_lost,
        "`payload_reserved` reveals an overwritten payload"
    ),
    check!(
        never_torn,
        "a consumer that the writer overtakes keeps no torn trace"
    ),
    check!(
        poll_slots,
        "poll is ready once a ring has gained a quarter of its slots"
    ),
    check!(
        poll_payload,
        "poll is ready once a ring has gained a quarter of its payload bytes"
    ),
];

/// Causes `count` page faults without draining, and returns how many traces can then be read.
fn overrun(cx: &Context, stack_bytes: u32, count: usize) -> Result<(RingReader, usize)> {
    let faults = Faults::new(count)?;
    let mut session = cx.started(&Faults::self_setup()?.stack_bytes(stack_bytes))?;
    faults.touch_all();
    session.stop()?;
    let (records, total) = (session.drain()?, session.produced());
    ensure!(
        total >= count as u64,
        "`produced` is {total} after {count} faults"
    );
    equal(
        "delivered + lost",
        records.len() as u64 + session.lost(),
        total,
    )?;
    let delivered = records.len();
    let found = data_addresses(&faults.filter(records));
    ensure!(!found.is_empty(), "none of the faults was delivered");
    same_words(
        "the last faults",
        &found,
        &faults.addresses()[count.saturating_sub(found.len())..],
    )?;
    Ok((session, delivered))
}

fn slots_lost(cx: &Context) -> Result<()> {
    equal(
        "the number of traces delivered",
        overrun(cx, 0, 1000)?.1,
        256,
    )
}

fn payloads_lost(cx: &Context) -> Result<()> {
    let (session, delivered) = overrun(cx, 512, 1000)?;
    let ring = session.rings[0].view();
    equal(
        "`payload_reserved`",
        ring.reserved().get(),
        512 * session.produced(),
    )?;
    equal(
        "the number of traces delivered",
        delivered as u64,
        (ring.capacity() / 512).min(256),
    )
}

fn never_torn(cx: &Context) -> Result<()> {
    let cpu = cpus()?[0];
    let on_cpu = |frames| Workload::new(BUSY_LOOP.cpu(cpu).frames(frames));
    let workloads = [on_cpu(500)?, on_cpu(400)?];
    for stack_bytes in [0, 2048] {
        let mut session =
            cx.started(&Setup::new(&[clock(2000)]).cpu(cpu).stack_bytes(stack_bytes))?;
        let (ring, mut delivered) = (&mut session.rings[0], 0);
        // Read slower than the writer, so that each trace read is the next to be overwritten.
        cx.wait_until("100 traces, with the writer a lap ahead", || {
            let Some(record) = ring.next()? else {
                return Ok(false);
            };
            for workload in workloads.iter().filter(|it| it.matches_record(&record)) {
                equal("`pid`", record.trace.pid, workload.pid())?;
                equal("`sp`", record.sample.sp, workload.registers.sp)?;
                same_words("addresses", &record.trace.addresses, &workload.addresses)?;
                let stack = workload.stack_up_to(page_size());
                same_words(
                    "the stack",
                    &record.stack,
                    &stack[..stack_bytes as usize / 8],
                )?;
                delivered += usize::from(ring.cursor.lost > 0);
            }
            std::thread::sleep(Duration::from_millis(3));
            Ok(delivered >= 100)
        })?;
    }
    Ok(())
}

/// Causes one page fault at a time, and checks that `poll` is ready after about `quarter` traces.
fn expect_wake_up(session: &RingReader, quarter: u64) -> Result<()> {
    let faults = Faults::new(256)?;
    session.start()?;
    for page in 0..256 {
        let before = session.produced();
        let ready = poll_now(&session.device)?;
        if ready.is_empty() {
            ensure!(before <= quarter, "poll is not ready after {before} traces");
            faults.touch(page);
            continue;
        }
        session.stop()?;
        ensure!(
            session.produced() >= quarter,
            "poll is ready after {} traces",
            session.produced()
        );
        equal("poll's result", ready, READY)?;
        equal("poll's second result", poll_now(&session.device)?, ready)?;
        session.device.mark_seen()?;
        return equal(
            "poll's result after read",
            poll_now(&session.device)?,
            PollFlags::empty(),
        );
    }
    anyhow::bail!("256 faults gave {} traces", session.produced())
}

fn poll_slots(cx: &Context) -> Result<()> {
    expect_wake_up(&cx.configured(&Faults::self_setup()?)?, 64)
}

fn poll_payload(cx: &Context) -> Result<()> {
    let session = cx.configured(&Faults::self_setup()?.stack_bytes(512))?;
    expect_wake_up(
        &session,
        (session.rings[0].view().capacity() / 4 / 512).min(64),
    )
}
