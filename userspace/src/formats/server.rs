//! Code shared by the OTLP and Pyroscope exporters: groups samples into series by their labels, and
//! splits each series into parts that fit the server's limits.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use sha2::{Digest, Sha256};

use super::aggregate::{Sum, add_up, sums};
use crate::analysis::Selection;
use crate::profile::{FileId, LocationId, Profile, Thread, ThreadLabels};

/// Label keys that set the service name, in OpenTelemetry's and Pyroscope's spelling.
pub const SERVICE_KEYS: [&str; 2] = ["service.name", "service_name"];

/// Half of the default burst size of Pyroscope's rate limiter. Pyroscope measures a profile as
/// uncompressed pprof, even if it is sent as OTLP, and always rejects one that exceeds the burst
/// size with status 429.
const MAX_PART_BYTES: usize = 1 << 20;
/// Pyroscope's default limit on samples per profile.
const MAX_PART_SAMPLES: usize = 16_000;
/// Spacing of parts: Pyroscope keeps one profile per series and timestamp, and queries are in ms.
const TIMESTAMP_STEP_NS: u64 = 1_000_000;

/// One profile as sent to a server: samples with the same event, service and labels.
pub struct Part<'a> {
    pub selection: &'a Selection<'a>,
    pub service: &'a str,
    pub labels: ThreadLabels<'a>,
    pub sums: Vec<Sum>,
    /// Nanoseconds since the epoch.
    pub timestamp: u64,
}

/// The thread attributes attached to each sample. Pyroscope creates a series per distinct value.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum ThreadDetail {
    ProcessName,
    /// Process and thread names.
    Names,
    /// Names, pid and tid.
    Ids,
}

/// Returns one part per event, service and label set, merging threads that are equal at `detail`.
pub fn label_series<'a>(events: &'a [Selection<'a>], detail: ThreadDetail) -> Vec<Part<'a>> {
    let mut parts = Vec::new();
    for selection in events {
        let profile = selection.profile;
        let mut groups: BTreeMap<_, (FxHashMap<_, _>, Vec<Sum>)> = BTreeMap::new();
        for sums in sums(selection).chunk_by(|a, b| a.thread == b.thread) {
            let entry = &profile.threads[sums[0].thread];
            let key = (service_name(profile, entry), profile.labels_of(entry));
            let (threads, group) = groups.entry(key).or_default();
            let identity = (
                &entry.process,
                (detail >= ThreadDetail::Names).then_some(&entry.name),
                (detail >= ThreadDetail::Ids).then_some((entry.pid, entry.tid)),
            );
            let thread = *threads.entry(identity).or_insert(sums[0].thread);
            group.extend(sums.iter().map(|&sum| Sum { thread, ..sum }));
        }
        for ((service, labels), (_, sums)) in groups {
            let mut sums = add_up(sums);
            // Sort by stack, so that the stacks in a part share frames.
            sums.sort_unstable_by_key(|sum| (sum.stack, sum.thread));
            parts.push(Part {
                selection,
                service,
                labels,
                sums,
                timestamp: profile.info.start_time().saturating_mul(1000),
            });
        }
    }
    parts
}

/// Splits series into parts that fit Pyroscope's default limits, each with a unique timestamp.
/// Returns each part with an upper bound on the bytes that it uses of the server's rate limit. The
/// split is deterministic, so a push can resume after a restart.
pub fn split(label_series: Vec<Part>) -> Vec<(Part, usize)> {
    let mut parts = Vec::new();
    for unsplit in &label_series {
        let mut rest = &unsplit.sums[..];
        while !rest.is_empty() {
            let mut size = SizeBound::default();
            let sizes = rest.iter().map(|sum| size.add(unsplit.selection, sum));
            let sizes = sizes.take(MAX_PART_SAMPLES).enumerate();
            // A sample cannot be split, so always take the first.
            let fitting = sizes.take_while(|&(index, bytes)| index == 0 || bytes <= MAX_PART_BYTES);
            let (last, bytes) = fitting.last().unwrap_or_default();
            let sums = rest[..=last].to_vec();
            rest = &rest[last + 1..];
            parts.push((Part { sums, ..*unsplit }, bytes));
        }
    }
    let count = parts.len() as u64;
    for (index, (part, _)) in (0..).zip(&mut parts) {
        // Keep timestamps within this recording, so that they don't collide with the next
        // recording's.
        let duration = part.selection.profile.info.duration.saturating_mul(1000);
        let step = (duration / count).clamp(1, TIMESTAMP_STEP_NS);
        part.timestamp = part.timestamp.saturating_add(index * step);
    }
    parts
}

/// Computes an upper bound on the pprof size of samples without encoding them.
#[derive(Default)]
struct SizeBound<'a> {
    bytes: usize,
    locations: FxHashSet<LocationId>,
    files: FxHashSet<FileId>,
    strings: FxHashSet<&'a str>,
}

impl<'a> SizeBound<'a> {
    /// Bytes for the sample types, comments and series labels.
    const HEADER: usize = 1024;
    /// Bytes per sample (with values and labels), location, mapping, or line with its function.
    const MESSAGE: usize = 48;
    /// Bytes per location id in a sample, or for a string's tag and length.
    const FIELD: usize = 3;

    /// Adds a sample and returns the new bound.
    fn add(&mut self, selection: &Selection<'a>, sum: &Sum) -> usize {
        let profile = selection.profile;
        let thread = &profile.threads[sum.thread];
        self.bytes += Self::MESSAGE;
        self.add_string(&thread.process);
        self.add_string(&thread.name);
        for id in profile.walk(sum.stack) {
            self.bytes += Self::FIELD;
            if !self.locations.insert(id) {
                continue;
            }
            self.bytes += Self::MESSAGE;
            for frame in selection.frames(id) {
                self.bytes += Self::MESSAGE;
                self.add_string(&profile.functions[frame.function].name);
                self.add_string(frame.source.as_ref().map_or("", |(path, _)| path));
            }
            let file = profile.locations[id].file;
            if self.files.insert(file) {
                let file = &profile.files[file];
                self.bytes += Self::MESSAGE + file.name().len() + 2 * file.build_id().len();
            }
        }
        Self::HEADER + self.bytes
    }

    fn add_string(&mut self, text: &'a str) {
        if self.strings.insert(text) {
            self.bytes += Self::FIELD + text.len();
        }
    }
}

impl Part<'_> {
    /// Returns a stable id, so that a server can detect retries. Command lines may hold secrets, so
    /// they are not part of the hash.
    pub fn id(&self) -> [u8; 16] {
        let info = &self.selection.profile.info;
        let total: u64 = self.sums.iter().map(|sum| sum.weight).sum();
        let fields = (
            (&info.boot_id, self.timestamp, info.duration),
            (&self.selection.measure.name, self.service, total),
            (self.labels.host, self.labels.cgroup, self.labels.labels),
        );
        let digest = Sha256::digest(serde_json::to_vec(&fields).unwrap_or_default());
        std::array::from_fn(|index| digest[index])
    }
}

/// Returns the user-defined service label, or the systemd service, or the process name. systemd
/// scopes are ignored: each login or container has its own, and would become a service.
fn service_name<'a>(profile: &'a Profile, thread: &'a Thread) -> &'a str {
    let labels = profile.labels_of(thread);
    let from_unit = labels.unit().strip_suffix(".service");
    // A container nested in its runtime's cgroup does not belong to the runtime's service.
    let from_unit = from_unit.filter(|_| labels.container().is_empty());
    // Strip the CPU from kernel thread names such as `kworker/3:1`.
    let from_comm = thread.process.split('/').next();
    let names = SERVICE_KEYS.map(|key| labels.get(key)).into_iter();
    let mut names = names.chain(from_unit).chain(from_comm);
    names
        .find(|name| !name.is_empty())
        .unwrap_or("unknown_service")
}

/// Replaces every character that is not an ASCII letter or digit with `_`.
pub fn to_identifier(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}
