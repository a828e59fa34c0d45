//! Uploads unwind tables to the kernel module on demand, and drops them when their files close. The
//! unit of upload is a "table page": the CFI rows for 64 kB of a file, not a memory page.
//!
//! Uploads are only an optimisation. If the module needs rows that it does not have (a miss), the
//! sample carries a stack copy instead, which is unwound in user space.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use sysprof_abi::table::{MAX_TABLE_OFFSET, TABLE_PAGE_BYTES};

use super::host::clock::now;
use crate::code::cache::{CodeCache, CodeFileId};
use crate::code::image::{Image, VDSO};
use crate::code::symbols::CodeSource;
use crate::code::unwind::table_page;
use crate::pipeline::TablePageRequests;
use crate::sys::device::{Device, TableFile, TableId};

/// Minimum interval before resending a table page that was rejected or is still missing.
const RESEND_INTERVAL_NS: u64 = 250_000_000;
/// Misses in one file after which neighbouring table pages are uploaded too. Such a file is a large
/// program with poor locality, such as a compiler, and each miss costs a stack copy.
const MISSES_BEFORE_READAHEAD: u32 = 24;
const READAHEAD_TABLE_PAGES: usize = 7;
/// Minimum interval between evictions of half the tables when the module is full. If the working
/// set does not fit, some stack copies are cheaper than uploading the same table pages repeatedly.
const EVICT_INTERVAL_NS: u64 = 10_000_000_000;

#[derive(Default)]
struct UploadedFile {
    table: Option<TableId>,
    /// Timestamp of the last upload attempt for each table page, by file offset.
    sent_at: FxHashMap<u64, u64>,
    misses: u32,
    last_miss: u64,
    /// The same open file, parsed again because it may have changed since it was mapped.
    reread: Option<Arc<Image>>,
}

pub struct TableUploader {
    device: Device,
    files: FxHashMap<CodeFileId, UploadedFile>,
    /// Timestamp before which no tables are evicted.
    next_eviction: u64,
}

impl TableUploader {
    pub fn new(device: Device) -> Self {
        Self {
            device,
            files: FxHashMap::default(),
            next_eviction: 0,
        }
    }

    pub fn upload(&mut self, requests: TablePageRequests, cache: &CodeCache) {
        let mut readahead = Vec::new();
        for ((id, offset), missed_at) in requests {
            let CodeSource::Image(image) = cache.source(id) else {
                continue;
            };
            let file = self.files.entry(id).or_default();
            let is_due = match (file.sent_at.get(&offset), missed_at) {
                (None, _) => true,
                // A miss well after the upload: the module dropped it, as when the inode changes.
                (Some(&sent), Some(missed_at)) => missed_at > sent + RESEND_INTERVAL_NS,
                (Some(_), None) => false,
            };
            if !is_due {
                continue;
            }
            file.last_miss = now();
            file.misses += u32::from(missed_at.is_some());
            if missed_at.is_some() && file.misses > MISSES_BEFORE_READAHEAD {
                readahead.push((id, image, offset));
            }
            self.upload_table_page(id, image, offset);
        }
        for (id, image, miss_offset) in readahead {
            for offset in self.unsent_neighbours(id, image, miss_offset) {
                self.upload_table_page(id, image, offset);
            }
        }
    }

    /// Returns the offsets of unsent table pages in the segment of `miss_offset`, nearest first.
    fn unsent_neighbours(&self, id: CodeFileId, image: &Image, miss_offset: u64) -> Vec<u64> {
        let (Ok(elf), Some(file)) = (image.elf(), self.files.get(&id)) else {
            return Vec::new();
        };
        let range = elf.segments.iter().map(|segment| {
            let end = segment.offset.saturating_add(segment.size);
            segment.offset & !(TABLE_PAGE_BYTES - 1)..end.min(MAX_TABLE_OFFSET)
        });
        let containing = range.filter(|range| range.contains(&miss_offset));
        let all = containing.flat_map(|range| range.step_by(TABLE_PAGE_BYTES as usize));
        let mut unsent: Vec<u64> = all.filter(|it| !file.sent_at.contains_key(it)).collect();
        unsent.sort_unstable_by_key(|offset| offset.abs_diff(miss_offset));
        unsent.truncate(READAHEAD_TABLE_PAGES);
        unsent
    }

    fn upload_table_page(&mut self, id: CodeFileId, image: &Arc<Image>, offset: u64) {
        let file = self.files.entry(id).or_default();
        match file.add_table_page(&self.device, image, offset) {
            Ok(table) => {
                // A new id means that the module has discarded the file's old table.
                if file.table.replace(table).is_some_and(|old| old != table) {
                    file.sent_at.clear();
                }
            }
            Err(error) if error.raw_os_error() == Some(libc::ENOSPC) => self.evict(),
            // The file may be open for writing, for example. A later miss retries.
            Err(_) => {}
        }
        let file = self.files.entry(id).or_default();
        file.sent_at.insert(offset, now());
    }

    /// Drops the tables of the half of the files whose last miss is oldest.
    fn evict(&mut self) {
        let time = now();
        if time < self.next_eviction {
            return;
        }
        self.next_eviction = time + EVICT_INTERVAL_NS;
        let by_last_miss = self.files.iter().map(|(&id, it)| (it.last_miss, id));
        let mut files: Vec<_> = by_last_miss.collect();
        files.sort_unstable();
        let older = files[..files.len().div_ceil(2)].iter().map(|&(_, id)| id);
        self.drop_tables(&older.collect::<Vec<_>>());
    }

    pub fn drop_tables(&mut self, files: &[CodeFileId]) {
        let sent = files.iter().filter_map(|id| self.files.remove(id)?.table);
        // This fails only when out of memory. Closing the session still frees the tables.
        let _ = self.device.drop_tables(&sent.collect::<Vec<_>>());
    }
}

impl UploadedFile {
    fn add_table_page(
        &mut self,
        device: &Device,
        mapped: &Arc<Image>,
        offset: u64,
    ) -> std::io::Result<TableId> {
        let Some(file) = mapped.open_file() else {
            let is_vdso = mapped.path.as_os_str() == VDSO;
            if is_vdso && mapped.elf().is_ok_and(|elf| elf.is_64_bit) {
                return device.add_table_page(TableFile::Vdso, offset, &table_page(mapped, offset));
            }
            return Err(std::io::ErrorKind::NotFound.into());
        };
        // The module accepts the rows only if the inode still matches `metadata`. So rows parsed
        // from an image with the same metadata always match the running code.
        let metadata = file.metadata()?;
        let mut image = self.reread.as_ref().unwrap_or(mapped);
        if !image.is_unchanged(&metadata) {
            image = self.reread.insert(mapped.reread().into());
        }
        let rows = table_page(image, offset);
        device.add_table_page(TableFile::Open(file.as_fd(), &metadata), offset, &rows)
    }
}
