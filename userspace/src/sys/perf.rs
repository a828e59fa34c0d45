//! Safe wrappers for `perf_event_open` counters and their memory-mapped rings.

use std::fs::File;
use std::io::{self, Read};
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::Signal;
pub use perf_event_open_sys::bindings::{self as abi, perf_event_attr as Attr};
use perf_event_open_sys::{ioctls, perf_event_open};

/// The fields that `sample_id_all` appends to the records of dummy counters.
pub const DUMMY_SAMPLE_TYPE: u64 = (abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_TIME) as u64;

#[derive(Clone, Copy)]
pub enum PerfTarget<'a> {
    All,
    Thread(u32),
    Cgroup(BorrowedFd<'a>),
}

fn open_event(
    mut attr: Attr,
    target: PerfTarget<'_>,
    cpu: Option<u16>,
    leader: Option<&File>,
) -> io::Result<File> {
    let (pid, flags) = match target {
        PerfTarget::All => (-1, 0),
        PerfTarget::Thread(tid) => (tid as i32, 0),
        PerfTarget::Cgroup(dir) => (dir.as_raw_fd(), abi::PERF_FLAG_PID_CGROUP),
    };
    let cpu = cpu.map_or(-1, i32::from);
    let leader = leader.map_or(-1, File::as_raw_fd);
    let flags = (flags | abi::PERF_FLAG_FD_CLOEXEC).into();
    attr.size = size_of::<Attr>() as u32;
    // SAFETY: The kernel accesses at most `attr.size` bytes of `attr`.
    let fd = unsafe { perf_event_open(&raw mut attr, pid, cpu, leader, flags) };
    let fd = nix::Error::result(fd)?;
    // SAFETY: The descriptor is new, and nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd) })
}

/// Returns the attr of an unprivileged dummy counter on `CLOCK_MONOTONIC`, the base of all attrs.
pub fn dummy_attr() -> Attr {
    let mut attr = Attr {
        type_: abi::PERF_TYPE_SOFTWARE,
        config: abi::PERF_COUNT_SW_DUMMY.into(),
        clockid: libc::CLOCK_MONOTONIC,
        ..Attr::default()
    };
    attr.set_use_clockid(1);
    attr.set_exclude_kernel(1);
    attr
}

/// A group of two disabled events on one CPU. The kernel breaks up the group when hotplug detaches
/// that CPU's events, and reading a disabled group sends no IPI.
pub struct HotplugProbe {
    leader: File,
    _sibling: File,
}

impl HotplugProbe {
    pub fn open(cpu: u16) -> Option<Self> {
        let mut attr = dummy_attr();
        attr.set_disabled(1);
        attr.read_format = abi::PERF_FORMAT_GROUP.into();
        let open = |leader| open_event(attr, PerfTarget::All, Some(cpu), leader).ok();
        let leader = open(None)?;
        let _sibling = open(Some(&leader))?;
        Some(Self { leader, _sibling })
    }

    pub fn is_attached(&self) -> bool {
        // `PERF_FORMAT_GROUP` gives the number of members, then the count of each.
        let mut words = [[0; 8]; 3];
        (&self.leader).read(words.as_flattened_mut()).is_ok() && u64::from_ne_bytes(words[0]) == 2
    }
}

pub struct Counter(File);

#[derive(Clone, Copy, Default)]
pub struct CounterValues {
    /// Nanoseconds for which the counter was active: its thread ran on its CPU, and the PMU had a
    /// free counter. Includes inherited counters.
    pub time_running: u64,
    /// The id in this counter's samples, and in those of counters inherited from it.
    pub id: u64,
    /// Number of records that the kernel could not write to the ring. Always 0 before Linux 6.0.
    pub lost: u64,
}

impl Counter {
    /// Without a `cpu`, the counter counts on all CPUs, but cannot have a ring if it is inherited.
    pub fn open(
        mut attr: Attr,
        target: PerfTarget<'_>,
        cpu: impl Into<Option<u16>>,
        group: Option<&Counter>,
    ) -> io::Result<Self> {
        let cpu = cpu.into();
        let mut open = |extra_format: u32| {
            let times = abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING;
            attr.read_format = (times | abi::PERF_FORMAT_ID | extra_format).into();
            open_event(attr, target, cpu, group.map(|leader| &leader.0)).map(Self)
        };
        match open(abi::PERF_FORMAT_LOST) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => open(0),
            outcome => outcome,
        }
    }

    /// Enables or disables the counter and those inherited from it.
    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        let ioctl = if enabled {
            ioctls::ENABLE
        } else {
            ioctls::DISABLE
        };
        // SAFETY: These ioctls take flags, not a pointer.
        Ok(nix::Error::result(unsafe { ioctl(self.0.as_raw_fd(), 0) }).map(drop)?)
    }

    /// Redirects this counter's records to the ring of `owner`, which must be on the same CPU.
    pub fn share_ring(&self, owner: &Counter) -> io::Result<()> {
        // SAFETY: This ioctl takes an fd, not a pointer.
        let status = unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), owner.0.as_raw_fd()) };
        Ok(nix::Error::result(status).map(drop)?)
    }

    /// Sends a signal to one of our threads at each overflow, also of inherited counters. The thread
    /// must have blocked it. `None` stops that.
    pub fn signal_overflows(&self, receiver: Option<(u32, Signal)>) -> io::Result<()> {
        // From `asm-generic/fcntl.h`.
        const F_SETSIG: i32 = 10;
        const F_SETOWN_EX: i32 = 15;
        const F_OWNER_TID: i32 = 0;
        let mut flags = OFlag::empty();
        if let Some((tid, signal)) = receiver {
            let (fd, owner) = (self.0.as_raw_fd(), [F_OWNER_TID, tid as i32]);
            // SAFETY: The kernel reads a `struct f_owner_ex`, which is two ints.
            nix::Error::result(unsafe { libc::fcntl(fd, F_SETOWN_EX, owner.as_ptr()) })?;
            // SAFETY: This command takes a number, not a pointer.
            nix::Error::result(unsafe { libc::fcntl(fd, F_SETSIG, signal as i32) })?;
            flags = OFlag::O_ASYNC;
        }
        Ok(fcntl(&self.0, FcntlArg::F_SETFL(flags)).map(drop)?)
    }

    /// Reads the counter. This sends an IPI to each CPU on which it or an inherited one is active.
    pub fn read(&self) -> io::Result<CounterValues> {
        let mut words = [[0; 8]; 5];
        let _filled = (&self.0).read(words.as_flattened_mut())?;
        let [_count, _time_enabled, time_running, id, lost] = words.map(u64::from_ne_bytes);
        Ok(CounterValues {
            time_running,
            id,
            lost,
        })
    }

    /// Maps the counter's ring. `bytes` must be a power of two, and at least one page.
    pub fn map(&self, bytes: usize) -> io::Result<Ring> {
        let page = super::page_size();
        assert!(bytes.is_power_of_two() && bytes >= page);
        Ok(Ring {
            memory: MmapOptions::new()
                .len(page + bytes)
                .map_raw(&self.0)?
                .into(),
            first_word: page / 8,
            wrapped: Vec::new(),
        })
    }
}

impl AsFd for Counter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A perf ring: a control page, then records. The kernel does not write between tail and head.
pub struct Ring {
    memory: Arc<MmapRaw>,
    first_word: usize,
    /// A contiguous copy of a record that wraps around the end of the ring.
    wrapped: Vec<u64>,
}

impl Ring {
    /// Returns `data_head`, the kernel's write position, and `data_tail`, the read position.
    fn head_and_tail(memory: &MmapRaw) -> (&AtomicU64, &AtomicU64) {
        let start = memory.as_mut_ptr().cast::<u64>();
        // SAFETY: Both offsets are of aligned words in the control page, which lives as long as
        // `memory`. The kernel accesses them atomically.
        let control = |offset: usize| unsafe { AtomicU64::from_ptr(start.add(offset / 8)) };
        (
            control(offset_of!(abi::perf_event_mmap_page, data_head)),
            control(offset_of!(abi::perf_event_mmap_page, data_tail)),
        )
    }

    #[inline]
    pub fn unread_bytes(&self) -> u64 {
        let (head, tail) = Self::head_and_tail(&self.memory);
        (head.load(Ordering::Relaxed)).wrapping_sub(tail.load(Ordering::Relaxed))
    }

    /// Returns the positions of the unread records, in bytes since the ring was mapped.
    pub fn unread(&self) -> Range<u64> {
        let (head, tail) = Self::head_and_tail(&self.memory);
        tail.load(Ordering::Relaxed)..head.load(Ordering::Relaxed)
    }

    pub fn free_bytes(&self) -> u64 {
        ((self.memory.len() - 8 * self.first_word) as u64).saturating_sub(self.unread_bytes())
    }

    pub fn observer(&self) -> RingObserver {
        RingObserver {
            memory: Arc::downgrade(&self.memory),
            first_word: self.first_word,
            position: 0,
        }
    }

    /// Returns the word at `index` from the tail, without consuming it.
    #[inline]
    pub fn peek_word(&self, index: usize) -> Option<u64> {
        let (head, tail) = Self::head_and_tail(&self.memory);
        let position = tail.load(Ordering::Relaxed) / 8 + index as u64;
        if position >= head.load(Ordering::Acquire) / 8 {
            return None;
        }
        let n_words = self.memory.len() / 8 - self.first_word;
        let at = self.first_word + position as usize % n_words;
        // SAFETY: The word is in the mapping and between tail and head, where the kernel does not
        // write. Moving the tail requires `&mut self`.
        Some(unsafe { self.memory.as_ptr().cast::<u64>().add(at).read() })
    }

    /// No record exceeds half of the ring, so a ring that is less than half full has dropped none.
    #[inline]
    pub fn is_half_full(&self) -> bool {
        2 * self.unread_bytes() >= (self.memory.len() - 8 * self.first_word) as u64
    }

    /// Moves the tail so that about `bytes` are free, and returns whether it had to move. Only for
    /// a ring whose records are never read.
    pub fn set_free_bytes(&mut self, bytes: usize) -> bool {
        let (head, tail) = Self::head_and_tail(&self.memory);
        let filled = (self.memory.len() - 8 * self.first_word - bytes) as u64;
        let position = head.load(Ordering::Relaxed).wrapping_sub(filled);
        tail.swap(position, Ordering::Release) != position
    }

    /// Calls `visit` with each unread record, and stops without consuming it if that returns false.
    pub fn drain(&mut self, mut visit: impl FnMut(&[u64]) -> bool) {
        let start = self.memory.as_mut_ptr().cast::<u64>();
        let n_words = self.memory.len() / 8 - self.first_word;
        let (head, tail) = Self::head_and_tail(&self.memory);
        let words = |from: usize, count: usize| {
            assert!(from + count <= n_words);
            // SAFETY: The words are in the mapping, as just checked. Callers request only words
            // between tail and head, and finish with them before moving the tail.
            unsafe { std::slice::from_raw_parts(start.add(self.first_word + from), count) }
        };
        let end = head.load(Ordering::Acquire);
        let mut position = tail.load(Ordering::Relaxed);
        while position < end {
            let at = (position / 8) as usize % n_words;
            let size = Header::of(words(at, 1)[0]).size;
            if size < 8 || !size.is_multiple_of(8) || u64::from(size) > end - position {
                tail.store(end, Ordering::Release);
                return;
            }
            let count = usize::from(size / 8);
            let mut record = words(at, count.min(n_words - at));
            if record.len() < count {
                self.wrapped.clear();
                self.wrapped.extend_from_slice(record);
                self.wrapped
                    .extend_from_slice(words(0, count - record.len()));
                record = &self.wrapped;
            }
            if !visit(record) {
                return;
            }
            position += u64::from(size);
            tail.store(position, Ordering::Release);
        }
    }
}

/// Lets another thread look at a ring's records without consuming them. A record that is consumed
/// and overwritten meanwhile reads as garbage.
pub struct RingObserver {
    memory: Weak<MmapRaw>,
    first_word: usize,
    position: u64,
}

impl RingObserver {
    /// Returns the position up to which records have been visited.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Calls `visit` with up to `N` leading words and the last word of each record that is new and
    /// unread. Returns whether a quarter of the ring is unread.
    pub fn visit_new<const N: usize>(&mut self, mut visit: impl FnMut(&[u64], u64)) -> bool {
        let Some(memory) = self.memory.upgrade() else {
            return false;
        };
        let start = memory.as_ptr().cast::<AtomicU64>();
        let n_words = memory.len() / 8 - self.first_word;
        // SAFETY: These are the aligned data pages, which live as long as `memory`. They are only
        // loaded with `Relaxed`, which suits both read-only memory and concurrent kernel writes.
        let words = unsafe { std::slice::from_raw_parts(start.add(self.first_word), n_words) };
        let word = |index: usize| words[index & (n_words - 1)].load(Ordering::Relaxed);
        let (head, tail) = Ring::head_and_tail(&memory);
        let (unread_from, end) = (tail.load(Ordering::Acquire), head.load(Ordering::Acquire));
        let mut position = std::mem::replace(&mut self.position, end).max(unread_from);
        let mut prefix = [0; N];
        while position < end {
            let at = (position / 8) as usize;
            let count = usize::from(Header::of(word(at)).size / 8).max(1);
            let prefix = &mut prefix[..count.min(N)];
            (at..)
                .zip(&mut *prefix)
                .for_each(|(index, to)| *to = word(index));
            visit(prefix, word(at + count - 1));
            position += 8 * count as u64;
        }
        end.saturating_sub(unread_from) >= 8 * n_words as u64 / 4
    }
}

/// A decoded `perf_event_header`.
#[derive(Clone, Copy)]
pub struct Header {
    pub kind: u32,
    pub misc: u32,
    /// Size of the whole record in bytes.
    pub size: u16,
}

impl Header {
    #[inline]
    pub fn of(word: u64) -> Self {
        let [a, b, c, d, e, f, g, h] = word.to_ne_bytes();
        Self {
            kind: u32::from_ne_bytes([a, b, c, d]),
            misc: u16::from_ne_bytes([e, f]).into(),
            size: u16::from_ne_bytes([g, h]),
        }
    }
}
