//! Computes the memory budgets for the rings and for the samples copied out of them.
//!
//! The kernel invokes the OOM killer rather than fail a ring's allocation, and the victim is the
//! largest process: usually the target. So rings are sized before they are allocated. They are not
//! charged to a memory cgroup, as neither perf nor the kernel module uses `__GFP_ACCOUNT`. The
//! recorder's cgroup limits only its heap.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use nix::sys::resource::{Resource, getrlimit};

use crate::record::host::privileges::Privileges;
use crate::record::host::{mounts, procfs};
use crate::record::source::SourceInfo;

/// The rings and the queue of samples each get the available memory divided by this. The rest is
/// left for the target, unwind tables and symbols.
const BUDGET_DIVISOR: u64 = 4;
/// Minimum size of a stack copy. Below it, almost every stack would be truncated.
pub const MIN_STACK_BYTES: u32 = 4 << 10;

/// Returns the bytes that the kernel can allocate without swapping or an OOM kill.
fn available_bytes() -> u64 {
    available_to_kernel(Path::new("/"))
}

fn share_of(bytes: u64) -> usize {
    usize::try_from(bytes / BUDGET_DIVISOR).unwrap_or(usize::MAX)
}

/// Returns the total budget for rings that are not yet allocated, in bytes.
pub fn ring_budget() -> usize {
    share_of(available_bytes())
}

/// Returns the budget for samples queued for unwinding, in bytes.
pub fn heap_budget() -> usize {
    share_of(available_to_heap(Path::new("/")))
}

/// Returns how much memory perf rings may lock, assuming that this user has no other rings.
pub fn lockable_bytes() -> usize {
    if Privileges::current().has_unlimited_mlock() {
        return usize::MAX;
    }
    let per_cpu = procfs::sysctl("perf_event_mlock_kb").unwrap_or(516) as usize * 1024;
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _)| soft);
    // The allowance counts online CPUs, although a thread gets a ring on every present CPU.
    let allowance = per_cpu.saturating_mul(procfs::online_cpus().len());
    allowance.saturating_add(usize::try_from(limit).unwrap_or(usize::MAX))
}

/// Halves the stack copy until `n_rings` rings fit the budget, and returns its size. `ring_bytes`
/// maps a stack copy size to the size of one ring.
pub fn fit_stack_copy(
    wanted: u32,
    n_rings: usize,
    ring_bytes: impl Fn(u32) -> usize,
    info: &mut SourceInfo,
) -> Result<u32> {
    let budget = ring_budget();
    let mut stack_bytes = wanted;
    while ring_bytes(stack_bytes).saturating_mul(n_rings) > budget {
        if stack_bytes <= MIN_STACK_BYTES {
            return Err(low_memory_error(n_rings));
        }
        stack_bytes = (stack_bytes.next_power_of_two() / 2).max(MIN_STACK_BYTES);
        info.setup.short_of_memory = true;
    }
    note_stack_size(wanted, stack_bytes, info);
    Ok(stack_bytes)
}

pub fn low_memory_error(n_rings: usize) -> anyhow::Error {
    anyhow!(
        "too little memory: {} MB is available, and rings for {n_rings} CPUs could get the target \
         killed; free some, or pick fewer CPUs with -C",
        available_bytes() >> 20
    )
}

/// Stores the stack copy size for the report, and adds a note if it is smaller than requested.
pub fn note_stack_size(wanted: u32, granted: u32, info: &mut SourceInfo) {
    info.setup.stack_bytes = granted;
    if granted >= wanted {
        return;
    }
    info.setup.stack_is_shrunk = true;
    let cause = if info.setup.short_of_locked_memory {
        "This user may lock little memory (ulimit -l)".into()
    } else {
        format!("Only {} MB of memory is available", available_bytes() >> 20)
    };
    info.note(format!(
        "{cause}, so the rings are small, and a sample carries {} kB of stack instead of {} kB.",
        granted.div_ceil(1024),
        wanted.div_ceil(1024)
    ));
}

/// The names of the memory controller's files in one cgroup version.
struct MemoryController {
    limits: &'static [&'static str],
    usage: &'static str,
    /// Keys in `memory.stat` for the page cache, which is reclaimed before an OOM kill.
    cache: [&'static str; 2],
}

const CGROUP_V1: MemoryController = MemoryController {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_inactive_file", "total_active_file"],
};
const CGROUP_V2: MemoryController = MemoryController {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["inactive_file", "active_file"],
};

impl MemoryController {
    fn headroom(&self, dir: &Path) -> Option<u64> {
        let text = |name: &str| fs::read_to_string(dir.join(name)).unwrap_or_default();
        let number = |name: &str| text(name).trim().parse::<u64>().ok();
        let stat = text("memory.stat");
        // Cgroup v1 also reports the limit of ancestors that are hidden from a container.
        let inherited = procfs::keyed_number(&stat, "hierarchical_memory_limit");
        let limits = self.limits.iter().filter_map(|name| number(name));
        let limit = limits.chain(inherited).min()?;
        let cache = self.cache.iter();
        let cache = cache.filter_map(|key| procfs::keyed_number(&stat, key));
        let used = number(self.usage)?.saturating_sub(cache.sum());
        Some(limit.saturating_sub(used))
    }
}

/// Returns `MemAvailable` in bytes. `root` is the directory that contains `proc`.
fn available_to_kernel(root: &Path) -> u64 {
    let meminfo = fs::read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let kilobytes = procfs::keyed_number(&meminfo, "MemAvailable:");
    kilobytes.map_or(u64::MAX, |kilobytes| kilobytes.saturating_mul(1024))
}

/// Like [`available_to_kernel`], but also limited by this process's memory cgroups.
fn available_to_heap(root: &Path) -> u64 {
    let read = |path: &str| fs::read(root.join(path)).unwrap_or_default();
    let mut min_free = available_to_kernel(root);
    let mountinfo = read("proc/self/mountinfo");
    for line in String::from_utf8_lossy(&read("proc/self/cgroup")).lines() {
        let Some((controller, dir)) = memory_cgroup(line, &mountinfo) else {
            continue;
        };
        // Directories above the mount point have no such files, and so add no limit.
        let dir = root.join(dir.strip_prefix("/").unwrap_or(&dir));
        let headrooms = dir.ancestors().filter_map(|it| controller.headroom(it));
        min_free = headrooms.fold(min_free, u64::min);
    }
    min_free
}

/// Returns the directory for a line of `/proc/self/cgroup`, if its hierarchy can limit memory.
fn memory_cgroup(line: &str, mountinfo: &[u8]) -> Option<(MemoryController, PathBuf)> {
    let (controllers, name) = line.split_once(':')?.1.split_once(':')?;
    let (controller, mounts) = if controllers.is_empty() {
        (CGROUP_V2, mounts::of_type(mountinfo, "cgroup2", None))
    } else if controllers.split(',').any(|it| it == "memory") {
        let mounts = mounts::of_type(mountinfo, "cgroup", Some("memory"));
        (CGROUP_V1, mounts)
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
    fn without_a_cgroup_mem_available_is_the_limit() {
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
    fn cgroup_v1_limit_is_found_in_a_container() {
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
