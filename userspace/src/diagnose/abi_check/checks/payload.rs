//! ABI checks of a sample's payload, its variable-size part: the user stack copy and registers.

use super::prelude::*;
use crate::diagnose::abi_check::workload::STACK_PAGES;

pub const CHECKS: &[Check] = &[
    check!(
        stack,
        "the payload is at most `stack_bytes` of stack, from `sp` rounded down to 8"
    ),
    check!(
        never_wraps,
        "a payload starts at `payload` modulo the size, and never wraps"
    ),
    check!(
        main_stack_end,
        "a main thread's stack copy ends at its initial stack pointer"
    ),
    check!(
        thread_stack_end,
        "another thread's stack copy ends at its thread pointer"
    ),
    check!(
        absent_as_zeros,
        "if the stack's end is known, non-present pages are copied as zeros"
    ),
    check!(
        absent_as_end,
        "if the stack's end is unknown, the copy ends at the first non-present page"
    ),
    check!(
        registers,
        "with REGISTERS, all general registers follow the stack copy, in perf's order"
    ),
];

/// Returns a `stack_bytes` larger than any stack copy that a check expects.
fn copy_bytes() -> u32 {
    4 * page_size() as u32
}

fn stack(cx: &Context) -> Result<()> {
    let workload = Workload::new(BUSY_LOOP.frames(300))?;
    for bytes in [0, 8, 5000] {
        let record = cx.record_of(&workload, bytes)?;
        let all = workload.stack_up_to(STACK_PAGES * page_size());
        same_words("the stack", &record.stack, &all[..bytes as usize / 8])?;
        same_words("addresses", &record.trace.addresses, &workload.addresses)?;
    }
    Ok(())
}

fn never_wraps(cx: &Context) -> Result<()> {
    const BYTES: usize = 1000;
    let cpu = cpus()?[0];
    let workload = Workload::new(BUSY_LOOP.cpu(cpu))?;
    let setup = Setup::new(&[clock(2000)]).cpu(cpu);
    let mut session = cx.started(&setup.stack_bytes(BYTES as u32))?;
    let size = session.rings[0].view().capacity();
    let expected = workload.stack_up_to(page_size());
    cx.wait_until("two laps of the payload ring", || {
        let records = cx.records_of(&mut session, &workload, 1)?;
        for record in &records {
            same_words("the stack", &record.stack, &expected[..BYTES / 8])?;
        }
        Ok(records[0].sample.payload > 2 * size)
    })
}

fn main_stack_end(cx: &Context) -> Result<()> {
    let stat = crate::record::host::procfs::stat(std::process::id());
    let first_sp = stat.context("cannot read /proc/self/stat")?.startstack;
    let mut session = cx.configured(&Faults::self_setup()?.stack_bytes(256 << 10))?;
    let records = Faults::new(1)?.sample(&mut session)?;
    let sample = records.first().context("the fault gave no trace")?.sample;
    let end = (sample.sp & !7) + u64::from(sample.stack_bytes);
    ensure!(
        (first_sp..=first_sp + 64).contains(&end),
        "it ends at {end:#x}, not {first_sp:#x}"
    );
    Ok(())
}

fn expect_stack(cx: &Context, spec: Spec, end: usize) -> Result<()> {
    let workload = Workload::new(spec.in_thread())?;
    same_words(
        "the stack",
        &cx.record_of(&workload, copy_bytes())?.stack,
        &workload.stack_up_to(end),
    )
}

fn thread_stack_end(cx: &Context) -> Result<()> {
    let end = 2 * page_size() + 64;
    expect_stack(cx, BUSY_LOOP.thread_pointer(end), end)
}

fn absent_as_zeros(cx: &Context) -> Result<()> {
    let end = 3 * page_size() + 64;
    expect_stack(cx, BUSY_LOOP.thread_pointer(end).hole(2), end)
}

fn absent_as_end(cx: &Context) -> Result<()> {
    expect_stack(cx, BUSY_LOOP.hole(2), 2 * page_size())
}

fn registers(cx: &Context) -> Result<()> {
    // The non-present page makes the copy shorter than the space reserved for it.
    let workload = Workload::new(BUSY_LOOP.in_thread().hole(2))?;
    let setup = timer()
        .stack_bytes(copy_bytes())
        .flags(abi::CONFIG_REGISTERS);
    let record = cx.next_record(&mut cx.started(&setup)?, &workload)?;
    same_words(
        "the stack",
        &record.stack,
        &workload.stack_up_to(2 * page_size()),
    )?;
    equal(
        "the number of registers",
        record.registers.len(),
        abi::N_REGISTERS,
    )?;
    for &(index, value) in &workload.known_registers {
        same_words(
            &format!("register {index}"),
            &[record.registers[index]],
            &[value],
        )?;
    }
    Ok(())
}
