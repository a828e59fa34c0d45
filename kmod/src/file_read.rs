// SPDX-License-Identifier: GPL-2.0

//! Records a sample, with the file's path, for each readahead that misses the page cache.

use kernel::page::PAGE_SIZE;
use kernel::prelude::*;

use crate::abi::{SysprofSample, SAMPLE_IN_KERNEL};
use crate::config::MAX_PATH_BYTES;
use crate::handler::EventHandler;
use crate::sys::context::Context;
use crate::sys::readahead::{FileRead, Listener};
use crate::trace::{self, SampleInput};
use crate::uncached::uncached_pages;

/// Limits the page cache lookups per read. Readahead windows are far smaller.
const MAX_PAGES: u64 = 1 << 16;

pub(crate) struct FileReadHandler(pub(crate) EventHandler);

impl Listener for FileReadHandler {
    fn file_read(&self, read: &FileRead) {
        let Self(handler) = self;
        if read.is_duplicate || !handler.is_target() || !handler.rings.in_cgroup() {
            return;
        }
        let page_bytes = PAGE_SIZE as u64;
        let end = read.first_page.saturating_add(read.n_pages.min(MAX_PAGES));
        let pages = read.first_page..end.min(read.file_bytes.div_ceil(page_bytes));
        let is_cached = |page| read.is_cached(page);
        let Some((first_page, count)) = uncached_pages(pages, is_cached, read.stops_at_cached_page)
        else {
            return;
        };
        let weight = count * page_bytes;

        // Filesystem locks may be held, so the allocation must not sleep. If it fails, the inode
        // number still identifies the file.
        let allocate = || KVec::from_elem(0, MAX_PATH_BYTES, GFP_NOWAIT).unwrap_or_default();
        let mut buffer = read.may_take_spinlocks.then(allocate).unwrap_or_default();
        let path = read.path(&mut buffer).unwrap_or_default();
        Context::enter(|context| {
            let sample = SysprofSample {
                time: context.now(),
                event: handler.event,
                weight,
                data_address: first_page.saturating_mul(page_bytes),
                device: read.device,
                inode: read.ino,
                flags: SAMPLE_IN_KERNEL,
                ..SysprofSample::default()
            };
            let input = SampleInput {
                sample,
                overflow: None,
                file_path: path,
            };
            trace::record(&handler.rings, context, input);
        });
    }
}
