//! Reads another process's memory with few system calls. A thread's next walk mostly touches the
//! same memory as its last ones, so one vectored read fetches all of that beforehand.

use std::fs::File;
use std::io::IoSliceMut;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

/// No page is smaller, so a block is either wholly readable or not at all.
const BLOCK_BYTES: u64 = 4096;
/// A block is fetched beforehand until this many walks in a row have not touched it.
const MAX_AGE: u8 = 8;
/// `UIO_MAXIOV`.
const MAX_VECTORS: usize = 1024;

struct Block {
    /// The part that recent walks touched.
    touched: Range<u64>,
    age: u8,
    /// The part that this walk has fetched, and its index in [`RemoteMemory::bytes`].
    fetched: Range<u64>,
    at: usize,
}

/// The blocks that one thread's recent walks touched, by ascending address.
#[derive(Default)]
pub struct WorkingSet(Vec<Block>);

impl WorkingSet {
    pub fn n_blocks(&self) -> usize {
        self.0.len()
    }
}

/// A cache of one process's memory, valid while one of its threads is off its CPU.
pub struct RemoteMemory<'a> {
    tid: u32,
    blocks: &'a mut Vec<Block>,
    bytes: &'a mut Vec<u8>,
    used: usize,
    pub is_denied: bool,
}

impl<'a> RemoteMemory<'a> {
    /// Fetches a thread's working set into the scratch buffer `bytes`.
    pub fn new(tid: u32, set: &'a mut WorkingSet, bytes: &'a mut Vec<u8>) -> Self {
        set.0.retain_mut(|block| {
            block.age += 1;
            block.fetched = block.touched.clone();
            block.age <= MAX_AGE
        });
        set.0.truncate(MAX_VECTORS);
        let mut memory = Self {
            tid,
            blocks: &mut set.0,
            bytes,
            used: 0,
            is_denied: false,
        };
        let mut n_fetched = 0;
        while n_fetched < memory.blocks.len() {
            n_fetched += memory.fetch(n_fetched..memory.blocks.len());
        }
        memory
    }

    /// Passes each word at `address` to `store` with an item of `targets`, up to the first word that
    /// is unreadable. Returns how many it passed.
    #[inline]
    pub fn read<T>(
        &mut self,
        address: u64,
        targets: &[T],
        mut store: impl FnMut(&T, u64),
    ) -> usize {
        let mut done = 0;
        // An aligned word is never split between blocks.
        while done < targets.len() && address.is_multiple_of(8) {
            let start = address.wrapping_add(8 * done as u64);
            let Some(bytes) = self.in_block(start, 8 * (targets.len() - done) as u64) else {
                break;
            };
            for (target, &word) in targets[done..].iter().zip(bytes.as_chunks().0) {
                store(target, u64::from_ne_bytes(word));
            }
            done += bytes.len() / 8;
        }
        done
    }

    /// Returns up to `size` bytes at `start`, as far as the end of their block.
    #[inline]
    fn in_block(&mut self, start: u64, size: u64) -> Option<&[u8]> {
        let base = start & !(BLOCK_BYTES - 1);
        let whole = base..base.checked_add(BLOCK_BYTES)?;
        let end = start + size.min(whole.end - start);
        let index = self
            .blocks
            .partition_point(|block| block.touched.start < base);
        let known = self
            .blocks
            .get(index)
            .filter(|block| block.touched.start < whole.end);
        if !known.is_some_and(|it| it.fetched.start <= start && end <= it.fetched.end) {
            if known.is_none() {
                let block = Block {
                    touched: start..end,
                    age: 0,
                    fetched: 0..0,
                    at: 0,
                };
                self.blocks.insert(index, block);
            }
            self.blocks[index].fetched = whole;
            if self.fetch(index..index + 1) == 0 {
                return None;
            }
        }
        let block = &mut self.blocks[index];
        block.touched = block.touched.start.min(start)..block.touched.end.max(end);
        block.age = 0;
        let at = block.at + (start - block.fetched.start) as usize;
        Some(&self.bytes[at..at + (end - start) as usize])
    }

    /// Reads the `fetched` part of blocks up to the first unreadable one, which it removes. Returns
    /// how many it read.
    fn fetch(&mut self, indices: Range<usize>) -> usize {
        let vector = |block: &Block| RemoteIoVec {
            base: block.fetched.start as usize,
            len: (block.fetched.end - block.fetched.start) as usize,
        };
        let remote: Vec<_> = self.blocks[indices.clone()].iter().map(vector).collect();
        let end = self.used + remote.iter().map(|it| it.len).sum::<usize>();
        if self.bytes.len() < end {
            self.bytes.resize(end, 0);
        }
        let outcome = match self.is_denied {
            true => Ok(0),
            false => read_vectored(self.tid, &remote, &mut self.bytes[self.used..end]),
        };
        self.is_denied |= matches!(outcome, Err(Errno::EPERM | Errno::EACCES));
        let end = self.used + outcome.unwrap_or(0);
        for (index, RemoteIoVec { len, .. }) in indices.clone().zip(remote) {
            if self.used + len > end {
                self.blocks.remove(index);
                return index - indices.start;
            }
            self.blocks[index].at = self.used;
            self.used += len;
        }
        indices.len()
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

    fn words(memory: &mut RemoteMemory<'_>, address: u64, count: usize) -> Vec<u64> {
        let mut words = Vec::new();
        memory.read(address, &vec![(); count], |(), word| words.push(word));
        words
    }

    #[test]
    fn each_walk_sees_current_memory_and_skips_what_was_unmapped() {
        let mut heap: Vec<u64> = (0..2000).collect();
        let address = std::hint::black_box(heap.as_mut_ptr()) as u64;
        let (mut set, mut bytes) = (WorkingSet::default(), Vec::new());
        for round in 0..3 {
            heap[700] = round;
            let unmapped = Block {
                touched: 8..16,
                age: 0,
                fetched: 0..0,
                at: 0,
            };
            set.0.insert(0, unmapped);
            let mut memory = RemoteMemory::new(std::process::id(), &mut set, &mut bytes);
            assert_eq!(memory.used, [0, 8 * 1200, 8 * 1300][round as usize]);
            // Each round reads further than the last, into a part that was not fetched.
            let count = 1200 + 100 * round as usize;
            assert_eq!(words(&mut memory, address, count), heap[..count]);
            assert!(words(&mut memory, 8, 1).is_empty());
            assert!(words(&mut memory, !7, 2).is_empty());
        }
        for _ in 0..=MAX_AGE {
            assert!(!set.0.is_empty());
            RemoteMemory::new(std::process::id(), &mut set, &mut bytes);
        }
        assert!(set.0.is_empty());
    }
}
