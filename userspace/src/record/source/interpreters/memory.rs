//! Reads another process's memory with few system calls. A thread's next walk mostly touches the
//! same memory as its last ones, so one vectored read fetches all of that beforehand.

use std::fs::File;
use std::io::IoSliceMut;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustc_hash::FxHashMap;

/// No page is smaller, so a block is either wholly readable or not at all.
const BLOCK_BYTES: usize = 4096;
/// A block is fetched beforehand until this many walks in a row have not touched it.
const MAX_AGE: u8 = 8;
/// `UIO_MAXIOV`.
const MAX_PREFETCH_BLOCKS: usize = 1024;

/// The part of a block that walks have touched.
#[derive(Clone, Copy)]
struct Span {
    start: u64,
    end: u64,
    age: u8,
}

/// The memory that one thread's recent walks touched.
#[derive(Default)]
pub struct WorkingSet(Vec<Span>);

struct Block {
    touched: Span,
    /// The addresses whose contents are at index `at` of [`RemoteMemory::bytes`].
    fetched: std::ops::Range<u64>,
    at: usize,
}

/// A cache of one process's memory, valid while one of its threads is off its CPU.
#[derive(Default)]
pub struct RemoteMemory {
    tid: u32,
    blocks: FxHashMap<u64, Block>,
    bytes: Vec<u8>,
    used: usize,
    pub is_denied: bool,
}

impl RemoteMemory {
    /// Empties the cache, and fetches a thread's working set.
    pub fn begin(&mut self, tid: u32, set: &WorkingSet) {
        self.blocks.clear();
        (self.tid, self.used, self.is_denied) = (tid, 0, false);
        let mut spans = &set.0[..];
        while !spans.is_empty() && !self.is_denied {
            // The read stops at the first span that is no longer mapped.
            let fetched = self.fetch(spans);
            spans = spans.get(fetched + 1..).unwrap_or_default();
        }
    }

    /// Stores the memory that recent walks touched.
    pub fn end(&self, set: &mut WorkingSet) {
        let spans = self.blocks.values().map(|block| Span {
            age: block.touched.age + 1,
            ..block.touched
        });
        set.0.clear();
        set.0.extend(
            spans
                .filter(|span| span.age <= MAX_AGE)
                .take(MAX_PREFETCH_BLOCKS),
        );
    }

    /// Passes each word at `address` to `store` with its index, up to `count` words or the first
    /// unreadable one. Returns how many it passed.
    #[inline]
    pub fn read(&mut self, address: u64, count: usize, mut store: impl FnMut(usize, u64)) -> usize {
        let mut done = 0;
        // An aligned word is never split between blocks.
        while done < count && address.is_multiple_of(8) {
            let Some(bytes) =
                self.in_block(address.wrapping_add(8 * done as u64), 8 * (count - done))
            else {
                break;
            };
            for &word in bytes.as_chunks().0 {
                store(done, u64::from_ne_bytes(word));
                done += 1;
            }
        }
        done
    }

    /// Returns up to `size` bytes at `start`, as far as the end of their block.
    #[inline]
    fn in_block(&mut self, start: u64, size: usize) -> Option<&[u8]> {
        let base = start & !(BLOCK_BYTES as u64 - 1);
        let block_end = base.checked_add(BLOCK_BYTES as u64)?;
        let end = start + (size as u64).min(block_end - start);
        let is_fetched = |it: &Block| it.fetched.start <= start && end <= it.fetched.end;
        if !self.blocks.get(&base).is_some_and(is_fetched) {
            let touched = self.blocks.get(&base).map(|block| block.touched);
            let whole = Span {
                start: base,
                end: block_end,
                age: 0,
            };
            if self.fetch(&[whole]) == 0 {
                return None;
            }
            self.blocks.get_mut(&base)?.touched = touched.unwrap_or(Span { start, end, age: 0 });
        }
        let block = self.blocks.get_mut(&base)?;
        block.touched = Span {
            start: block.touched.start.min(start),
            end: block.touched.end.max(end),
            age: 0,
        };
        let at = block.at + (start - block.fetched.start) as usize;
        Some(&self.bytes[at..at + (end - start) as usize])
    }

    /// Reads spans into the cache up to the first unreadable one, and returns how many it read.
    fn fetch(&mut self, spans: &[Span]) -> usize {
        let remote = spans.iter().map(|span| RemoteIoVec {
            base: span.start as usize,
            len: (span.end - span.start) as usize,
        });
        let remote: Vec<_> = remote.collect();
        let end = self.used + remote.iter().map(|it| it.len).sum::<usize>();
        if self.bytes.len() < end {
            self.bytes.resize(end, 0);
        }
        let outcome = read_vectored(self.tid, &remote, &mut self.bytes[self.used..end]);
        self.is_denied |= matches!(outcome, Err(Errno::EPERM | Errno::EACCES));
        let end = self.used + outcome.unwrap_or(0);
        for (count, (&span, RemoteIoVec { len, .. })) in spans.iter().zip(remote).enumerate() {
            if self.used + len > end {
                return count;
            }
            let block = Block {
                touched: span,
                fetched: span.start..span.end,
                at: self.used,
            };
            self.blocks
                .insert(span.start & !(BLOCK_BYTES as u64 - 1), block);
            self.used += len;
        }
        spans.len()
    }
}

fn read_vectored(tid: u32, remote: &[RemoteIoVec], mut into: &mut [u8]) -> nix::Result<usize> {
    match process_vm_readv(
        Pid::from_raw(tid as i32),
        &mut [IoSliceMut::new(into)],
        remote,
    ) {
        // The kernel lacks `CONFIG_CROSS_MEMORY_ATTACH`.
        Err(Errno::ENOSYS) => {
            let file = File::open(format!("/proc/{tid}/mem")).map_err(|_| Errno::last())?;
            let mut read = |span: &RemoteIoVec| {
                let part = into.split_off_mut(..span.len)?;
                file.read_exact_at(part, span.base as u64).ok()?;
                Some(span.len)
            };
            Ok(remote.iter().map_while(&mut read).sum())
        }
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(memory: &mut RemoteMemory, address: u64, count: usize) -> Vec<u64> {
        let mut words = Vec::new();
        memory.read(address, count, |_, word| words.push(word));
        words
    }

    #[test]
    fn each_walk_sees_current_memory_and_skips_what_was_unmapped() {
        let mut heap: Vec<u64> = (0..2000).collect();
        let address = std::hint::black_box(heap.as_mut_ptr()) as u64;
        let mut memory = RemoteMemory::default();
        let unmapped = Span {
            start: 8,
            end: 16,
            age: 0,
        };
        let mut set = WorkingSet::default();
        for round in 0..3 {
            heap[700] = round;
            set.0.insert(0, unmapped);
            memory.begin(std::process::id(), &set);
            assert_eq!(memory.blocks.is_empty(), round == 0);
            // Each round reads further than the last, into a part that was not fetched.
            let count = 1200 + 100 * round as usize;
            assert_eq!(words(&mut memory, address, count), heap[..count]);
            assert!(words(&mut memory, 8, 1).is_empty());
            assert!(words(&mut memory, !7, 2).is_empty());
            memory.end(&mut set);
        }
        for _ in 0..MAX_AGE {
            assert!(!set.0.is_empty());
            memory.begin(std::process::id(), &set);
            memory.end(&mut set);
        }
        assert!(set.0.is_empty());
    }
}
