// SPDX-License-Identifier: GPL-2.0

//! The unwind tables of a session (one open of the device), keyed by inode. Each is divided into
//! table pages, which hold the rules for 64 kB of the file and are uploaded on demand. Ioctls
//! update the tables under a mutex; samples read them under RCU.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};

use kernel::new_mutex;
use kernel::prelude::*;
use kernel::sync::{Arc, Mutex};

use super::cache::GOLDEN_RATIO;
use crate::abi::table::{PageIndex, Row, MAX_TABLE_FILES, MAX_TABLE_OFFSET, TABLE_PAGE_BYTES};
use crate::limits::Charge;
use crate::sys::compat::{self, SetOnce};
use crate::sys::context::Context;
use crate::sys::pinned::{PinnedFile, Time};
use crate::sys::random;
use crate::sys::rcu::RcuArray;

/// Key of the vDSO's table. No inode has this address.
pub(super) const VDSO_KEY: u64 = 1;

/// Sizes the hash table for a load factor of at most 1/4.
const SLOT_BITS: u32 = MAX_TABLE_FILES.ilog2() + 2;
const N_SLOTS: usize = 1 << SLOT_BITS;
/// Linear probing limit. Lookups scan the full range, so removals need no tombstones.
const MAX_PROBES: usize = 16;

/// The unwind rows for 64 kB of a file.
pub(super) struct TablePage {
    index: PageIndex,
    rows: KVVec<Row>,
    memory: Charge,
}

impl TablePage {
    pub(super) fn new(rows: KVVec<Row>) -> Result<KBox<Self>> {
        // The allocator may round a size up to the next power of two.
        let bytes = size_of::<Self>().next_power_of_two()
            + size_of_val(rows.as_slice()).next_power_of_two();
        let table_page = Self {
            index: PageIndex::new(&rows).ok_or(EINVAL)?,
            rows,
            memory: Charge::memory(bytes as u64)?,
        };
        Ok(KBox::new(table_page, GFP_KERNEL)?)
    }
}

/// A file, and its ctime when its CFI was read.
pub(super) struct FileVersion {
    file: PinnedFile,
    ctime: Time,
}

impl FileVersion {
    /// Checks that `st_ctime` still equals `expected`, and that later changes will be detectable.
    pub(super) fn new(file: PinnedFile, expected: Time) -> Result<Self> {
        let ctime = file.ctime();
        // Reject a file that has a writer: `write` updates ctime before the data, and a shared
        // mapping may not update it at all.
        if file.has_writer() {
            return Err(ETXTBSY);
        }
        if file.stat_ctime()? != expected {
            return Err(compat::estale());
        }
        // With coarse timestamps, another write in the same tick would not change the ctime.
        if file.next_ctime() == ctime {
            return Err(EAGAIN);
        }
        Ok(Self { file, ctime })
    }

    fn is_current(&self) -> bool {
        !self.file.has_writer() && self.file.ctime() == self.ctime
    }
}

pub(super) struct Table {
    key: u64,
    /// The table's number in the ABI. The low bits are its hash slot.
    number: u64,
    /// `None` for the vDSO.
    version: Option<FileVersion>,
    is_stale: AtomicBool,
    table_pages: KVVec<SetOnce<KBox<TablePage>>>,
    memory: Charge,
}

impl Table {
    /// Returns the row for a file offset. IRQ or NMI context.
    #[inline]
    pub(super) fn row(&self, offset: u64) -> Option<Row> {
        let table_page = self.table_pages.get((offset / TABLE_PAGE_BYTES) as usize)?;
        let table_page = table_page.as_ref()?;
        table_page.index.find(&table_page.rows, offset as u16)
    }

    fn is_current(&self) -> bool {
        !self.is_stale.load(Relaxed) && self.version.as_ref().is_none_or(FileVersion::is_current)
    }

    fn bytes(&self) -> u64 {
        let table_pages = self.table_pages.iter().filter_map(SetOnce::as_ref);
        self.memory.amount()
            + table_pages
                .map(|table_page| table_page.memory.amount())
                .sum::<u64>()
    }
}

#[derive(Clone, Copy, Default)]
struct Usage {
    files: u32,
    bytes: u64,
    /// Number of tables ever created.
    serial: u64,
}

#[pin_data]
pub(super) struct Store {
    slots: RcuArray<Table>,
    /// Incremented whenever cached rows may have become invalid.
    generation: AtomicU64,
    /// Number of table pages ever added.
    n_uploads: AtomicU64,
    max_bytes: u64,
    /// Randomises slots, so that a table's number does not leak the inode's address.
    seed: u64,
    /// This mutex also serialises changes to the tables.
    #[pin]
    usage: Mutex<Usage>,
    _memory: Charge,
}

#[inline(always)]
pub(super) fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value).wrapping_mul(GOLDEN_RATIO);
    product ^ (product >> 32)
}

impl Store {
    pub(super) fn new(max_bytes: u64) -> Result<Pin<KBox<Self>>> {
        let memory = Charge::memory((N_SLOTS * size_of::<usize>()) as u64)?;
        let slots = RcuArray::new(N_SLOTS)?;
        let store = pin_init!(Self {
            slots,
            generation: AtomicU64::new(0),
            n_uploads: AtomicU64::new(0),
            max_bytes,
            seed: random(),
            usage <- new_mutex!(Usage::default()),
            _memory: memory,
        });
        KBox::pin_init(store, GFP_KERNEL)
    }

    #[inline]
    fn probe_sequence(&self, key: u64) -> impl Iterator<Item = usize> {
        let first = (mix(mix(self.seed, key), self.seed) >> (64 - SLOT_BITS)) as usize;
        (first..first + MAX_PROBES).map(|slot| slot % N_SLOTS)
    }

    /// Returns the generation. Later lookups cannot find tables removed in earlier generations.
    #[inline]
    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Acquire)
    }

    pub(super) fn n_uploads(&self) -> u64 {
        self.n_uploads.load(Relaxed)
    }

    /// Returns the number of tables and their size in bytes.
    pub(super) fn usage(&self) -> (u32, u64) {
        let usage = self.usage.lock();
        (usage.files, usage.bytes)
    }

    /// Returns the table for `key`, unless its file has changed. IRQ or NMI context.
    pub(super) fn find<'a>(&'a self, context: &'a Context, key: u64) -> Option<&'a Table> {
        let table = self
            .probe_sequence(key)
            .filter_map(|slot| self.slots.get(context, slot))
            .find(|table| table.key == key)?;
        if table.is_current() {
            return Some(table);
        }
        if !table.is_stale.swap(true, Relaxed) {
            self.generation.fetch_add(1, Release);
        }
        None
    }

    /// Adds the table page at `offset` for a file or the vDSO. Returns the table's number.
    pub(super) fn add(
        &self,
        version: Option<FileVersion>,
        offset: u64,
        table_page: KBox<TablePage>,
    ) -> Result<u64> {
        let key = version.as_ref().map_or(VDSO_KEY, |it| it.file.inode());
        let file_bytes = version
            .as_ref()
            .map_or(TABLE_PAGE_BYTES, |it| it.file.bytes());
        let n_table_pages = file_bytes.min(MAX_TABLE_OFFSET).div_ceil(TABLE_PAGE_BYTES) as usize;
        let index = (offset / TABLE_PAGE_BYTES) as usize;
        if offset % TABLE_PAGE_BYTES != 0 || index >= n_table_pages {
            return Err(EINVAL);
        }
        let mut usage = self.usage.lock();
        let mut existing = self
            .probe_sequence(key)
            .filter_map(|slot| self.slots.cloned(slot))
            .find(|table| table.key == key);
        if let Some(old) = existing.take_if(|table| !table.is_current()) {
            self.remove_slots(&mut usage, &[old.number as usize % N_SLOTS])?;
        }
        // If the file changed while this call waited for the mutex, `existing` may describe a newer
        // version of it than `table_page` does.
        if !version.as_ref().is_none_or(FileVersion::is_current) {
            return Err(compat::estale());
        }
        let added_bytes = table_page.memory.amount();
        let table = match existing {
            Some(table) => table,
            None => self.new_table(&mut usage, key, version, n_table_pages, added_bytes)?,
        };
        let slot = table.table_pages.get(index).ok_or(EINVAL)?;
        if slot.as_ref().is_none() {
            if usage.bytes + added_bytes > self.max_bytes {
                return Err(ENOSPC);
            }
            slot.populate(table_page);
            usage.bytes += added_bytes;
            self.n_uploads.fetch_add(1, Relaxed);
        }
        Ok(table.number)
    }

    /// Creates an empty table, but only if its first table page also fits. Otherwise the ioctl
    /// would fail without returning the number needed to drop the table.
    fn new_table(
        &self,
        usage: &mut Usage,
        key: u64,
        version: Option<FileVersion>,
        n_table_pages: usize,
        added_bytes: u64,
    ) -> Result<Arc<Table>> {
        let list_bytes = n_table_pages * size_of::<SetOnce<KBox<TablePage>>>();
        let bytes = (size_of::<Table>() + list_bytes).next_power_of_two() as u64;
        if usage.files >= MAX_TABLE_FILES || usage.bytes + bytes + added_bytes > self.max_bytes {
            return Err(ENOSPC);
        }
        let is_free = |&slot: &usize| self.slots.cloned(slot).is_none();
        let slot = self.probe_sequence(key).find(is_free).ok_or(ENOSPC)?;
        let memory = Charge::memory(bytes)?;
        let mut table_pages = KVVec::with_capacity(n_table_pages, GFP_KERNEL)?;
        for _ in 0..n_table_pages {
            table_pages.push(SetOnce::new(), GFP_KERNEL)?;
        }
        usage.serial += 1;
        let table = Table {
            key,
            number: (usage.serial << SLOT_BITS) | slot as u64,
            version,
            is_stale: AtomicBool::new(false),
            table_pages,
            memory,
        };
        let table = Arc::new(table, GFP_KERNEL)?;
        self.slots.insert(slot, table.clone())?;
        usage.files += 1;
        usage.bytes += bytes;
        Ok(table)
    }

    /// Drops the tables with these numbers, ignoring unknown ones.
    pub(super) fn remove(&self, numbers: &[u64]) -> Result {
        let mut slots = KVVec::with_capacity(numbers.len(), GFP_KERNEL)?;
        let mut usage = self.usage.lock();
        for &number in numbers {
            let slot = number as usize % N_SLOTS;
            if self
                .slots
                .cloned(slot)
                .is_some_and(|table| table.number == number)
            {
                slots.push(slot, GFP_KERNEL)?;
            }
        }
        self.remove_slots(&mut usage, &slots)
    }

    fn remove_slots(&self, usage: &mut Usage, slots: &[usize]) -> Result {
        let removed = self.slots.remove(slots)?;
        for table in &removed {
            usage.files -= 1;
            usage.bytes -= table.bytes();
        }
        if !removed.is_empty() {
            self.generation.fetch_add(1, Release);
        }
        Ok(())
    }
}
