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
use crate::sys::space::Space;

/// An executable VMA whose file has an unwind table.
#[derive(Clone, Copy)]
struct Code<'a> {
    start: u64,
    bytes: u64,
    /// File offset of `start`.
    offset: u64,
    table: &'a Table,
}

/// Lookup state for one sample.
pub(super) struct Lookup<'a> {
    context: &'a Context,
    store: &'a Store,
    space: Space,
    /// The last two VMAs, newest first. Most stacks alternate between a program and one library.
    recent: [Option<Code<'a>>; 2],
}

impl<'a> Lookup<'a> {
    #[inline]
    pub(super) fn new(context: &'a Context, store: &'a Store, space: Space) -> Self {
        Self {
            context,
            store,
            space,
            recent: [None; 2],
        }
    }

    #[inline(never)]
    pub(super) fn row(&mut self, address: u64) -> Result<Row, End> {
        let holds = |code: &&Code<'_>| address.wrapping_sub(code.start) < code.bytes;
        let code = match self.recent.iter().flatten().find(holds) {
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

    fn code(&self, address: u64) -> Result<Code<'a>, End> {
        let mapping = self.space.find(self.context, address).ok_or(End::Busy)?;
        let key = if mapping.is_vdso {
            VDSO_KEY
        } else {
            mapping.inode
        };
        // JIT code may not maintain a frame pointer, and following `bp` would then skip a caller.
        // Leave it to the reader, which has the stack dump and the JIT symbols.
        if key == 0 || !mapping.is_executable {
            return Err(End::NoRule);
        }
        Ok(Code {
            start: mapping.start,
            bytes: mapping.end.wrapping_sub(mapping.start),
            offset: mapping.offset,
            table: self.store.find(self.context, key).ok_or(End::NoTable)?,
        })
    }
}
