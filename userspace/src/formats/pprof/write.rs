//! Writes a pprof profile. The caller compresses it.

use std::io::Write;

use anyhow::Result;
use prost::Message;
use rustc_hash::FxHashMap;

use super::messages::{Function, Label, Line, Location, Mapping, Profile, Sample, ValueType};
use crate::analysis::Selection;
use crate::formats::aggregate::{Sum, saturating_i64, sums};
use crate::formats::server::{Part, to_identifier};
use crate::profile::{FileId, FunctionId, LocationId, Name, ThreadId, Unit};

struct Writer<'a> {
    selection: &'a Selection<'a>,
    message: Profile,
    strings: FxHashMap<String, i64>,
    /// pprof ids by sysprof id; `None` if all of the location's frames are hidden.
    locations: FxHashMap<LocationId, Option<u64>>,
    mappings: FxHashMap<FileId, u64>,
    functions: FxHashMap<(FunctionId, Option<&'a Name>), u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Consumer {
    Pprof,
    /// Pyroscope creates a series per label set, so the thread, pid and tid labels are omitted.
    Pyroscope,
}

pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let info = &selection.profile.info;
    let timestamp = info.start_time().saturating_mul(1000);
    let bytes = encode(selection, &sums(selection), timestamp, Consumer::Pprof);
    Ok(out.write_all(&bytes)?)
}

pub fn for_pyroscope(part: &Part) -> Vec<u8> {
    encode(
        part.selection,
        &part.sums,
        part.timestamp,
        Consumer::Pyroscope,
    )
}

fn encode(selection: &Selection, sums: &[Sum], timestamp: u64, consumer: Consumer) -> Vec<u8> {
    let (profile, measure) = (selection.profile, &selection.measure);
    let mut writer = Writer {
        selection,
        message: Profile::default(),
        strings: FxHashMap::default(),
        locations: FxHashMap::default(),
        mappings: FxHashMap::default(),
        functions: FxHashMap::default(),
    };
    writer.string("");
    // pprof treats the first mapping as the main binary, and shows it in report headers.
    if consumer == Consumer::Pprof
        && let Some(program) = main_program(selection)
    {
        writer.mapping(program);
    }

    // Pyroscope rejects `-` in a sample type, and uses `:` as a separator.
    let event = match consumer {
        Consumer::Pprof => measure.name.to_string(),
        Consumer::Pyroscope => to_identifier(&measure.name),
    };
    // Each column is (type, unit, index into [count, weight, bytes], factor). The last column is
    // the default.
    let mut columns = Vec::new();
    if sums.iter().any(|sum| sum.bytes > 0) {
        columns.push(("read", "bytes", 2, 1));
    }
    columns.push(("samples", "count", 0, 1));
    columns.extend(match (measure.unit, measure.period_ns) {
        (Unit::Samples, Some(period)) => Some((&*event, "nanoseconds", 1, period)),
        (Unit::Samples, None) => None,
        (Unit::Events, _) => Some((&*event, "count", 1, 1)),
        (Unit::Microseconds, _) => Some((&*event, "microseconds", 1, 1)),
    });
    for &(name, unit, _, factor) in &columns {
        let (r#type, unit) = (writer.string(name), writer.string(unit));
        let message = &mut writer.message;
        message.sample_type.push(ValueType { r#type, unit });
        message.period_type = Some(ValueType { r#type, unit });
        message.period = saturating_i64(factor);
        message.default_sample_type = r#type;
    }

    for sum in sums {
        let Sum { thread, stack, .. } = *sum;
        let sum = [sum.count, sum.weight, sum.bytes];
        let value = |&(_, _, index, factor): &(_, _, usize, u64)| sum[index].saturating_mul(factor);
        let sample = Sample {
            location_id: profile
                .walk(stack)
                .filter_map(|id| writer.location(id))
                .collect(),
            value: columns.iter().map(value).map(saturating_i64).collect(),
            label: writer.labels(thread, consumer),
        };
        writer.message.sample.push(sample);
    }
    let info = &profile.info;
    let lost = format!("{} samples lost", info.losses.samples());
    let notes = info.notes.iter().map(|note| &**note);
    let comments = match consumer {
        Consumer::Pprof => [&*info.target, &lost].into_iter().chain(notes).collect(),
        // Omit the target and the notes, which may contain command lines.
        Consumer::Pyroscope => vec![&*lost],
    };
    for comment in comments.into_iter().filter(|comment| !comment.is_empty()) {
        let comment = writer.string(comment);
        writer.message.comment.push(comment);
    }
    writer.message.time_nanos = saturating_i64(timestamp);
    writer.message.duration_nanos = saturating_i64(info.duration.saturating_mul(1000));
    writer.message.encode_to_vec()
}

/// Returns the binary with the greatest inclusive weight, preferring executables to libraries.
fn main_program(selection: &Selection) -> Option<FileId> {
    let profile = selection.profile;
    // Per file: its weight and the last stack counted, so that it counts once per stack.
    let mut weights = vec![(0u64, None); profile.files.len()];
    for (stack, weight) in selection.stack_weights() {
        for location in profile.walk(stack) {
            let (sum, counted) = &mut weights[profile.locations[location].file.index()];
            if counted.replace(stack) != Some(stack) {
                *sum += weight;
            }
        }
    }
    let is_candidate = |&id: &FileId| profile.files[id].kind.is_elf() && weights[id.index()].0 > 0;
    let files = (0..profile.files.len()).map(FileId::new);
    files.filter(is_candidate).max_by_key(|&id| {
        let name = profile.files[id].short_name();
        let is_library = name.contains(".so") || name.starts_with('[');
        (!is_library, weights[id.index()].0)
    })
}

impl<'a> Writer<'a> {
    fn string(&mut self, text: &str) -> i64 {
        if let Some(&index) = self.strings.get(text) {
            return index;
        }
        let index = self.strings.len() as i64;
        self.strings.insert(text.into(), index);
        self.message.string_table.push(text.into());
        index
    }

    fn labels(&mut self, thread: ThreadId, consumer: Consumer) -> Vec<Label> {
        let thread = &self.selection.profile.threads[thread];
        let (pid, tid) = (thread.pid.to_string(), thread.tid.to_string());
        let labels = [
            ("process", &*thread.process),
            ("thread", &*thread.name),
            ("pid", if thread.pid == 0 { "" } else { &pid }),
            ("tid", if thread.tid == 0 { "" } else { &tid }),
        ];
        let labels = match consumer {
            Consumer::Pprof => &labels[..],
            Consumer::Pyroscope => &labels[..1],
        };
        (labels.iter().filter(|(_, text)| !text.is_empty()))
            .map(|(key, text)| Label {
                key: self.string(key),
                str: self.string(text),
                num: 0,
            })
            .collect()
    }

    fn location(&mut self, id: LocationId) -> Option<u64> {
        if let Some(&known) = self.locations.get(&id) {
            return known;
        }
        let selection = self.selection;
        let line: Vec<Line> = (selection.frames(id).rev())
            .map(|frame| Line {
                function_id: self.function(frame.function, frame.source.as_ref().map(|s| &s.0)),
                line: frame
                    .source
                    .as_ref()
                    .map_or(0, |original| original.1.into()),
            })
            .collect();
        let new_id = (!line.is_empty()).then(|| {
            let original = &selection.profile.locations[id];
            let location = Location {
                id: self.message.location.len() as u64 + 1,
                mapping_id: self.mapping(original.file),
                address: original.offset,
                line,
            };
            self.message.location.push(location);
            self.message.location.len() as u64
        });
        self.locations.insert(id, new_id);
        new_id
    }

    /// Interns a file's mapping. Addresses are file offsets, so every mapping starts at zero.
    fn mapping(&mut self, id: FileId) -> u64 {
        if let Some(&known) = self.mappings.get(&id) {
            return known;
        }
        let file = &self.selection.profile.files[id];
        let build_id = hex::encode(file.build_id());
        let new_id = self.mappings.len() as u64 + 1;
        let mapping = Mapping {
            id: new_id,
            memory_limit: u64::MAX,
            filename: self.string(&file.name()),
            build_id: self.string(&build_id),
            has_functions: true,
            has_filenames: true,
            has_line_numbers: true,
            has_inline_frames: true,
            ..Mapping::default()
        };
        self.message.mapping.push(mapping);
        self.mappings.insert(id, new_id);
        new_id
    }

    fn function(&mut self, id: FunctionId, source: Option<&'a Name>) -> u64 {
        if let Some(&known) = self.functions.get(&(id, source)) {
            return known;
        }
        let new_id = self.functions.len() as u64 + 1;
        let function = Function {
            id: new_id,
            name: self.string(&self.selection.profile.functions[id].name),
            system_name: 0,
            filename: self.string(source.map_or("", |path| path)),
        };
        self.message.function.push(function);
        self.functions.insert((id, source), new_id);
        new_id
    }
}
