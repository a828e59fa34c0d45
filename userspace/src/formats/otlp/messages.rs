//! The subset of OTLP's `profiles.proto` and service messages that the exporter uses. Fields ending
//! in `index` or `indices` refer to tables of the [`Dictionary`].

use prost::Message;

/// `ExportProfilesServiceRequest`, which has the same layout as `ProfilesData`.
#[derive(Message)]
pub struct Request {
    #[prost(message, repeated, tag = 1)]
    pub resource_profiles: Vec<ResourceProfiles>,
    #[prost(message, optional, tag = 2)]
    pub dictionary: Option<Dictionary>,
}

/// Each table begins with its type's zero value.
#[derive(Message)]
pub struct Dictionary {
    #[prost(message, repeated, tag = 1)]
    pub mapping_table: Vec<Mapping>,
    #[prost(message, repeated, tag = 2)]
    pub location_table: Vec<Location>,
    #[prost(message, repeated, tag = 3)]
    pub function_table: Vec<Function>,
    #[prost(message, repeated, tag = 4)]
    pub link_table: Vec<Link>,
    #[prost(string, repeated, tag = 5)]
    pub string_table: Vec<String>,
    #[prost(message, repeated, tag = 6)]
    pub attribute_table: Vec<Attribute>,
    #[prost(message, repeated, tag = 7)]
    pub stack_table: Vec<Stack>,
}

#[derive(Message)]
pub struct ResourceProfiles {
    #[prost(message, optional, tag = 1)]
    pub resource: Option<Resource>,
    #[prost(message, repeated, tag = 2)]
    pub scope_profiles: Vec<ScopeProfiles>,
}

#[derive(Message)]
pub struct Resource {
    #[prost(message, repeated, tag = 1)]
    pub attributes: Vec<KeyValue>,
}

#[derive(Message)]
pub struct KeyValue {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(message, optional, tag = 2)]
    pub value: Option<AnyValue>,
}

/// The fields are a `oneof`, so only one may be set.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct AnyValue {
    #[prost(string, optional, tag = 1)]
    pub string_value: Option<String>,
    #[prost(int64, optional, tag = 3)]
    pub int_value: Option<i64>,
}

#[derive(Message)]
pub struct ScopeProfiles {
    #[prost(message, optional, tag = 1)]
    pub scope: Option<Scope>,
    #[prost(message, repeated, tag = 2)]
    pub profiles: Vec<Profile>,
}

/// `InstrumentationScope`.
#[derive(Message)]
pub struct Scope {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub version: String,
}

#[derive(Message)]
pub struct Profile {
    #[prost(message, optional, tag = 1)]
    pub sample_type: Option<ValueType>,
    #[prost(message, repeated, tag = 2)]
    pub samples: Vec<Sample>,
    #[prost(fixed64, tag = 3)]
    pub time_unix_nano: u64,
    #[prost(uint64, tag = 4)]
    pub duration_nano: u64,
    #[prost(message, optional, tag = 5)]
    pub period_type: Option<ValueType>,
    #[prost(int64, tag = 6)]
    pub period: i64,
    #[prost(bytes = "vec", tag = 7)]
    pub profile_id: Vec<u8>,
    #[prost(int32, repeated, tag = 11)]
    pub attribute_indices: Vec<i32>,
}

#[derive(Message)]
pub struct ValueType {
    #[prost(int32, tag = 1)]
    pub type_strindex: i32,
    #[prost(int32, tag = 2)]
    pub unit_strindex: i32,
}

#[derive(Message)]
pub struct Sample {
    #[prost(int32, tag = 1)]
    pub stack_index: i32,
    #[prost(int32, repeated, tag = 2)]
    pub attribute_indices: Vec<i32>,
    #[prost(int64, repeated, tag = 4)]
    pub values: Vec<i64>,
}

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Mapping {
    #[prost(uint64, tag = 2)]
    pub memory_limit: u64,
    #[prost(int32, tag = 4)]
    pub filename_strindex: i32,
    #[prost(int32, repeated, tag = 5)]
    pub attribute_indices: Vec<i32>,
}

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Stack {
    /// Innermost first.
    #[prost(int32, repeated, tag = 1)]
    pub location_indices: Vec<i32>,
}

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Location {
    #[prost(int32, tag = 1)]
    pub mapping_index: i32,
    #[prost(uint64, tag = 2)]
    pub address: u64,
    /// Innermost first.
    #[prost(message, repeated, tag = 3)]
    pub lines: Vec<Line>,
    #[prost(int32, repeated, tag = 4)]
    pub attribute_indices: Vec<i32>,
}

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Line {
    #[prost(int32, tag = 1)]
    pub function_index: i32,
    #[prost(int64, tag = 2)]
    pub line: i64,
}

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Function {
    #[prost(int32, tag = 1)]
    pub name_strindex: i32,
    #[prost(int32, tag = 3)]
    pub filename_strindex: i32,
}

#[derive(Message)]
pub struct Link {
    #[prost(bytes = "vec", tag = 1)]
    pub trace_id: Vec<u8>,
    #[prost(bytes = "vec", tag = 2)]
    pub span_id: Vec<u8>,
}

/// `KeyValueAndUnit`.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Attribute {
    #[prost(int32, tag = 1)]
    pub key_strindex: i32,
    #[prost(message, optional, tag = 2)]
    pub value: Option<AnyValue>,
}

/// `ExportProfilesServiceResponse`.
#[derive(Message)]
pub struct Response {
    #[prost(message, optional, tag = 1)]
    pub partial_success: Option<PartialSuccess>,
}

#[derive(Message)]
pub struct PartialSuccess {
    #[prost(int64, tag = 1)]
    pub rejected_profiles: i64,
    #[prost(string, tag = 2)]
    pub error_message: String,
}

/// `google.rpc.Status`.
#[derive(Message)]
pub struct Status {
    #[prost(string, tag = 2)]
    pub message: String,
}
