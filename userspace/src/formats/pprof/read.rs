//! Reads a pprof profile. Each of its sample types becomes an event; its samples have no times.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use prost::Message;
use rustc_hash::FxHashMap;

use super::messages as theirs;
use crate::formats::names::{self, MAX_DEPTH, NO_BUILD_IDS};
use crate::formats::quantum::Quantum;
use crate::profile::{
    Builder, EMPTY_STACK, EventKind, File, FileId, FileKind, Frame, Function, KERNEL, Location,
    LocationId, Name, Profile, Sample, StackId, Thread, ThreadId, UNKNOWN, Unit,
};

/// The message is decoded whole. Real ones are a few megabytes.
const MAX_BYTES: u64 = 128 << 20;
/// Of samples, locations, functions and strings together: an empty one is two bytes in the file,
/// but a hundred in memory.
const MAX_ENTRIES: usize = 5_000_000;
const MAX_SAMPLE_TYPES: usize = 32;
/// Of all stacks together, with what is inlined: a location is stored once however often it is used.
const MAX_FRAMES: usize = 100_000_000;

/// The number of top-level fields in `bytes`, of which the last may be cut off; `None` if they are
/// not a profile's.
fn count_fields(mut bytes: &[u8]) -> Option<usize> {
    const NUMBER: u8 = 0;
    const BYTES: u8 = 2;
    let mut count = 0;
    while let Some(&key) = bytes.split_off_first() {
        let has_length = match (key >> 3, key & 7) {
            (1..=6 | 11 | 13, BYTES) => true,
            (7..=10 | 12..=15, NUMBER) => false,
            _ => return None,
        };
        count += 1;
        let Ok(number) = prost::decode_length_delimiter(&mut bytes) else {
            break;
        };
        if has_length && bytes.split_off(..number).is_none() {
            break;
        }
    }
    Some(count)
}

/// The format has no magic number. Text may start like it, but lacks the low bytes of its keys.
pub fn recognise(head: &[u8]) -> bool {
    head.iter().any(|&byte| byte <= 8) && count_fields(head).is_some_and(|count| count >= 2)
}

pub fn read(input: impl Read) -> Result<Profile> {
    let mut bytes = Vec::new();
    input.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "it is larger than the limit of {} MiB, unpacked",
        MAX_BYTES >> 20
    );
    // A later version may have fields of its own, and then half the size is all that is known.
    ensure!(
        count_fields(&bytes).unwrap_or(bytes.len() / 2) <= MAX_ENTRIES,
        "it has more than the limit of {MAX_ENTRIES} samples, locations, functions and strings"
    );
    let message = theirs::Profile::decode(&bytes[..]).context("it is cut short or damaged")?;
    drop(bytes);
    ensure!(
        (1..=MAX_SAMPLE_TYPES).contains(&message.sample_type.len()),
        "it has no sample types, or more than the limit of {MAX_SAMPLE_TYPES}"
    );
    let mut reader = Reader {
        message: &message,
        strings: message.string_table.iter().map(Name::new).collect(),
        builder: Builder::new(names::info("pprof")),
        mappings: message.mapping.iter().map(|it| (it.id, it)).collect(),
        functions: message.function.iter().map(|it| (it.id, it)).collect(),
        files: FxHashMap::default(),
        locations: FxHashMap::default(),
        frames: 0,
    };
    for location in &message.location {
        let ours = reader.location(location)?;
        reader.locations.insert(location.id, ours);
    }
    reader.samples()?;
    let info = &mut reader.builder.profile.info;
    info.started = u64::try_from(message.time_nanos).unwrap_or(0) / 1_000_000_000;
    for &comment in &message.comment {
        // As our own export words it.
        let comment = reader.strings.get(comment as usize);
        let lost = comment.and_then(|it| it.strip_suffix(" samples lost")?.parse().ok());
        info.losses.overrun = lost.unwrap_or(info.losses.overrun);
    }
    Ok(reader.builder.profile)
}

/// One of the values of each sample, and how it becomes a weight.
struct Column {
    index: usize,
    event: EventKind,
    multiplier: u64,
    divider: Quantum,
}

struct Reader<'a> {
    message: &'a theirs::Profile,
    strings: Vec<Name>,
    builder: Builder,
    // All by pprof's ids.
    mappings: FxHashMap<u64, &'a theirs::Mapping>,
    functions: FxHashMap<u64, &'a theirs::Function>,
    files: FxHashMap<u64, FileId>,
    locations: FxHashMap<u64, LocationId>,
    frames: usize,
}

impl Reader<'_> {
    fn string(&self, index: i64) -> Result<Name> {
        let string = self.strings.get(index as usize).cloned();
        string.context("it refers to a string that it does not hold")
    }

    fn file(&mut self, mapping: u64) -> Result<FileId> {
        if let Some(&known) = self.files.get(&mapping) {
            return Ok(known);
        }
        let theirs = self.mappings.get(&mapping);
        let path = self.string(theirs.map_or(0, |it| it.filename))?;
        let build_id = self.string(theirs.map_or(0, |it| it.build_id))?;
        let file = match &*path {
            _ if path.starts_with("[kernel") => File::new(FileKind::Kernel, KERNEL),
            _ if path.ends_with(".ko") => File::new(FileKind::Kernel, &*path),
            path if names::is_label(path) => File::new(FileKind::Label, path),
            path if path.contains("/perf-") && path.ends_with(".map") => {
                File::new(FileKind::Jit, path)
            }
            // Code with no file has a remark in its place, such as `<frozen os>`.
            path if path.ends_with(".py") || path.starts_with('<') => {
                crate::profile::python::source_file(path)
            }
            path => File {
                build_id: from_hex(&build_id).unwrap_or_default(),
                ..File::new(FileKind::Program, path)
            },
        };
        let id = self.builder.file(file);
        self.files.insert(mapping, id);
        Ok(id)
    }

    fn location(&mut self, theirs: &theirs::Location) -> Result<LocationId> {
        let file = self.file(theirs.mapping_id)?;
        let mapping = self.mappings.get(&theirs.mapping_id);
        let offset = mapping.map_or(0, |mapping| {
            let into = theirs.address.wrapping_sub(mapping.memory_start);
            into.wrapping_add(mapping.file_offset)
        });
        if theirs.line.is_empty() {
            return Ok(self.unnamed_location(file, offset));
        }
        ensure!(
            theirs.line.len() < MAX_DEPTH,
            "a location has more than the limit of {MAX_DEPTH} frames"
        );
        let mut frames = Vec::new();
        for line in theirs.line.iter().rev() {
            let function = self.functions.get(&line.function_id);
            let function = function.context("it refers to a function that it does not hold")?;
            let mut name = self.string(function.name)?;
            if name.is_empty() {
                name = Name::new(UNKNOWN);
            }
            let path = Some(self.string(function.filename)?).filter(|path| !path.is_empty());
            let number = u32::try_from(line.line).ok().filter(|&number| number > 0);
            let function = Function {
                named: !names::is_placeholder(&name),
                name,
                file,
            };
            frames.push(Frame {
                function: self.builder.function(function),
                inlined: !frames.is_empty(),
                source: path.zip(number),
            });
        }
        let locations = &mut self.builder.profile.locations;
        locations.push(Location {
            file,
            offset,
            frames,
        });
        Ok(LocationId::new(locations.len() - 1))
    }

    /// A program's address is named later, from the file on this machine.
    fn unnamed_location(&mut self, id: FileId, offset: u64) -> LocationId {
        let file = &self.builder.profile.files[id];
        match file.kind {
            FileKind::Program if file.path.is_absolute() => {
                if file.build_id.is_empty() {
                    self.builder.profile.info.note(NO_BUILD_IDS);
                }
                self.builder.location(id, offset)
            }
            FileKind::Kernel => names::locate(
                &mut self.builder,
                KERNEL.as_bytes(),
                FileKind::Kernel,
                false,
            ),
            _ => self.builder.label(UNKNOWN),
        }
    }

    /// The columns that become events, the default first, and the one that counts the samples.
    fn columns(&self) -> Result<(Vec<Column>, Option<usize>)> {
        let types = &self.message.sample_type;
        let mut columns = Vec::new();
        let mut counts = None;
        for (index, kind) in types.iter().enumerate() {
            let name = self.string(kind.r#type)?;
            if &*name == "samples" && types.len() > 1 {
                counts = Some(index);
            } else {
                columns.push(self.column(index, name, &self.string(kind.unit)?));
            }
        }
        ensure!(!columns.is_empty(), "all its sample types have one name");
        // As in pprof, the last is the default unless one is named.
        let is_default = |it: &Column| types[it.index].r#type == self.message.default_sample_type;
        let default = columns.iter().position(is_default);
        let default = default.unwrap_or(columns.len() - 1);
        columns[..=default].rotate_right(1);
        Ok((columns, counts))
    }

    fn column(&self, index: usize, name: Name, unit: &str) -> Column {
        let column = |name, unit, period_ns, multiplier, divisor| Column {
            index,
            event: EventKind {
                name,
                unit,
                period_ns,
            },
            multiplier,
            divider: Quantum::new(unit, 0, divisor, 1),
        };
        let nanoseconds: u64 = match unit {
            "nanoseconds" => 1,
            "microseconds" => 1_000,
            "milliseconds" => 1_000_000,
            "seconds" => 1_000_000_000,
            _ if &*name == "samples" => return column(name, Unit::Samples, None, 1, 1),
            "count" | "" => return column(name, Unit::Events, None, 1, 1),
            // A weight has no unit but "events", so the name carries it.
            _ => {
                return column(
                    Name::new(format!("{name}/{unit}")),
                    Unit::Events,
                    None,
                    1,
                    1,
                );
            }
        };
        let period = self.message.period;
        let is_multiple =
            |it: &theirs::Sample| it.value.get(index).is_some_and(|v| v % period == 0);
        if period > 1 && self.message.sample.iter().all(is_multiple) {
            let period_ns = (period as u64).saturating_mul(nanoseconds);
            return column(name, Unit::Samples, Some(period_ns), 1, period as u64);
        }
        column(name, Unit::Microseconds, None, nanoseconds, 1000)
    }

    fn thread(&mut self, labels: &[theirs::Label]) -> Result<ThreadId> {
        let mut thread = Thread::default();
        for label in labels {
            let text = self.string(label.str)?;
            let id = text.parse().unwrap_or(label.num as u32);
            match &*self.string(label.key)? {
                "process" | "comm" => thread.process = text,
                "thread" | "thread_name" | "thread name" => thread.name = text,
                "pid" => thread.pid = id,
                "tid" | "thread_id" | "thread id" => thread.tid = id,
                _ => {}
            }
        }
        Ok(self.builder.thread(thread))
    }

    fn stack(&mut self, locations: &[u64]) -> Result<StackId> {
        ensure!(
            locations.len() <= MAX_DEPTH,
            "a stack is deeper than the limit of {MAX_DEPTH} frames"
        );
        let mut stack = EMPTY_STACK;
        for id in locations.iter().rev() {
            let location = self.locations.get(id);
            let &location = location.context("it refers to a location that it does not hold")?;
            self.frames += self.builder.profile.locations[location].frames.len();
            stack = names::push(&mut self.builder, stack, location)?;
        }
        ensure!(
            self.frames <= MAX_FRAMES,
            "its stacks have more than the limit of {MAX_FRAMES} frames together"
        );
        Ok(stack)
    }

    fn samples(&mut self) -> Result<()> {
        let (mut columns, counts) = self.columns()?;
        for sample in &self.message.sample {
            ensure!(
                sample.value.len() == self.message.sample_type.len(),
                "a sample has more or fewer values than there are sample types"
            );
            ensure!(
                sample.value.iter().all(|&value| value >= 0),
                "it has negative values, as a difference of profiles does: \
                 give the two profiles to `sysprof-rs diff` instead"
            );
            let thread = self.thread(&sample.label)?;
            let stack = self.stack(&sample.location_id)?;
            for (event, column) in (0..).zip(&mut columns) {
                let value = sample.value[column.index] as u64;
                let weight = column.divider.take(value.saturating_mul(column.multiplier));
                let count = match column.event.unit {
                    Unit::Samples => weight,
                    _ => counts.map_or(1, |index| sample.value[index] as u64),
                };
                if weight > 0 {
                    self.builder.profile.samples.push(Sample {
                        weight,
                        count: count.try_into().unwrap_or(u32::MAX),
                        event,
                        ..Sample::new(thread, stack)
                    });
                }
            }
        }
        self.builder.profile.info.events = columns.into_iter().map(|it| it.event).collect();
        Ok(())
    }
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    let byte = |at: usize| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
    (0..text.len()).step_by(2).map(byte).collect()
}
