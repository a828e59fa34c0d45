//! A target, resolved to the threads, CPUs or cgroup that counters are put on.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, fstatfs};

use super::perf_rings::Subjects;
use super::{Settings, Target, procfs};
use crate::sys::perf::Attr;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

pub struct Scope {
    /// The sampled threads in ascending order. Empty if counters are on CPUs.
    pub threads: Vec<u32>,
    /// The processes of those threads.
    pub processes: Vec<u32>,
    pub inherits: bool,
    pub awaits_exec: bool,
    pub cgroup: Option<File>,
    /// The sampled CPUs, online or not.
    pub cpus: Vec<u16>,
    pub all_cpus: Vec<u16>,
}

impl Scope {
    pub fn resolve(settings: &Settings) -> Result<Self> {
        let all_cpus = procfs::present_cpus();
        let absent = settings.cpus.iter().find(|cpu| !all_cpus.contains(cpu));
        if let Some((cpu, last)) = absent.zip(all_cpus.last()) {
            anyhow::bail!("there is no CPU {cpu}: this machine's are numbered up to {last}");
        }
        let is_wanted = |cpu: &u16| settings.cpus.is_empty() || settings.cpus.contains(cpu);
        let mut scope = Self {
            threads: Vec::new(),
            processes: Vec::new(),
            inherits: matches!(settings.target, Target::Processes(_)),
            awaits_exec: settings.awaited.is_some(),
            cgroup: None,
            cpus: all_cpus.iter().copied().filter(is_wanted).collect(),
            all_cpus,
        };
        match &settings.target {
            Target::System => {}
            Target::Cgroup(path) => scope.cgroup = Some(open_cgroup(path)?),
            Target::Processes(ids) | Target::Threads(ids) => {
                ensure!(!ids.is_empty(), "the list of ids to profile is empty");
                for &id in ids {
                    let kind = if scope.inherits { "process" } else { "thread" };
                    let pid = procfs::process_of(id)
                        .with_context(|| format!("there is no {kind} {id}"))?;
                    scope.processes.push(pid);
                    scope.threads.extend(if scope.inherits {
                        procfs::threads(pid)
                    } else {
                        vec![id]
                    });
                }
                ensure!(!scope.threads.is_empty(), "{} has ended", settings.target);
            }
        }
        for ids in [&mut scope.threads, &mut scope.processes] {
            ids.sort_unstable();
            ids.dedup();
        }
        Ok(scope)
    }

    pub fn is_wide(&self) -> bool {
        self.threads.is_empty()
    }

    pub fn sampled(&self) -> Result<Subjects> {
        Ok(match &self.cgroup {
            Some(folder) => Subjects::Cgroup(folder.try_clone()?),
            None if self.is_wide() => Subjects::Everything,
            None => Subjects::Threads(self.threads.clone()),
        })
    }

    /// Whose mappings and names matter. Any thread of a process can change them, and any process
    /// can be moved into a cgroup.
    pub fn watched(&self) -> Subjects {
        match self.is_wide() {
            true => Subjects::Everything,
            false => Subjects::Threads(
                self.processes
                    .iter()
                    .flat_map(|&pid| procfs::threads(pid))
                    .collect(),
            ),
        }
    }

    pub fn apply(&self, attr: &mut Attr) {
        attr.set_inherit(self.inherits.into());
        attr.set_enable_on_exec(self.awaits_exec.into());
    }
}

/// Takes a folder, or a cgroup's name as `/proc/PID/cgroup` gives it.
fn open_cgroup(path: &Path) -> Result<File> {
    let by_name = Path::new(CGROUP_ROOT).join(path.strip_prefix("/").unwrap_or(path));
    let open = |path: &Path| {
        let folder = path.is_dir().then(|| File::open(path).ok())??;
        (fstatfs(&folder).ok()?.filesystem_type() == CGROUP2_SUPER_MAGIC).then_some(folder)
    };
    open(path).or_else(|| open(&by_name)).with_context(|| {
        format!(
            "{} is not a cgroup v2 folder, nor the name of one under {CGROUP_ROOT}",
            path.display()
        )
    })
}
