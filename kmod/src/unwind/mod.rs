// SPDX-License-Identifier: GPL-2.0

//! The in-kernel unwinder, which uses tables that user space derives from CFI and uploads by ioctl.
//!
//! A table is uploaded on demand in table pages, each with the rows (packed unwind rules) for 64 kB
//! of a file. A sample that needs a missing table page wakes the ring's consumer, which sends it.

mod cache;
mod lookup;
mod store;
mod walk;

use core::sync::atomic::AtomicU64;

use kernel::prelude::*;
use kernel::transmute::{AsBytes, FromBytes};
use kernel::uaccess::UserSlice;

use crate::abi::protocol::Word;
use crate::abi::table::{self, Frame, Row, SysprofTableList, SysprofTablePage};
use crate::abi::{self, SysprofUnwind};
use crate::sys::context::{Context, Task};
use crate::sys::mm::MmState;
use crate::sys::pinned::{PinnedFile, Time};
use crate::sys::random;
use crate::user_stack::{self, Unwound};
use cache::{Entry, RuleCache, N_ENTRIES};
use lookup::Lookup;
use store::{mix, FileVersion, Store, TablePage};
use walk::{End, Stack, Walked};

/// Minimum nanoseconds between two wake-ups for missing table pages, per CPU.
const MIN_WAKE_NS: u64 = 1_000_000;
/// Backoff limit while wake-ups lead to no upload, as for a file that user space cannot open.
const MAX_WAKE_NS: u64 = 128 * MIN_WAKE_NS;
/// Cached rows expire within `1 << CACHE_TTL_BITS` nanoseconds. This drops the rows of a file that
/// is rewritten while a process runs it, even if no lookup detects the change.
const CACHE_TTL_BITS: u32 = 32;

/// Per-CPU rule cache and wake-up backoff. Only the sample in progress on that CPU uses it.
pub(crate) struct CpuState {
    entries: KVVec<Entry>,
    rows: KVVec<AtomicU64>,
    last_wakeup: AtomicU64,
    backoff: AtomicU64,
    /// Value of [`Store::n_uploads`] at the last wake-up.
    n_uploads: AtomicU64,
}

impl CpuState {
    pub(crate) const BYTES: usize = N_ENTRIES * (size_of::<Entry>() + size_of::<AtomicU64>());

    pub(crate) fn new() -> Result<Self> {
        let mut entries = KVVec::with_capacity(N_ENTRIES, GFP_KERNEL)?;
        let mut rows = KVVec::with_capacity(N_ENTRIES, GFP_KERNEL)?;
        for _ in 0..N_ENTRIES {
            entries.push(Entry::default(), GFP_KERNEL)?;
            rows.push(AtomicU64::new(0), GFP_KERNEL)?;
        }
        Ok(Self {
            entries,
            rows,
            last_wakeup: AtomicU64::new(0),
            backoff: AtomicU64::new(0),
            n_uploads: AtomicU64::new(0),
        })
    }

    /// Returns whether to wake the consumer for a missing table page, with exponential backoff.
    fn may_wake(&self, now: u64, n_uploads: u64) -> bool {
        let waited = now.wrapping_sub(self.last_wakeup.get());
        let resets_backoff = n_uploads != self.n_uploads.get() || waited > 2 * MAX_WAKE_NS;
        let min_interval = if resets_backoff {
            MIN_WAKE_NS
        } else {
            self.backoff.get()
        };
        if waited < min_interval {
            return false;
        }
        self.last_wakeup.set(now);
        self.backoff
            .set(min_interval.saturating_mul(2).min(MAX_WAKE_NS));
        self.n_uploads.set(n_uploads);
        true
    }
}

pub(crate) struct Unwinder {
    store: Pin<KBox<Store>>,
    /// Keeps cache keys unpredictable, so that one process cannot poison another's rows.
    seed: u64,
    stack_bytes: u64,
}

impl Unwinder {
    pub(crate) fn new(table_bytes: u64, stack_bytes: usize) -> Result<Self> {
        Ok(Self {
            store: Store::new(table_bytes)?,
            seed: random(),
            stack_bytes: stack_bytes as u64,
        })
    }

    /// Handles `IOCTL_ADD_TABLE`.
    pub(crate) fn add_table(&self, argument: UserPtr) -> Result {
        let (mut input, mut output) =
            UserSlice::new(argument, size_of::<SysprofTablePage>()).reader_writer();
        let mut request = input.read::<SysprofTablePage>()?;
        if request.flags != 0 || u64::from(request.n_rows) > table::TABLE_PAGE_BYTES {
            return Err(EINVAL);
        }
        // Check now that the argument is writable: a table cannot be dropped without its number.
        UserSlice::new(argument, output.len())
            .writer()
            .write(&request)?;
        let table_page = TablePage::new(user_array::<Row>(request.rows, request.n_rows)?)?;
        let expected_ctime = Time {
            seconds: request.ctime_seconds,
            nanoseconds: request.ctime_nanoseconds,
        };
        let version = match request.fd {
            table::TABLE_VDSO => None,
            fd => Some(FileVersion::new(PinnedFile::new(fd)?, expected_ctime)?),
        };
        request.table = self.store.add(version, request.offset, table_page)?;
        output.write(&request)
    }

    /// Handles `IOCTL_DROP_TABLES`.
    pub(crate) fn drop_tables(&self, argument: UserPtr) -> Result {
        let mut input = UserSlice::new(argument, size_of::<SysprofTableList>()).reader();
        let list = input.read::<SysprofTableList>()?;
        if list.flags != 0 || list.n_tables > table::MAX_TABLE_FILES {
            return Err(EINVAL);
        }
        let numbers = user_array::<u64>(list.tables, list.n_tables)?;
        self.store.remove(&numbers)
    }

    /// Returns the number of tables and their size in bytes.
    pub(crate) fn usage(&self) -> (u32, u64) {
        self.store.usage()
    }

    /// Unwinds a 64-bit task's user stack into `out`. IRQ or NMI context.
    #[inline(always)]
    pub(crate) fn unwind(
        &self,
        context: &Context,
        cpu: &CpuState,
        task: &Task,
        now: u64,
        scratch: &[AtomicU64],
        out: &[AtomicU64],
    ) -> Option<Unwound> {
        let mm = MmState::current(context);
        // Ignore the seqcount's low bit: cached rows stay valid during a VMA update, because newly
        // mapped code cannot be faulted in, and so cannot run, until the update completes.
        let state = (now >> CACHE_TTL_BITS << 32) | u64::from(mm.lock_seq & !1);
        let salt = mix(mix(mix(self.seed, mm.id), state), self.store.generation());
        let cache = RuleCache {
            entries: cpu.entries.first_chunk()?,
            rows: cpu.rows.first_chunk()?,
            salt,
        };
        let mut lookup = Lookup::new(context, &self.store, mm);
        let sampled = Frame {
            ip: task.ip,
            sp: task.sp,
            bp: task.bp,
            bx: task.bx,
        };
        let stack = Stack::new(scratch, |address, into: &[AtomicU64]| {
            user_stack::fill_buffer(context, task, address, into)
        });
        let walked = stack.unwind(sampled, &cache, |address| lookup.row(address), out);
        let is_unfinished = !matches!(walked.end, End::Outermost | End::Truncated);
        Some(Unwound {
            summary: SysprofUnwind {
                n_unwound: walked.count as u16,
                end: abi_end(walked.end),
                address: walked.address,
                ..SysprofUnwind::default()
            },
            resume_frame: is_unfinished.then_some(walked.frame),
            needs_restart: is_unfinished && self.should_restart(task, &walked),
            wakes_consumer: walked.end == End::NoTable && cpu.may_wake(now, self.store.n_uploads()),
        })
    }

    /// Returns whether user space should unwind again from the sampled frame. Tables track only
    /// `sp`, `bp` and `bx`, but the remaining frames may need other registers, which are known only
    /// at the sampled frame. The stack copy must then reach the frame where unwinding stopped.
    fn should_restart(&self, task: &Task, walked: &Walked) -> bool {
        let stack_size = user_stack::bytes_to_stack_top(task, task.sp);
        let copy_bytes = match walked.end {
            End::Restart => stack_size.min(self.stack_bytes),
            // These conditions are transient, so the larger stack copy costs little overall.
            End::NoTable | End::Busy if stack_size <= self.stack_bytes => stack_size,
            _ => 0,
        };
        walked.frame.sp.wrapping_sub(task.sp) < copy_bytes
    }
}

fn user_array<T>(address: u64, count: u32) -> Result<KVVec<T>>
where
    T: AsBytes + FromBytes + Clone + Default,
{
    let mut array = KVVec::from_elem(T::default(), count as usize, GFP_KERNEL)?;
    let bytes = array.as_mut_slice().as_bytes_mut();
    let input = UserSlice::new(UserPtr::from_addr(address as usize), bytes.len());
    input.reader().read_slice(bytes)?;
    Ok(array)
}

#[inline(always)]
fn abi_end(end: End) -> u8 {
    match end {
        End::Outermost => abi::UNWIND_OUTERMOST,
        End::Truncated => abi::UNWIND_FULL,
        End::NoTable => abi::UNWIND_NO_TABLE,
        End::NoRule | End::Restart => abi::UNWIND_NO_RULE,
        End::Busy => abi::UNWIND_BUSY,
        End::Broken => abi::UNWIND_BROKEN,
    }
}
