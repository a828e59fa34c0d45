//! pprof's `profile.proto`. The caller compresses it.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use prost::Message;
use rustc_hash::FxHashMap;

use crate::analysis::Selection;
use crate::profile::{FileId, FunctionId, LocationId, Name, ThreadId, Unit};

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = 1)]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = 2)]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = 3)]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = 4)]
    location: Vec<Location>,
    #[prost(message, repeated, tag = 5)]
    function: Vec<Function>,
    #[prost(string, repeated, tag = 6)]
    string_table: Vec<String>,
    #[prost(int64, tag = 9)]
    time_nanos: i64,
    #[prost(int64, tag = 10)]
    duration_nanos: i64,
    #[prost(message, optional, tag = 11)]
    period_type: Option<ValueType>,
    #[prost(int64, tag = 12)]
    period: i64,
    #[prost(int64, repeated, tag = 13)]
    comment: Vec<i64>,
    #[prost(int64, tag = 14)]
    default_sample_type: i64,
}

#[derive(Clone, Copy, Message)]
struct ValueType {
    #[prost(int64, tag = 1)]
    r#type: i64,
    #[prost(int64, tag = 2)]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = 1)]
    location_id: Vec<u64>,
    #[prost(int64, repeated, tag = 2)]
    value: Vec<i64>,
    #[prost(message, repeated, tag = 3)]
    label: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(int64, tag = 1)]
    key: i64,
    #[prost(int64, tag = 2)]
    str: i64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 3)]
    memory_limit: u64,
    #[prost(int64, tag = 5)]
    filename: i64,
    #[prost(int64, tag = 6)]
    build_id: i64,
    /// Keeps pprof from looking for names itself.
    #[prost(bool, tag = 7)]
    has_functions: bool,
    #[prost(bool, tag = 8)]
    has_filenames: bool,
    #[prost(bool, tag = 9)]
    has_line_numbers: bool,
    #[prost(bool, tag = 10)]
    has_inline_frames: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    mapping_id: u64,
    #[prost(uint64, tag = 3)]
    address: u64,
    /// Innermost first.
    #[prost(message, repeated, tag = 4)]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = 1)]
    function_id: u64,
    #[prost(int64, tag = 2)]
    line: i64,
}

/// It has no `system_name`: given one equal to `name`, pprof strips what is in `<>` and `()`.
#[derive(Message)]
struct Function {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(int64, tag = 2)]
    name: i64,
    #[prost(int64, tag = 4)]
    filename: i64,
}

struct Writer<'a> {
    selection: &'a Selection<'a>,
    message: Profile,
    strings: FxHashMap<String, i64>,
    /// By our id, pprof's; none if all its frames are hidden.
    locations: FxHashMap<LocationId, Option<u64>>,
    mappings: FxHashMap<FileId, u64>,
    functions: FxHashMap<(FunctionId, Option<&'a Name>), u64>,
}

pub fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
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

    let mut sums: BTreeMap<_, [u64; 3]> = BTreeMap::new();
    for (sample, weight) in selection.samples() {
        let sum = sums.entry((sample.thread, sample.stack)).or_default();
        let parts = [selection.count(sample), weight, sample.bytes];
        *sum = [0, 1, 2].map(|index| sum[index].saturating_add(parts[index]));
    }
    // Each column has a name, a unit, the sum that it shows and a factor. The last is the default.
    let mut columns = Vec::new();
    if sums.values().any(|&[_, _, bytes]| bytes > 0) {
        columns.push(("read", "bytes", 2, 1));
    }
    columns.push(("samples", "count", 0, 1));
    columns.extend(match (measure.unit, measure.period_ns) {
        (Unit::Samples, Some(period)) => Some((&*measure.name, "nanoseconds", 1, period)),
        (Unit::Samples, None) => None,
        (Unit::Events, _) => Some((&*measure.name, "count", 1, 1)),
        (Unit::Microseconds, _) => Some((&*measure.name, "microseconds", 1, 1)),
    });
    for &(name, unit, _, factor) in &columns {
        let (r#type, unit) = (writer.string(name), writer.string(unit));
        let message = &mut writer.message;
        message.sample_type.push(ValueType { r#type, unit });
        message.period_type = Some(ValueType { r#type, unit });
        message.period = signed(factor);
        message.default_sample_type = r#type;
    }

    for ((thread, stack), sum) in sums {
        let value = |&(_, _, index, factor): &(_, _, usize, u64)| sum[index].saturating_mul(factor);
        let sample = Sample {
            location_id: profile
                .walk(stack)
                .filter_map(|id| writer.location(id))
                .collect(),
            value: columns.iter().map(value).map(signed).collect(),
            label: writer.labels(thread),
        };
        writer.message.sample.push(sample);
    }
    let info = &profile.info;
    let lost = format!("{} samples lost", info.losses.samples());
    let comments = [&*info.target, &lost]
        .into_iter()
        .chain(info.notes.iter().map(|n| &**n));
    for comment in comments.filter(|comment| !comment.is_empty()) {
        let comment = writer.string(comment);
        writer.message.comment.push(comment);
    }
    writer.message.time_nanos = signed(info.started.saturating_mul(1_000_000_000));
    writer.message.duration_nanos = signed(info.duration.saturating_mul(1000));
    Ok(out.write_all(&writer.message.encode_to_vec())?)
}

fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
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

    fn labels(&mut self, thread: ThreadId) -> Vec<Label> {
        let thread = &self.selection.profile.threads[thread];
        let (pid, tid) = (thread.pid.to_string(), thread.tid.to_string());
        let labels = [
            ("process", &*thread.process),
            ("thread", &*thread.name),
            ("pid", if thread.pid == 0 { "" } else { &pid }),
            ("tid", if thread.tid == 0 { "" } else { &tid }),
        ];
        (labels.iter().filter(|(_, text)| !text.is_empty()))
            .map(|(key, text)| Label {
                key: self.string(key),
                str: self.string(text),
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
                line: frame.source.as_ref().map_or(0, |source| source.1.into()),
            })
            .collect();
        let new = (!line.is_empty()).then(|| {
            let ours = &selection.profile.locations[id];
            let location = Location {
                id: self.message.location.len() as u64 + 1,
                mapping_id: self.mapping(ours.file),
                address: ours.offset,
                line,
            };
            self.message.location.push(location);
            self.message.location.len() as u64
        });
        self.locations.insert(id, new);
        new
    }

    /// Addresses are file offsets, so every mapping starts at zero.
    fn mapping(&mut self, id: FileId) -> u64 {
        if let Some(&known) = self.mappings.get(&id) {
            return known;
        }
        let file = &self.selection.profile.files[id];
        let build_id = crate::code::symbols::hex(&file.build_id);
        let new = self.mappings.len() as u64 + 1;
        let mapping = Mapping {
            id: new,
            memory_limit: u64::MAX,
            filename: self.string(&file.name()),
            build_id: self.string(&build_id),
            has_functions: true,
            has_filenames: true,
            has_line_numbers: true,
            has_inline_frames: true,
        };
        self.message.mapping.push(mapping);
        self.mappings.insert(id, new);
        new
    }

    fn function(&mut self, id: FunctionId, source: Option<&'a Name>) -> u64 {
        if let Some(&known) = self.functions.get(&(id, source)) {
            return known;
        }
        let new = self.functions.len() as u64 + 1;
        let function = Function {
            id: new,
            name: self.string(&self.selection.profile.functions[id].name),
            filename: self.string(source.map_or("", |path| path)),
        };
        self.message.function.push(function);
        self.functions.insert((id, source), new);
        new
    }
}
