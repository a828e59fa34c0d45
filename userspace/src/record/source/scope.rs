//! Resolves a [`Target`] to the threads, CPUs or cgroup on which counters are opened.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::perf_rings::Subjects;
use super::{Settings, Target, cgroup, procfs};
use crate::sys::perf::Attr;

pub struct Scope {
    /// The sampled tids in ascending order. Empty for a system-wide or cgroup target.
    pub threads: Vec<u32>,
    /// The pids of those threads.
    pub processes: Vec<u32>,
    /// Existing descendants of those processes that are not sampled, parents first.
    pub left_out: Vec<u32>,
    pub inherits: bool,
    pub awaits_exec: bool,
    pub cgroup: Option<File>,
    pub cgroup_path: PathBuf,
    /// The sampled CPUs, online or not.
    pub cpus: Vec<u16>,
    pub all_cpus: Vec<u16>,
}

impl Scope {
    pub fn resolve(settings: &Settings) -> Result<Self> {
        let all_cpus = procfs::present_cpus();
        let absent = settings.cpus.iter().find(|cpu| !all_cpus.contains(cpu));
        if let Some((cpu, last)) = absent.zip(all_cpus.last()) {
            bail!("there is no CPU {cpu}: this machine's are numbered up to {last}");
        }
        let is_wanted = |cpu: &u16| settings.cpus.is_empty() || settings.cpus.contains(cpu);
        let mut scope = Self {
            threads: Vec::new(),
            processes: Vec::new(),
            left_out: Vec::new(),
            inherits: matches!(settings.target, Target::Processes(_)),
            awaits_exec: settings.awaited.is_some(),
            cgroup: None,
            cgroup_path: PathBuf::new(),
            cpus: all_cpus.iter().copied().filter(is_wanted).collect(),
            all_cpus,
        };
        match &settings.target {
            Target::System => {}
            Target::Cgroup(path) => {
                let (path, folder) = cgroup::find(path)?;
                scope.cgroup_path = path;
                scope.cgroup = Some(folder);
            }
            Target::Processes(pids) => scope.add_processes(pids, settings)?,
            Target::Threads(tids) => {
                scope.processes = processes_of(tids, "thread")?;
                scope.threads = tids.clone();
            }
        }
        for ids in [&mut scope.threads, &mut scope.processes] {
            ids.sort_unstable();
            ids.dedup();
        }
        Ok(scope)
    }

    fn add_processes(&mut self, pids: &[u32], settings: &Settings) -> Result<()> {
        self.processes = processes_of(pids, "process")?;
        if !self.awaits_exec {
            self.left_out = procfs::descendants(&self.processes);
        }
        if settings.with_children {
            self.processes.append(&mut self.left_out);
        }
        let threads = self.processes.iter().flat_map(|&pid| procfs::threads(pid));
        self.threads = threads.collect();
        ensure!(!self.threads.is_empty(), "{} has ended", settings.target);
        Ok(())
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

    /// Returns the tasks that need side-band records. This is more than the sampled tasks: any
    /// thread can change its process's mappings, and any process can be moved into a cgroup.
    pub fn watched(&self) -> Subjects {
        if self.is_wide() {
            return Subjects::Everything;
        }
        let threads = self.processes.iter().flat_map(|&pid| procfs::threads(pid));
        Subjects::Threads(threads.collect())
    }

    pub fn apply(&self, attr: &mut Attr) {
        attr.set_inherit(self.inherits.into());
        attr.set_enable_on_exec(self.awaits_exec.into());
    }
}

/// Returns the pid of each id. `kind` is "thread" or "process", for the error message.
fn processes_of(ids: &[u32], kind: &str) -> Result<Vec<u32>> {
    ensure!(!ids.is_empty(), "the list of ids to profile is empty");
    let process = |&id| procfs::process_of(id).with_context(|| format!("there is no {kind} {id}"));
    ids.iter().map(process).collect()
}
