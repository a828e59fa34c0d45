//! ABI checks of `SysprofSample`, the metadata that the kernel module stores with each trace (the
//! addresses of one sample). "The walk" is the module's walk of the frame-pointer chain.

use nix::time::{ClockId, clock_gettime};

use super::event::{CLOCKS, software_event};
use super::prelude::*;
use crate::diagnose::abi_check::workload::{ChainEnd, LOWER_RETURNS};

pub const CHECKS: &[Check] = &[
    check!(time, "`time` is CLOCK_MONOTONIC in nanoseconds"),
    check!(
        tid,
        "`tid` is the thread, and the trace's `pid` its process"
    ),
    check!(event, "`event` is an index into `events`"),
    check!(weight, "a clock's `weight` is its mean period"),
    check!(end, "`end` says why the walk ended"),
    check!(
        no_user_stack,
        "a process in the middle of exit has NO_USER_STACK"
    ),
    check!(flags, "IN_KERNEL and 32_BIT say what was interrupted"),
    check!(registers, "`sp`, `bp` and `bx` are the user registers"),
    check!(
        data_address,
        "`data_address` is the address of a page fault"
    ),
    check!(
        switch_stacks,
        "with SWITCH_STACKS, and only then, the walk continues onto a lower stack"
    ),
];

/// Runs a child that spends a while in `exit` after its `mm` has been detached.
pub fn exit_slowly() -> Result<()> {
    let faults = Faults::new(4000)?;
    fatal_signal(|| faults.touch_all()).map(drop)
}

fn time(cx: &Context) -> Result<()> {
    let now = || anyhow::Ok(Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_nanos());
    let (mut session, faults) = (cx.started(&Faults::self_setup()?)?, Faults::new(1)?);
    let before = now()?;
    faults.touch_all();
    let after = now()?;
    let records = faults.filter(session.drain()?);
    let record = records.first().context("the fault gave no trace")?;
    let time = record.sample.time.into();
    ensure!(
        (before..=after).contains(&time),
        "`time` is {time}; expected {before} to {after}"
    );
    Ok(())
}

fn tid(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP.in_thread())?;
    let record = cx.record_of(&workload, 0)?;
    equal("`pid`", record.trace.pid, workload.pid())?;
    equal("`tid`", Some(record.sample.tid as i32), workload.thread()?)
}

fn event(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP)?;
    let rates = [100, 200, 250];
    let (mut session, mut seen) = (cx.started(&Setup::new(&rates.map(clock)))?, [false; 3]);
    cx.wait_until("a trace of each event", || {
        for record in cx.records_of(&mut session, &workload, 1)? {
            let index = usize::from(record.sample.event);
            let rate = rates
                .get(index)
                .with_context(|| format!("`event` is {index}"))?;
            equal(
                &format!("event {index}'s weight"),
                record.sample.weight,
                1_000_000_000 / rate,
            )?;
            seen[index] = true;
        }
        Ok(seen == [true; 3])
    })
}

fn weight(cx: &Context) -> Result<()> {
    const PERIOD: u64 = 1_234_567;
    let workload = Workload::new(BUSY_LOOP)?;
    for config in CLOCKS {
        let setup = software_event(config, PERIOD).thread(workload.pid());
        let mut session = cx.started(&setup)?;
        for record in cx.records_of(&mut session, &workload, 10)? {
            equal("`weight`", record.sample.weight, PERIOD)?;
        }
    }
    Ok(())
}

fn end(cx: &Context) -> Result<()> {
    for (name, end, chain_end, frames) in [
        ("OF_CHAIN", abi::END_OF_CHAIN, ChainEnd::Null, 511),
        ("UNREADABLE", abi::END_UNREADABLE, ChainEnd::Unreadable, 20),
        ("NO_PROGRESS", abi::END_NO_PROGRESS, ChainEnd::Cycle, 20),
        ("FULL", abi::END_FULL, ChainEnd::Null, 512),
    ] {
        let workload = Workload::new(Spec {
            chain_end,
            frames,
            ..BUSY_LOOP
        })?;
        let record = cx.record_of(&workload, 0)?;
        equal(&format!("`end` for {name}"), record.sample.end, end)?;
        equal(
            &format!("`truncated` for {name}"),
            record.trace.truncated,
            end == abi::END_FULL,
        )?;
        same_words(
            "addresses",
            &record.trace.addresses,
            &workload.addresses[..=frames.min(511)],
        )?;
    }
    Ok(())
}

fn no_user_stack(cx: &Context) -> Result<()> {
    let mut session = cx.started(&timer().stack_bytes(64))?;
    let record = cx.wait_for("a trace with NO_USER_STACK", || {
        exit_slowly()?;
        let mut records = session.drain()?.into_iter();
        Ok(records.find(|it| it.sample.end == abi::END_NO_USER_STACK))
    })?;
    same_words("addresses", &record.trace.addresses, &[])?;
    same_words("the stack", &record.stack, &[])
}

fn flags(cx: &Context) -> Result<()> {
    let flags_for = |kind| {
        let workload = Workload::new(BUSY_LOOP.kind(kind))?;
        anyhow::Ok(cx.record_of(&workload, 0)?.sample.flags)
    };
    equal("`flags` in user code", flags_for(Loop::User)?, 0)?;
    equal(
        "`flags` in a system call",
        flags_for(Loop::Kernel)?,
        abi::SAMPLE_IN_KERNEL,
    )?;
    super::ioctl::needs_32_bit(cx)?;
    equal(
        "`flags` in 32-bit code",
        flags_for(Loop::User32)?,
        abi::SAMPLE_32_BIT,
    )
}

fn registers(cx: &Context) -> Result<()> {
    [Loop::User, Loop::Kernel].into_iter().try_for_each(|kind| {
        let workload = Workload::new(BUSY_LOOP.kind(kind))?;
        let (found, set) = (cx.record_of(&workload, 0)?.sample, workload.registers);
        same_words(
            "(sp, bp, bx)",
            &[found.sp, found.bp, found.bx],
            &[set.sp, set.bp, set.bx],
        )
    })
}

fn data_address(cx: &Context) -> Result<()> {
    let (mut session, faults) = (cx.configured(&Faults::self_setup()?)?, Faults::new(50)?);
    let found = data_addresses(&faults.sample(&mut session)?);
    same_words("the faults' addresses", &found, &faults.addresses())
}

fn switch_stacks(cx: &Context) -> Result<()> {
    let workload = Workload::new(Spec {
        chain_end: ChainEnd::Lower,
        ..BUSY_LOOP
    })?;
    let one_stack = cx.record_of(&workload, 0)?;
    same_words("addresses", &one_stack.trace.addresses, &workload.addresses)?;
    let mut session = cx.started(&timer().flags(abi::CONFIG_SWITCH_STACKS))?;
    let both = cx.next_record(&mut session, &workload)?;
    let expected = [&workload.addresses[..], &LOWER_RETURNS].concat();
    same_words("addresses with the flag", &both.trace.addresses, &expected)
}
