//! Uploads unwind tables to the kernel module on demand, for `dump --unwind`. The unit of upload is
//! a table page: the unwind rules for 64 kB of a file.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use sysprof_abi::table::TABLE_PAGE_BYTES;

use crate::code::image::{Image, open_regular};
use crate::code::unwind::table_page;
use crate::record::host::procfs;
use crate::sys::device::{Device, TableFile, TableId};

/// On reaching this many files all tables are dropped, as `dump` does not track which are in use.
const MAX_FILES: usize = 128;

#[derive(Default)]
pub struct Tables {
    /// Keyed by device, inode and `ctime`.
    images: HashMap<(u64, u64, i64, i64), Image>,
    uploaded: Vec<TableId>,
}

impl Tables {
    /// Uploads the table page that covers `address`, unless the thread or file no longer exists.
    pub fn upload(&mut self, device: &Device, tid: u32, address: u64) -> Option<()> {
        if self.images.len() >= MAX_FILES {
            self.images.clear();
            device
                .drop_tables(&std::mem::take(&mut self.uploaded))
                .ok()?;
        }
        let maps = procfs::maps(tid);
        let line = maps
            .iter()
            .find(|it| (it.start..it.end).contains(&address))?;
        let path = format!("/proc/{tid}/map_files/{:x}-{:x}", line.start, line.end);
        let file = open_regular(&path).ok()?;
        let metadata = file.metadata().ok()?;
        let version = (
            metadata.dev(),
            metadata.ino(),
            metadata.ctime(),
            metadata.ctime_nsec(),
        );
        let copy = file.try_clone().ok()?;
        let image = self.images.entry(version);
        let image = image.or_insert_with(|| Image::opened(path.into(), Ok(copy.into())));
        let offset = (address - line.start).checked_add(line.offset)? & !(TABLE_PAGE_BYTES - 1);
        let rows = table_page(image, offset);
        let table = device
            .add_table_page(TableFile::Open(file.as_fd(), &metadata), offset, &rows)
            .ok()?;
        if !self.uploaded.contains(&table) {
            self.uploaded.push(table);
        }
        Some(())
    }
}
