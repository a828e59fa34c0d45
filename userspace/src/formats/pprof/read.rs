//! Reads a pprof profile. Each sample type becomes an event. Samples have no timestamps.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use super::messages as proto;
use super::prune::prune;
use crate::code::symbols::{Symbolizer, demangle};
use crate::formats::import::ImportOptions;
use crate::formats::limits::{Budget, MAX_DEPTH, Resource};
use crate::formats::rounding::WeightRounder;
use crate::formats::symbolic;
use crate::profile::{
    Builder, EMPTY_STACK, EventKind, File, FileId, FileKind, Frame, Function, FunctionId, KERNEL,
    Language, Location, LocationId, Name, Profile, Sample, StackId, Thread, ThreadId, UNKNOWN,
    Unit, UnwindStatus,
};

/// Maximum message size, since it is decoded in memory. Real profiles are a few megabytes.
const MAX_BYTES: u64 = 128 << 20;
/// Maximum total of samples, locations, functions and strings. An empty one takes two bytes in the
/// file but a hundred in memory.
const MAX_ENTRIES: usize = 5_000_000;
const MISSING_STRING: &str = "it refers to a string that is missing";
const MAX_SAMPLE_TYPES: usize = 32;
/// Go stacks shallower than this are complete. Go truncates at 32 frames or more, depending on
/// version and profile type, and then omits a few runtime frames.
const GO_MIN_TRUNCATED_DEPTH: usize = 24;

/// Counts top-level fields, of which the last may be truncated. Returns `None` if not a `Profile`.
fn count_fields(mut bytes: &[u8]) -> Option<usize> {
    const VARINT: u8 = 0;
    const LEN: u8 = 2;
    let mut count = 0;
    while let Some(&key) = bytes.split_off_first() {
        let has_length = match (key >> 3, key & 7) {
            (1..=6 | 11 | 13, LEN) => true,
            (7..=10 | 12..=15, VARINT) => false,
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

/// Detects pprof, which has no magic number. Text may parse as fields, but has no bytes below 9.
pub fn recognise(head: &[u8]) -> bool {
    head.iter().any(|&byte| byte <= 8) && count_fields(head).is_some_and(|count| count >= 2)
}

pub fn read(input: impl Read, import: &ImportOptions) -> Result<Profile> {
    let budget = &import.budget;
    let mut bytes = Vec::new();
    input.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "it is larger than the limit of {} MiB, uncompressed",
        MAX_BYTES >> 20
    );
    budget.check(Resource::Buffered, bytes.len() as u64)?;
    // If a later version adds unknown fields, fall back to the bound of two bytes per field.
    let entries = count_fields(&bytes).unwrap_or(bytes.len() / 2);
    budget.check(Resource::Records, entries as u64)?;
    ensure!(
        entries <= MAX_ENTRIES,
        "it has more than the limit of {MAX_ENTRIES} samples, locations, functions and strings"
    );
    let message = proto::Profile::decode(&bytes[..]).context("it is truncated or damaged")?;
    drop(bytes);
    ensure!(
        (1..=MAX_SAMPLE_TYPES).contains(&message.sample_type.len()),
        "it has no sample types, or more than the limit of {MAX_SAMPLE_TYPES}"
    );
    let mut converter = Converter {
        message: &message,
        strings: message.string_table.iter().map(Name::new).collect(),
        builder: Builder::new(symbolic::info("pprof")),
        mappings: message.mapping.iter().map(|it| (it.id, it)).collect(),
        functions: message.function.iter().map(|it| (it.id, it)).collect(),
        files: FxHashMap::default(),
        locations: FxHashMap::default(),
        function_ids: FxHashMap::default(),
        budget,
    };
    for location in &message.location {
        let id = converter.location(location)?;
        converter.locations.insert(location.id, id);
        budget.check_tables(&converter.builder.profile)?;
    }
    converter.samples()?;
    let info = &mut converter.builder.profile.info;
    info.started = u64::try_from(message.time_nanos).unwrap_or(0) / 1_000_000_000;
    for &comment in &message.comment {
        // Recover the loss count from the comment that `pprof::write` adds.
        let comment = converter.strings.get(comment as usize);
        let lost = comment.and_then(|it| it.strip_suffix(" samples lost")?.parse().ok());
        info.losses.overrun = lost.unwrap_or(info.losses.overrun);
    }
    let seconds = u64::try_from(message.duration_nanos).unwrap_or(0) / 1_000_000_000;
    let ended = (info.started > 0).then_some(info.started + seconds);
    let mut profile = converter.builder.profile;
    import.reject_rebuilt_programs(&mut profile, ended);
    mark_complete_go_stacks(&mut profile);
    let pattern = |index: i64| (message.string_table.get(index as usize)).context(MISSING_STRING);
    if message.drop_frames != 0 && !pattern(message.drop_frames)?.is_empty() {
        // Symbolize first, so that the patterns also match locally resolved symbols.
        Symbolizer::new(import.search.clone()).resymbolize(&mut profile);
        let (drop, keep) = (pattern(message.drop_frames)?, pattern(message.keep_frames)?);
        prune(&mut profile, drop, keep, budget)?;
    }
    Ok(profile)
}

/// Marks Go stacks as complete if their root is a goroutine entry point. Go omits `runtime.goexit`,
/// so entry points are inferred from the stacks that are too shallow to have been truncated.
fn mark_complete_go_stacks(profile: &mut Profile) {
    let go_function = |frame: &Frame| {
        let (path, _) = frame.source.as_ref()?;
        path.ends_with(".go").then_some(frame.function)
    };
    // Per stack: its depth, and its outermost function if that is Go code.
    let mut roots: Vec<(usize, Option<FunctionId>)> = Vec::with_capacity(profile.stacks.len());
    for node in &profile.stacks {
        let frames = &profile.locations[node.location].frames;
        let (depth, root) = match roots.get(node.parent.index()) {
            Some(&of_parent) => of_parent,
            None => (0, frames.first().and_then(go_function)),
        };
        roots.push((depth + frames.len(), root));
    }
    let root = |sample: &Sample| roots.get(sample.stack.index()).copied().unwrap_or_default();
    let shallow = profile
        .samples
        .iter()
        .map(root)
        .filter(|it| it.0 < GO_MIN_TRUNCATED_DEPTH);
    let entry_points: FxHashSet<FunctionId> = shallow.filter_map(|it| it.1).collect();
    for sample in &mut profile.samples {
        if root(sample).1.is_some_and(|it| entry_points.contains(&it)) {
            sample.status = UnwindStatus::Complete;
        }
    }
}

/// A pprof sample type: its index in `Sample::value`, and how its values convert to weights.
struct Column {
    index: usize,
    event: EventKind,
    multiplier: u64,
    rounder: WeightRounder,
}

struct Converter<'a> {
    message: &'a proto::Profile,
    strings: Vec<Name>,
    builder: Builder,
    // These maps are keyed by pprof ids.
    mappings: FxHashMap<u64, &'a proto::Mapping>,
    functions: FxHashMap<u64, &'a proto::Function>,
    files: FxHashMap<u64, FileId>,
    locations: FxHashMap<u64, LocationId>,
    /// Functions by pprof id and by the file of the location that refers to them.
    function_ids: FxHashMap<(u64, FileId), FunctionId>,
    budget: &'a Budget,
}

impl Converter<'_> {
    fn string(&self, index: i64) -> Result<Name> {
        let string = self.strings.get(index as usize).cloned();
        string.context(MISSING_STRING)
    }

    fn file(&mut self, mapping: u64) -> Result<FileId> {
        if let Some(&known) = self.files.get(&mapping) {
            return Ok(known);
        }
        let entry = self.mappings.get(&mapping);
        let path = self.string(entry.map_or(0, |it| it.filename))?;
        let build_id = self.string(entry.map_or(0, |it| it.build_id))?;
        let file = match &*path {
            _ if path.starts_with("[kernel") => File::new(FileKind::KERNEL, KERNEL),
            _ if path.ends_with(".ko") => File::new(FileKind::KERNEL, &*path),
            path if symbolic::is_pseudo_frame(path) => File::new(FileKind::Pseudo, path),
            path if path.contains("/perf-") && path.ends_with(".map") => {
                File::new(FileKind::JIT, path)
            }
            // Python code without a source file has a pseudo-path such as `<frozen os>`.
            path if path.ends_with(".py") || path.starts_with('<') => {
                File::new(FileKind::runtime(Language::Python, ""), path)
            }
            path => File::new(
                FileKind::elf(hex::decode(&*build_id).unwrap_or_default()),
                path,
            ),
        };
        let id = self.builder.file(file);
        self.files.insert(mapping, id);
        Ok(id)
    }

    fn location(&mut self, entry: &proto::Location) -> Result<LocationId> {
        let file = self.file(entry.mapping_id)?;
        let mapping = self.mappings.get(&entry.mapping_id);
        let offset = mapping.map_or(0, |mapping| {
            let from_start = entry.address.wrapping_sub(mapping.memory_start);
            from_start.wrapping_add(mapping.file_offset)
        });
        if entry.line.is_empty() {
            return Ok(self.unresolved_location(file, offset));
        }
        ensure!(
            entry.line.len() < MAX_DEPTH,
            "a location has more than the limit of {MAX_DEPTH} frames"
        );
        self.budget.spend(Resource::Nodes, entry.line.len())?;
        let mut frames = Vec::with_capacity(entry.line.len());
        for line in entry.line.iter().rev() {
            let function = self.functions.get(&line.function_id);
            let &function = function.context("it refers to a function that is missing")?;
            let path = Some(self.string(function.filename)?).filter(|path| !path.is_empty());
            let number = u32::try_from(line.line).ok().filter(|&number| number > 0);
            frames.push(Frame {
                function: self.function(function, file)?,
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

    fn function(&mut self, entry: &proto::Function, file: FileId) -> Result<FunctionId> {
        if let Some(&known) = self.function_ids.get(&(entry.id, file)) {
            return Ok(known);
        }
        let mut name = self.string(entry.name)?;
        if name.is_empty() {
            name = self.string(entry.system_name)?;
        }
        if name.is_empty() {
            name = Name::new(UNKNOWN);
        } else if name.starts_with("_Z") || name.starts_with("_R") {
            name = demangle(name.as_bytes());
        }
        let has_symbol = !symbolic::is_placeholder(&name);
        let id = self.builder.function(Function {
            name,
            file,
            has_symbol,
        });
        self.function_ids.insert((entry.id, file), id);
        Ok(id)
    }

    /// Interns a location without lines. If it is in a binary, it is symbolized locally later.
    fn unresolved_location(&mut self, id: FileId, offset: u64) -> LocationId {
        let file = &self.builder.profile.files[id];
        match &file.kind {
            FileKind::Elf { .. } if file.path.is_absolute() => self.builder.location(id, offset),
            FileKind::Kernel { .. } => symbolic::locate(
                &mut self.builder,
                KERNEL.as_bytes(),
                FileKind::KERNEL,
                false,
            ),
            _ => self.builder.pseudo_frame(UNKNOWN),
        }
    }

    /// Returns the columns that become events, default first, and the `samples` column's index.
    fn columns(&mut self) -> Result<(Vec<Column>, Option<usize>)> {
        let (types, samples) = (&self.message.sample_type, &self.message.sample);
        let has_negatives = |index: usize| samples.iter().any(|it| it.value[index] < 0);
        let mut columns = Vec::new();
        let mut count_column = None;
        for (index, kind) in types.iter().enumerate() {
            let name = self.string(kind.r#type)?;
            if &*name == "samples" && types.len() > 1 {
                count_column = Some(index).filter(|_| !has_negatives(index));
            } else {
                columns.push(self.column(index, &name, &self.string(kind.unit)?));
            }
        }
        ensure!(!columns.is_empty(), "its sample types are all `samples`");
        // As in pprof, the last type is the default unless `default_sample_type` is set.
        let is_default = |it: &Column| types[it.index].r#type == self.message.default_sample_type;
        let default = columns.iter().position(is_default);
        let default = default.unwrap_or(columns.len() - 1);
        columns[..=default].rotate_right(1);
        ensure!(
            !has_negatives(columns[0].index),
            "its default sample type, {}, has negative values, as a difference of profiles does: \
             give the two profiles to `sysprof-rs diff` instead",
            columns[0].event.name
        );
        // In Go's `allocs?seconds=N` profiles, the in-use types are deltas and may be negative.
        for column in columns.extract_if(.., |it| has_negatives(it.index)) {
            let name = column.event.name;
            let note = format!("The sample type {name} has negative values, and was left out.");
            self.builder.profile.info.note(&note);
        }
        Ok((columns, count_column))
    }

    fn column(&self, index: usize, name: &str, unit: &str) -> Column {
        let column = |name: &str, unit, period_ns, multiplier, divisor| Column {
            index,
            event: EventKind::count(name, unit, period_ns),
            multiplier,
            rounder: WeightRounder::new(unit, 0, divisor, 1),
        };
        let unit_ns: u64 = match unit {
            "nanoseconds" => 1,
            "microseconds" => 1_000,
            "milliseconds" => 1_000_000,
            "seconds" => 1_000_000_000,
            _ if name == "samples" => return column(name, Unit::Samples, None, 1, 1),
            "count" | "" => return column(name, Unit::Events, None, 1, 1),
            // `Unit` cannot represent other units, so append the unit to the event's name.
            _ => return column(&format!("{name}/{unit}"), Unit::Events, None, 1, 1),
        };
        let period = self.message.period;
        let is_multiple = |it: &proto::Sample| it.value.get(index).is_some_and(|v| v % period == 0);
        if period > 1 && self.message.sample.iter().all(is_multiple) {
            let period_ns = (period as u64).saturating_mul(unit_ns);
            return column(name, Unit::Samples, Some(period_ns), 1, period as u64);
        }
        column(name, Unit::Microseconds, None, unit_ns, 1000)
    }

    fn thread(&mut self, labels: &[proto::Label]) -> Result<ThreadId> {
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
            let &location = location.context("it refers to a location that is missing")?;
            stack = self.builder.stack(stack, location);
        }
        self.budget.check_tables(&self.builder.profile)?;
        Ok(stack)
    }

    fn samples(&mut self) -> Result<()> {
        let types = self.message.sample_type.len();
        ensure!(
            self.message.sample.iter().all(|it| it.value.len() == types),
            "a sample has more or fewer values than there are sample types"
        );
        let (mut columns, count_column) = self.columns()?;
        for sample in &self.message.sample {
            let thread = self.thread(&sample.label)?;
            let stack = self.stack(&sample.location_id)?;
            for (event, column) in (0..).zip(&mut columns) {
                let value = sample.value[column.index] as u64;
                let weight = column
                    .rounder
                    .round(value.saturating_mul(column.multiplier));
                let count = match column.event.unit {
                    Unit::Samples => weight,
                    _ => count_column.map_or(1, |index| sample.value[index] as u64),
                };
                if weight > 0 {
                    self.budget.spend(Resource::Records, 1)?;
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
