//! Determines why `perf_event_open` is denied to this process, for `record`'s errors and `doctor`.

use nix::errno::Errno::{self, EACCES, ENOSYS, EPERM};

use super::procfs;

const CAP_IPC_LOCK: i32 = 14;
const CAP_SYS_ADMIN: i32 = 21;
const CAP_PERFMON: i32 = 38;

/// The highest mainline `perf_event_paranoid`. Above it, Debian and Ubuntu require `CAP_SYS_ADMIN`.
const HIGHEST_MAINLINE_LEVEL: i64 = 2;

/// This process's privileges. As in the kernel's perf checks, being root and having capabilities
/// count only in the initial user namespace.
#[derive(Clone, Copy, Debug, Default)]
pub struct Privileges {
    /// `kernel.perf_event_paranoid`, or `None` on a kernel without perf events.
    pub paranoid: Option<i64>,
    pub is_root: bool,
    pub has_admin: bool,
    pub has_perfmon: bool,
    pub has_ipc_lock: bool,
    pub has_seccomp_filter: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DenialReason {
    NoPerfEvents,
    Seccomp,
    /// `perf_event_paranoid` is `found`, but must be at most `needed`.
    Paranoid {
        found: i64,
        needed: i64,
    },
    /// Root without capabilities, as in a container.
    MissingPerfmon {
        found: i64,
    },
    MissingAdmin {
        found: i64,
    },
    /// All visible settings allow the call, so an LSM must have denied it.
    SecurityModule,
}

impl Privileges {
    pub fn current() -> Self {
        let is_init_ns = procfs::is_in_init_user_ns();
        let has = |capability| is_init_ns && procfs::has_capability(capability);
        Self {
            paranoid: procfs::sysctl("perf_event_paranoid"),
            is_root: is_init_ns && nix::unistd::geteuid().is_root(),
            has_admin: has(CAP_SYS_ADMIN),
            has_perfmon: has(CAP_PERFMON) || has(CAP_SYS_ADMIN),
            has_ipc_lock: has(CAP_IPC_LOCK),
            has_seccomp_filter: procfs::has_seccomp_filter(),
        }
    }

    pub fn has_unlimited_mlock(&self) -> bool {
        self.has_ipc_lock || self.paranoid.is_some_and(|level| level < 0)
    }

    /// Returns why opening a counter failed, or `None` if `errno` is not a permission error.
    /// `needed` is the highest `perf_event_paranoid` level that allows the counter.
    pub fn denial_reason(&self, errno: Errno, needed: i64) -> Option<DenialReason> {
        // The kernel's own checks return `EACCES`; seccomp usually returns `EPERM` or `ENOSYS`.
        let found = match (errno, self.paranoid) {
            (ENOSYS, None) => return Some(DenialReason::NoPerfEvents),
            (ENOSYS, _) => return Some(DenialReason::Seccomp),
            (EPERM, _) if self.has_seccomp_filter => return Some(DenialReason::Seccomp),
            (EACCES, Some(level)) => level,
            (EACCES | EPERM, _) => return Some(DenialReason::SecurityModule),
            _ => return None,
        };
        let is_privileged = self.is_root || self.has_perfmon;
        Some(
            if found > HIGHEST_MAINLINE_LEVEL && is_privileged && !self.has_admin {
                DenialReason::MissingAdmin { found }
            } else if found <= needed || self.has_perfmon {
                DenialReason::SecurityModule
            } else if self.is_root {
                DenialReason::MissingPerfmon { found }
            } else {
                DenialReason::Paranoid { found, needed }
            },
        )
    }
}

impl DenialReason {
    pub fn cause(self) -> String {
        match self {
            Self::NoPerfEvents => "this kernel has no perf events".into(),
            Self::Seccomp => "a seccomp filter forbids perf_event_open".into(),
            Self::SecurityModule => "a security module forbids perf_event_open".into(),
            Self::Paranoid { found, .. }
            | Self::MissingPerfmon { found }
            | Self::MissingAdmin { found } => format!("kernel.perf_event_paranoid is {found}"),
        }
    }

    /// Returns the remedy, as a shell command if possible.
    pub fn remedy(self) -> String {
        match self {
            Self::NoPerfEvents => "boot one with CONFIG_PERF_EVENTS".into(),
            Self::Seccomp => "allow it in the container's or service's filter".into(),
            Self::SecurityModule => "allow perf events in the SELinux or other LSM policy".into(),
            Self::MissingPerfmon { .. } => "give the container CAP_PERFMON".into(),
            Self::MissingAdmin { .. } => "give it CAP_SYS_ADMIN, which this level requires".into(),
            Self::Paranoid { needed, .. } => {
                format!("sudo sysctl kernel.perf_event_paranoid={needed}")
            }
        }
    }

    /// Returns the remedy, phrased for use in a sentence.
    pub fn advice(self) -> String {
        match self {
            Self::Paranoid { .. } => format!("run as root, or `{}`", self.remedy()),
            _ => self.remedy(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at_paranoid_level(level: i64) -> Privileges {
        Privileges {
            paranoid: Some(level),
            ..Privileges::default()
        }
    }

    #[test]
    fn debian_level_3_requires_cap_sys_admin() {
        for is_root in [false, true] {
            let privileges = Privileges {
                is_root,
                has_perfmon: !is_root,
                ..at_paranoid_level(3)
            };
            let remedy = privileges.denial_reason(EACCES, 2).unwrap().remedy();
            assert!(remedy.contains("CAP_SYS_ADMIN"), "{remedy}");
        }
    }

    #[test]
    fn seccomp_is_blamed_only_for_its_own_errors() {
        let filtered = Privileges {
            has_seccomp_filter: true,
            ..at_paranoid_level(2)
        };
        let reason = |errno| filtered.denial_reason(errno, 0);
        assert_eq!(reason(EPERM), Some(DenialReason::Seccomp));
        assert_eq!(reason(ENOSYS), Some(DenialReason::Seccomp));
        let paranoid = DenialReason::Paranoid {
            found: 2,
            needed: 0,
        };
        assert_eq!(reason(EACCES), Some(paranoid));
        assert_eq!(reason(Errno::EMFILE), None);
    }

    #[test]
    fn the_sysctl_is_not_blamed_for_what_it_allows() {
        let reason = at_paranoid_level(1).denial_reason(EACCES, 2);
        assert_eq!(reason, Some(DenialReason::SecurityModule));
    }
}
