//! The subset of pprof's `profile.proto` that sysprof-rs reads or writes.

use prost::Message;

#[derive(Message)]
pub struct Profile {
    #[prost(message, repeated, tag = 1)]
    pub sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = 2)]
    pub sample: Vec<Sample>,
    #[prost(message, repeated, tag = 3)]
    pub mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = 4)]
    pub location: Vec<Location>,
    #[prost(message, repeated, tag = 5)]
    pub function: Vec<Function>,
    /// Raw bytes, because some producers write invalid UTF-8.
    #[prost(bytes = "vec", repeated, tag = 6)]
    pub string_table: Vec<Vec<u8>>,
    /// This and `keep_frames` are string indices of regexes over function names.
    #[prost(int64, tag = 7)]
    pub drop_frames: i64,
    #[prost(int64, tag = 8)]
    pub keep_frames: i64,
    #[prost(int64, tag = 9)]
    pub time_nanos: i64,
    #[prost(int64, tag = 10)]
    pub duration_nanos: i64,
    #[prost(message, optional, tag = 11)]
    pub period_type: Option<ValueType>,
    #[prost(int64, tag = 12)]
    pub period: i64,
    #[prost(int64, repeated, tag = 13)]
    pub comment: Vec<i64>,
    #[prost(int64, tag = 14)]
    pub default_sample_type: i64,
}

#[derive(Clone, Copy, Message)]
pub struct ValueType {
    #[prost(int64, tag = 1)]
    pub r#type: i64,
    #[prost(int64, tag = 2)]
    pub unit: i64,
}

#[derive(Message)]
pub struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = 1)]
    pub location_id: Vec<u64>,
    #[prost(int64, repeated, tag = 2)]
    pub value: Vec<i64>,
    #[prost(message, repeated, tag = 3)]
    pub label: Vec<Label>,
}

#[derive(Message)]
pub struct Label {
    #[prost(int64, tag = 1)]
    pub key: i64,
    #[prost(int64, tag = 2)]
    pub str: i64,
    #[prost(int64, tag = 3)]
    pub num: i64,
}

#[derive(Message)]
pub struct Mapping {
    #[prost(uint64, tag = 1)]
    pub id: u64,
    #[prost(uint64, tag = 2)]
    pub memory_start: u64,
    #[prost(uint64, tag = 3)]
    pub memory_limit: u64,
    #[prost(uint64, tag = 4)]
    pub file_offset: u64,
    #[prost(int64, tag = 5)]
    pub filename: i64,
    #[prost(int64, tag = 6)]
    pub build_id: i64,
    /// If set, pprof does not try to symbolize the mapping.
    #[prost(bool, tag = 7)]
    pub has_functions: bool,
    #[prost(bool, tag = 8)]
    pub has_filenames: bool,
    #[prost(bool, tag = 9)]
    pub has_line_numbers: bool,
    #[prost(bool, tag = 10)]
    pub has_inline_frames: bool,
}

#[derive(Message)]
pub struct Location {
    #[prost(uint64, tag = 1)]
    pub id: u64,
    #[prost(uint64, tag = 2)]
    pub mapping_id: u64,
    #[prost(uint64, tag = 3)]
    pub address: u64,
    /// Innermost first.
    #[prost(message, repeated, tag = 4)]
    pub line: Vec<Line>,
}

#[derive(Message)]
pub struct Line {
    #[prost(uint64, tag = 1)]
    pub function_id: u64,
    #[prost(int64, tag = 2)]
    pub line: i64,
}

#[derive(Message)]
pub struct Function {
    #[prost(uint64, tag = 1)]
    pub id: u64,
    #[prost(int64, tag = 2)]
    pub name: i64,
    /// Left unset on export: if it equals `name`, pprof strips template arguments and parameters.
    #[prost(int64, tag = 3)]
    pub system_name: i64,
    #[prost(int64, tag = 4)]
    pub filename: i64,
}
