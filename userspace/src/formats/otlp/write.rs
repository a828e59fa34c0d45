//! Writes a request: a resource for each service and cgroup, with a profile for each event.

use std::collections::BTreeMap;

use anyhow::Result;
use prost::Message;

use super::dictionary::{Tables, number, text};
use super::messages::{
    KeyValue, Profile, Request, Resource, ResourceProfiles, Sample, Scope, ScopeProfiles, ValueType,
};
use crate::analysis::{Measure, Selection};
use crate::formats::server::{SERVICE_KEYS, identifier, profile_id, service_name};
use crate::formats::sums::{signed, sums};
use crate::profile::{Info, Thread, ThreadLabels, Unit};

/// It holds each of the profile's events, unless the filter names one.
pub fn request(selection: &Selection) -> Result<Vec<u8>> {
    let profile = selection.profile;
    let mut tables = Tables::new(selection);
    let mut resources: BTreeMap<_, Vec<Profile>> = BTreeMap::new();
    let mut count = 0;
    for selection in selection.of_each_event()? {
        let factor = match selection.measure.unit {
            Unit::Microseconds => 1000,
            Unit::Samples | Unit::Events => 1,
        };
        let mut sums = sums(&selection);
        sums.retain(|sum| sum.weight > 0);
        let mut groups: BTreeMap<_, (Vec<Sample>, u64)> = BTreeMap::new();
        for sums in sums.chunk_by(|a, b| a.thread == b.thread) {
            let thread = &profile.threads[sums[0].thread];
            let attributes = thread_attributes(&mut tables, thread);
            let key = (service_name(profile, thread), profile.labels_of(thread));
            let (samples, total) = groups.entry(key).or_default();
            for sum in sums {
                *total += sum.weight;
                samples.push(Sample {
                    stack_index: tables.stack(sum.stack),
                    attribute_indices: attributes.clone(),
                    values: vec![signed(sum.weight.saturating_mul(factor))],
                });
            }
        }
        for (key, (samples, total)) in groups {
            resources.entry(key).or_default().push(Profile {
                samples,
                profile_id: profile_id(&profile.info, count, total).into(),
                ..empty_profile(&mut tables, &profile.info, &selection.measure)
            });
            count += 1;
        }
    }
    let resource_profiles = resources.into_iter().map(|((service, of), profiles)| {
        let scope = Some(Scope {
            name: env!("CARGO_PKG_NAME").into(),
            version: env!("CARGO_PKG_VERSION").into(),
        });
        ResourceProfiles {
            resource: Some(resource(service, &of)),
            scope_profiles: vec![ScopeProfiles { scope, profiles }],
        }
    });
    let request = Request {
        resource_profiles: resource_profiles.collect(),
        dictionary: Some(tables.into_dictionary()),
    };
    Ok(request.encode_to_vec())
}

/// A clock's values are counts of samples, and its period is their CPU time.
fn empty_profile(tables: &mut Tables, info: &Info, measure: &Measure) -> Profile {
    let event = &*identifier(&measure.name);
    let (sample_type, period) = match measure.unit {
        Unit::Samples => (("samples", "count"), measure.period_ns),
        Unit::Events => ((event, "count"), None),
        Unit::Microseconds => ((event, "nanoseconds"), None),
    };
    let lost = number(signed(info.losses.samples()));
    let lost = tables.attribute("sysprof.recording.lost_samples", lost);
    let mut value_type = |(name, unit)| ValueType {
        type_strindex: tables.string(name),
        unit_strindex: tables.string(unit),
    };
    Profile {
        sample_type: Some(value_type(sample_type)),
        period_type: period.map(|_| value_type(("cpu", "nanoseconds"))),
        period: period.map_or(0, signed),
        time_unix_nano: info.start_time().saturating_mul(1000),
        duration_nano: info.duration.saturating_mul(1000),
        attribute_indices: vec![lost],
        ..Profile::default()
    }
}

fn thread_attributes(tables: &mut Tables, thread: &Thread) -> Vec<i32> {
    let names = [
        ("process.executable.name", &thread.process),
        ("thread.name", &thread.name),
    ];
    let names = names.into_iter().filter(|(_, name)| !name.is_empty());
    let ids = [("process.pid", thread.pid), ("thread.id", thread.tid)];
    let ids = ids.into_iter().filter(|&(_, id)| id != 0);
    (names.map(|(key, name)| (key, text(name))))
        .chain(ids.map(|(key, id)| (key, number(id.into()))))
        .map(|(key, value)| tables.attribute(key, value))
        .collect()
}

/// The user's labels take the place of ours.
fn resource(service: &str, of: &ThreadLabels) -> Resource {
    let ours = [
        (SERVICE_KEYS[0], service),
        ("host.name", of.host),
        ("process.linux.cgroup", of.cgroup),
        ("systemd.unit", of.unit()),
        ("container.id", of.container()),
    ];
    let users = of.labels.iter().map(|(key, value)| (&**key, &**value));
    let known = ours.into_iter().chain(users).filter(|it| !it.1.is_empty());
    let attribute = |(key, value): (&str, &str)| KeyValue {
        key: key.into(),
        value: Some(text(value)),
    };
    let all: BTreeMap<_, _> = known.collect();
    Resource {
        attributes: all.into_iter().map(attribute).collect(),
    }
}
