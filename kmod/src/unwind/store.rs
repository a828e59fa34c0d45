// SPDX-License-Identifier: GPL-2.0

//! A session's unwind tables, by file. Ioctls change them under a mutex; samples read them under RCU.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};

use kernel::new_mutex;
use kernel::prelude::*;
use kernel::sync::{Arc, Mutex};

use super::cache::SPREAD;
use crate::abi::table::{PageIndex, Row, MAX_TABLE_FILES, MAX_TABLE_OFFSET, TABLE_PAGE_BYTES};
use crate::limits::Share;
use crate::sys::compat::{self, SetOnce};
use crate::sys::context::Context;
use crate::sys::pinned::{PinnedFile, Time};
use crate::sys::random;
use crate::sys::rcu::RcuArray;

/// The key of the vDSO, which is no inode's address.
pub(super) const VDSO_KEY: u64 = 1;

/// The files are in a hash table that is at most a quarter full.
const SLOT_BITS: u32 = MAX_TABLE_FILES.ilog2() + 2;
const N_SLOTS: usize = 1 << SLOT_BITS;
/// A file is in one of this many slots from its hash on. That bounds a search, and spares removals
/// from leaving a mark.
const MAX_PROBES: usize = 16;

/// The rows for 64 kB of a file.
pub(super) struct TablePage {
    index: PageIndex,
    rows: KVVec<Row>,
    memory: Share,
}

impl TablePage {
    pub(super) fn new(rows: KVVec<Row>) -> Result<KBox<Self>> {
        // An allocation is rounded up to as much as twice its size.
        let bytes = size_of::<Self>().next_power_of_two()
            + size_of_val(rows.as_slice()).next_power_of_two();
        let page = Self {
            index: PageIndex::new(&rows).ok_or(EINVAL)?,
            rows,
            memory: Share::memory(bytes as u64)?,
        };
        Ok(KBox::new(page, GFP_KERNEL)?)
    }
}

/// A file in the state that rows were read from.
pub(super) struct FileVersion {
    file: PinnedFile,
    ctime: Time,
}

impl FileVersion {
    /// Makes sure that the file has not changed since the caller saw `claimed` as its `st_ctime`,
    /// and that any later change will show.
    pub(super) fn new(file: PinnedFile, claimed: Time) -> Result<Self> {
        let ctime = file.ctime();
        // A write stamps the file before it changes the bytes, and one through a mapping may not
        // stamp it at all.
        if file.has_writer() {
            return Err(ETXTBSY);
        }
        if file.stat_ctime()? != claimed {
            return Err(compat::estale());
        }
        // With a coarse clock, another write in the same tick would leave the stamp as it is.
        if file.next_ctime() == ctime {
            return Err(EAGAIN);
        }
        Ok(Self { file, ctime })
    }

    fn is_current(&self) -> bool {
        !self.file.has_writer() && self.file.ctime() == self.ctime
    }
}

/// One file's table.
pub(super) struct Table {
    key: u64,
    /// What the ABI calls the table. Its low bits are the slot.
    number: u64,
    /// None for the vDSO.
    version: Option<FileVersion>,
    /// The file was seen to have changed.
    is_stale: AtomicBool,
    pages: KVVec<SetOnce<KBox<TablePage>>>,
    memory: Share,
}

impl Table {
    /// The row for a file offset. Interrupt context.
    #[inline]
    pub(super) fn row(&self, offset: u64) -> Option<Row> {
        let page = self.pages.get((offset / TABLE_PAGE_BYTES) as usize)?;
        let page = page.as_ref()?;
        page.index.find(&page.rows, offset as u16)
    }

    fn is_current(&self) -> bool {
        !self.is_stale.load(Relaxed) && self.version.as_ref().is_none_or(FileVersion::is_current)
    }

    fn bytes(&self) -> u64 {
        let pages = self.pages.iter().filter_map(SetOnce::as_ref);
        self.memory.amount() + pages.map(|page| page.memory.amount()).sum::<u64>()
    }
}

/// What the tables take.
#[derive(Clone, Copy, Default)]
struct Usage {
    files: u32,
    bytes: u64,
    /// How many tables there have ever been.
    serial: u64,
}

#[pin_data]
pub(super) struct Store {
    slots: RcuArray<Table>,
    /// Changes when rows that a CPU may have cached cease to hold.
    generation: AtomicU64,
    /// How many pages have been added.
    additions: AtomicU64,
    max_bytes: u64,
    /// A table's number shows its slot, which must not tell of the inode's address.
    seed: u64,
    /// Held to change the tables.
    #[pin]
    usage: Mutex<Usage>,
    _memory: Share,
}

#[inline(always)]
pub(super) fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value).wrapping_mul(SPREAD);
    product ^ (product >> 32)
}

impl Store {
    pub(super) fn new(max_bytes: u64) -> Result<Pin<KBox<Self>>> {
        let memory = Share::memory((N_SLOTS * size_of::<usize>()) as u64)?;
        let slots = RcuArray::new(N_SLOTS)?;
        let store = pin_init!(Self {
            slots,
            generation: AtomicU64::new(0),
            additions: AtomicU64::new(0),
            max_bytes,
            seed: random(),
            usage <- new_mutex!(Usage::default()),
            _memory: memory,
        });
        KBox::pin_init(store, GFP_KERNEL)
    }

    /// The slots in which the file with this key may be.
    #[inline]
    fn slots_of(&self, key: u64) -> impl Iterator<Item = usize> {
        let first = (mix(mix(self.seed, key), self.seed) >> (64 - SLOT_BITS)) as usize;
        (first..first + MAX_PROBES).map(|slot| slot % N_SLOTS)
    }

    /// Whoever sees a generation no longer finds the tables that went before it.
    #[inline]
    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Acquire)
    }

    pub(super) fn additions(&self) -> u64 {
        self.additions.load(Relaxed)
    }

    /// How many files have tables, and the bytes of those.
    pub(super) fn usage(&self) -> (u32, u64) {
        let usage = self.usage.lock();
        (usage.files, usage.bytes)
    }

    /// The table of the file with this key, unless the file has changed. Interrupt context.
    pub(super) fn find<'a>(&'a self, context: &'a Context, key: u64) -> Option<&'a Table> {
        let table = self
            .slots_of(key)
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

    /// Adds the page at `offset` to the table of a file, or of the vDSO. Returns the table's number.
    pub(super) fn add(
        &self,
        version: Option<FileVersion>,
        offset: u64,
        page: KBox<TablePage>,
    ) -> Result<u64> {
        let key = version.as_ref().map_or(VDSO_KEY, |it| it.file.inode());
        let file_bytes = version
            .as_ref()
            .map_or(TABLE_PAGE_BYTES, |it| it.file.bytes());
        let n_pages = file_bytes.min(MAX_TABLE_OFFSET).div_ceil(TABLE_PAGE_BYTES) as usize;
        let index = (offset / TABLE_PAGE_BYTES) as usize;
        if offset % TABLE_PAGE_BYTES != 0 || index >= n_pages {
            return Err(EINVAL);
        }
        let mut usage = self.usage.lock();
        let mut known = self
            .slots_of(key)
            .filter_map(|slot| self.slots.cloned(slot))
            .find(|table| table.key == key);
        if let Some(old) = known.take_if(|table| !table.is_current()) {
            self.remove_slots(&mut usage, &[old.number as usize % N_SLOTS])?;
        }
        // The file may have changed while this call waited, and `known` be of its new state.
        if !version.as_ref().is_none_or(FileVersion::is_current) {
            return Err(compat::estale());
        }
        let page_bytes = page.memory.amount();
        let table = match known {
            Some(table) => table,
            None => self.new_table(&mut usage, key, version, n_pages, page_bytes)?,
        };
        let place = table.pages.get(index).ok_or(EINVAL)?;
        if place.as_ref().is_none() {
            if usage.bytes + page_bytes > self.max_bytes {
                return Err(ENOSPC);
            }
            place.populate(page);
            usage.bytes += page_bytes;
            self.additions.fetch_add(1, Relaxed);
        }
        Ok(table.number)
    }

    /// Makes an empty table, if there is room for its first page too: the caller would never learn
    /// the number of one that is left empty.
    fn new_table(
        &self,
        usage: &mut Usage,
        key: u64,
        version: Option<FileVersion>,
        n_pages: usize,
        page_bytes: u64,
    ) -> Result<Arc<Table>> {
        let list_bytes = n_pages * size_of::<SetOnce<KBox<TablePage>>>();
        let bytes = (size_of::<Table>() + list_bytes).next_power_of_two() as u64;
        if usage.files >= MAX_TABLE_FILES || usage.bytes + bytes + page_bytes > self.max_bytes {
            return Err(ENOSPC);
        }
        let is_free = |&slot: &usize| self.slots.cloned(slot).is_none();
        let slot = self.slots_of(key).find(is_free).ok_or(ENOSPC)?;
        let memory = Share::memory(bytes)?;
        let mut pages = KVVec::with_capacity(n_pages, GFP_KERNEL)?;
        for _ in 0..n_pages {
            pages.push(SetOnce::new(), GFP_KERNEL)?;
        }
        usage.serial += 1;
        let table = Table {
            key,
            number: (usage.serial << SLOT_BITS) | slot as u64,
            version,
            is_stale: AtomicBool::new(false),
            pages,
            memory,
        };
        let table = Arc::new(table, GFP_KERNEL)?;
        self.slots.insert(slot, table.clone())?;
        usage.files += 1;
        usage.bytes += bytes;
        Ok(table)
    }

    /// Drops the tables with these numbers, and passes over numbers that have none.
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
