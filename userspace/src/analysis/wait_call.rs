//! Classifies a wait (off-CPU interval) by the call in which the thread blocked. All frames count,
//! whether or not a filter hides them.

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::Serialize;

use super::Kind;
use crate::profile::{FunctionId, Profile, StackId};

/// Go's threads sleep there when they have no goroutine to run, whatever the goroutines wait for.
pub const GO_SCHEDULER: &str = "runtime.futex";
/// Parts of the names of the functions in which glibc, musl and Rust wait for a lock.
const LOCKS: [&str; 7] = [
    "mutex_lock",
    "mutex_timedlock",
    "pthread_rwlock",
    "lock_contended",
    "read_contended",
    "write_contended",
    "lock_slow",
];
/// The same for waiting on a condition with a timeout.
const TIMED_WAITS: [&str; 3] = ["cond_timedwait", "cond_clockwait", "wait_timeout"];

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WaitCall {
    pub is_go_scheduler: bool,
    pub is_futex: bool,
    pub is_lock: bool,
    /// Whether it may be a condition variable's wait.
    pub is_condition: bool,
    /// Whether it has timed out, unless a thread ended it.
    pub is_timed: bool,
    /// Equal for stacks with the same kernel functions.
    pub kernel_path: usize,
}

/// Caches the [`WaitCall`] of each stack.
pub struct WaitCalls<'a> {
    profile: &'a Profile,
    by_stack: FxHashMap<StackId, WaitCall>,
    kernel_paths: IndexSet<Vec<FunctionId>, FxBuildHasher>,
}

impl<'a> WaitCalls<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        Self {
            profile,
            by_stack: FxHashMap::default(),
            kernel_paths: IndexSet::default(),
        }
    }

    pub fn of(&mut self, stack: StackId) -> WaitCall {
        let profile = self.profile;
        *self.by_stack.entry(stack).or_insert_with(|| {
            let is_kernel =
                |id: &FunctionId| Kind::of(profile, &profile.functions[*id]) == Kind::Kernel;
            let kernel_path = functions(profile, stack).filter(is_kernel).collect();
            let calls = |parts: &[&str]| calls(profile, stack, parts);
            let is_futex = calls(&["futex"]);
            WaitCall {
                is_go_scheduler: calls(&[GO_SCHEDULER]),
                is_futex,
                is_lock: calls(&LOCKS),
                is_condition: is_futex || calls(&["cond_wait"]),
                // If wakers were recorded, any futex wait without one has timed out.
                is_timed: is_futex && !profile.wakeups.is_empty() || calls(&TIMED_WAITS),
                kernel_path: self.kernel_paths.insert_full(kernel_path).0,
            }
        })
    }
}

fn functions(profile: &Profile, stack: StackId) -> impl Iterator<Item = FunctionId> {
    let frames = (profile.walk(stack)).flat_map(|it| &profile.locations[it].frames);
    frames.map(|it| it.function)
}

/// Returns whether the name of any function on a stack has one of `parts`.
pub(super) fn calls(profile: &Profile, stack: StackId, parts: &[&str]) -> bool {
    let mut names = functions(profile, stack).map(|it| &profile.functions[it].name);
    names.any(|name| parts.iter().any(|part| name.contains(part)))
}
