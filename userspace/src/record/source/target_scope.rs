//! Resolves a [`Target`] to the threads, CPUs or cgroup on which counters are opened.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use crate::record::host::{cgroup, procfs};
use crate::record::settings::{Settings, Target};
use crate::sys::perf::{Attr, PerfTarget};

/// The tasks that a set of perf counters is opened on.
pub enum PerfTargets {
    All,
    Cgroup(File),
    Threads(Vec<u32>),
}

impl PerfTargets {
    pub fn to_vec(&self) -> Vec<PerfTarget<'_>> {
        match self {
            Self::All => vec![PerfTarget::All],
            Self::Cgroup(dir) => vec![PerfTarget::Cgroup(dir.as_fd())],
            Self::Threads(tids) => tids.iter().copied().map(PerfTarget::Thread).collect(),
        }
    }
}

#[derive(Default)]
pub struct TargetScope {
    /// The sampled tids in ascending order. Empty for a system-wide or cgroup target.
    pub threads: Vec<u32>,
    /// The pids of those threads.
    pub processes: Vec<u32>,
    /// Existing descendants of those processes that are not sampled, parents first.
    pub unsampled_children: Vec<u32>,
    /// Whether new threads and child processes are sampled too.
    pub inherits: bool,
    /// Whether the target is a paused command, whose `exec` enables the counters.
    pub awaits_exec: bool,
    pub cgroup: Option<File>,
    pub cgroup_path: PathBuf,
    /// The sampled CPUs, online or not.
    pub cpus: Vec<u16>,
    pub all_cpus: Vec<u16>,
}

impl TargetScope {
    pub fn resolve(settings: &Settings) -> Result<Self> {
        let all_cpus = procfs::present_cpus();
        let missing = settings.cpus.iter().find(|cpu| !all_cpus.contains(cpu));
        if let Some((cpu, last)) = missing.zip(all_cpus.last()) {
            bail!("there is no CPU {cpu}: this machine's are numbered up to {last}");
        }
        let is_wanted = |cpu: &u16| settings.cpus.is_empty() || settings.cpus.contains(cpu);
        let mut scope = Self {
            inherits: matches!(settings.target, Target::Processes(_)),
            awaits_exec: settings.launched_command.is_some(),
            cpus: all_cpus.iter().copied().filter(is_wanted).collect(),
            all_cpus,
            ..Self::default()
        };
        match &settings.target {
            Target::System => {}
            Target::Cgroup(path) => {
                let (path, dir) = cgroup::find(path)?;
                scope.cgroup_path = path;
                scope.cgroup = Some(dir);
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
            self.unsampled_children = procfs::descendants(&self.processes);
        }
        if settings.with_children {
            self.processes.append(&mut self.unsampled_children);
        }
        let threads = self.processes.iter().flat_map(|&pid| procfs::threads(pid));
        self.threads = threads.collect();
        ensure!(!self.threads.is_empty(), "{} has ended", settings.target);
        Ok(())
    }

    pub fn is_per_cpu(&self) -> bool {
        self.threads.is_empty()
    }

    /// Returns whether a thread that has side-band records is also sampled, on this CPU.
    pub fn samples(&self, tid: u32, cpu: u16) -> bool {
        let has_thread = self.inherits || self.is_per_cpu() || self.threads.contains(&tid);
        has_thread && self.cpus.contains(&cpu)
    }

    /// Returns the target's pids, or those of all processes for a system-wide or cgroup target.
    pub fn current_processes(&self) -> Vec<u32> {
        if self.is_per_cpu() {
            procfs::processes()
        } else {
            self.processes.clone()
        }
    }

    pub fn sampled_targets(&self) -> Result<PerfTargets> {
        Ok(match &self.cgroup {
            Some(dir) => PerfTargets::Cgroup(dir.try_clone()?),
            None if self.is_per_cpu() => PerfTargets::All,
            None => PerfTargets::Threads(self.threads.clone()),
        })
    }

    /// Returns the tasks that need side-band records. This is more than the sampled tasks: any
    /// thread can change its process's mappings, and any process can be moved into a cgroup.
    pub fn side_band_targets(&self) -> PerfTargets {
        if self.is_per_cpu() {
            return PerfTargets::All;
        }
        let threads = self.processes.iter().flat_map(|&pid| procfs::threads(pid));
        PerfTargets::Threads(threads.collect())
    }

    pub fn configure_attr(&self, attr: &mut Attr) {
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
