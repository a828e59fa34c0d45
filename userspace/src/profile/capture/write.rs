//! Writes a capture (our profile file, see `docs/capture.md`) incrementally as the profile grows.

use std::io::{self, Write};
use std::ops::Range;

use rustc_hash::FxHashMap;
use zstd::bulk::Compressor;

use super::files::write_file;
use super::processes::{write_processes, write_wakeups};
use super::wire::{Encoder, zigzag};
use super::{
    DATA, END, INFO, MAGIC, PROCESSES, SYMBOL_STATUSES, SYMBOLS, UNWIND_STATUSES, VERSION, WAKEUPS,
};
use crate::profile::{Info, Name, Process, Profile, Sample};

/// Maximum entries per block, for numeric tables and for tables with strings.
const MAX_ENTRIES: usize = 1 << 16;
const MAX_STRING_ENTRIES: usize = 1 << 10;
/// Size at which a symbol block is flushed.
const SYMBOLS_BYTES: usize = 1 << 20;

/// Huffman tables cost more to build than they save on a small block. Negative levels skip them.
const SMALL_BLOCK_BYTES: usize = 16 << 10;
const SMALL_BLOCK_LEVEL: i32 = -48;
const LEVEL: i32 = 1;

pub struct Writer<W> {
    out: W,
    compressor: Compressor<'static>,
    block: Encoder,
    compressed: Vec<u8>,
    /// Number of entries already written, per table.
    threads: usize,
    files: usize,
    locations: usize,
    stacks: usize,
    /// The processes as last written.
    processes: Vec<Process>,
}

/// Returns the range of entries for the next block, and advances `written` past it.
fn next_chunk(written: &mut usize, length: usize, max: usize) -> Range<usize> {
    let chunk = *written..length.min(*written + max);
    *written = chunk.end;
    chunk
}

#[inline(never)]
fn write_attrs(out: &mut Encoder, sample: &Sample) {
    out.varint(sample.thread.0);
    out.varint(sample.cpu);
    out.varint(sample.event);
    out.variant(&UNWIND_STATUSES, sample.status);
    out.varint(sample.count);
    out.varint(sample.weight);
    out.varint(sample.bytes);
}

impl<W: Write> Writer<W> {
    pub fn new(mut out: W, info: &Info) -> io::Result<Self> {
        out.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        let mut writer = Self {
            out,
            compressor: Compressor::new(LEVEL)?,
            block: Encoder::default(),
            compressed: Vec::new(),
            threads: 0,
            files: 0,
            locations: 0,
            stacks: 0,
            processes: Vec::new(),
        };
        writer.info(info)?;
        Ok(writer)
    }

    pub fn save(out: W, profile: &Profile) -> io::Result<()> {
        let mut writer = Self::new(out, &profile.info)?;
        writer.append(profile)?;
        writer.finish(profile)
    }

    pub fn info(&mut self, info: &Info) -> io::Result<()> {
        serde_json::to_writer(&mut self.block.0, info)?;
        self.end_block(INFO)
    }

    /// Writes the table entries added since the last call, and all of the samples and wake-ups.
    pub fn append(&mut self, profile: &Profile) -> io::Result<()> {
        let first_thread = self.threads;
        self.data(profile)?;
        self.processes(profile, self.processes.len(), first_thread)?;
        for wakeups in profile.wakeups.chunks(MAX_ENTRIES) {
            write_wakeups(&mut self.block, wakeups);
            self.end_block(WAKEUPS)?;
        }
        Ok(())
    }

    /// Writes the new or changed processes from index `first` on, then the process of each thread
    /// from index `first_thread` on.
    fn processes(
        &mut self,
        profile: &Profile,
        first: usize,
        first_thread: usize,
    ) -> io::Result<()> {
        let changed: Vec<_> = (profile.processes.iter().enumerate().skip(first))
            .filter(|&(index, process)| self.processes.get(index) != Some(process))
            .collect();
        for chunk in changed.chunks(MAX_STRING_ENTRIES) {
            write_processes(&mut self.block, chunk, &[]);
            self.end_block(PROCESSES)?;
        }
        self.processes.truncate(first);
        self.processes
            .extend_from_slice(&profile.processes[first..]);
        let threads: Vec<_> = (profile.threads.iter().enumerate().skip(first_thread))
            .filter_map(|(index, thread)| Some((index, thread.process_id?)))
            .collect();
        for chunk in threads.chunks(MAX_ENTRIES) {
            write_processes(&mut self.block, &[], chunk);
            self.end_block(PROCESSES)?;
        }
        Ok(())
    }

    fn data(&mut self, profile: &Profile) -> io::Result<()> {
        let mut samples = &profile.samples[..];
        loop {
            // Write a table's entries only after all the entries that they can reference. Each call
            // returns whether its table, and every table before it, is completely written.
            let is_done = self.threads_and_files(profile);
            let is_done = self.locations(profile, is_done);
            let is_done = self.stacks(profile, is_done);
            let chunk;
            (chunk, samples) =
                samples.split_at(samples.len().min(MAX_ENTRIES * usize::from(is_done)));
            self.samples(chunk);
            self.end_block(DATA)?;
            if is_done && samples.is_empty() {
                return Ok(());
            }
        }
    }

    fn threads_and_files(&mut self, profile: &Profile) -> bool {
        let out = &mut self.block;
        let chunk = next_chunk(&mut self.threads, profile.threads.len(), MAX_STRING_ENTRIES);
        out.count(chunk.len());
        for thread in &profile.threads[chunk] {
            out.varint(thread.pid);
            out.varint(thread.tid);
            out.bytes(&*thread.process);
            out.bytes(&*thread.name);
        }
        let chunk = next_chunk(&mut self.files, profile.files.len(), MAX_STRING_ENTRIES);
        out.count(chunk.len());
        for file in &profile.files[chunk] {
            write_file(out, file);
        }
        (self.threads, self.files) == (profile.threads.len(), profile.files.len())
    }

    fn locations(&mut self, profile: &Profile, may_write: bool) -> bool {
        let max = MAX_ENTRIES * usize::from(may_write);
        let chunk = next_chunk(&mut self.locations, profile.locations.len(), max);
        self.block.count(chunk.len());
        for location in &profile.locations[chunk] {
            self.block.varint(location.file.0);
            self.block.varint(location.offset);
        }
        may_write && self.locations == profile.locations.len()
    }

    #[inline(never)]
    fn stacks(&mut self, profile: &Profile, may_write: bool) -> bool {
        let max = MAX_ENTRIES * usize::from(may_write);
        let chunk = next_chunk(&mut self.stacks, profile.stacks.len(), max);
        let nodes = &profile.stacks[chunk.clone()];
        self.block.count(nodes.len());
        // A parent is 0 for the previous node, 1 for no parent, and otherwise its index + 2.
        let parents = chunk
            .zip(nodes)
            .map(|(id, node)| match node.parent.one_based() {
                parent if parent as usize == id => 0,
                parent => u64::from(parent) + 1,
            });
        self.block.varints(parents);
        self.block
            .varints(nodes.iter().map(|node| node.location.0.into()));
        may_write && self.stacks == profile.stacks.len()
    }

    /// Writes samples field by field, in columns, since that compresses better.
    #[inline(never)]
    fn samples(&mut self, samples: &[Sample]) {
        let out = &mut self.block;
        out.count(samples.len());
        let (mut time_column, mut attr_column) = (Encoder::default(), Encoder::default());
        time_column.0.reserve(samples.len() * 3);
        let attrs = |it: &Sample| (it.packed_fields(), it.count, it.weight, it.bytes);
        // The fields other than the timestamp and stack are written only when they change. Start
        // from impossible values, so that the first sample's are written.
        let (mut time, mut last) = (0, (u64::MAX, 0, 0, 0));
        time_column.varints(samples.iter().map(|sample| {
            let delta = zigzag(sample.time.wrapping_sub(time)) << 1;
            time = sample.time;
            if attrs(sample) == last {
                return delta;
            }
            last = attrs(sample);
            write_attrs(&mut attr_column, sample);
            delta | 1
        }));
        out.bytes(time_column.0);
        out.bytes(attr_column.0);
        // A new stack's id is just above the highest so far, so write it as a delta, with bit 0
        // set.
        let mut highest = 0;
        out.varints(
            samples
                .iter()
                .map(|sample| match u64::from(sample.stack.one_based()) {
                    stack if stack <= highest => stack << 1,
                    stack => (stack - std::mem::replace(&mut highest, stack)) << 1 | 1,
                }),
        );
    }

    /// Writes the final info, symbol and end blocks. The whole profile must have been appended.
    pub fn finish(&mut self, profile: &Profile) -> io::Result<()> {
        // A process's end time is known only after its entry was first written.
        self.processes(profile, 0, profile.threads.len())?;
        self.info(&profile.info)?;
        let mut sources: FxHashMap<&Name, usize> = FxHashMap::default();
        let mut functions = 0usize;
        // Functions and source paths are written inline at first use, then referenced by index.
        let mut indices: Vec<Option<usize>> = vec![None; profile.functions.len()];
        for location in &profile.locations {
            let out = &mut self.block;
            out.count(location.frames.len());
            for frame in &location.frames {
                let index = &mut indices[frame.function.index()];
                out.count(
                    index.map_or(0, |index| functions - index) << 1 | usize::from(frame.inlined),
                );
                if index.is_none() {
                    let function = &profile.functions[frame.function];
                    out.bytes(&*function.name);
                    out.varint(function.file.0);
                    out.varint(function.has_symbol);
                    *index = Some(functions);
                    functions += 1;
                }
                let Some((path, line)) = &frame.source else {
                    out.count(0);
                    continue;
                };
                out.count(sources.get(path).map_or(1, |index| index + 2));
                if !sources.contains_key(path) {
                    out.bytes(&**path);
                    sources.insert(path, sources.len());
                }
                out.varint(*line);
            }
            if out.0.len() >= SYMBOLS_BYTES {
                self.end_block(SYMBOLS)?;
            }
        }
        self.end_block(SYMBOLS)?;
        (profile.files.iter())
            .for_each(|file| self.block.variant(&SYMBOL_STATUSES, file.symbol_status));
        self.end_block(END)?;
        self.out.flush()
    }

    fn end_block(&mut self, kind: u8) -> io::Result<()> {
        let raw = &mut self.block.0;
        let is_small = raw.len() < SMALL_BLOCK_BYTES;
        (self.compressor).set_compression_level(if is_small {
            SMALL_BLOCK_LEVEL
        } else {
            LEVEL
        })?;
        self.compressed.clear();
        self.compressed
            .reserve(zstd::zstd_safe::compress_bound(raw.len()));
        self.compressor
            .compress_to_buffer(raw, &mut self.compressed)?;
        let sizes = [self.compressed.len(), raw.len()].map(|size| (size as u32).to_le_bytes());
        raw.clear();
        raw.push(kind);
        raw.extend(sizes.as_flattened());
        let mut crc = crc32fast::Hasher::new();
        crc.update(raw);
        crc.update(&self.compressed);
        raw.extend(crc.finalize().to_le_bytes());
        raw.extend(&self.compressed);
        let outcome = self.out.write_all(raw);
        raw.clear();
        outcome
    }
}
