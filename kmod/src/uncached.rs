// SPDX-License-Identifier: GPL-2.0

//! Counts the pages of a readahead that miss the page cache. Uses only `core`; tested on the host.

use core::ops::Range;

/// Returns the first page in `pages` that is not in the page cache, and the number of such pages.
/// `stops_at_cached_page` stops the count at a cached page, because another tracepoint hit reports
/// the remainder.
pub(crate) fn uncached_pages(
    pages: Range<u64>,
    is_cached: impl Fn(u64) -> bool,
    stops_at_cached_page: bool,
) -> Option<(u64, u64)> {
    let mut uncached = pages
        .map(|page| (!is_cached(page)).then_some(page))
        .take_while(|page| page.is_some() || !stops_at_cached_page)
        .flatten();
    Some((uncached.next()?, 1 + uncached.count() as u64))
}
