//! Reads a capture, up to its last intact block.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail, ensure};
use zstd::bulk::Decompressor;

use super::wire::{In, checked_index, unzigzag};
use super::{
    BLOCK_HEADER_BYTES, DATA, END, FILE_KINDS, INFO, MAGIC, MAX_BLOCK_BYTES, NAMES, NAMINGS,
    PROCESSES, STACK_ENDS, VERSION, WAKES,
};
use super::{growth, processes};
use crate::profile::{
    Detail, EMPTY_STACK, File, FileId, Frame, Function, FunctionId, Info, Location, LocationId,
    Name, Node, Process, Profile, Sample, Segment, StackId, Stamp, Thread, ThreadId, Totals, Wake,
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
    let mut reader = Reader {
        totals: (detail == Detail::Totals).then(Totals::default),
        ..Reader::default()
    };
    let flaw = loop {
        let start = blocks.position;
        let kind = match blocks.next()? {
            Block::Whole(kind) => kind,
            Block::Cut => {
                break Some(
                    "is truncated (the recorder was killed, or the disk was full)".into(),
                );
            }
            Block::Damaged => break Some(format!("is damaged at byte {start}")),
        };
        reader.room = ALLOWANCE_BYTES.saturating_add(blocks.position.saturating_mul(MAX_GROWTH));
        (reader.block(kind, In(&blocks.raw)))
            .with_context(|| format!("the capture's block at byte {start} is malformed"))?;
        if kind == END {
            break None;
        }
    };
    if let Some(totals) = reader.totals.take() {
        reader.profile.samples = totals.samples;
    }
    let room = reader.room.saturating_sub(reader.taken);
    ensure!(
        growth::call_tree_fits(&reader.profile, room / growth::NODE_BYTES),
        "the capture's call tree would take more than {MAX_GROWTH} times its size in memory"
    );
    let mut profile = reader.profile;
    match flaw {
        Some(flaw) if profile.info.events.is_empty() => {
            bail!("the capture {flaw}, and has no readable data")
        }
        Some(flaw) => {
            profile.info.duration = profile.info.duration.max(reader.latest);
            profile.info.incomplete =
                Name::new(format!("The capture {flaw}: only its start was read."));
        }
        None => {}
    }
    Ok(profile)
}

/// Reads only the first info block. Its duration is 0 if the capture was streamed while recording.
pub fn read_first_info(input: impl Read) -> Result<Info> {
    let mut blocks = Blocks::open(input)?;
    ensure!(
        matches!(blocks.next()?, Block::Whole(INFO)),
        "the capture is truncated or damaged in its first block"
    );
    serde_json::from_slice(&blocks.raw).context("the capture's first block is malformed")
}

enum Block {
    Whole(u8),
    Cut,
    Damaged,
}

struct Blocks<R> {
    input: R,
    position: usize,
    decompressor: Decompressor<'static>,
    packed: Vec<u8>,
    raw: Vec<u8>,
}

impl<R: Read> Blocks<R> {
    fn open(mut input: R) -> Result<Self> {
        let mut header = Vec::new();
        input.by_ref().take(12).read_to_end(&mut header)?;
        let version = header
            .strip_prefix(MAGIC)
            .and_then(|rest| rest.try_into().ok());
        let version =
            u32::from_le_bytes(version.context("the capture's header is truncated")?);
        ensure!(
            version == VERSION,
            "it is a capture of format {version}, and this sysprof-rs reads format {VERSION}: {}",
            if version > VERSION {
                "use a newer sysprof-rs"
            } else {
                "it is damaged"
            }
        );
        Ok(Self {
            input,
            position: header.len(),
            decompressor: Decompressor::new()?,
            packed: Vec::new(),
            raw: Vec::new(),
        })
    }

    fn fill(&mut self, size: usize) -> Result<bool> {
        self.packed.clear();
        self.position += (self.input.by_ref().take(size as u64)).read_to_end(&mut self.packed)?;
        Ok(self.packed.len() == size)
    }

    /// Decompresses the next block into `raw`.
    fn next(&mut self) -> Result<Block> {
        if !self.fill(BLOCK_HEADER_BYTES)? {
            return Ok(Block::Cut);
        }
        let kind = self.packed[0];
        let fields = self.packed[1..].as_chunks().0;
        let [packed, raw, checksum] = [0, 1, 2].map(|field| u32::from_le_bytes(fields[field]));
        let mut crc = crc32fast::Hasher::new();
        crc.update(&self.packed[..BLOCK_HEADER_BYTES - 4]);
        if packed.max(raw) as usize > MAX_BLOCK_BYTES {
            return Ok(Block::Damaged);
        }
        if !self.fill(packed as usize)? {
            return Ok(Block::Cut);
        }
        crc.update(&self.packed);
        if crc.finalize() != checksum {
            return Ok(Block::Damaged);
        }
        self.raw.clear();
        self.raw.reserve(raw as usize);
        Ok(
            match self
                .decompressor
                .decompress_to_buffer(&self.packed, &mut self.raw)
            {
                Ok(size) if size == raw as usize => Block::Whole(kind),
                _ => Block::Damaged,
            },
        )
    }
}

#[derive(Default)]
struct Reader {
    profile: Profile,
    totals: Option<Totals>,
    depths: Vec<u16>,
    sources: Vec<Name>,
    /// Number of locations whose frames have been read.
    named: usize,
    latest: u64,
    /// Memory limit for the profile, in bytes.
    room: usize,
    taken: usize,
}

impl Reader {
    fn block(&mut self, kind: u8, mut input: In<'_>) -> Result<()> {
        self.charge(input.0.len() as u64, 1)?;
        match kind {
            INFO => {
                let info: Info = serde_json::from_slice(input.0)?;
                let events = &self.profile.info.events;
                ensure!(
                    (1..=255).contains(&info.events.len()),
                    "it has no events or too many"
                );
                ensure!(
                    events.is_empty() || events.len() == info.events.len(),
                    "its events change"
                );
                self.profile.info = info;
            }
            DATA => {
                self.threads_and_files(&mut input)?;
                self.locations_and_stacks(&mut input)?;
                self.samples(input)?;
            }
            NAMES => {
                while !input.0.is_empty() {
                    self.names(&mut input)?;
                }
            }
            END => {
                ensure!(!self.profile.info.events.is_empty(), "it has no events");
                for file in &mut self.profile.files {
                    file.symbol_status = input.choice(&NAMINGS)?;
                }
            }
            PROCESSES => {
                let count = self.charge(input.number()?, 2 * size_of::<Process>())?;
                processes::read_processes(input, count, &mut self.profile)?;
            }
            // Wake-ups are useless without the samples' timestamps.
            WAKES if self.totals.is_none() => {
                let count = self.charge(input.number()?, size_of::<Wake>())?;
                processes::read_wakes(input, count, &mut self.profile)?;
            }
            // Skip unknown blocks: a later release may add optional kinds.
            _ => {}
        }
        Ok(())
    }

    /// Charges `count` entries of `size` bytes against the memory limit, and returns `count`.
    fn charge(&mut self, count: u64, size: usize) -> Result<usize> {
        let count = usize::try_from(count).unwrap_or(usize::MAX);
        self.taken = self.taken.saturating_add(count.saturating_mul(size));
        ensure!(
            self.taken <= self.room,
            "it expands to over {MAX_GROWTH} times its size, which is the limit"
        );
        Ok(count)
    }

    fn threads_and_files(&mut self, input: &mut In<'_>) -> Result<()> {
        for _ in 0..self.charge(input.number()?, 2 * size_of::<Thread>())? {
            self.profile.threads.push(Thread {
                pid: input.small()?,
                tid: input.small()?,
                process: input.name()?,
                name: input.name()?,
                process_id: None,
            });
        }
        for _ in 0..self.charge(input.number()?, size_of::<File>())? {
            let kind = input.choice(&FILE_KINDS)?;
            let mut file = File {
                kind,
                symbol_status: input.choice(&NAMINGS)?,
                path: OsStr::from_bytes(input.bytes()?).into(),
                build_id: input.bytes()?.into(),
                stamp: Stamp::from_numbers(kind, [input.number()?, input.number()?]),
                segments: Vec::new(),
            };
            for _ in 0..input.index(257)? {
                self.charge(1, size_of::<Segment>())?;
                file.segments.push(Segment {
                    offset: input.number()?,
                    size: input.number()?,
                    address: input.number()?,
                });
            }
            crate::profile::python::restore(&mut file);
            self.profile.files.push(file);
        }
        Ok(())
    }

    fn locations_and_stacks(&mut self, input: &mut In<'_>) -> Result<()> {
        for _ in 0..self.charge(input.number()?, size_of::<Location>())? {
            self.profile.locations.push(Location {
                file: FileId(input.index(self.profile.files.len())?),
                offset: input.number()?,
                frames: Vec::new(),
            });
        }
        let count = self.charge(input.number()?, 2 * size_of::<Node>())?;
        let (stacks, first) = (&mut self.profile.stacks, self.depths.len());
        ensure!(
            first.saturating_add(count) < u32::MAX as usize - 2,
            "it has too many stacks"
        );
        for id in first..first + count {
            let parent = match input.index(id + 2)? {
                0 => StackId::from_ordinal(id as u32),
                number => StackId::from_ordinal(number - 1),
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

    fn samples(&mut self, mut stacks: In<'_>) -> Result<()> {
        let count = self.charge(stacks.number()?, size_of::<Sample>())?;
        let (mut times, mut contexts) = (In(stacks.bytes()?), In(stacks.bytes()?));
        let profile = &mut self.profile;
        let mut sample = Sample::new(ThreadId(0), EMPTY_STACK);
        let mut highest = 0;
        for place in 0..count {
            let step = times.number()?;
            sample.time = sample.time.wrapping_add(unzigzag(step >> 1));
            if step & 1 == 1 || place == 0 {
                sample.thread = ThreadId(contexts.index(profile.threads.len())?);
                sample.cpu = contexts.small()?;
                sample.event = contexts.index(profile.info.events.len())? as u8;
                sample.end = contexts.choice(&STACK_ENDS)?;
                sample.count = contexts.small()?;
                sample.weight = contexts.number()?;
                sample.bytes = contexts.number()?;
            }
            let number = stacks.number()?;
            let mut stack = number >> 1;
            if number & 1 == 1 {
                highest += stack;
                stack = highest;
            }
            sample.stack = StackId::from_ordinal(checked_index(stack, profile.stacks.len() + 1)?);
            self.latest = self.latest.max(sample.time);
            match &mut self.totals {
                Some(totals) => totals.add(&sample),
                None => profile.samples.push(sample),
            }
        }
        Ok(())
    }

    /// Reads the frames of the next location.
    fn names(&mut self, input: &mut In<'_>) -> Result<()> {
        let location = checked_index(self.named as u64, self.profile.locations.len())?;
        let count = input.index(usize::from(MAX_DEPTH))?;
        let mut frames = Vec::with_capacity(self.charge(count.into(), 3 * size_of::<Frame>())?);
        let functions = &mut self.profile.functions;
        for _ in 0..count {
            let number = input.number()?;
            if number >> 1 == 0 {
                functions.push(Function {
                    name: input.name()?,
                    file: FileId(input.index(self.profile.files.len())?),
                    named: input.number()? != 0,
                });
            }
            let back = checked_index((number >> 1).saturating_sub(1), functions.len())?;
            let source = match input.index(self.sources.len() + 2)? as usize {
                0 => None,
                1 => {
                    self.sources.push(input.name()?);
                    self.sources.last()
                }
                known => self.sources.get(known - 2),
            };
            frames.push(Frame {
                function: FunctionId(functions.len() as u32 - 1 - back),
                inlined: number & 1 == 1,
                source: source
                    .map(|path| input.small().map(|line| (path.clone(), line)))
                    .transpose()?,
            });
        }
        self.profile.locations[location as usize].frames = frames;
        self.named += 1;
        Ok(())
    }
}
