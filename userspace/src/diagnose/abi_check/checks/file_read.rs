//! ABI checks of the kernel module's FILE_READ event, which produces a trace (raw sample) for each
//! read that misses the page cache.

use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};

use nix::fcntl::{PosixFadviseAdvice as Advice, posix_fadvise};
use tempfile::NamedTempFile;

use super::config::{invalid, valid};
use super::mmap::map;
use super::prelude::*;

pub const CHECKS: &[Check] = &[
    check!(arguments, "FILE_READ takes `config` 0 and `period` 1"),
    check!(
        missing_pages,
        "a trace has the offset and size of the page cache miss"
    ),
    check!(cached_pages, "a page cache hit gives no trace"),
    check!(
        identity,
        "a trace has the file's device, inode and path, before the stack"
    ),
    check!(in_fault, "IN_FAULT marks a read that a page fault caused"),
];

const EVENT: SysprofEvent = SysprofEvent {
    kind: 0x100,
    flags: 0,
    config: 0,
    period: 1,
};
fn file_bytes() -> usize {
    64 * page_size()
}

/// Creates a file with no pages in the page cache.
fn cold_file(cx: &Context) -> Result<NamedTempFile> {
    let unusable = || {
        skip(format!(
            "{} is not on a writable disk: see --scratch",
            cx.scratch.display()
        ))
    };
    let mut file = NamedTempFile::new_in(&cx.scratch).map_err(|_| unusable())?;
    file.write_all(&vec![1; file_bytes()])?;
    file.as_file().sync_all()?;
    posix_fadvise(&file, 0, 0, Advice::POSIX_FADV_DONTNEED)?;
    ensure!(!map(&file, 0, file_bytes())?.is_resident(0)?, unusable());
    Ok(file)
}

/// Returns the traces for `file` that are produced while `action` runs.
fn traces(cx: &Context, file: &File, action: impl FnOnce() -> Result<()>) -> Result<Vec<Record>> {
    let setup = Setup::new(&[EVENT]).main_thread().stack_bytes(256);
    let mut session = cx.configured(&setup)?;
    match session.device.start() {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            return Err(skip("this kernel has no tracepoints"));
        }
        result => result.context("START failed")?,
    }
    action()?;
    session.stop()?;
    let (inode, mut records) = (file.metadata()?.ino(), session.drain()?);
    records.retain(|record| record.sample.inode == inode);
    Ok(records)
}

/// Reads `count` pages with readahead disabled, and returns the traces.
fn read(cx: &Context, file: &File, first: usize, count: usize) -> Result<Vec<Record>> {
    posix_fadvise(file, 0, 0, Advice::POSIX_FADV_RANDOM)?;
    let mut buffer = vec![0; count * page_size()];
    traces(cx, file, || {
        Ok(file.read_exact_at(&mut buffer, (first * page_size()) as u64)?)
    })
}

fn single(mut records: Vec<Record>) -> Result<Record> {
    equal(
        "the number of traces with the file's inode",
        records.len(),
        1,
    )?;
    Ok(records.remove(0))
}

fn arguments(cx: &Context) -> Result<()> {
    valid(cx, "FILE_READ", &Setup::new(&[EVENT]))?;
    let flags = abi::EVENT_FREQUENCY;
    for (what, event) in [
        ("`config` 1", SysprofEvent { config: 1, ..EVENT }),
        ("`period` 2", SysprofEvent { period: 2, ..EVENT }),
        ("a rate", SysprofEvent { flags, ..EVENT }),
    ] {
        invalid(cx, what, &Setup::new(&[event]))?;
    }
    Ok(())
}

fn missing_pages(cx: &Context) -> Result<()> {
    let file = cold_file(cx)?;
    // In pages. The second read includes the two that the first one cached, so five are missing.
    for (first, count, missing) in [(10, 2, 2), (8, 7, 5)] {
        let sample = single(read(cx, file.as_file(), first, count)?)?.sample;
        equal(
            "`data_address`",
            sample.data_address,
            (first * page_size()) as u64,
        )?;
        equal("`weight`", sample.weight, missing * page_size() as u64)?;
    }
    Ok(())
}

fn cached_pages(cx: &Context) -> Result<()> {
    let file = cold_file(cx)?;
    single(read(cx, file.as_file(), 0, 4)?)?;
    equal(
        "the number of traces",
        read(cx, file.as_file(), 0, 4)?.len(),
        0,
    )
}

fn identity(cx: &Context) -> Result<()> {
    let file = cold_file(cx)?;
    let record = single(read(cx, file.as_file(), 0, 1)?)?;
    equal(
        "`device`",
        record.sample.device,
        file.as_file().metadata()?.dev(),
    )?;
    // A bind mount hides the filesystem's root, so compare only the start and end of the path.
    let suffix = [b"/", file.path().file_name().unwrap_or_default().as_bytes()].concat();
    let is_path = record.name.starts_with(b"/") && record.name.ends_with(&suffix);
    ensure!(is_path, "the path is '{}'", record.name.escape_ascii());
    equal("`stack_bytes`", record.sample.stack_bytes, 256)
}

fn in_fault(cx: &Context) -> Result<()> {
    let is_marked = |record: &Record| record.sample.flags & abi::SAMPLE_IN_FAULT != 0;
    let file = cold_file(cx)?;
    equal(
        "IN_FAULT for a system call",
        is_marked(&single(read(cx, file.as_file(), 0, 1)?)?),
        false,
    )?;
    let file = cold_file(cx)?;
    let mapping = map(&file, 0, file_bytes())?;
    let records = traces(cx, file.as_file(), || {
        equal("a byte", mapping.load(0) as u8, 1)
    })?;
    ensure!(!records.is_empty(), "a page fault gave no trace");
    equal(
        "IN_FAULT for a page fault",
        records.iter().all(is_marked),
        true,
    )
}
