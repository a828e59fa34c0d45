//! A mock Pyroscope server for tests, on loopback and with a manual clock.
//!
//! It accepts both protocols and enforces Pyroscope's default limits. Like the real server, it
//! converts OTLP to pprof, rate-limits before validating, accepts or rejects each profile in a
//! request individually, and does not deduplicate.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use flate2::read::GzDecoder;
use prost::Message;

use crate::formats::otlp::messages as otlp;
use crate::formats::pprof::messages as pprof;
use crate::formats::pyroscope::{self, PushRequest};

pub const BURST_BYTES: f64 = (2 << 20) as f64;
pub const BYTES_PER_SECOND: f64 = (4 << 20) as f64;
pub const MAX_SAMPLES: usize = 16_000;

pub type Labels = BTreeMap<String, String>;
/// Sample values keyed by service, sample type, process and stack.
pub type Totals = BTreeMap<(String, String, String, String), u64>;

/// An injected failure. Given a profile's service name, it may return a reply, which the server
/// then sends instead of storing the profile.
pub type Fault = Box<dyn FnMut(&str) -> Option<Reply> + Send>;

#[derive(Clone, Copy)]
pub enum Reply {
    Status(u16),
    LoginPage,
    HangUp,
}

#[derive(Default)]
pub struct MockServer {
    pub now: Duration,
    pub fault: Option<Fault>,
    /// A larger body gets 413 before it is read.
    pub max_body: Option<usize>,
    /// When the rate limiter's token bucket will be full again.
    pub refilled_at: Duration,
    pub totals: Totals,
    /// The distinct label sets seen. Pyroscope stores one time series for each.
    pub series: BTreeSet<Labels>,
    pub bodies: Vec<Vec<u8>>,
    pub rate_limited: usize,
    /// Profiles that Pyroscope would drop for sharing a series and millisecond with another.
    pub n_duplicates: usize,
    pub stored_bytes: usize,
    pub stored_samples: usize,
    series_times: BTreeSet<(Labels, i64)>,
}

impl MockServer {
    pub fn start() -> (Arc<Mutex<Self>>, String) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let mock = Arc::new(Mutex::new(Self::default()));
        let shared = mock.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                shared.lock().unwrap().serve(&stream.unwrap());
            }
        });
        (mock, url)
    }

    fn serve(&mut self, mut stream: &TcpStream) {
        let mut input = BufReader::new(stream);
        let lines = input.by_ref().lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let length = head
            .iter()
            .find_map(|it| it.strip_prefix("content-length: "));
        let mut body = vec![0; length.unwrap().parse().unwrap()];
        let reply = if self.max_body.is_some_and(|max| body.len() > max) {
            Reply::Status(413)
        } else {
            input.read_exact(&mut body).unwrap();
            let profiles = if head[0].contains(pyroscope::PATH) {
                from_push(&body)
            } else {
                from_otlp(&unzip(&body))
            };
            self.bodies.push(body);
            let failures =
                (profiles.into_iter()).filter_map(|(labels, it)| self.ingest(labels, &it));
            failures.last().unwrap_or(Reply::Status(200))
        };
        let (status, kind, text) = match reply {
            Reply::Status(status) => (status, "application/proto", ""),
            Reply::LoginPage => (200, "text/html", "<h1>Sign in</h1>"),
            Reply::HangUp => return,
        };
        let response = format!(
            "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Type: {kind}\r\n\
             Content-Length: {}\r\n\r\n{text}",
            text.len()
        );
        stream.write_all(response.as_bytes()).unwrap();
    }

    /// Stores a profile and returns `None`, or returns the reply that rejects it.
    fn ingest(&mut self, labels: Labels, profile: &pprof::Profile) -> Option<Reply> {
        let service = &labels["service_name"];
        if let Some(reply) = self.fault.as_mut().and_then(|fault| fault(service)) {
            return Some(reply);
        }
        let label_bytes = labels.iter().map(|(key, value)| key.len() + value.len());
        let bytes = profile.encoded_len() + label_bytes.sum::<usize>();
        let cost = Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND);
        let refilled_at = self.refilled_at.max(self.now) + cost;
        if (refilled_at - self.now).as_secs_f64() * BYTES_PER_SECOND > BURST_BYTES {
            self.rate_limited += 1;
            return Some(Reply::Status(429));
        }
        self.refilled_at = refilled_at;
        if profile.sample.len() > MAX_SAMPLES {
            return Some(Reply::Status(400));
        }
        if profile.period_type.is_none() || profile.period == 0 {
            return Some(Reply::Status(500));
        }
        self.stored_bytes += bytes;
        self.stored_samples += profile.sample.len();

        let text = |index: i64| str::from_utf8(&profile.string_table[index as usize]).unwrap();
        let function = |&id: &u64| {
            let line = &profile.location[id as usize - 1].line[0];
            text(profile.function[line.function_id as usize - 1].name)
        };
        let kind = profile.sample_type.last().unwrap();
        let mut label_sets = BTreeSet::new();
        for sample in &profile.sample {
            let sample_labels = sample
                .label
                .iter()
                .map(|it| (text(it.key).into(), text(it.str).into()));
            let sample_labels: Labels = sample_labels.collect();
            let process = sample_labels
                .get("process")
                .or(sample_labels.get("process.executable.name"));
            let stack: Vec<_> = sample.location_id.iter().map(function).collect();
            let value = *sample.value.last().unwrap() as u64;
            let (kind, nanoseconds) = match (text(kind.r#type), text(kind.unit)) {
                ("samples", "count") => ("cpu", value * profile.period as u64),
                (kind, "microseconds") => (kind, value * 1000),
                (kind, _) => (kind, value),
            };
            let key = (
                service.clone(),
                kind.into(),
                process.unwrap().clone(),
                stack.join(";"),
            );
            *self.totals.entry(key).or_default() += nanoseconds;
            label_sets.insert(sample_labels);
        }
        for mut series in label_sets {
            series.extend(labels.clone());
            series.insert("__type__".into(), text(kind.r#type).into());
            self.series.insert(series.clone());
            let is_new = self
                .series_times
                .insert((series, profile.time_nanos / 1_000_000));
            self.n_duplicates += usize::from(!is_new);
        }
        None
    }
}

fn unzip(bytes: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    GzDecoder::new(bytes).read_to_end(&mut plain).unwrap();
    plain
}

fn from_push(body: &[u8]) -> Vec<(Labels, pprof::Profile)> {
    let mut profiles = Vec::new();
    for series in PushRequest::decode(body).unwrap().series {
        let labels: Labels = (series.labels.into_iter().map(|it| (it.name, it.value))).collect();
        for sample in series.samples {
            let profile = pprof::Profile::decode(&*unzip(&sample.raw_profile)).unwrap();
            profiles.push((labels.clone(), profile));
        }
    }
    profiles
}

fn value_text(value: &Option<otlp::AnyValue>) -> String {
    let value = value.clone().unwrap_or_default();
    let number = value.int_value.map(|it| it.to_string());
    value.string_value.or(number).unwrap_or_default()
}

fn from_otlp(body: &[u8]) -> Vec<(Labels, pprof::Profile)> {
    let request = otlp::Request::decode(body).unwrap();
    let tables = request.dictionary.unwrap();
    let link = &tables.link_table[0];
    assert!(link.trace_id == [0; 16] && link.span_id == [0; 8]);
    let mut profiles = Vec::new();
    for resource in request.resource_profiles {
        let attributes = resource.resource.unwrap().attributes.into_iter();
        let mut labels: Labels = attributes
            .map(|it| (it.key, value_text(&it.value)))
            .collect();
        labels.insert("service_name".into(), labels["service.name"].clone());
        for profile in resource.scope_profiles.iter().flat_map(|it| &it.profiles) {
            profiles.push((labels.clone(), to_pprof(profile, &tables)));
        }
    }
    profiles
}

/// Converts to pprof: each sample gets its own copy of its stack, and one label per attribute.
fn to_pprof(profile: &otlp::Profile, tables: &otlp::Dictionary) -> pprof::Profile {
    let value_type = |it: &otlp::ValueType| pprof::ValueType {
        r#type: it.type_strindex.into(),
        unit: it.unit_strindex.into(),
    };
    let label = |&index: &i32| pprof::Label {
        key: tables.attribute_table[index as usize].key_strindex.into(),
        str: tables.string_table.len() as i64 + i64::from(index),
        num: 0,
    };
    let sample = |sample: &otlp::Sample| {
        let stack = &tables.stack_table[sample.stack_index as usize].location_indices;
        pprof::Sample {
            location_id: stack.iter().map(|&it| it as u64).collect(),
            value: sample.values.clone(),
            label: sample.attribute_indices.iter().map(label).collect(),
        }
    };
    let line = |line: &otlp::Line| pprof::Line {
        function_id: line.function_index as u64,
        line: line.line,
    };
    let location = |(id, it): (u64, &otlp::Location)| pprof::Location {
        id,
        mapping_id: it.mapping_index as u64,
        address: it.address,
        line: it.lines.iter().map(line).collect(),
    };
    let function = |(id, it): (u64, &otlp::Function)| pprof::Function {
        id,
        name: it.name_strindex.into(),
        filename: it.filename_strindex.into(),
        ..pprof::Function::default()
    };
    let locations = (0..).zip(&tables.location_table).skip(1);
    let functions = (0..).zip(&tables.function_table).skip(1);
    let values = tables
        .attribute_table
        .iter()
        .map(|it| value_text(&it.value));
    let strings = tables.string_table.iter().cloned().chain(values);
    pprof::Profile {
        sample_type: profile.sample_type.iter().map(value_type).collect(),
        sample: profile.samples.iter().map(sample).collect(),
        location: locations.map(location).collect(),
        function: functions.map(function).collect(),
        string_table: strings.map(String::into_bytes).collect(),
        time_nanos: profile.time_unix_nano as i64,
        period_type: profile.period_type.as_ref().map(value_type),
        period: profile.period,
        ..pprof::Profile::default()
    }
}
