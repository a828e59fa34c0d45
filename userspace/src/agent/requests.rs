//! Encodes a cut (the profile of one interval) as Pyroscope or OTLP push requests.
//!
//! Each request holds one profile. Pyroscope accepts or rejects profiles individually but returns a
//! single status, so retrying a request with several would duplicate the accepted ones.

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;

use crate::analysis::{Filter, Selection};
use crate::formats::server::{Part, ThreadDetail, label_series, split};
use crate::formats::{is_not_found, otlp, pyroscope};
use crate::profile::{Detail, capture};

/// Pyroscope's default per-tenant rate limit, in uncompressed bytes per second.
const RATE_LIMIT: f64 = (4 << 20) as f64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Pyroscope,
    Otlp,
}

pub struct Request {
    pub body: Vec<u8>,
    /// How long to sleep after this request to stay within the rate limit.
    pub pause: Duration,
}

impl Protocol {
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Pyroscope => pyroscope::PATH,
            Self::Otlp => otlp::PATH,
        }
    }

    pub(super) fn headers(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Pyroscope => &[
                ("content-type", "application/proto"),
                ("connect-protocol-version", "1"),
            ],
            Self::Otlp => &[
                ("content-type", "application/x-protobuf"),
                ("content-encoding", "gzip"),
            ],
        }
    }

    fn body(self, part: &Part) -> Result<Vec<u8>> {
        match self {
            // The embedded pprof profile is already compressed.
            Self::Pyroscope => pyroscope::request(part),
            Self::Otlp => {
                let mut zipped = GzEncoder::new(Vec::new(), Compression::new(3));
                zipped.write_all(&otlp::push_request(part))?;
                Ok(zipped.finish()?)
            }
        }
    }
}

/// Encodes the cut saved at `path`. Returns no requests if it is empty or was deleted.
pub fn encode(path: &Path, protocol: Protocol) -> Result<Vec<Request>> {
    let file = match File::open(path).map_err(anyhow::Error::from) {
        Err(error) if is_not_found(&error) => return Ok(Vec::new()),
        file => file?,
    };
    let mut profile = capture::read(BufReader::new(file), Detail::Totals)?;
    profile.redact_arguments();
    ensure!(profile.info.incomplete.is_empty(), "its file is damaged");
    // Test the weights, not the sample count: a thread that has been blocked since the previous
    // interval adds off-CPU time but no new sample.
    if profile.samples.iter().all(|sample| sample.weight == 0) {
        return Ok(Vec::new());
    }
    let events = Selection::new(&profile, &Filter::default())?.per_event()?;
    // Group the samples by their labels, then split each group to fit the size limits.
    let mut parts = split(match protocol {
        Protocol::Pyroscope => label_series(&events, ThreadDetail::ProcessName),
        Protocol::Otlp => label_series(&events, ThreadDetail::Names),
    });
    // With OTLP, drop the parts that hold only bytes read from disk. The OTLP encoding omits that
    // value, so they would be empty, and a Pyroscope server answers an empty OTLP request with 500.
    parts.retain(|(part, _)| {
        protocol == Protocol::Pyroscope || part.sums.iter().any(|sum| sum.weight > 0)
    });
    // Cap the pauses at half the cut's duration, or the queue might never catch up.
    let total = parts.iter().map(|&(_, bytes)| bytes as f64).sum::<f64>();
    let seconds = (total / RATE_LIMIT).min(profile.info.duration as f64 / 2e6);
    let request = |(part, bytes): &(Part, usize)| {
        Ok(Request {
            body: protocol.body(part)?,
            pause: Duration::from_secs_f64(seconds * *bytes as f64 / total),
        })
    };
    parts.iter().map(request).collect()
}
