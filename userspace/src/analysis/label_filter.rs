//! Filters samples by host, cgroup, systemd unit, container and user-defined labels.

use crate::profile::{Name, ThreadLabels};

/// A sample must match one entry of every non-empty list.
#[derive(Clone, Debug, Default)]
pub struct LabelFilter {
    pub hosts: Vec<String>,
    /// A cgroup also matches its descendants.
    pub cgroups: Vec<String>,
    /// The `.service` suffix is optional.
    pub units: Vec<String>,
    /// Container ids or id prefixes.
    pub containers: Vec<String>,
    /// Key-value pairs. Values of the same key are ORed, and different keys are ANDed.
    pub labels: Vec<(Name, Name)>,
}

impl LabelFilter {
    pub fn passes(&self, thread: &ThreadLabels) -> bool {
        let any = |list: &[String], matches: &dyn Fn(&str) -> bool| {
            list.is_empty() || list.iter().any(|wanted| matches(wanted))
        };
        let is_in_cgroup = |wanted: &str| {
            let mut parts = thread.cgroup.split('/').filter(|part| !part.is_empty());
            let mut wanted = wanted.split('/').filter(|part| !part.is_empty());
            !thread.cgroup.is_empty() && wanted.all(|part| parts.next() == Some(part))
        };
        let is_unit =
            |wanted: &str| matches!(thread.unit().strip_prefix(wanted), Some("" | ".service"));
        let has_label = |(key, _): &(Name, Name)| {
            let mut labels = self.labels.iter();
            labels.any(|(other_key, value)| other_key == key && thread.get(key) == &**value)
        };
        any(&self.hosts, &|wanted| thread.host == wanted)
            && any(&self.cgroups, &is_in_cgroup)
            && any(&self.units, &is_unit)
            && any(&self.containers, &|wanted| {
                thread.container().starts_with(wanted)
            })
            && self.labels.iter().all(has_label)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(text: &str) -> Vec<(Name, Name)> {
        let pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
        pairs.map(|(k, v)| (Name::new(k), Name::new(v))).collect()
    }

    fn passes(change: impl FnOnce(&mut LabelFilter)) -> bool {
        let mut filter = LabelFilter::default();
        change(&mut filter);
        filter.passes(&ThreadLabels {
            host: "web1",
            labels: &pairs("env=prod zone=b").into_iter().collect(),
            cgroup: "/system.slice/cron.service",
        })
    }

    #[test]
    fn values_are_ored_and_keys_are_anded() {
        assert!(passes(|it| it.labels = pairs("env=test env=prod zone=b")));
        assert!(!passes(|it| it.labels = pairs("env=prod zone=a")));
    }

    #[test]
    fn cgroups_and_units_match_by_whole_names() {
        assert!(passes(|it| it.cgroups = vec!["system.slice/".into()]));
        assert!(!passes(|it| it.cgroups = vec!["/system".into()]));
        assert!(passes(|it| it.units = vec!["cron".into()]));
        assert!(!passes(|it| it.units = vec!["cro".into()]));
        assert!(!passes(|it| it.containers = vec!["ab".into()]));
    }
}
