// SPDX-License-Identifier: GPL-2.0

//! Finds the unwind table row for a code address in the current task. IRQ or NMI context.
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
    offset: u64,
    table: &'a Table,
}

pub(super) struct Lookup<'a> {
    context: &'a Context,
    store: &'a Store,
    mm: MmState,
    /// The last two VMAs, newest first. Most stacks alternate between a program and one library.
    recent: [Option<CodeVma<'a>>; 2],
}

impl<'a> Lookup<'a> {
    #[inline]
    pub(super) fn new(context: &'a Context, store: &'a Store, mm: MmState) -> Self {
        Self {
            context,
            store,
            mm,
            recent: [None; 2],
        }
    }

    #[inline(never)]
    pub(super) fn row(&mut self, address: u64) -> Result<Row, End> {
        let contains = |code: &&CodeVma<'_>| address.wrapping_sub(code.start) < code.bytes;
        let code = match self.recent.iter().flatten().find(contains) {
            Some(&code) => code,
            None => {
                let code = self.code(address)?;
                self.recent = [Some(code), self.recent[0]];
                code
            }
        };
        let offset = address.wrapping_sub(code.start).wrapping_add(code.offset);
        code.table.row(offset).ok_or(End::NoTable)
    }

    fn code(&self, address: u64) -> Result<CodeVma<'a>, End> {
        let vma = self.mm.find(self.context, address).ok_or(End::Busy)?;
        let key = if vma.is_vdso { VDSO_KEY } else { vma.inode };
        // JIT code may not maintain a frame pointer, and following `bp` would then skip a caller.
        // Leave it to the reader, which has the stack dump and the JIT symbols.
        if key == 0 || !vma.is_executable {
            return Err(End::NoRule);
        }
        Ok(CodeVma {
            start: vma.start,
            bytes: vma.end.wrapping_sub(vma.start),
            offset: vma.offset,
            table: self.store.find(self.context, key).ok_or(End::NoTable)?,
        })
    }
}
