//! ABI checks of the kernel module's table-based unwinder: each rule, and each reason to stop.
//!
//! A trace is one raw sample. A table page holds the unwind rules for 64 kB of a file. A fixture is
//! a process in a spin loop, on a stack whose words the check fills in with `put(index, value)`.

use nix::sys::prctl;
use sysprof_abi::table::{Base, Row, Rule, TABLE_PAGE_BYTES};

use super::access::{DAC_OVERRIDE, PERFMON};
use super::prelude::*;
use crate::diagnose::abi_check::fixture::{
    COPY_BYTES, FAR_OFFSET, Fixture, STACK_BYTES, cfa_rule, function, new_memfd, sp_rule,
    table_page, unwind_session, upload,
};
use crate::sys::abi_check::fork::set_effective_caps;
use crate::sys::device::TableFile;

pub const CHECKS: &[Check] = &[
    check!(whole, "a completely unwound stack has no stack copy"),
    check!(
        saved_registers,
        "the CFA may be based on `bp` or `bx`, which are restored from their slots"
    ),
    check!(
        return_address,
        "a caller's row is that of its return address minus one"
    ),
    check!(plt, "a PLT stub's frame is one word larger after its push"),
    check!(
        signal,
        "a signal frame may switch stacks; the interrupted address is marked and not decremented"
    ),
    check!(frame_pointer, "FRAME_POINTER may switch stacks"),
    check!(any_size, "a stack may be far larger than `stack_bytes`"),
    check!(full, "a trace is truncated only when a frame does not fit"),
    check!(
        stop,
        "at a STOP rule, the frame-pointer walk, registers and stack copy start from that frame"
    ),
    check!(
        restart,
        "RESTART gives the sample's own registers and stack"
    ),
    check!(
        no_table,
        "on a table page miss, a stack that fits is copied in full"
    ),
    check!(
        no_table_large,
        "on a table page miss, a larger stack is copied in two halves: from the miss, and its top"
    ),
    check!(
        generated,
        "JIT code (in no file) is left for user space to unwind"
    ),
    check!(
        broken,
        "an unwind step into unreadable memory is left for user space to unwind"
    ),
    check!(vdso, "the vDSO has a table of its own"),
    check!(
        not_tried,
        "32-bit code is sampled as if there were no tables"
    ),
    check!(
        not_traceable,
        "without CAP_SYS_PTRACE, a task that is not dumpable is sampled without tables"
    ),
    check!(other_events, "context switches are unwound like clocks"),
    check!(
        compare,
        "with COMPARE, a stack is both unwound and copied from its start"
    ),
    check!(wakes, "a table page miss makes `poll` ready at once"),
];

/// Checks that table unwinding found exactly these frames and reached the outermost one.
pub fn expect_complete(record: &Record, frames: &[u64]) -> Result<()> {
    same_words("addresses", &record.trace.addresses, frames)?;
    equal("`unwind.end`", record.unwind.end, abi::UNWIND_OUTERMOST)?;
    equal(
        "`n_unwound`",
        usize::from(record.unwind.n_unwound),
        frames.len(),
    )?;
    equal("`end`", record.sample.end, abi::END_OF_CHAIN)?;
    equal("the payload's size", record.sample.payload_bytes(), 0)
}

/// Checks that table unwinding stopped with `end`, and that the stack copy starts at word `first`.
pub fn expect_copy(
    fixture: &Fixture,
    record: &Record,
    end: u8,
    n_unwound: u16,
    first: usize,
) -> Result<()> {
    equal("`unwind.end`", record.unwind.end, end)?;
    equal("`n_unwound`", record.unwind.n_unwound, n_unwound)?;
    equal("`sp`", record.sample.sp, fixture.stack_at(first))?;
    equal("`stack_gap`", record.unwind.stack_gap, 0)?;
    let rest = fixture.stack.words()[first..]
        .iter()
        .take(COPY_BYTES as usize / 8);
    let rest: Vec<_> = rest.map(Word::get).collect();
    same_words("the stack", &record.stack, &rest)?;
    equal(
        "whether there are all registers",
        !record.registers.is_empty(),
        first == 0,
    )
}

/// Checks why table unwinding stopped, and after how many frames.
pub fn expect_end(record: &Record, end: u8, n_unwound: u16) -> Result<()> {
    let found = (record.unwind.end, record.unwind.n_unwound);
    equal("(`unwind.end`, `n_unwound`)", found, (end, n_unwound))
}

pub fn record(cx: &Context, fixture: &mut Fixture, rows: &[Row]) -> Result<Record> {
    let mut session = fixture.run(cx, timer(), rows)?;
    fixture.record(cx, &mut session)
}

/// Sets up a 2-word leaf frame, called by function 0 (3 words), called by function 1.
pub fn two_callers(fixture: &Fixture, outer: Rule) -> Vec<Row> {
    fixture.set_word(1, fixture.caller(0));
    fixture.set_word(4, fixture.caller(1));
    table_page(sp_rule(2), &[sp_rule(3), outer])
}

fn whole(cx: &Context) -> Result<()> {
    let mut fixture = Fixture::new()?;
    let rows = two_callers(&fixture, Rule::Outermost);
    expect_complete(&record(cx, &mut fixture, &rows)?, &fixture.frames(2))
}

fn not_traceable(cx: &Context) -> Result<()> {
    let (mut dumpable, mut undumpable) = (Fixture::new()?, Fixture::new()?);
    set_effective_caps(DAC_OVERRIDE | PERFMON).map_err(|_| skip("needs root"))?;
    let rows = two_callers(&dumpable, Rule::Outermost);
    expect_complete(&record(cx, &mut dumpable, &rows)?, &dumpable.frames(2))?;
    drop(dumpable);

    // The fixture's process inherits this.
    prctl::set_dumpable(false)?;
    let rows = two_callers(&undumpable, Rule::Outermost);
    let record = record(cx, &mut undumpable, &rows)?;
    expect_copy(&undumpable, &record, abi::UNWIND_NONE, 0, 0)
}

fn saved_registers(cx: &Context) -> Result<()> {
    let mut fixture = Fixture::new()?;
    let callers = [
        cfa_rule(Base::Sp, 3, 3, 2),
        cfa_rule(Base::Bp, 2, 0, 0),
        cfa_rule(Base::Bx, 1, 0, 0),
        Rule::Outermost,
    ];
    // The leaf's saved `bx` is below `sp`, as in an epilogue.
    let rows = table_page(cfa_rule(Base::Sp, 1, 0, 2), &callers);
    fixture.set_word(0, fixture.caller(0));
    fixture.set_word(1, fixture.stack_at(10));
    fixture.set_word(2, fixture.stack_at(20));
    fixture.set_word(3, fixture.caller(1));
    fixture.set_word(11, fixture.caller(2));
    fixture.set_word(20, fixture.caller(3));
    expect_complete(&record(cx, &mut fixture, &rows)?, &fixture.frames(4))
}

fn return_address(cx: &Context) -> Result<()> {
    let mut fixture = Fixture::new()?;
    let after_last_call = fixture.code(function(1));
    fixture.set_word(0, after_last_call);
    let rows = table_page(sp_rule(1), &[Rule::Outermost, Rule::Stop]);
    expect_complete(
        &record(cx, &mut fixture, &rows)?,
        &[fixture.ip(), after_last_call],
    )
}

fn plt(cx: &Context) -> Result<()> {
    // The loop is at the start of a PLT stub.
    for (pushed_from, index) in [(1, 0), (0, 1)] {
        let mut fixture = Fixture::new()?;
        fixture.set_word(index, fixture.caller(0));
        let rows = table_page(Rule::Plt { pushed_from }, &[Rule::Outermost]);
        expect_complete(&record(cx, &mut fixture, &rows)?, &fixture.frames(1))?;
    }
    Ok(())
}

fn signal(cx: &Context) -> Result<()> {
    const HANDLER: usize = 100;
    // The offset of x86-64's `uc_mcontext`, whose words 10, 15 and 16 are `bp`, `sp` and `ip`.
    const MCONTEXT_WORDS: usize = 5;
    let mut fixture = Fixture::new()?;
    fixture.registers.sp = fixture.stack_at(HANDLER);
    fixture.set_word(HANDLER, fixture.caller(0));
    // Function 2's first instruction. Looked up as a return address, it would be in function 1.
    let interrupted = fixture.code(function(2));
    let registers = HANDLER + 1 + MCONTEXT_WORDS;
    fixture.set_word(registers + 10, fixture.stack_at(4));
    fixture.set_word(registers + 15, fixture.stack_at(2));
    fixture.set_word(registers + 16, interrupted);
    fixture.set_word(5, fixture.caller(3));
    let framed = cfa_rule(Base::Bp, 2, 2, 0);
    let rows = table_page(
        sp_rule(1),
        &[Rule::Signal, Rule::Stop, framed, Rule::Outermost],
    );
    let mut frames = fixture.frames(1);
    frames.extend([interrupted | 1 << 63, fixture.caller(3)]);
    expect_complete(&record(cx, &mut fixture, &rows)?, &frames)
}

fn frame_pointer(cx: &Context) -> Result<()> {
    let mut fixture = Fixture::new()?;
    fixture.registers.sp = fixture.stack_at(100);
    fixture.registers.bp = fixture.stack_at(2);
    fixture.set_word(3, fixture.caller(0));
    fixture.set_word(4, fixture.caller(1));
    let rows = table_page(Rule::FramePointer, &[sp_rule(1), Rule::Outermost]);
    expect_complete(&record(cx, &mut fixture, &rows)?, &fixture.frames(2))
}

/// Sets up `depth` recursive frames of function 0 between the loop and function 1.
fn recursion(depth: usize, frame_words: usize) -> Result<(Fixture, Vec<Row>, Vec<u64>)> {
    let stack_bytes = (8 + depth * frame_words * 8).next_multiple_of(STACK_BYTES);
    let fixture = Fixture::with_file(new_memfd()?, stack_bytes)?;
    let mut frames = vec![fixture.ip()];
    for level in 0..=depth {
        let caller = fixture.caller(u16::from(level == depth));
        fixture.set_word(level * frame_words, caller);
        frames.push(caller);
    }
    let rows = table_page(sp_rule(1), &[sp_rule(frame_words as u32), Rule::Outermost]);
    Ok((fixture, rows, frames))
}

fn any_size(cx: &Context) -> Result<()> {
    let (mut fixture, rows, frames) = recursion(32, 8193)?;
    expect_complete(&record(cx, &mut fixture, &rows)?, &frames)
}

fn full(cx: &Context) -> Result<()> {
    let (mut fixture, rows, frames) = recursion(510, 3)?;
    let fits = record(cx, &mut fixture, &rows)?;
    expect_complete(&fits, &frames)?;
    equal("`truncated` for 512 frames", fits.trace.truncated, false)?;
    let (mut fixture, rows, frames) = recursion(511, 3)?;
    let truncated = record(cx, &mut fixture, &rows)?;
    same_words("addresses", &truncated.trace.addresses, &frames[..512])?;
    equal("`unwind.end`", truncated.unwind.end, abi::UNWIND_FULL)?;
    equal(
        "`truncated` for 513 frames",
        truncated.trace.truncated,
        true,
    )
}

fn stop(cx: &Context) -> Result<()> {
    let mut fixture = Fixture::new()?;
    fixture.set_word(0, 0xb0b0);
    fixture.set_word(1, fixture.stack_at(8));
    fixture.set_word(2, fixture.caller(0));
    fixture.set_word(9, 0xc4a1);
    let rows = table_page(cfa_rule(Base::Sp, 3, 2, 3), &[Rule::Stop]);
    let record = record(cx, &mut fixture, &rows)?;
    expect_copy(&fixture, &record, abi::UNWIND_NO_RULE, 1, 3)?;
    equal("`address`", record.unwind.address, fixture.caller(0) - 1)?;
    let registers = [record.sample.bp, record.sample.bx];
    same_words("`bp` and `bx`", &registers, &[fixture.stack_at(8), 0xb0b0])?;
    let addresses = [fixture.ip(), fixture.caller(0), 0xc4a1];
    same_words("addresses", &record.trace.addresses, &addresses)
}

fn restart(cx: &Context) -> Result<()> {
    let mut fixture = Fixture::new()?;
    let rows = two_callers(&fixture, Rule::Restart);
    let record = record(cx, &mut fixture, &rows)?;
    expect_copy(&fixture, &record, abi::UNWIND_NO_RULE, 0, 0)
}

/// Sets up a loop whose caller is in a table page that has not been uploaded.
fn called_from_far(stack_bytes: usize) -> Result<(Fixture, Vec<Row>)> {
    let fixture = Fixture::with_file(new_memfd()?, stack_bytes)?;
    fixture.set_word(1, fixture.code(FAR_OFFSET));
    Ok((fixture, table_page(sp_rule(2), &[])))
}

fn no_table(cx: &Context) -> Result<()> {
    let (mut fixture, rows) = called_from_far(STACK_BYTES)?;
    let mut session = fixture.run(cx, timer(), &rows)?;
    let record = fixture.record(cx, &mut session)?;
    expect_copy(&fixture, &record, abi::UNWIND_NO_TABLE, 0, 0)?;
    equal(
        "`address`",
        record.unwind.address,
        fixture.code(FAR_OFFSET) - 1,
    )?;
    let rows = [Row::new(0, Rule::Outermost)];
    upload(&session.device, &fixture.file, TABLE_PAGE_BYTES, &rows)?;
    expect_complete(
        &fixture.record(cx, &mut session)?,
        &[fixture.ip(), fixture.code(FAR_OFFSET)],
    )
}

fn no_table_large(cx: &Context) -> Result<()> {
    let (mut fixture, rows) = called_from_far(2 * COPY_BYTES as usize)?;
    for index in 2..fixture.stack.words().len() {
        fixture.set_word(index, index as u64);
    }
    let record = record(cx, &mut fixture, &rows)?;
    expect_end(&record, abi::UNWIND_NO_TABLE, 1)?;
    equal("`sp`", record.sample.sp, fixture.stack_at(2))?;
    equal("`stack_gap`", record.unwind.stack_gap, COPY_BYTES - 16)?;
    let half = u64::from(COPY_BYTES) / 16;
    let end = fixture.stack.words().len() as u64;
    let halves: Vec<_> = (2..2 + half).chain(end - half..end).collect();
    same_words("the stack", &record.stack, &halves)
}

/// Samples a loop in anonymous memory, and checks that it gets frame-pointer frames and a copy.
fn record_without_tables(cx: &Context, kind: Loop) -> Result<Record> {
    let workload = Workload::new(BUSY_LOOP.kind(kind).cpu(cpus()?[0]))?;
    let mut session = unwind_session(cx, timer().stack_bytes(64))?;
    session.start()?;
    let record = cx.next_record(&mut session, &workload)?;
    same_words("addresses", &record.trace.addresses, &workload.addresses)?;
    let stack = workload.stack_up_to(STACK_BYTES);
    same_words("the stack", &record.stack, &stack[..8])?;
    Ok(record)
}

fn generated(cx: &Context) -> Result<()> {
    let record = record_without_tables(cx, Loop::User)?;
    expect_end(&record, abi::UNWIND_NO_RULE, 0)
}

fn broken(cx: &Context) -> Result<()> {
    let mut fixture = Fixture::new()?;
    fixture.registers.bp = u64::MAX - 23;
    let rows = two_callers(&fixture, cfa_rule(Base::Bp, 2, 2, 0));
    let record = record(cx, &mut fixture, &rows)?;
    expect_copy(&fixture, &record, abi::UNWIND_BROKEN, 2, 5)
}

fn vdso(cx: &Context) -> Result<()> {
    let maps = crate::record::host::procfs::maps(std::process::id());
    let start = maps
        .iter()
        .find(|it| it.path == b"[vdso]")
        .map(|it| it.start);
    let caller = start.ok_or_else(|| skip("processes have no vDSO"))? + 0x108;
    let mut fixture = Fixture::new()?;
    fixture.set_word(0, caller);
    let mut session = fixture.run(cx, timer(), &table_page(sp_rule(1), &[]))?;
    let end = fixture.record(cx, &mut session)?.unwind.end;
    equal("`unwind.end` before the upload", end, abi::UNWIND_NO_TABLE)?;
    let rows = [Row::new(0, Rule::Stop), Row::new(0x100, Rule::Outermost)];
    session.device.add_table_page(TableFile::Vdso, 0, &rows)?;
    expect_complete(&fixture.record(cx, &mut session)?, &[fixture.ip(), caller])
}

fn not_tried(cx: &Context) -> Result<()> {
    super::ioctl::needs_32_bit(cx)?;
    let record = record_without_tables(cx, Loop::User32)?;
    equal("the SysprofUnwind", record.unwind, Default::default())
}

fn other_events(cx: &Context) -> Result<()> {
    let switches = SysprofEvent {
        // `PERF_COUNT_SW_CONTEXT_SWITCHES`.
        config: 3,
        ..Faults::EVENT
    };
    let _busy = Workload::new(BUSY_LOOP.cpu(cpus()?[0]))?;
    let mut fixture = Fixture::new()?;
    let rows = two_callers(&fixture, Rule::Outermost);
    let mut session = fixture.run(cx, Setup::new(&[switches]), &rows)?;
    expect_complete(&fixture.record(cx, &mut session)?, &fixture.frames(2))
}

fn compare(cx: &Context) -> Result<()> {
    let mut fixture = Fixture::new()?;
    let rows = two_callers(&fixture, Rule::Outermost);
    let mut session = fixture.run(cx, timer().flags(abi::CONFIG_COMPARE), &rows)?;
    let record = fixture.record(cx, &mut session)?;
    expect_copy(&fixture, &record, abi::UNWIND_OUTERMOST, 3, 0)?;
    let addresses = [fixture.frames(2), vec![fixture.ip()]].concat();
    same_words("addresses", &record.trace.addresses, &addresses)
}

fn wakes(cx: &Context) -> Result<()> {
    let mut session = unwind_session(cx, Faults::self_setup()?)?;
    let records = Faults::new(1)?.sample(&mut session)?;
    let record = records.first().context("the fault gave no trace")?;
    equal("`unwind.end`", record.unwind.end, abi::UNWIND_NO_TABLE)?;
    ensure!(
        session.produced() < 64,
        skip("other faults filled a quarter of the ring")
    );
    ensure!(is_ready(&session.device)?, "poll is not ready");
    Ok(())
}
