//! Encodes an OTLP export request: one resource per service and cgroup, one profile per event.

use std::collections::BTreeMap;

use anyhow::Result;
use prost::Message;
use rustc_hash::FxHashMap;

use super::dictionary::{Tables, number, text};
use super::messages::{
    KeyValue, Profile, Request, Resource, ResourceProfiles, Sample, Scope, ScopeProfiles, ValueType,
};
use crate::analysis::Selection;
use crate::formats::aggregate::saturating_i64;
use crate::formats::server::{Part, SERVICE_KEYS, ThreadDetail, label_series, to_identifier};
use crate::profile::{Thread, ThreadLabels, Unit};

/// Encodes a request with all of the profile's events, unless the filter selects one.
pub fn request(selection: &Selection) -> Result<Vec<u8>> {
    let events = selection.per_event()?;
    let parts = label_series(&events, ThreadDetail::Ids);
    Ok(encode(selection, &parts, ThreadDetail::Ids))
}

/// Encodes one of the agent's requests: a size-limited part of a profile, without pids and tids.
pub fn push_request(part: &Part) -> Vec<u8> {
    encode(
        part.selection,
        std::slice::from_ref(part),
        ThreadDetail::Names,
    )
}

fn encode(selection: &Selection, parts: &[Part], detail: ThreadDetail) -> Vec<u8> {
    let mut tables = Tables::new(selection);
    let mut resources: BTreeMap<_, Vec<Profile>> = BTreeMap::new();
    for part in parts {
        let factor = match part.selection.measure.unit {
            Unit::Microseconds => 1000,
            Unit::Samples | Unit::Events => 1,
        };
        let mut attributes = FxHashMap::default();
        let sums = part.sums.iter().filter(|sum| sum.weight > 0);
        let samples = sums.map(|sum| {
            let thread = &selection.profile.threads[sum.thread];
            let attributes = (attributes.entry(sum.thread))
                .or_insert_with(|| thread_attributes(&mut tables, thread, detail));
            Sample {
                stack_index: tables.stack(sum.stack),
                attribute_indices: attributes.clone(),
                values: vec![saturating_i64(sum.weight.saturating_mul(factor))],
            }
        });
        let samples: Vec<_> = samples.collect();
        if !samples.is_empty() {
            let profiles = resources.entry((part.service, part.labels)).or_default();
            profiles.push(profile(&mut tables, part, samples));
        }
    }
    let resource_profiles = resources.into_iter().map(|((service, labels), profiles)| {
        let scope = Some(Scope {
            name: env!("CARGO_PKG_NAME").into(),
            version: env!("CARGO_PKG_VERSION").into(),
        });
        ResourceProfiles {
            resource: Some(resource(service, &labels)),
            scope_profiles: vec![ScopeProfiles { scope, profiles }],
        }
    });
    let request = Request {
        resource_profiles: resource_profiles.collect(),
        dictionary: Some(tables.into_dictionary()),
    };
    request.encode_to_vec()
}

/// Builds a `Profile`. For a clock event, values are sample counts and the period is CPU time.
/// Other events get a period of 1 in their own unit, because Pyroscope requires a period.
fn profile(tables: &mut Tables, part: &Part, samples: Vec<Sample>) -> Profile {
    let (info, measure) = (&part.selection.profile.info, &part.selection.measure);
    let event = &*to_identifier(&measure.name);
    let sample_type = match measure.unit {
        Unit::Samples => ("samples", "count"),
        Unit::Events => (event, "count"),
        Unit::Microseconds => (event, "nanoseconds"),
    };
    let (period_type, period) = match (measure.unit, measure.period_ns) {
        (Unit::Samples, Some(period)) => (("cpu", "nanoseconds"), saturating_i64(period)),
        _ => (sample_type, 1),
    };
    let lost = number(saturating_i64(info.losses.samples()));
    let lost = tables.attribute("sysprof.recording.lost_samples", lost);
    let mut value_type = |(name, unit)| ValueType {
        type_strindex: tables.string(name),
        unit_strindex: tables.string(unit),
    };
    Profile {
        sample_type: Some(value_type(sample_type)),
        samples,
        period_type: Some(value_type(period_type)),
        period,
        profile_id: part.id().into(),
        time_unix_nano: part.timestamp,
        duration_nano: info.duration.saturating_mul(1000),
        attribute_indices: vec![lost],
    }
}

fn thread_attributes(tables: &mut Tables, thread: &Thread, detail: ThreadDetail) -> Vec<i32> {
    let names = [
        ("process.executable.name", &thread.process),
        ("thread.name", &thread.name),
    ];
    let names = names.into_iter().filter(|(_, name)| !name.is_empty());
    let ids = [("process.pid", thread.pid), ("thread.id", thread.tid)];
    let ids = ids
        .into_iter()
        .filter(|&(_, id)| id != 0 && detail == ThreadDetail::Ids);
    (names.map(|(key, name)| (key, text(name))))
        .chain(ids.map(|(key, id)| (key, number(id.into()))))
        .map(|(key, value)| tables.attribute(key, value))
        .collect()
}

/// Builds the resource attributes. User-defined labels override built-in ones.
fn resource(service: &str, labels: &ThreadLabels) -> Resource {
    let unique = BTreeMap::from_iter(labels.with_built_in(&[
        (SERVICE_KEYS[0], service),
        ("host.name", labels.host),
        ("process.linux.cgroup", labels.cgroup),
        ("systemd.unit", labels.unit()),
        ("container.id", labels.container()),
    ]));
    let attribute = |(key, value): (&str, &str)| KeyValue {
        key: key.into(),
        value: Some(text(value)),
    };
    Resource {
        attributes: unique.into_iter().map(attribute).collect(),
    }
}
