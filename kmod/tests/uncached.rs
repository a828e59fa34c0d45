// SPDX-License-Identifier: GPL-2.0

//! Tests the count of a readahead's pages that are missing from the page cache.

#[path = "../src/uncached.rs"]
mod uncached;

use uncached::uncached_pages;

#[test]
fn cached_pages_are_not_counted() {
    assert_eq!(uncached_pages(0..8, |n| n % 4 == 0, false), Some((1, 6)));
    assert_eq!(uncached_pages(0..8, |_| true, false), None);
}

#[test]
fn large_folio_readahead_and_its_fallback_count_each_page_once() {
    let by_folios = uncached_pages(0..8, |page| page == 3, true);
    let fallback = uncached_pages(3..8, |page| page <= 3, false);
    assert_eq!([by_folios, fallback], [Some((0, 3)), Some((4, 4))]);
    assert_eq!(uncached_pages(0..8, |page| page == 0, true), None);
}
