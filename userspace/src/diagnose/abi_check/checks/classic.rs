//! ABI checks of the kernel module's classic (sysprof 1.x) interface: traces (raw samples), the
//! ring's `head` index, `poll` and `read`.

use std::fs::File;
use std::io::Read;
use std::time::Instant;

use super::mmap::map;
use super::prelude::*;
use crate::diagnose::abi_check::outcome::revents;
use crate::diagnose::raw::{AREA_BYTES, TRACE_BYTES};
use crate::sys::perf::{self, Attr, Counter};

pub const CHECKS: &[Check] = &[
    check!(
        layout,
        "`head` and the traces' fields are at sysprof 1.x's offsets"
    ),
    check!(
        starts_at_open,
        "sampling starts at open, and the first trace is in slot 0"
    ),
    check!(every_cpu, "every CPU is sampled into the one ring"),
    check!(rate, "a CPU is sampled `rate` times per second on average"),
    check!(pid, "`pid` is the process id, whichever thread ran"),
    check!(
        addresses,
        "a trace is the instruction pointer, then the return addresses"
    ),
    check!(addresses_32, "32-bit code is walked with 4-byte frames"),
    check!(marker, "a sample taken in the kernel starts with 0x1"),
    check!(
        marker_alone,
        "0x1 stands alone for a task without a user stack"
    ),
    check!(truncated, "`truncated` is 1 only when a frame did not fit"),
    check!(head_wraps, "`head` goes from 0 to 255 and wraps"),
    check!(
        head_follows_slot,
        "`head` moves only when the slot before it is complete"
    ),
    check!(
        poll_ready,
        "poll gives POLLIN | POLLRDNORM as soon as there is a new trace"
    ),
    check!(poll_wakes, "a trace wakes a sleeping poll"),
    check!(read_copies_nothing, "read copies nothing and returns 0"),
    check!(read_marks_seen, "read marks all traces as seen"),
];

/// Checks that the workload's classic trace is `prefix` followed by its expected addresses.
fn expect_trace(cx: &Context, spec: Spec, prefix: &[u64]) -> Result<()> {
    let workload = Workload::new(spec)?;
    let trace = cx.trace_of(&mut cx.classic()?, &workload)?;
    let all = [prefix, &workload.addresses].concat();
    same_words("addresses", &trace.addresses, &all[..all.len().min(512)])?;
    equal(
        &format!("`truncated` for {} addresses", all.len()),
        trace.truncated,
        all.len() > 512,
    )
}

fn layout(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP)?;
    let area = map(cx.open()?, 0, AREA_BYTES)?;
    // Skip slot 0, whose offset does not depend on the slot size.
    let start = cx.wait_for("a trace with the instruction pointer at offset 16", || {
        let mut starts = (1..area.load(0) as u32 as usize % 256).map(|slot| 8 + slot * TRACE_BYTES);
        Ok(starts.rfind(|start| area.load(start + 16) == workload.addresses[0]))
    })?;
    equal("`pid`", area.load(start) as i32, workload.pid())?;
    equal("`truncated`", area.load(start) >> 32, 0)?;
    equal(
        "`n_addresses`",
        area.load(start + 8) as i32,
        workload.addresses.len() as i32,
    )
}

fn starts_at_open(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP)?;
    let device = cx.open()?;
    cx.wait_for_samples(&workload)?;
    cx.wait_until("a trace before any mapping", || Ok(produced(&device)? > 0))?;
    ensure!(
        ClassicReader::new(&device)?.slot(0)?.pid > 0,
        "slot 0 is empty"
    );
    Ok(())
}

fn every_cpu(cx: &Context) -> Result<()> {
    let mut reader = cx.classic()?;
    for cpu in cpus()? {
        let workload = Workload::new(BUSY_LOOP.cpu(cpu))?;
        cx.trace_of(&mut reader, &workload)
            .with_context(|| format!("on CPU {cpu}"))?;
    }
    Ok(())
}

fn rate(cx: &Context) -> Result<()> {
    let rate = cx.module_number("parameters/rate").unwrap_or(200);
    ensure!(
        (50..=2000).contains(&rate),
        skip(format!("a rate of {rate} is not measured"))
    );
    let cpu = cpus()?[0];
    let workload = Workload::new(BUSY_LOOP.cpu(cpu))?;
    // A busy machine or an emulator misses timers, so use perf's sample count as the baseline.
    let mut attr = Attr {
        type_: perf::abi::PERF_TYPE_SOFTWARE,
        ..Attr::default()
    };
    (attr.sample_period, attr.sample_type) =
        (1_000_000_000 / rate, perf::abi::PERF_SAMPLE_IP.into());
    attr.set_exclude_kernel(1);
    let began = Instant::now();
    let mut reader = cx.classic()?;
    let counter =
        Counter::open(attr, perf::PerfTarget::All, cpu as u16, None).map_err(|error| {
            skip(format!(
                "cannot open a perf counter to compare with: {error}"
            ))
        })?;
    let (mut perf_ring, mut found, mut by_perf) = (counter.map(16 * page_size())?, 0, 0);
    cx.wait_until("200 samples by perf", || {
        perf_ring.drain(|record| {
            by_perf += usize::from(record.get(1) == workload.addresses.first());
            true
        });
        let traces = reader.drain()?;
        found += traces.iter().filter(|it| workload.matches(it)).count();
        Ok(by_perf >= 200)
    })?;
    ensure!(
        found * 10 >= by_perf * 7,
        "{found} traces, while perf took {by_perf} at that rate"
    );
    let found = found as f64 / began.elapsed().as_secs_f64();
    ensure!(
        found < 1.15 * rate as f64,
        "{found:.0} samples per second; expected {rate}"
    );
    Ok(())
}

fn pid(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP.in_thread())?;
    equal(
        "`pid`",
        cx.trace_of(&mut cx.classic()?, &workload)?.pid,
        workload.pid(),
    )
}

fn addresses(cx: &Context) -> Result<()> {
    expect_trace(cx, BUSY_LOOP.frames(300), &[])
}

fn addresses_32(cx: &Context) -> Result<()> {
    super::ioctl::needs_32_bit(cx)?;
    expect_trace(cx, BUSY_LOOP.kind(Loop::User32).frames(300), &[])
}

/// sysprof 1.x puts the marker address 0x1 in place of a sample's kernel frames.
fn marker(cx: &Context) -> Result<()> {
    expect_trace(cx, BUSY_LOOP.kind(Loop::Kernel), &[1])
}

fn marker_alone(cx: &Context) -> Result<()> {
    let mut reader = cx.classic()?;
    cx.wait_until("a trace that is 0x1 alone", || {
        super::sample::exit_slowly()?;
        let traces = reader.drain()?;
        ensure!(
            traces.iter().all(|trace| !trace.addresses.is_empty()),
            "a trace is empty"
        );
        Ok(traces
            .iter()
            .any(|trace| trace.addresses == [1] && !trace.truncated))
    })
}

fn truncated(cx: &Context) -> Result<()> {
    for total in [511, 512, 513] {
        expect_trace(cx, BUSY_LOOP.frames(total - 1), &[])?;
        expect_trace(cx, BUSY_LOOP.kind(Loop::Kernel).frames(total - 2), &[1])?;
    }
    Ok(())
}

fn head_wraps(cx: &Context) -> Result<()> {
    let _busy = (Workload::new(BUSY_LOOP)?, Workload::new(BUSY_LOOP)?);
    let device = cx.open()?;
    let reader = ClassicReader::new(&device)?;
    cx.wait_until("300 traces", || {
        let (before, head, after) = (produced(&device)?, reader.head()?, produced(&device)?);
        // A trace may be counted just before `head` is updated.
        let is_right = (before.saturating_sub(1)..=after + 1).any(|n| n % 256 == head as u64);
        ensure!(
            is_right,
            "`head` is {head} after {before} to {after} traces"
        );
        Ok(before >= 300)
    })?;
    ensure!(reader.slot(255)?.pid > 0, "slot 255 was never written");
    Ok(())
}

fn head_follows_slot(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP.frames(500))?;
    let reader = cx.classic()?;
    let (began, mut current, mut seen) = (Instant::now(), 0, 0);
    // Busy-wait, to read each slot as soon as `head` has passed it.
    while seen < 60 {
        ensure!(began.elapsed() < cx.timeout, "only {seen} traces came");
        if reader.head()? != current {
            let trace = reader.slot(current)?;
            ensure!(
                trace.pid > 0 && !trace.addresses.is_empty(),
                "slot {current} is empty"
            );
            if workload.matches(&trace) {
                same_words("addresses", &trace.addresses, &workload.addresses)?;
                seen += 1;
            }
            current = (current + 1) % 256;
        }
    }
    Ok(())
}

fn poll_ready(cx: &Context) -> Result<()> {
    let _busy = Workload::new(BUSY_LOOP)?;
    let device = cx.open()?;
    // Each CPU may have one trace that is counted but has not yet made `poll` ready.
    let in_flight = cpus()?.len() as u64;
    for _ in 0..5 {
        device.mark_seen()?;
        let before = produced(&device)?;
        cx.wait_until("a trace", || Ok(produced(&device)? > before + in_flight))?;
        equal("poll's result", poll_now(&device)?, READY)?;
    }
    Ok(())
}

fn poll_wakes(cx: &Context) -> Result<()> {
    let _busy = Workload::new(BUSY_LOOP)?;
    let device = cx.open()?;
    for _ in 0..5 {
        device.mark_seen()?;
        let began = Instant::now();
        revents(&device, cx.timeout)?;
        ensure!(
            began.elapsed() < cx.timeout,
            "poll slept until its time-out"
        );
    }
    Ok(())
}

fn read_copies_nothing(cx: &Context) -> Result<()> {
    let _busy = Workload::new(BUSY_LOOP)?;
    let mut device = File::open(&cx.device)?;
    cx.wait_until("a trace", || Ok(produced(&device)? > 0))?;
    let mut buffer = [0xaa; 2 * TRACE_BYTES];
    equal("read's result", device.read(&mut buffer)?, 0)?;
    ensure!(
        buffer.iter().all(|&byte| byte == 0xaa),
        "read changed the buffer"
    );
    Ok(())
}

fn read_marks_seen(cx: &Context) -> Result<()> {
    let _busy = Workload::new(BUSY_LOOP)?;
    let device = cx.open()?;
    cx.wait_until("a trace", || is_ready(&device))?;
    // A new trace can arrive between the two calls, but not every time.
    for _ in 0..1000 {
        device.mark_seen()?;
        if !is_ready(&device)? {
            return Ok(());
        }
    }
    anyhow::bail!("poll was ready right after each of 1,000 reads")
}
