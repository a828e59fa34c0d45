//! How much memory the rings, and the samples that are copied out of them, may take.
//!
//! The kernel would sooner kill a process than refuse a ring's pages, and the process that it picks
//! is the largest: usually the target. So the rings are sized before they are asked for. No memory
//! cgroup is charged for them, as neither perf nor the module allocates with `__GFP_ACCOUNT`. The
//! recorder's cgroup limits its heap alone.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use nix::sys::resource::{Resource, getrlimit};

use super::privileges::Privileges;
use super::{SourceInfo, mounts, procfs};
use crate::profile::Name;

/// The rings get one part in so many of what is available to them, and so do the samples that wait
/// to be unwound. The rest is for the target, and for unwind tables and names.
const SHARE: u64 = 4;
/// With less than this, hardly a stack would be whole.
pub const MIN_STACK_BYTES: u32 = 4 << 10;

/// The bytes that the kernel can allocate before something is killed or swapped out.
fn available() -> u64 {
    available_to_kernel(Path::new("/"))
}

fn share_of(bytes: u64) -> usize {
    usize::try_from(bytes / SHARE).unwrap_or(usize::MAX)
}

/// What all the rings that are yet to be made may take together.
pub fn ring_budget() -> usize {
    share_of(available())
}

/// What the samples that wait to be unwound may take.
pub fn heap_budget() -> usize {
    share_of(available_to_heap(Path::new("/")))
}

/// What all of perf's rings may take together, if this user has no others.
pub fn lockable() -> usize {
    if Privileges::own().may_lock_any_amount() {
        return usize::MAX;
    }
    let per_cpu = procfs::setting("perf_event_mlock_kb").unwrap_or(516) as usize * 1024;
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _)| soft);
    // The allowance counts online CPUs, though a thread gets a ring on each present one.
    let allowance = per_cpu.saturating_mul(procfs::online_cpus().len());
    allowance.saturating_add(usize::try_from(limit).unwrap_or(usize::MAX))
}

/// Halves a sample's stack copy until `n_rings` rings fit the budget, and returns its size.
/// `ring_bytes` gives the size of one ring for a size of the copy.
pub fn fit_stack(
    wanted: u32,
    n_rings: usize,
    ring_bytes: impl Fn(u32) -> usize,
    facts: &mut SourceInfo,
) -> Result<u32> {
    let budget = ring_budget();
    let mut stack_bytes = wanted;
    while ring_bytes(stack_bytes).saturating_mul(n_rings) > budget {
        if stack_bytes <= MIN_STACK_BYTES {
            return Err(too_little(n_rings));
        }
        stack_bytes = (stack_bytes.next_power_of_two() / 2).max(MIN_STACK_BYTES);
        facts.setup.short_of_memory = true;
    }
    note_stack_size(wanted, stack_bytes, facts);
    Ok(stack_bytes)
}

pub fn too_little(n_rings: usize) -> anyhow::Error {
    anyhow!(
        "too little memory: {} MB is available, and rings for {n_rings} CPUs could get the target \
         killed; free some, or pick fewer CPUs with -C",
        available() >> 20
    )
}

/// Keeps the size of the stack copy for the report, with a note if it is less than was wanted.
pub fn note_stack_size(wanted: u32, granted: u32, facts: &mut SourceInfo) {
    facts.setup.stack_bytes = granted;
    if granted >= wanted {
        return;
    }
    facts.setup.stack_is_shrunk = true;
    let cause = if facts.setup.short_of_locked_memory {
        "This user may lock little memory (ulimit -l)".into()
    } else {
        format!("Only {} MB of memory is available", available() >> 20)
    };
    facts.notes.push(Name::new(format!(
        "{cause}, so the rings are small, and a sample carries {} kB of stack in place of {} kB.",
        granted.div_ceil(1024),
        wanted.div_ceil(1024)
    )));
}

/// The files in which one version of the memory controller keeps its figures.
struct Controller {
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys in `memory.stat` of the page cache, which gives way before anything is killed.
    cache: [&'static str; 2],
}

const VERSION_1: Controller = Controller {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_inactive_file", "total_active_file"],
};
const VERSION_2: Controller = Controller {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["inactive_file", "active_file"],
};

impl Controller {
    /// What is left under one cgroup's limit, if it has one.
    fn headroom(&self, folder: &Path) -> Option<u64> {
        let text = |name: &str| fs::read_to_string(folder.join(name)).unwrap_or_default();
        let number = |name: &str| text(name).trim().parse::<u64>().ok();
        let stat = text("memory.stat");
        // Version 1 also tells the limit of the ancestors that a container does not see.
        let inherited = procfs::keyed_number(&stat, "hierarchical_memory_limit");
        let limits = self.limits.iter().filter_map(|name| number(name));
        let limit = limits.chain(inherited).min()?;
        let cache = self.cache.iter();
        let cache = cache.filter_map(|key| procfs::keyed_number(&stat, key));
        let used = number(self.usage)?.saturating_sub(cache.sum());
        Some(limit.saturating_sub(used))
    }
}

/// With `/proc` under `root`.
fn available_to_kernel(root: &Path) -> u64 {
    let meminfo = fs::read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let kilobytes = procfs::keyed_number(&meminfo, "MemAvailable:");
    kilobytes.map_or(u64::MAX, |kilobytes| kilobytes.saturating_mul(1024))
}

/// The part of that which this process's memory cgroups allow, with `/proc` and `/sys` under `root`.
fn available_to_heap(root: &Path) -> u64 {
    let read = |path: &str| fs::read(root.join(path)).unwrap_or_default();
    let mut least = available_to_kernel(root);
    let mountinfo = read("proc/self/mountinfo");
    for line in String::from_utf8_lossy(&read("proc/self/cgroup")).lines() {
        let Some((controller, folder)) = memory_cgroup(line, &mountinfo) else {
            continue;
        };
        // Above the mount point there are no such files, and so no limits.
        let folder = root.join(folder.strip_prefix("/").unwrap_or(&folder));
        let headrooms = folder.ancestors().filter_map(|it| controller.headroom(it));
        least = headrooms.fold(least, u64::min);
    }
    least
}

/// The folder of a line of `/proc/self/cgroup`, `ID:CONTROLLERS:NAME`, if it can limit memory.
fn memory_cgroup(line: &str, mountinfo: &[u8]) -> Option<(Controller, PathBuf)> {
    let (controllers, name) = line.split_once(':')?.1.split_once(':')?;
    let (controller, mounts) = if controllers.is_empty() {
        (VERSION_2, mounts::of_type(mountinfo, "cgroup2", None))
    } else if controllers.split(',').any(|it| it == "memory") {
        let mounts = mounts::of_type(mountinfo, "cgroup", Some("memory"));
        (VERSION_1, mounts)
    } else {
        return None;
    };
    Some((controller, mounts::find(&mounts, name.as_ref())?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        let meminfo = ("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   1000 kB\n");
        for (name, text) in files.iter().chain([&meminfo]) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(available_to_kernel(root.path()), 1_024_000);
        available_to_heap(root.path())
    }

    #[test]
    fn without_a_cgroup_it_is_what_the_machine_has() {
        assert_eq!(available_with(&[]), 1_024_000);
    }

    #[test]
    fn the_tightest_ancestor_decides_and_its_page_cache_counts_as_free() {
        let files = [
            ("proc/self/cgroup", "0::/a/b\n"),
            (
                "proc/self/mountinfo",
                "1 0 0:9 / /cg rw shared:4 - cgroup2 none rw\n",
            ),
            ("cg/a/b/memory.max", "max\n"),
            ("cg/a/b/memory.high", "9000\n"),
            ("cg/a/b/memory.current", "1000\n"),
            ("cg/a/memory.max", "10000\n"),
            ("cg/a/memory.current", "8000\n"),
            ("cg/a/memory.stat", "inactive_file 300\nactive_file 200\n"),
        ];
        assert_eq!(available_with(&files), 2500);
        assert_eq!(available_with(&files[..5]), 8000);
    }

    #[test]
    fn version_1_is_found_in_a_container_that_sees_only_its_own_folder() {
        let mountinfo = "1 0 0:8 /box /cg/cpu rw - cgroup none rw,cpu\n\
                         2 0 0:9 /box /cg/memory rw - cgroup none rw,memory\n";
        let files = [
            ("proc/self/cgroup", "2:cpu:/box\n1:memory:/box\n0::/\n"),
            ("proc/self/mountinfo", mountinfo),
            ("cg/memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("cg/memory/memory.usage_in_bytes", "1000\n"),
            ("cg/memory/memory.stat", "hierarchical_memory_limit 5000\n"),
        ];
        assert_eq!(available_with(&files), 4000);
    }
}
