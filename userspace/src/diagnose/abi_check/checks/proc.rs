//! ABI checks of the kernel module's `/proc/sysprof-trace`, which returns one trace (raw sample)
//! per `read`.

use std::fs::File;
use std::io::{ErrorKind, Read};

use super::prelude::*;
use crate::diagnose::raw::{TRACE_BYTES, Trace};

pub const CHECKS: &[Check] = &[
    check!(
        one_trace,
        "read returns exactly one trace, the same as the device's"
    ),
    check!(unused_are_zero, "a trace's unused addresses are zero"),
    check!(
        oldest_first,
        "read returns the oldest trace that this file has not read"
    ),
    check!(last_256, "only the last 256 traces are kept"),
    check!(
        would_block,
        "read fails with EWOULDBLOCK when there is no trace"
    ),
    check!(
        short_buffer,
        "read fails with EMSGSIZE for a shorter buffer"
    ),
    check!(
        poll,
        "poll gives POLLIN | POLLRDNORM while there is a trace to read"
    ),
    check!(
        holds_module,
        "the module cannot be unloaded while the file is open"
    ),
];

/// Reads one trace, and also returns all 512 of its address slots.
fn read(mut file: &File) -> Result<Option<(Trace, Vec<u64>)>> {
    let mut buffer = [0xaa; 2 * TRACE_BYTES];
    match file.read(&mut buffer) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
        result => equal("read's result", result?, TRACE_BYTES)?,
    }
    ensure!(
        buffer[TRACE_BYTES..].iter().all(|&byte| byte == 0xaa),
        "read wrote past the trace"
    );
    let (words, _) = buffer[..TRACE_BYTES].as_chunks();
    let words: Vec<_> = words.iter().copied().map(u64::from_le_bytes).collect();
    Ok(Some((
        Trace::decode(|offset| words[offset / 8])?,
        words[2..].to_vec(),
    )))
}

fn drain(file: &File) -> Result<Vec<(Trace, Vec<u64>)>> {
    let traces: Vec<_> = std::iter::from_fn(|| read(file).transpose())
        .take(5000)
        .collect::<Result<_>>()?;
    ensure!(
        traces.len() < 5000,
        "5,000 reads in a row each gave a trace"
    );
    Ok(traces)
}

fn trace_of(cx: &Context, file: &File, workload: &Workload) -> Result<(Trace, Vec<u64>)> {
    cx.wait_for("a trace of a busy process", || {
        Ok(drain(file)?
            .into_iter()
            .find(|(trace, _)| workload.matches(trace)))
    })
}

/// Runs a workload until a second session has `count` traces of it, and returns its PID.
fn run_for(cx: &Context, count: usize) -> Result<i32> {
    let (workload, mut control) = (Workload::new(BUSY_LOOP)?, cx.classic()?);
    cx.collect(count, || {
        let traces = control.drain()?.into_iter();
        Ok(traces.filter(|it| workload.matches(it)).collect())
    })?;
    Ok(workload.pid())
}

fn one_trace(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP.in_thread())?;
    let (trace, _) = trace_of(cx, &cx.open_proc()?, &workload)?;
    equal("`pid`", trace.pid, workload.pid())?;
    same_words("addresses", &trace.addresses, &workload.addresses)
}

fn unused_are_zero(cx: &Context) -> Result<()> {
    let file = cx.open_proc()?;
    trace_of(cx, &file, &Workload::new(BUSY_LOOP.frames(500))?)?;
    let workload = Workload::new(BUSY_LOOP)?;
    let mut expected = workload.addresses.clone();
    expected.resize(512, 0);
    same_words("addresses", &trace_of(cx, &file, &workload)?.1, &expected)
}

fn oldest_first(cx: &Context) -> Result<()> {
    let file = cx.open_proc()?;
    let (first, second) = (run_for(cx, 15)?, run_for(cx, 15)?);
    let mut traces = drain(&file)?;
    let has_overflowed = traces.len() >= 256;
    traces.retain(|(trace, _)| trace.addresses.len() > 1);
    let mut order: Vec<_> = traces.iter().map(|(trace, _)| trace.pid).collect();
    order.retain(|pid| [first, second].contains(pid));
    order.dedup();
    // On a busy machine, the oldest traces may have been overwritten.
    if has_overflowed && [first, second].ends_with(&order) {
        return Ok(());
    }
    equal("the order of the processes", order, vec![first, second])
}

fn last_256(cx: &Context) -> Result<()> {
    let file = cx.open_proc()?;
    let early = run_for(cx, 10)?;
    let busy = (Workload::new(BUSY_LOOP)?, Workload::new(BUSY_LOOP)?);
    let control = cx.open()?;
    cx.wait_until("400 traces", || Ok(produced(&control)? >= 400))?;
    drop(busy);
    let traces = drain(&file)?;
    ensure!(
        traces.len() >= 256,
        "only {} traces were kept",
        traces.len()
    );
    ensure!(
        traces.iter().all(|(trace, _)| trace.pid != early),
        "an overwritten trace came back"
    );
    Ok(())
}

fn would_block(cx: &Context) -> Result<()> {
    drain(&cx.open_proc()?).map(drop)
}

fn short_buffer(cx: &Context) -> Result<()> {
    let _busy = Workload::new(BUSY_LOOP)?;
    let mut file = cx.open_proc()?;
    cx.wait_until("a trace", || is_ready(&file))?;
    for bytes in [1, TRACE_BYTES - 1] {
        fails_with(
            &format!("reading {bytes} bytes"),
            file.read(&mut vec![0; bytes]),
            Errno::EMSGSIZE,
        )?;
    }
    equal(
        "the result for an exact buffer",
        file.read(&mut [0; TRACE_BYTES])?,
        TRACE_BYTES,
    )
}

fn poll(cx: &Context) -> Result<()> {
    let file = cx.open_proc()?;
    run_for(cx, 15)?;
    for _ in 0..2 {
        equal("poll's result", poll_now(&file)?, READY)?;
        ensure!(
            read(&file)?.is_some(),
            "poll was ready, and read had no trace"
        );
    }
    cx.wait_until("poll to be not ready", || {
        drain(&file)?;
        Ok(!is_ready(&file)?)
    })
}

fn holds_module(cx: &Context) -> Result<()> {
    let before = cx.module_number("refcnt")?;
    let file = cx.open_proc()?;
    ensure!(
        cx.module_number("refcnt")? > before,
        "the open file holds no reference"
    );
    drop(file);
    equal(
        "the module's reference count after close",
        cx.module_number("refcnt")?,
        before,
    )
}
