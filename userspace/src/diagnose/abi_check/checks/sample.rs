//! ABI checks of the fields of `SysprofSample`, the metadata stored with each trace.

use nix::time::{ClockId, clock_gettime};

use super::prelude::*;
use crate::diagnose::abi_check::subject::{LOWER_RETURNS, Root};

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
    fatal_signal(|| faults.take_all()).map(drop)
}

fn time(cx: &Context) -> Result<()> {
    let now = || anyhow::Ok(Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_nanos());
    let (mut session, faults) = (cx.started(&Faults::own()?)?, Faults::new(1)?);
    let before = now()?;
    faults.take_all();
    let after = now()?;
    let records = faults.among(session.drain()?);
    let time = records
        .first()
        .context("the fault gave no trace")?
        .sample
        .time
        .into();
    ensure!(
        (before..=after).contains(&time),
        "`time` is {time}; expected {before} to {after}"
    );
    Ok(())
}

fn tid(cx: &Context) -> Result<()> {
    let subject = Subject::new(Plan {
        in_thread: true,
        ..PLAIN
    })?;
    let record = cx.record_of(&subject, 0)?;
    equal("`pid`", record.trace.pid, subject.pid())?;
    equal("`tid`", Some(record.sample.tid as i32), subject.thread()?)
}

fn event(cx: &Context) -> Result<()> {
    let subject = Subject::new(PLAIN)?;
    let rates = [100, 200, 250];
    let (mut session, mut seen) = (cx.started(&Setup::new(&rates.map(clock)))?, [false; 3]);
    cx.until("a trace of each event", || {
        for record in cx.records_of(&mut session, &subject, 1)? {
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
    let subject = Subject::new(PLAIN)?;
    for config in [0, 1] {
        let event = SysprofEvent {
            kind: abi::KIND_SOFTWARE,
            flags: 0,
            config,
            period: 1_234_567,
        };
        let mut session = cx.started(&Setup::new(&[event]).thread(subject.pid()))?;
        for record in cx.records_of(&mut session, &subject, 10)? {
            equal("`weight`", record.sample.weight, event.period)?;
        }
    }
    Ok(())
}

fn end(cx: &Context) -> Result<()> {
    for (name, end, root, frames) in [
        ("OF_CHAIN", abi::END_OF_CHAIN, Root::Null, 511),
        ("UNREADABLE", abi::END_UNREADABLE, Root::Unreadable, 20),
        ("NO_PROGRESS", abi::END_NO_PROGRESS, Root::Cycle, 20),
        ("FULL", abi::END_FULL, Root::Null, 512),
    ] {
        let subject = Subject::new(Plan {
            root,
            frames,
            ..PLAIN
        })?;
        let record = cx.record_of(&subject, 0)?;
        equal(&format!("`end` for {name}"), record.sample.end, end)?;
        equal(
            &format!("`truncated` for {name}"),
            record.trace.truncated,
            end == abi::END_FULL,
        )?;
        same_words(
            "addresses",
            &record.trace.addresses,
            &subject.addresses[..=frames.min(511)],
        )?;
    }
    Ok(())
}

fn no_user_stack(cx: &Context) -> Result<()> {
    let mut session = cx.started(&timer().stack_bytes(64))?;
    let record = cx.find("a trace with NO_USER_STACK", || {
        exit_slowly()?;
        Ok(session
            .drain()?
            .into_iter()
            .find(|record| record.sample.end == abi::END_NO_USER_STACK))
    })?;
    same_words("addresses", &record.trace.addresses, &[])?;
    same_words("the stack", &record.stack, &[])
}

fn flags(cx: &Context) -> Result<()> {
    let of = |kind| {
        anyhow::Ok(
            cx.record_of(&Subject::new(Plan { kind, ..PLAIN })?, 0)?
                .sample
                .flags,
        )
    };
    equal("`flags` in user code", of(Loop::User)?, 0)?;
    equal(
        "`flags` in a system call",
        of(Loop::Kernel)?,
        abi::SAMPLE_IN_KERNEL,
    )?;
    super::ioctl::needs_32_bit(cx)?;
    equal(
        "`flags` in 32-bit code",
        of(Loop::User32)?,
        abi::SAMPLE_32_BIT,
    )
}

fn registers(cx: &Context) -> Result<()> {
    [Loop::User, Loop::Kernel].into_iter().try_for_each(|kind| {
        let subject = Subject::new(Plan { kind, ..PLAIN })?;
        let (found, set) = (cx.record_of(&subject, 0)?.sample, subject.registers);
        same_words(
            "(sp, bp, bx)",
            &[found.sp, found.bp, found.bx],
            &[set.sp, set.bp, set.bx],
        )
    })
}

fn data_address(cx: &Context) -> Result<()> {
    let (mut session, faults) = (cx.started(&Faults::own()?)?, Faults::new(50)?);
    faults.take_all();
    session.stop()?;
    let records = faults.among(session.drain()?);
    let found: Vec<_> = records
        .iter()
        .map(|record| record.sample.data_address)
        .collect();
    same_words("the faults' addresses", &found, &faults.addresses())
}

fn switch_stacks(cx: &Context) -> Result<()> {
    let subject = Subject::new(Plan {
        root: Root::Lower,
        ..PLAIN
    })?;
    let one_stack = cx.record_of(&subject, 0)?;
    same_words("addresses", &one_stack.trace.addresses, &subject.addresses)?;
    let mut session = cx.started(&timer().flags(abi::CONFIG_SWITCH_STACKS))?;
    let both = cx.records_of(&mut session, &subject, 1)?.remove(0);
    let expected = [&subject.addresses[..], &LOWER_RETURNS].concat();
    same_words("addresses with the flag", &both.trace.addresses, &expected)
}
