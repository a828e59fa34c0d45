// SPDX-License-Identifier: GPL-2.0

//! Finds the row (packed unwind rule) for a code address in the current task. A file's table is
//! divided into table pages, each with the rows for 64 kB of the file. IRQ or NMI context.
//!
//! ```text
//! address -> VMA -> (inode, file offset) -> the file's table -> table page -> row
//! ```

use super::store::{Store, Table, VDSO_KEY};
use super::walk::End;
use crate::abi::table::Row;
use crate::sys::context::Context;
use crate::sys::mm::MmState;

/// An executable VMA whose file has an unwind table.
#[derive(Clone, Copy)]
struct CodeVma<'a> {
    start: u64,
    bytes: u64,
    /// File offset of `start`.
    file_offset: u64,
    table: &'a Table,
}

pub(super) struct Lookup<'a> {
    context: &'a Context,
    store: &'a Store,
    mm: MmState,
    /// The last two VMAs, newest first. Most stacks alternate between a program and one library.
    cached: [Option<CodeVma<'a>>; 2],
}

impl<'a> Lookup<'a> {
    #[inline]
    pub(super) fn new(context: &'a Context, store: &'a Store, mm: MmState) -> Self {
        Self {
            context,
            store,
            mm,
            cached: [None; 2],
        }
    }

    #[inline(never)]
    pub(super) fn row(&mut self, address: u64) -> Result<Row, End> {
        let contains = |code: &&CodeVma<'_>| address.wrapping_sub(code.start) < code.bytes;
        let code = match self.cached.iter().flatten().find(contains) {
            Some(&code) => code,
            None => {
                let code = self.find_code_vma(address)?;
                self.cached = [Some(code), self.cached[0]];
                code
            }
        };
        let file_offset = address
            .wrapping_sub(code.start)
            .wrapping_add(code.file_offset);
        code.table.row(file_offset).ok_or(End::NoTable)
    }

    fn find_code_vma(&self, address: u64) -> Result<CodeVma<'a>, End> {
        let vma = self.mm.find(self.context, address).ok_or(End::Busy)?;
        let key = if vma.is_vdso { VDSO_KEY } else { vma.inode };
        // JIT code may not maintain a frame pointer, and following `bp` would then skip a caller.
        // Leave it to user space, which has the stack copy and the JIT symbols.
        if key == 0 || !vma.is_executable {
            return Err(End::NoRule);
        }
        Ok(CodeVma {
            start: vma.start,
            bytes: vma.end.wrapping_sub(vma.start),
            file_offset: vma.file_offset,
            table: self.store.find(self.context, key).ok_or(End::NoTable)?,
        })
    }
}
