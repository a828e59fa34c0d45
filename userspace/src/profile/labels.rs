//! Sample labels: host, user-defined labels, cgroup, systemd unit and container id.

use std::collections::BTreeMap;

use super::{Name, Profile, Thread};

pub type Labels = BTreeMap<Name, Name>;

/// A process's host and labels, in a profile merged from recordings where those differ.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Origin {
    pub host: Name,
    pub labels: Labels,
}

/// The labels of one thread's samples. Unknown values are empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ThreadLabels<'a> {
    pub host: &'a str,
    pub labels: &'a Labels,
    pub cgroup: &'a str,
}

const CONTAINER_ID_DIGITS: usize = 64;

impl Profile {
    pub fn labels_of<'a>(&'a self, thread: &Thread) -> ThreadLabels<'a> {
        let process = thread.process_id.map(|id| &self.processes[id]);
        let (host, labels) = match process.and_then(|it| it.origin.as_deref()) {
            Some(origin) => (&origin.host, &origin.labels),
            None => (&self.info.host, &self.info.labels),
        };
        ThreadLabels {
            host,
            labels,
            cgroup: process.map_or("", |it| &it.cgroup),
        }
    }
}

impl<'a> ThreadLabels<'a> {
    /// Returns the cgroup's innermost systemd unit. Units nest, for example in `user@.service`.
    pub fn unit(&self) -> &'a str {
        const KINDS: [&str; 5] = [".service", ".scope", ".socket", ".mount", ".swap"];
        let is_unit = |part: &&str| KINDS.iter().any(|kind| part.ends_with(kind));
        self.cgroup.rsplit('/').find(is_unit).unwrap_or_default()
    }

    /// Returns the container id. Runtimes name a container's cgroup `ID`, or `RUNTIME-ID.scope`
    /// under systemd. It may have child cgroups.
    pub fn container(&self) -> &'a str {
        let id = |part: &'a str| {
            // conmon, the container's monitor, runs outside the container.
            if part.contains("-conmon-") {
                return None;
            }
            let part = part.strip_suffix(".scope").unwrap_or(part);
            let id = part.rsplit(['-', ':']).next()?;
            let is_hex = id.bytes().all(|byte| byte.is_ascii_hexdigit());
            (id.len() == CONTAINER_ID_DIGITS && is_hex).then_some(id)
        };
        self.cgroup.rsplit('/').find_map(id).unwrap_or_default()
    }

    pub fn get(&self, key: &str) -> &'a str {
        let found = self.labels.iter().find(|(name, _)| ***name == *key);
        found.map_or("", |(_, value)| value)
    }

    /// Returns the `built_in` labels and then the user-defined ones, omitting empty values.
    pub fn with_built_in(&self, built_in: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
        let custom = self.labels.iter().map(|(key, value)| (&**key, &**value));
        let all = built_in.iter().copied().chain(custom);
        all.filter(|(_, value)| !value.is_empty()).collect()
    }
}

/// Formats labels as `env=prod, zone=b`.
pub fn labels_as_text(labels: &Labels) -> String {
    let pairs = labels.iter().map(|(key, value)| format!("{key}={value}"));
    pairs.collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_and_container_ids_are_parsed_from_cgroups() {
        let id = "0123456789abcdef".repeat(4);
        // Angle brackets mark the expected unit.
        for (marked, is_container) in [
            ("/", false),
            ("/system.slice/<cron.service>/sub", false),
            ("/user.slice/user@7.service/app.slice/<a.scope>", false),
            ("/docker/ID", true),
            ("/docker/ID0", false),
            ("/system.slice/<docker-ID.scope>", true),
            ("/kubepods/pod1/<cri-containerd-ID.scope>", true),
            ("/<a.service>/pod1.slice:cri-containerd:ID", true),
            ("/machine.slice/<libpod-ID.scope>/container", true),
            ("/machine.slice/<libpod-conmon-ID.scope>", false),
        ] {
            let unit = marked.split(['<', '>']).nth(1).unwrap_or_default();
            let cgroup = marked.replace(['<', '>'], "");
            let labels = ThreadLabels {
                host: "",
                labels: &Labels::new(),
                cgroup: &cgroup.replace("ID", &id),
            };
            assert_eq!(labels.unit(), unit.replace("ID", &id));
            let container = if is_container { &*id } else { "" };
            assert_eq!(labels.container(), container, "{cgroup}");
        }
    }
}
