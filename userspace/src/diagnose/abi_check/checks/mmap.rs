//! ABI checks of `mmap` on the kernel module's device: valid offsets, lengths and protections.
//!
//! The "area" is the ring of sysprof 1.x's interface, a `SysprofMmapArea`.

use std::fs::File;
use std::os::fd::AsFd;

use nix::sys::mman::{MapFlags, ProtFlags};
use nix::sys::signal::Signal;

use super::prelude::*;
use crate::diagnose::raw::AREA_BYTES;

pub const CHECKS: &[Check] = &[
    check!(offset, "offset 0 maps the area; any other is EINVAL"),
    check!(writable, "a writable mapping is EPERM, or EACCES if shared"),
    check!(executable, "an executable mapping is EPERM"),
    check!(mprotect, "mprotect cannot add writing or execution"),
    check!(
        past_the_end,
        "a longer mapping succeeds, and gives SIGBUS past the area's last page"
    ),
];

const READ: ProtFlags = ProtFlags::PROT_READ;
const WRITE: ProtFlags = READ.union(ProtFlags::PROT_WRITE);
const EXECUTE: ProtFlags = READ.union(ProtFlags::PROT_EXEC);
const SHARINGS: [MapFlags; 2] = [MapFlags::MAP_SHARED, MapFlags::MAP_PRIVATE];

pub fn map(device: impl AsFd, offset: u64, bytes: usize) -> nix::Result<Memory> {
    Memory::of_file(device, offset, bytes, READ, MapFlags::MAP_SHARED)
}

pub fn rejects_writable(device: impl AsFd) -> Result<()> {
    let writable = |sharing| Memory::of_file(&device, 0, page_size(), WRITE, sharing);
    let [shared, private] = SHARINGS.map(writable);
    fails_with("a private writable mapping", private, Errno::EPERM)?;
    fails_with("a shared writable mapping", shared, Errno::EACCES)
}

pub fn rejects_executable(device: impl AsFd) -> Result<()> {
    SHARINGS.into_iter().try_for_each(|sharing| {
        let mapping = Memory::of_file(&device, 0, page_size(), EXECUTE, sharing);
        fails_with("an executable mapping", mapping, Errno::EPERM)
    })
}

pub fn rejects_mprotect(device: impl AsFd) -> Result<()> {
    SHARINGS.into_iter().try_for_each(|sharing| {
        let mapping = Memory::of_file(&device, 0, page_size(), READ, sharing)?;
        let rejects = |what, flags| fails_with(what, mapping.protect(0, flags), Errno::EACCES);
        rejects("adding PROT_WRITE", WRITE)?;
        rejects("adding PROT_EXEC", EXECUTE)
    })
}

fn offset(cx: &Context) -> Result<()> {
    let device = cx.open()?;
    for offset in [page_size() as u64, 0x10_0000, 1 << 44] {
        fails_with(
            &format!("offset {offset:#x}"),
            map(&device, offset, page_size()),
            Errno::EINVAL,
        )?;
    }
    map(&device, 0, AREA_BYTES).map(drop).context("offset 0")
}

fn writable(cx: &Context) -> Result<()> {
    rejects_writable(cx.open()?)?;
    // With an O_RDWR file the kernel allows the mapping, so the module must reject it.
    let device = File::options().read(true).write(true).open(&cx.device)?;
    let mapping = Memory::of_file(&device, 0, page_size(), WRITE, MapFlags::MAP_SHARED);
    fails_with(
        "a writable mapping of a writable file",
        mapping,
        Errno::EPERM,
    )?;
    rejects_mprotect(device)
}

fn executable(cx: &Context) -> Result<()> {
    rejects_executable(cx.open()?)
}

fn mprotect(cx: &Context) -> Result<()> {
    rejects_mprotect(cx.open()?)
}

fn past_the_end(cx: &Context) -> Result<()> {
    let end = AREA_BYTES.next_multiple_of(page_size());
    let mapping = map(cx.open()?, 0, 4 * end).context("a longer mapping")?;
    for (position, offset, expected) in [
        ("in the last page", end - 8, None),
        ("in the next page", end, Some(Signal::SIGBUS)),
        ("far beyond", 4 * end - 8, Some(Signal::SIGBUS)),
    ] {
        let signal = fatal_signal(|| _ = mapping.load(offset))?;
        equal(&format!("the signal {position}"), signal, expected)?;
    }
    Ok(())
}
