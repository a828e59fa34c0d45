//! ABI checks of the kernel module's ADD_TABLE and DROP_TABLES ioctls.
//!
//! A file's unwind table is uploaded in "table pages": the CFI rows for 64 kB of the file. The
//! module identifies each table by a number.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;

use sysprof_abi::table::{MAX_TABLE_FILES, Row, Rule, TABLE_PAGE_BYTES};
use tempfile::{NamedTempFile, TempPath};

use super::prelude::*;
use super::unwind::{expect_complete, two_callers};
use crate::diagnose::abi_check::fixture::{
    FILE_BYTES, Fixture, STACK_BYTES, new_memfd, table_page, unwind_session, upload,
};
use crate::sys::device::{TableFile, TableId};

pub const CHECKS: &[Check] = &[
    check!(
        needs_unwind,
        "both ioctls are EINVAL on a classic (1.x) session, and EOPNOTSUPP without UNWIND"
    ),
    check!(
        rows,
        "a table page's rows start at 0, ascend, and have no stray bit"
    ),
    check!(offset, "`offset` is a multiple of 64 kB inside the file"),
    check!(file, "`fd` is a regular file that is open for reading"),
    check!(
        arguments,
        "`flags` must be zero, and the arrays within their limits and readable"
    ),
    check!(stale, "a `ctime` that is not the file's is ESTALE"),
    check!(writer, "a file that is open for writing is ETXTBSY"),
    check!(
        one_for_a_file,
        "all descriptors of a file share one table, whose table pages are immutable"
    ),
    check!(private, "tables belong to their session"),
    check!(
        dropped,
        "a dropped table is not used again, nor is its number"
    ),
    check!(
        rewritten,
        "a file that has been rewritten is never unwound with its old table"
    ),
    check!(
        memory,
        "past `table_bytes` a table page is ENOSPC, until tables are dropped"
    ),
    check!(files, "a session has tables for up to 4,096 files"),
];

fn outermost() -> [Row; 1] {
    [Row::new(0, Rule::Outermost)]
}

fn count(session: &RingReader, key: &str) -> Result<u64> {
    Ok(fdinfo(&session.device, key)?.parse()?)
}

/// Creates a file on disk. It is closed, since the module rejects a file that is open for writing.
fn file_on_disk(cx: &Context) -> Result<TempPath> {
    let file = NamedTempFile::new_in(&cx.scratch).map_err(|_| {
        skip(format!(
            "cannot write to {}: see --scratch",
            cx.scratch.display()
        ))
    })?;
    file.as_file().set_len(FILE_BYTES)?;
    Ok(file.into_temp_path())
}

fn expect_no_table(cx: &Context, fixture: &Fixture, session: &mut RingReader) -> Result<()> {
    let unwind = fixture.record(cx, session)?.unwind;
    equal("`unwind.end`", unwind.end, abi::UNWIND_NO_TABLE)?;
    equal("`address`", unwind.address, fixture.ip())
}

fn needs_unwind(cx: &Context) -> Result<()> {
    let file = new_memfd()?;
    let configured = cx.configured(&timer())?.device;
    for (device, errno) in [(cx.open()?, Errno::EINVAL), (configured, Errno::EOPNOTSUPP)] {
        fails_with("ADD_TABLE", upload(&device, &file, 0, &outermost()), errno)?;
        fails_with("DROP_TABLES", device.drop_tables(&[TableId(1)]), errno)?;
    }
    Ok(())
}

fn rows(cx: &Context) -> Result<()> {
    let (session, file) = (unwind_session(cx, timer())?, new_memfd()?);
    let row = |start| Row::new(start, Rule::Outermost);
    let invalid: [(&str, &[Row]); 5] = [
        ("no rows", &[]),
        ("a first row past 0", &[row(1)]),
        ("a start twice", &[row(0), row(5), row(5)]),
        ("an unknown kind", &[Row(15)]),
        ("a slot in OUTERMOST", &[Row(row(0).0 | 1 << 8)]),
    ];
    for (what, rows) in invalid {
        fails_with(what, upload(&session.device, &file, 0, rows), Errno::EINVAL)?;
    }
    equal("sysprof-tables", count(&session, "tables")?, 0)?;
    let all: Vec<_> = (0..=u16::MAX).map(row).collect();
    upload(&session.device, &file, 0, &all).context("a row for each byte")?;
    Ok(())
}

fn offset(cx: &Context) -> Result<()> {
    let (session, file) = (unwind_session(cx, timer())?, new_memfd()?);
    let upload_at = |offset| upload(&session.device, &file, offset, &outermost());
    for offset in [4096, FILE_BYTES, 1 << 32, 1 << 63] {
        let outcome = upload_at(offset);
        fails_with(&format!("offset {offset:#x}"), outcome, Errno::EINVAL)?;
    }
    upload_at(FILE_BYTES - TABLE_PAGE_BYTES)?;
    Ok(())
}

fn file(cx: &Context) -> Result<()> {
    let (session, file) = (unwind_session(cx, timer())?, new_memfd()?);
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    for (what, file, errno) in [
        ("a directory", File::open("/")?, Errno::EINVAL),
        ("the device", File::open(&cx.device)?, Errno::EINVAL),
        (
            "a file that is not open for reading",
            File::options().write(true).open(path)?,
            Errno::EBADF,
        ),
    ] {
        fails_with(what, upload(&session.device, &file, 0, &outermost()), errno)?;
    }
    Ok(())
}

/// Builds the arguments by hand, as words: `SysprofTablePage` for ADD, `SysprofTableList` for DROP.
fn arguments(cx: &Context) -> Result<()> {
    const ADD: u32 = 0xd504;
    const DROP: u32 = 0xd505;
    const VDSO: u64 = 0xffff_ffff;
    let session = unwind_session(cx, timer())?;
    let memory = Memory::low(page_size())?;
    let zeros = memory.address() + 1024;
    let call = |number, words: &[u64]| {
        for (index, &word) in words.iter().enumerate() {
            memory.store(index * 8, word);
        }
        memory.ioctl(&session.device, number, 0)
    };
    let add = |fd, n_rows: u64, rows, flags: u64| {
        call(ADD, &[n_rows << 32 | fd, rows, 0, 0, flags << 32, 0])
    };
    fails_with("a flag of ADD_TABLE", add(VDSO, 1, zeros, 1), Errno::EINVAL)?;
    fails_with("65,537 rows", add(VDSO, 65_537, zeros, 0), Errno::EINVAL)?;
    fails_with("unreadable rows", add(VDSO, 1, 8, 0), Errno::EFAULT)?;
    fails_with(
        "a closed descriptor",
        add(VDSO - 1, 1, zeros, 0),
        Errno::EBADF,
    )?;
    add(VDSO, 1, zeros, 0).context("ADD_TABLE")?;
    memory.store(2048, memory.load(40));
    fails_with(
        "a flag of DROP_TABLES",
        call(DROP, &[zeros, 1 << 32 | 1]),
        Errno::EINVAL,
    )?;
    fails_with("4,097 numbers", call(DROP, &[zeros, 4097]), Errno::EINVAL)?;
    fails_with("unreadable numbers", call(DROP, &[8, 1]), Errno::EFAULT)?;
    equal("sysprof-tables", count(&session, "tables")?, 1)?;
    call(DROP, &[memory.address() + 2048, 1]).context("DROP_TABLES")?;
    equal("sysprof-tables afterwards", count(&session, "tables")?, 0)
}

fn stale(cx: &Context) -> Result<()> {
    let (session, file) = (unwind_session(cx, timer())?, new_memfd()?);
    let before = file.metadata()?;
    std::thread::sleep(Duration::from_millis(20));
    file.write_all_at(&[1], 0)?;
    let old = TableFile::Open(file.as_fd(), &before);
    let outcome = session.device.add_table_page(old, 0, &outermost());
    fails_with("rows from before a write", outcome, Errno::ESTALE)
}

fn writer(cx: &Context) -> Result<()> {
    let (session, path) = (unwind_session(cx, timer())?, file_on_disk(cx)?);
    let (file, writer) = (File::open(&path)?, File::options().write(true).open(&path)?);
    let attempt = || upload(&session.device, &file, 0, &outermost());
    fails_with("a file with a writer", attempt(), Errno::ETXTBSY)?;
    drop(writer);
    attempt().map(drop).context("after the writer closed it")
}

fn one_for_a_file(cx: &Context) -> Result<()> {
    let mut fixture = Fixture::new()?;
    let rows = two_callers(&fixture, Rule::Outermost);
    let mut session = fixture.run(cx, timer(), &[])?;
    let other = File::open(format!("/proc/self/fd/{}", fixture.file.as_raw_fd()))?;
    let first = upload(&session.device, &other, 0, &rows)?;
    drop(other);
    let bytes = count(&session, "table-bytes")?;
    let second = upload(&session.device, &fixture.file, 0, &outermost())?;
    equal("the second number", second, first)?;
    equal(
        "sysprof-table-bytes",
        count(&session, "table-bytes")?,
        bytes,
    )?;
    expect_complete(&fixture.record(cx, &mut session)?, &fixture.frames(2))
}

fn private(cx: &Context) -> Result<()> {
    let mut fixture = Fixture::new()?;
    let other = unwind_session(cx, timer())?;
    upload(&other.device, &fixture.file, 0, &outermost())?;
    let mut session = fixture.run(cx, timer(), &[])?;
    expect_no_table(cx, &fixture, &mut session)
}

fn dropped(cx: &Context) -> Result<()> {
    let mut fixture = Fixture::new()?;
    let rows = two_callers(&fixture, Rule::Outermost);
    let mut session = fixture.run(cx, timer(), &[])?;
    let old = upload(&session.device, &fixture.file, 0, &outermost())?;
    expect_complete(&fixture.record(cx, &mut session)?, &fixture.frames(0))?;
    session.device.drop_tables(&[old, old])?;
    expect_no_table(cx, &fixture, &mut session)?;
    equal("sysprof-table-bytes", count(&session, "table-bytes")?, 0)?;
    let new = upload(&session.device, &fixture.file, 0, &rows)?;
    ensure!(new != old, "a number was used twice");
    session.device.drop_tables(&[old])?;
    expect_complete(&fixture.record(cx, &mut session)?, &fixture.frames(2))
}

fn rewritten(cx: &Context) -> Result<()> {
    let path = file_on_disk(cx)?;
    let mut fixture = Fixture::with_file(File::open(&path)?, STACK_BYTES)?;
    let rows = two_callers(&fixture, Rule::Outermost);
    let mut session = fixture.run(cx, timer(), &[])?;
    // Stop sampling, since a cached row of the old table may legally stay in use for some seconds.
    session.stop()?;
    let old_rows = table_page(Rule::Outermost, &[]);
    let old = upload(&session.device, &fixture.file, 0, &old_rows)?;
    // Rewrite the file like `cp -p`, preserving its size and mtime.
    let modified = fs::metadata(&path)?.modified()?;
    let writer = File::options().write(true).open(&path)?;
    writer.write_all_at(&[1], 0)?;
    writer.set_modified(modified)?;
    drop(writer);
    session.start()?;
    expect_no_table(cx, &fixture, &mut session)?;
    let new = upload(&session.device, &fixture.file, 0, &rows)?;
    ensure!(new != old, "the table kept its number");
    equal("sysprof-tables", count(&session, "tables")?, 1)?;
    expect_complete(&fixture.record(cx, &mut session)?, &fixture.frames(2))
}

fn memory(cx: &Context) -> Result<()> {
    const BYTES: u32 = 12 << 10;
    let setup = Setup {
        table_bytes: BYTES,
        ..timer()
    };
    let session = unwind_session(cx, setup)?;
    let rows: Vec<_> = (0..1000)
        .map(|start| Row::new(start, Rule::Outermost))
        .collect();
    let (file, other) = (new_memfd()?, new_memfd()?);
    let add = |file, offset| upload(&session.device, file, offset, &rows);
    let table = add(&file, 0)?;
    let used = count(&session, "table-bytes")?;
    ensure!(
        (8000..=BYTES.into()).contains(&used),
        "1,000 rows take {used} bytes"
    );
    let second = add(&file, TABLE_PAGE_BYTES);
    fails_with("a second table page", second, Errno::ENOSPC)?;
    fails_with("a second file", add(&other, 0), Errno::ENOSPC)?;
    session.device.drop_tables(&[table])?;
    add(&other, 0).map(drop).context("after a drop")
}

fn files(cx: &Context) -> Result<()> {
    let session = unwind_session(cx, timer())?;
    let add_one = || anyhow::Ok(upload(&session.device, &new_memfd()?, 0, &outermost()));
    let mut tables = Vec::new();
    for number in 1..=MAX_TABLE_FILES {
        tables.push(add_one()?.with_context(|| format!("file {number}"))?);
    }
    fails_with("one more file", add_one()?, Errno::ENOSPC)?;
    session.device.drop_tables(&tables)?;
    equal("sysprof-tables", count(&session, "tables")?, 0)
}
