//! Encodes requests for Pyroscope's `push.v1.PusherService/Push` (`api/push/v1/push.proto`). Each
//! holds one pprof profile and its labels.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;

use super::pprof;
use super::server::{Part, to_identifier};
use crate::profile::ThreadLabels;
use crate::profile::name::truncate;

pub const PATH: &str = "/push.v1.PusherService/Push";
/// The server's default limit on a label value. It rejects a series that exceeds this.
const MAX_VALUE_BYTES: usize = 2048;

#[derive(Message)]
pub struct PushRequest {
    #[prost(message, repeated, tag = 1)]
    pub series: Vec<RawProfileSeries>,
}

#[derive(Message)]
pub struct RawProfileSeries {
    #[prost(message, repeated, tag = 1)]
    pub labels: Vec<LabelPair>,
    #[prost(message, repeated, tag = 2)]
    pub samples: Vec<RawSample>,
}

#[derive(Message)]
pub struct LabelPair {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub value: String,
}

#[derive(Message)]
pub struct RawSample {
    #[prost(bytes = "vec", tag = 1)]
    pub raw_profile: Vec<u8>,
    /// A UUID.
    #[prost(string, tag = 2)]
    pub id: String,
}

pub fn request(part: &Part) -> Result<Vec<u8>> {
    // Grafana expects CPU profiles under this name.
    let name = match &*part.selection.measure.name {
        "cpu" => "process_cpu".into(),
        event => to_identifier(event),
    };
    let mut zipped = GzEncoder::new(Vec::new(), Compression::new(3));
    zipped.write_all(&pprof::for_pyroscope(part))?;
    let series = vec![RawProfileSeries {
        labels: labels(&name, part.service, &part.labels),
        samples: vec![RawSample {
            raw_profile: zipped.finish()?,
            id: uuid(part.id()),
        }],
    }];
    Ok(PushRequest { series }.encode_to_vec())
}

/// Returns the labels, sorted by name and unique. User-defined labels override built-in ones.
fn labels(name: &str, service: &str, source: &ThreadLabels) -> Vec<LabelPair> {
    let labels = source.with_built_in(&[
        ("__name__", name),
        ("service_name", service),
        ("host", source.host),
        ("cgroup", source.cgroup),
        ("unit", source.unit()),
        ("container_id", source.container()),
    ]);
    let unique = BTreeMap::from_iter(
        labels
            .iter()
            .map(|&(key, value)| (to_identifier(key), value)),
    );
    let pair = |(name, value): (String, &str)| {
        let mut value = value.into();
        truncate(&mut value, MAX_VALUE_BYTES);
        LabelPair { name, value }
    };
    unique.into_iter().map(pair).collect()
}

/// Formats `id` as a version 8 (vendor-defined) UUID.
fn uuid(mut id: [u8; 16]) -> String {
    id[6] = id[6] & 0x0f | 0x80;
    id[8] = id[8] & 0x3f | 0x80;
    [0..4, 4..6, 6..8, 8..10, 10..16]
        .map(|part| hex::encode(&id[part]))
        .join("-")
}
