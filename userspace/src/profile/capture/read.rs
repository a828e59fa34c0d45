//! Reads a capture (our profile file, see `docs/capture.md`), up to its last intact block.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use zstd::bulk::Decompressor;

use super::files::read_file;
use super::wire::{Decoder, checked_index, unzigzag};
use super::{
    BLOCK_HEADER_BYTES, DATA, END, INFO, MAGIC, MAX_BLOCK_BYTES, PROCESSES, SYMBOL_STATUSES,
    SYMBOLS, UNWIND_STATUSES, VERSION, WAKEUPS, processes, tree_size,
};
use crate::profile::{
    Detail, EMPTY_STACK, File, FileId, Frame, Function, FunctionId, Info, Location, LocationId,
    Name, Node, Process, Profile, Sample, Segment, Semantics, StackId, Thread, ThreadId, Totals,
    Unit, Wakeup,
};

/// Maximum stack depth. Far above the recorder's 512 user frames plus kernel frames.
const MAX_DEPTH: u16 = 16_384;
/// Maximum bytes of memory per byte read, beyond `ALLOWANCE_BYTES`, as a guard against
/// decompression bombs. Real captures need less than a tenth of this.
const MAX_GROWTH: usize = 1000;
const ALLOWANCE_BYTES: usize = 256 << 20;

/// Reads a capture. If it is truncated or damaged, returns the intact prefix with
/// `Info::incomplete` set. Its locations may then be unsymbolized.
pub fn read(input: impl Read, detail: Detail) -> Result<Profile> {
    let mut blocks = Blocks::open(input)?;
    let mut parser = Parser {
        version: blocks.version,
        totals: (detail == Detail::Totals).then(Totals::default),
        ..Parser::default()
    };
    let damage = loop {
        let start = blocks.position;
        let kind = match blocks.next()? {
            Block::Valid(kind) => kind,
            Block::Truncated => {
                break Some("is truncated (the recorder was killed, or the disk was full)".into());
            }
            Block::Damaged => break Some(format!("is damaged at byte {start}")),
        };
        parser.limit = ALLOWANCE_BYTES.saturating_add(blocks.position.saturating_mul(MAX_GROWTH));
        (parser.block(kind, Decoder(&blocks.raw)))
            .with_context(|| format!("the capture's block at byte {start} is malformed"))?;
        if kind == END {
            break None;
        }
    };
    if let Some(totals) = parser.totals.take() {
        parser.profile.samples = totals.samples;
    }
    let limit = parser.limit.saturating_sub(parser.used);
    ensure!(
        tree_size::call_tree_fits(&parser.profile, limit / tree_size::NODE_BYTES),
        "the capture's call tree would take more than {MAX_GROWTH} times its size in memory"
    );
    let mut profile = parser.profile;
    match damage {
        Some(damage) if profile.info.events.is_empty() => {
            bail!("the capture {damage}, and has no readable data")
        }
        Some(damage) => {
            profile.info.duration = profile.info.duration.max(parser.latest_time);
            profile.info.incomplete =
                Name::new(format!("The capture {damage}: only its start was read."));
        }
        None => {}
    }
    Ok(profile)
}

/// Reads only the first info block. Its duration is 0 if the capture was streamed while recording.
pub fn read_first_info(input: impl Read) -> Result<Info> {
    let mut blocks = Blocks::open(input)?;
    ensure!(
        matches!(blocks.next()?, Block::Valid(INFO)),
        "the capture is truncated or damaged in its first block"
    );
    parse_info(&blocks.raw, blocks.version).context("the capture's first block is malformed")
}

fn parse_info(json: &[u8], version: u32) -> Result<Info> {
    let mut info: Info = serde_json::from_slice(json)?;
    for event in &mut info.events {
        // Format 1 has no `semantics`: there, only intervals are in microseconds.
        if version == 1 && event.unit == Unit::Microseconds {
            event.semantics = Semantics::Interval;
        }
    }
    Ok(info)
}

enum Block {
    Valid(u8),
    Truncated,
    Damaged,
}

struct Blocks<R> {
    input: R,
    version: u32,
    position: usize,
    decompressor: Decompressor<'static>,
    compressed: Vec<u8>,
    raw: Vec<u8>,
}

impl<R: Read> Blocks<R> {
    fn open(mut input: R) -> Result<Self> {
        let mut header = Vec::new();
        input.by_ref().take(12).read_to_end(&mut header)?;
        let version = header
            .strip_prefix(MAGIC)
            .and_then(|rest| rest.try_into().ok());
        let version = u32::from_le_bytes(version.context("the capture's header is truncated")?);
        ensure!(
            (1..=VERSION).contains(&version),
            "it is a capture of format {version}, and this sysprof-rs reads formats 1 to {VERSION}: {}",
            if version > VERSION {
                "use a newer sysprof-rs"
            } else {
                "it is damaged"
            }
        );
        Ok(Self {
            input,
            version,
            position: header.len(),
            decompressor: Decompressor::new()?,
            compressed: Vec::new(),
            raw: Vec::new(),
        })
    }

    /// Reads `size` bytes into `compressed`. Returns false if the input ends first.
    fn fill(&mut self, size: usize) -> Result<bool> {
        self.compressed.clear();
        self.position +=
            (self.input.by_ref().take(size as u64)).read_to_end(&mut self.compressed)?;
        Ok(self.compressed.len() == size)
    }

    /// Decompresses the next block into `raw`.
    fn next(&mut self) -> Result<Block> {
        if !self.fill(BLOCK_HEADER_BYTES)? {
            return Ok(Block::Truncated);
        }
        let kind = self.compressed[0];
        let fields = self.compressed[1..].as_chunks().0;
        let [compressed, raw, checksum] = [0, 1, 2].map(|field| u32::from_le_bytes(fields[field]));
        let mut crc = crc32fast::Hasher::new();
        crc.update(&self.compressed[..BLOCK_HEADER_BYTES - 4]);
        if compressed.max(raw) as usize > MAX_BLOCK_BYTES {
            return Ok(Block::Damaged);
        }
        if !self.fill(compressed as usize)? {
            return Ok(Block::Truncated);
        }
        crc.update(&self.compressed);
        if crc.finalize() != checksum {
            return Ok(Block::Damaged);
        }
        self.raw.clear();
        self.raw.reserve(raw as usize);
        Ok(
            match self
                .decompressor
                .decompress_to_buffer(&self.compressed, &mut self.raw)
            {
                Ok(size) if size == raw as usize => Block::Valid(kind),
                _ => Block::Damaged,
            },
        )
    }
}

#[derive(Default)]
struct Parser {
    version: u32,
    profile: Profile,
    totals: Option<Totals>,
    depths: Vec<u16>,
    source_paths: Vec<Name>,
    /// Number of locations whose frames have been read.
    symbolized: usize,
    latest_time: u64,
    /// Memory limit for the profile, in bytes.
    limit: usize,
    used: usize,
}

impl Parser {
    fn block(&mut self, kind: u8, mut input: Decoder<'_>) -> Result<()> {
        self.charge(input.0.len() as u64, 1)?;
        match kind {
            INFO => {
                let info = parse_info(input.0, self.version)?;
                let events = &self.profile.info.events;
                ensure!(
                    (1..=255).contains(&info.events.len()),
                    "it has no events or too many"
                );
                ensure!(
                    events.is_empty() || events.len() == info.events.len(),
                    "its number of events differs from that in an earlier block"
                );
                self.profile.info = info;
            }
            DATA => {
                self.threads_and_files(&mut input)?;
                self.locations_and_stacks(&mut input)?;
                self.samples(input)?;
            }
            SYMBOLS => {
                while !input.0.is_empty() {
                    self.symbols(&mut input)?;
                }
            }
            END => {
                ensure!(!self.profile.info.events.is_empty(), "it has no events");
                for file in &mut self.profile.files {
                    file.symbol_status = input.variant(&SYMBOL_STATUSES)?;
                }
            }
            PROCESSES => {
                let count = self.charge(input.varint()?, 2 * size_of::<Process>())?;
                processes::read_processes(input, count, &mut self.profile)?;
            }
            // Wake-ups are useless without the samples' timestamps.
            WAKEUPS if self.totals.is_none() => {
                let count = self.charge(input.varint()?, size_of::<Wakeup>())?;
                processes::read_wakeups(input, count, &mut self.profile)?;
            }
            // Skip unknown blocks: a later release may add optional kinds.
            _ => {}
        }
        Ok(())
    }

    /// Charges `count` entries of `size` bytes against the memory limit, and returns `count`.
    fn charge(&mut self, count: u64, size: usize) -> Result<usize> {
        let count = usize::try_from(count).unwrap_or(usize::MAX);
        self.used = self.used.saturating_add(count.saturating_mul(size));
        ensure!(
            self.used <= self.limit,
            "it expands to over {MAX_GROWTH} times its size, which is the limit"
        );
        Ok(count)
    }

    fn threads_and_files(&mut self, input: &mut Decoder<'_>) -> Result<()> {
        for _ in 0..self.charge(input.varint()?, 2 * size_of::<Thread>())? {
            self.profile.threads.push(Thread {
                pid: input.narrow()?,
                tid: input.narrow()?,
                process: input.name()?,
                name: input.name()?,
                process_id: None,
            });
        }
        for _ in 0..self.charge(input.varint()?, size_of::<File>())? {
            let file = read_file(input, self.version)?;
            self.charge(file.segments().len() as u64, size_of::<Segment>())?;
            self.profile.files.push(file);
        }
        Ok(())
    }

    fn locations_and_stacks(&mut self, input: &mut Decoder<'_>) -> Result<()> {
        for _ in 0..self.charge(input.varint()?, size_of::<Location>())? {
            self.profile.locations.push(Location {
                file: FileId(input.index(self.profile.files.len())?),
                offset: input.varint()?,
                frames: Vec::new(),
            });
        }
        let count = self.charge(input.varint()?, 2 * size_of::<Node>())?;
        let (stacks, first) = (&mut self.profile.stacks, self.depths.len());
        ensure!(
            first.saturating_add(count) < u32::MAX as usize - 2,
            "it has too many stacks"
        );
        for id in first..first + count {
            let parent = match input.index(id + 2)? {
                0 => StackId::from_one_based(id as u32),
                number => StackId::from_one_based(number - 1),
            };
            let depth = self.depths.get(parent.index()).map_or(1, |depth| depth + 1);
            ensure!(
                depth <= MAX_DEPTH,
                "a stack is deeper than the limit of {MAX_DEPTH} frames"
            );
            self.depths.push(depth);
            stacks.push(Node {
                parent,
                location: LocationId(0),
            });
        }
        for node in &mut stacks[first..] {
            node.location = LocationId(input.index(self.profile.locations.len())?);
        }
        Ok(())
    }

    fn samples(&mut self, mut stacks: Decoder<'_>) -> Result<()> {
        let count = self.charge(stacks.varint()?, size_of::<Sample>())?;
        let (mut times, mut attributes) = (Decoder(stacks.bytes()?), Decoder(stacks.bytes()?));
        let profile = &mut self.profile;
        let mut sample = Sample::new(ThreadId(0), EMPTY_STACK);
        let mut highest = 0;
        for index in 0..count {
            let delta = times.varint()?;
            sample.time = sample.time.wrapping_add(unzigzag(delta >> 1));
            if delta & 1 == 1 || index == 0 {
                sample.thread = ThreadId(attributes.index(profile.threads.len())?);
                sample.cpu = attributes.narrow()?;
                sample.event = attributes.index(profile.info.events.len())? as u8;
                sample.status = attributes.variant(&UNWIND_STATUSES)?;
                sample.count = attributes.narrow()?;
                sample.weight = attributes.varint()?;
                sample.bytes = attributes.varint()?;
            }
            let number = stacks.varint()?;
            let mut stack = number >> 1;
            if number & 1 == 1 {
                highest += stack;
                stack = highest;
            }
            sample.stack = StackId::from_one_based(checked_index(stack, profile.stacks.len() + 1)?);
            self.latest_time = self.latest_time.max(sample.time);
            match &mut self.totals {
                Some(totals) => totals.add(&sample),
                None => profile.samples.push(sample),
            }
        }
        Ok(())
    }

    /// Reads the frames of the next location.
    fn symbols(&mut self, input: &mut Decoder<'_>) -> Result<()> {
        let location = checked_index(self.symbolized as u64, self.profile.locations.len())?;
        let count = input.index(usize::from(MAX_DEPTH))?;
        let mut frames = Vec::with_capacity(self.charge(count.into(), 3 * size_of::<Frame>())?);
        let functions = &mut self.profile.functions;
        for _ in 0..count {
            let number = input.varint()?;
            if number >> 1 == 0 {
                functions.push(Function {
                    name: input.name()?,
                    file: FileId(input.index(self.profile.files.len())?),
                    has_symbol: input.varint()? != 0,
                });
            }
            let from_newest = checked_index((number >> 1).saturating_sub(1), functions.len())?;
            let source = match input.index(self.source_paths.len() + 2)? as usize {
                0 => None,
                1 => {
                    self.source_paths.push(input.name()?);
                    self.source_paths.last()
                }
                known => self.source_paths.get(known - 2),
            };
            frames.push(Frame {
                function: FunctionId(functions.len() as u32 - 1 - from_newest),
                inlined: number & 1 == 1,
                source: source
                    .map(|path| input.narrow().map(|line| (path.clone(), line)))
                    .transpose()?,
            });
        }
        self.profile.locations[location as usize].frames = frames;
        self.symbolized += 1;
        Ok(())
    }
}
