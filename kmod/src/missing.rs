// SPDX-License-Identifier: GPL-2.0

//! Which pages of a readahead will come from the disk. It needs `core` alone, and is tested on the
//! host.

use core::ops::Range;

/// The first of `pages` that is not cached, and how many are not. With `ends_at_cached` the count
/// stops at a cached page, since the kernel announces the rest again.
pub(crate) fn missing(
    pages: Range<u64>,
    is_cached: impl Fn(u64) -> bool,
    ends_at_cached: bool,
) -> Option<(u64, u64)> {
    let mut missing = pages
        .map(|page| (!is_cached(page)).then_some(page))
        .take_while(|page| page.is_some() || !ends_at_cached)
        .flatten();
    Some((missing.next()?, 1 + missing.count() as u64))
}
