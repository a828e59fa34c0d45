//! What the profile servers' formats share: the division of a profile into series, and of a series
//! into parts that a server's limits admit.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use sha2::{Digest, Sha256};

use super::sums::{Sum, sums};
use crate::analysis::Selection;
use crate::profile::{FileId, LocationId, Profile, Thread, ThreadLabels};

/// The user's labels that name the service, in OpenTelemetry's spelling and in Pyroscope's.
pub const SERVICE_KEYS: [&str; 2] = ["service.name", "service_name"];

/// Half of Pyroscope's default burst. It counts a profile as uncompressed pprof, also one that came
/// as OTLP, and answers 429 for ever to one that is larger than the burst.
const MAX_PART_BYTES: usize = 1 << 20;
/// Pyroscope's default limit for a profile.
const MAX_PART_SAMPLES: usize = 16_000;
/// Pyroscope drops all but one of a series' profiles that have the same timestamp, which its
/// queries compare in milliseconds.
const TIMESTAMP_STEP_NS: u64 = 1_000_000;

/// One profile on a server: samples of one event that have the same service and labels.
pub struct Part<'a> {
    pub selection: &'a Selection<'a>,
    pub service: &'a str,
    pub labels: ThreadLabels<'a>,
    pub sums: Vec<Sum>,
    /// Nanoseconds since 1970.
    pub timestamp: u64,
}

/// What a sample says of its thread. Pyroscope makes a series of each distinct value.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum ThreadDetail {
    ProcessName,
    /// The thread's name too.
    Names,
    /// The pid and tid too.
    Ids,
}

/// A part for each event, service and set of labels. Samples that `detail` does not tell apart
/// are merged.
pub fn series<'a>(events: &'a [Selection<'a>], detail: ThreadDetail) -> Vec<Part<'a>> {
    let mut parts = Vec::new();
    for selection in events {
        let profile = selection.profile;
        let mut groups: BTreeMap<_, (FxHashMap<_, _>, Vec<Sum>)> = BTreeMap::new();
        for sums in sums(selection).chunk_by(|a, b| a.thread == b.thread) {
            let its = &profile.threads[sums[0].thread];
            let key = (service_name(profile, its), profile.labels_of(its));
            let (threads, group) = groups.entry(key).or_default();
            let identity = (
                &its.process,
                (detail >= ThreadDetail::Names).then_some(&its.name),
                (detail >= ThreadDetail::Ids).then_some((its.pid, its.tid)),
            );
            let thread = *threads.entry(identity).or_insert(sums[0].thread);
            group.extend(sums.iter().map(|&sum| Sum { thread, ..sum }));
        }
        for ((service, labels), (_, sums)) in groups {
            parts.push(Part {
                selection,
                service,
                labels,
                sums: merge(sums),
                timestamp: profile.info.start_time().saturating_mul(1000),
            });
        }
    }
    parts
}

/// Sorts by stack, so that a part's stacks share frames, and adds up equal samples.
fn merge(mut sums: Vec<Sum>) -> Vec<Sum> {
    sums.sort_unstable_by_key(|sum| (sum.stack, sum.thread));
    sums.dedup_by(|sum, kept| {
        let is_same = (sum.stack, sum.thread) == (kept.stack, kept.thread);
        if is_same {
            kept.count = kept.count.saturating_add(sum.count);
            kept.weight = kept.weight.saturating_add(sum.weight);
            kept.bytes = kept.bytes.saturating_add(sum.bytes);
        }
        is_same
    });
    sums
}

/// Splits series into parts within Pyroscope's default limits, each with its own timestamp. With
/// each goes an upper bound on the bytes that it counts for in the server's rate limit.
///
/// The same series always give the same parts, so a push can resume after a restart.
pub fn split(series: Vec<Part>) -> Vec<(Part, usize)> {
    let mut parts = Vec::new();
    for whole in &series {
        let mut rest = &whole.sums[..];
        while !rest.is_empty() {
            let mut size = SizeBound::default();
            let sizes = rest.iter().map(|sum| size.add(whole.selection, sum));
            let sizes = sizes.take(MAX_PART_SAMPLES).enumerate();
            // A sample cannot be split, so the first is taken whatever its size.
            let fitting = sizes.take_while(|&(index, bytes)| index == 0 || bytes <= MAX_PART_BYTES);
            let (last, bytes) = fitting.last().unwrap_or_default();
            let sums = rest[..=last].to_vec();
            rest = &rest[last + 1..];
            parts.push((Part { sums, ..*whole }, bytes));
        }
    }
    let count = parts.len() as u64;
    for (index, (part, _)) in (0..).zip(&mut parts) {
        // They stay within the recording, so that none meets a timestamp of the next.
        let duration = part.selection.profile.info.duration.saturating_mul(1000);
        let step = (duration / count).clamp(1, TIMESTAMP_STEP_NS);
        part.timestamp = part.timestamp.saturating_add(index * step);
    }
    parts
}

/// An upper bound on the size of some samples as pprof, without encoding them.
#[derive(Default)]
struct SizeBound<'a> {
    bytes: usize,
    locations: FxHashSet<LocationId>,
    files: FxHashSet<FileId>,
    strings: FxHashSet<&'a str>,
}

impl<'a> SizeBound<'a> {
    /// The sample types, comments and series labels.
    const HEADER: usize = 1024;
    /// A sample with its values and labels, a location, a mapping, or a line with its function.
    const MESSAGE: usize = 48;
    /// An id in a sample's list of locations, or the tag and length of a string.
    const FIELD: usize = 3;

    /// Returns the bound with this sample.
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
                self.bytes += Self::MESSAGE + file.name().len() + 2 * file.build_id.len();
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
    /// The same each time that the part is sent, so that a server can tell a repetition. Nothing
    /// from a command line goes into it.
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

/// The user's label, or else the systemd service, or else the process's name. A scope's name is
/// made up anew for each session or container, so it would make a service of each.
fn service_name<'a>(profile: &'a Profile, thread: &'a Thread) -> &'a str {
    let labels = profile.labels_of(thread);
    let of_unit = labels.unit().strip_suffix(".service");
    // A container that is below its runtime's service is no part of that.
    let of_unit = of_unit.filter(|_| labels.container().is_empty());
    // A kernel thread is named after its CPU too, as in `kworker/3:1`.
    let of_process = thread.process.split('/').next();
    let names = SERVICE_KEYS.map(|key| labels.get(key)).into_iter();
    let mut names = names.chain(of_unit).chain(of_process);
    names
        .find(|name| !name.is_empty())
        .unwrap_or("unknown_service")
}

/// A name with only letters, digits and `_`.
pub fn identifier(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}
