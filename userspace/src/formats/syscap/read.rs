//! Reads a `.syscap` in two passes, because symbols and mappings may follow their samples.
//! Sysprof calls the file's records "frames": they are not stack frames.
//!
//! An address without an embedded symbol becomes a file offset, to be symbolized later.

use std::io::{BufRead, Seek};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use bytes::Buf;
use rustc_hash::FxHashMap;

use super::embedded::{Embedded, EmbeddedBuilder};
use super::frames::{self, Frame};
use super::{FILE_CHUNK, FORK, JITMAP, KERNEL_CONTEXT, LOG, MAP, PROCESS, SAMPLE};
use crate::code::address::Address;
use crate::code::cache::CodeCache;
use crate::formats::fields::{c_string, words};
use crate::formats::import::{DAMAGED_SAMPLES, ImportOptions};
use crate::formats::limits::Resource;
use crate::formats::symbolic;
use crate::pipeline::event::{Backing, Mapping};
use crate::pipeline::tracker::{AddressSpace, RegionContent};
use crate::profile::{
    Builder, Detail, EMPTY_STACK, File, FileKind, KERNEL, LocationId, Name, Profile, Sample,
    Thread, Totals, UNKNOWN,
};

/// `PERF_CONTEXT_MAX`: addresses from here up are context markers.
const CONTEXT_MAX: u64 = -4095i64 as u64;
/// Number of ancestors searched for mappings and a name: a fork has no MAP or PROCESS frames.
const MAX_ANCESTORS: usize = 64;

#[derive(Default)]
struct Process {
    name: Option<Name>,
    parent: Option<u32>,
    address_space: AddressSpace,
    cache: FxHashMap<ChainEntry, LocationId>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ChainEntry {
    address: u64,
    in_kernel: bool,
    /// Whether `address` is a return address.
    is_caller: bool,
}

#[derive(Default)]
struct Parser {
    builder: Builder,
    processes: FxHashMap<u32, Process>,
    build_ids: FxHashMap<Arc<Path>, Vec<u8>>,
    chain: Vec<ChainEntry>,
}

pub fn read(mut input: impl BufRead + Seek, import: &ImportOptions) -> Result<Profile> {
    let ImportOptions { detail, budget, .. } = import;
    let header = frames::header(&mut input)?;
    let mut parser = Parser {
        builder: Builder::new(symbolic::info("syscap")),
        ..Parser::default()
    };
    let (mut symbols, mut mappings) = (EmbeddedBuilder::default(), Vec::new());
    let damaged_at = frames::for_each(&mut input, |mut frame| {
        budget.spend(Resource::Records, 1)?;
        match frame.kind {
            JITMAP => {
                budget.spend(Resource::Names, frame.body.len())?;
                symbols.add_jitmap(frame.body);
            }
            FILE_CHUNK => symbols.add_chunk(frame.body, budget)?,
            MAP => mappings.extend(parser.mapping(frame.body).map(|map| (frame.pid, map))),
            PROCESS => {
                let name = &mut parser.process(frame.pid).name;
                name.get_or_insert(process_name(frame.body));
            }
            FORK => {
                if let Ok(child) = frame.body.try_get_u32_le() {
                    parser.process(child).parent = Some(frame.pid);
                }
            }
            LOG => {
                let overrun = &mut parser.builder.profile.info.losses.overrun;
                *overrun = overrun.saturating_add(lost_samples(frame.body).unwrap_or(0));
            }
            _ => {}
        }
        Ok(())
    })?;
    // This cache stays empty: every file is mapped as data, so that none is opened here.
    let mut unused_cache = CodeCache::default();
    // Preload the earliest mapping of each address, for samples that precede their MAP frame.
    for (pid, mapping) in mappings.into_iter().rev() {
        parser
            .process(pid)
            .address_space
            .map(&mapping, &mut unused_cache);
    }

    let mut embedded = symbols.finish(budget)?;
    let (mut totals, mut end_time) = (Totals::default(), 0);
    frames::for_each(&mut input, |frame| {
        match frame.kind {
            PROCESS => parser.process(frame.pid).name = Some(process_name(frame.body)),
            MAP => {
                if let Some(mapping) = parser.mapping(frame.body) {
                    let process = parser.process(frame.pid);
                    process.address_space.map(&mapping, &mut unused_cache);
                    process.cache = FxHashMap::default();
                }
            }
            SAMPLE => {
                let time = frame.time.saturating_sub(header.start) / 1000;
                end_time = end_time.max(time + 1);
                budget.spend(Resource::Tokens, frame.body.len() / 8)?;
                match (parser.sample(frame, &mut embedded), detail) {
                    (Some(sample), Detail::Totals) => totals.add(&sample),
                    (Some(sample), Detail::Timeline) => {
                        totals.samples.push(Sample { time, ..sample })
                    }
                    (None, _) => parser.builder.profile.info.note(DAMAGED_SAMPLES),
                }
                budget.check_tables(&parser.builder.profile)?;
            }
            _ => {}
        }
        Ok(())
    })?;

    let mut profile = parser.builder.profile;
    if let Some(offset) = damaged_at {
        profile.info.incomplete = Name::new(format!(
            "The file is truncated or damaged at byte {offset}: only its start was read."
        ));
    }
    profile.samples = totals.samples;
    profile.info.duration = end_time.max(header.end.saturating_sub(header.start) / 1000);
    let date = chrono::DateTime::parse_from_rfc3339(&header.date);
    let started = date.map_or(0, |it| it.timestamp().max(0) as u64);
    profile.info.started = started;
    let ended = (started > 0).then(|| started + profile.info.duration / 1_000_000);
    import.reject_rebuilt_programs(&mut profile, ended);
    Ok(profile)
}

impl Parser {
    fn process(&mut self, pid: u32) -> &mut Process {
        self.processes.entry(pid).or_default()
    }

    fn self_and_ancestors(&self, pid: u32) -> impl Iterator<Item = &Process> {
        let parent = |child: &&Process| self.processes.get(&child.parent?);
        std::iter::successors(self.processes.get(&pid), parent).take(MAX_ANCESTORS)
    }

    fn mapping(&mut self, mut body: &[u8]) -> Option<Mapping> {
        let mut fixed_fields = body.split_off(..32)?;
        let (range, offset) = (
            fixed_fields.get_u64_le()..fixed_fields.get_u64_le(),
            fixed_fields.get_u64_le(),
        );
        let path = c_string(&mut body);
        let mut backing = Backing::Anonymous;
        if path == b"[vdso]" || path.starts_with(b"/") && path != b"//anon" {
            let path: Arc<Path> = File::new(FileKind::ELF, path).path.into();
            if let Some(id) = c_string(&mut body)
                .strip_prefix(b"@")
                .and_then(|it| hex::decode(it).ok())
            {
                self.build_ids.insert(path.clone(), id);
            }
            backing = Backing::Data(path);
        }
        Some(Mapping {
            range,
            offset,
            backing,
        })
    }

    fn sample(&mut self, mut frame: Frame, embedded: &mut Embedded) -> Option<Sample> {
        let (pid, mut fixed_fields) = (frame.pid, frame.body.split_off(..8)?);
        let (count, tid) = (fixed_fields.get_u32_le() as u16, fixed_fields.get_u32_le());
        let addresses = frame.body.get(..8 * usize::from(count))?;
        let (mut in_kernel, mut is_caller) = (false, false);
        for address in words(addresses) {
            if address >= CONTEXT_MAX {
                (in_kernel, is_caller) = (address == KERNEL_CONTEXT, false);
            } else {
                self.chain.push(ChainEntry {
                    address,
                    in_kernel,
                    is_caller,
                });
                is_caller = true;
            }
        }
        let mut stack = EMPTY_STACK;
        while let Some(entry) = self.chain.pop() {
            let location = match self.process(pid).cache.get(&entry) {
                Some(&location) => location,
                None => {
                    let location = self.locate(pid, entry, embedded);
                    *self.process(pid).cache.entry(entry).or_insert(location)
                }
            };
            stack = self.builder.stack(stack, location);
        }
        let name = self
            .self_and_ancestors(pid)
            .find_map(|process| process.name.clone());
        let process = name.unwrap_or_else(|| Name::new(format!("pid {pid}")));
        let name = process.clone();
        let thread = self.builder.thread(Thread {
            process_id: None,
            pid,
            tid,
            process,
            name,
        });
        Some(Sample {
            cpu: frame.cpu.max(0) as u16,
            ..Sample::new(thread, stack)
        })
    }

    fn locate(&mut self, pid: u32, entry: ChainEntry, embedded: &mut Embedded) -> LocationId {
        let instruction = match entry.is_caller {
            true => Address::of_call(entry.address),
            false => Address(entry.address),
        };
        let name = embedded.name(pid, entry.address);
        if entry.in_kernel {
            // Later Sysprof versions list kernel symbols once, under pid 0.
            let name = (name.or_else(|| embedded.name(0, entry.address)))
                .or_else(|| embedded.kernel_symbol(instruction.0));
            let kernel = File::new(FileKind::KERNEL, KERNEL);
            return symbolic::locate_in(
                &mut self.builder,
                name.unwrap_or(Name::new(KERNEL)),
                kernel,
                false,
            );
        }
        let mapped = self
            .self_and_ancestors(pid)
            .find_map(|process| process.address_space.find(instruction));
        let Some((RegionContent::Data(path), offset)) = mapped else {
            let text = name.as_deref().unwrap_or(UNKNOWN);
            return symbolic::locate(&mut self.builder, text.as_bytes(), FileKind::ELF, false);
        };
        let build_id = self.build_ids.get(path).cloned().unwrap_or_default();
        let file = File::new(FileKind::elf(build_id), path.as_os_str().as_encoded_bytes());
        match name {
            Some(name) => symbolic::locate_in(&mut self.builder, name, file, false),
            None => {
                let file = self.builder.file(file);
                self.builder.location(file, offset.0)
            }
        }
    }
}

/// Parses a PROCESS frame, which holds the command line if Sysprof had it, otherwise the comm.
fn process_name(mut body: &[u8]) -> Name {
    let line = c_string(&mut body);
    if !line.starts_with(b"/") && !line.starts_with(b"./") {
        return Name::new(line);
    }
    let program = line.split(|&byte| byte == b' ').next().unwrap_or(line);
    File::new(FileKind::ELF, program).short_name()
}

fn lost_samples(body: &[u8]) -> Option<u64> {
    let message = str::from_utf8(c_string(&mut body.get(40..)?)).ok()?;
    message
        .strip_prefix("Lost ")?
        .strip_suffix(" samples")?
        .parse()
        .ok()
}
