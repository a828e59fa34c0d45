//! Turns the probe results in a [`Machine`] into `doctor`'s findings and suggested fixes, for the
//! kernel module, the perf backend and symbols.

use nix::errno::Errno::{self, EACCES, ENOENT, EPERM};

use super::Machine;
use super::machine::Probe;

const SUDO: &str = "run with sudo";

pub struct Finding {
    pub works: bool,
    pub state: String,
    pub remedies: Vec<String>,
}

fn yes(state: impl Into<String>) -> Finding {
    Finding {
        works: true,
        ..no(state, [])
    }
}

fn no<const N: usize>(state: impl Into<String>, remedies: [&str; N]) -> Finding {
    Finding {
        works: false,
        state: state.into(),
        remedies: remedies.map(String::from).into(),
    }
}

pub fn findings(machine: &Machine) -> [(&'static str, Finding); 7] {
    [
        ("module", module(machine)),
        (
            "perf",
            perf(machine, machine.perf_own, 2, "your own programs"),
        ),
        ("whole system", whole_system(machine)),
        ("kernel symbols", kernel_symbols(machine)),
        ("hardware counters", hardware(machine)),
        ("tracepoints", tracepoints(machine)),
        ("debug files", debug_files(machine)),
    ]
}

fn module(machine: &Machine) -> Finding {
    const WITHOUT_ROOT: &str = "run with sudo, or see \"Without root\" in install.md";
    match machine.module {
        Ok(_) => yes(format!(
            "loaded, with ABI version {}",
            sysprof_abi::ABI_VERSION
        )),
        Err(ENOENT) if machine.can_load_module() => yes("installed; it is loaded on first use"),
        Err(ENOENT) if machine.is_module_installed => no(
            "installed, but not loaded",
            ["sudo modprobe sysprof-module"],
        ),
        Err(ENOENT) => missing_module(machine),
        Err(EACCES) => no(
            "loaded, but this user may not open its device",
            [WITHOUT_ROOT],
        ),
        Err(EPERM) => no("loaded, but this process lacks CAP_PERFMON", [WITHOUT_ROOT]),
        Err(Errno::EPROTO | Errno::ENOTTY | Errno::E2BIG) => {
            no("loaded, but from another release", ["make insert-module"])
        }
        Err(Errno::EBUSY | Errno::EDQUOT | Errno::ENOMEM) => no(
            "loaded, but at one of its limits",
            ["end another recording"],
        ),
        Err(errno) => no(
            format!("loaded, but it fails: {}", errno.desc()),
            ["sudo dmesg | tail"],
        ),
    }
}

fn missing_module(machine: &Machine) -> Finding {
    const OTHER_KERNEL: [&str; 1] = ["boot Debian's 7.3 or the like, or try `make demo`"];
    let kernel = &machine.kernel;
    match kernel.obstacle(&machine.release) {
        Some(why) if !kernel.is_supported_arch => return no(why, []),
        Some(why) => return no(why, OTHER_KERNEL),
        None => {}
    }
    let state = if !kernel.has_config {
        "not installed; it needs a kernel with CONFIG_RUST"
    } else if machine.needs_signature {
        "not installed; this kernel supports it, if signed"
    } else {
        "not installed; this kernel supports it"
    };
    let mut finding = no(state, []);
    finding.remedies.clone_from(&kernel.install_commands);
    if kernel.modules_disabled {
        let reboot = "reboot without kernel.modules_disabled";
        finding.remedies.push(reboot.into());
    }
    finding.remedies.push(if machine.needs_signature {
        "make insert-module  (it explains signing)".into()
    } else {
        "make insert-module".into()
    });
    finding
}

/// Returns the finding for a `perf_event_open` probe that samples `what`. `max_paranoid` is the
/// highest `perf_event_paranoid` at which the probe is allowed.
fn perf(machine: &Machine, probe: Probe, max_paranoid: i64, what: &str) -> Finding {
    let Err(errno) = probe else {
        return yes(format!("perf can sample {what}"));
    };
    match machine.privileges.denial_reason(errno, max_paranoid) {
        Some(obstacle) => no(obstacle.cause(), [&obstacle.remedy()]),
        None if errno == Errno::EMFILE => no("out of file descriptors", ["raise `ulimit -n`"]),
        None => no(format!("perf_event_open fails: {}", errno.desc()), []),
    }
}

fn whole_system(machine: &Machine) -> Finding {
    if machine.has_module() {
        return yes("the module can sample every process");
    }
    perf(machine, machine.perf_system, 0, "every process")
}

fn tracepoints(machine: &Machine) -> Finding {
    match machine.tracefs {
        Ok(()) => perf(machine, machine.perf_kernel, 1, "them"),
        Err(why) => no(why.cause(), [why.remedy()]),
    }
}

fn kernel_symbols(machine: &Machine) -> Finding {
    if machine.is_locked_down {
        return no(
            "the kernel is locked down",
            ["boot without lockdown=confidentiality"],
        );
    }
    let mut finding = match machine.module {
        Ok(true) => yes(""),
        _ => perf(machine, machine.perf_kernel, 1, ""),
    };
    if finding.works && !machine.has_kallsyms {
        return no("this kernel has no /proc/kallsyms", ["pass --vmlinux FILE"]);
    }
    if machine.can_read_kallsyms {
        return if finding.works {
            yes("from /proc/kallsyms")
        } else {
            finding
        };
    }
    if finding.works {
        finding = no("/proc/kallsyms hides its addresses", []);
    }
    // Without CAP_SYSLOG, kallsyms shows addresses only if both `perf_event_paranoid` and
    // `kptr_restrict` allow it. `kptr_restrict=2` hides them even from root.
    let max_restrict = i64::from(machine.is_root);
    if machine.kptr_restrict > Some(max_restrict) {
        finding
            .remedies
            .push(format!("sudo sysctl kernel.kptr_restrict={max_restrict}"));
    }
    if finding.remedies.is_empty() {
        let remedy = if machine.is_root {
            "give the container CAP_SYSLOG"
        } else {
            SUDO
        };
        finding.remedies.push(remedy.into());
    }
    finding
}

fn hardware(machine: &Machine) -> Finding {
    match machine.cycles {
        Ok(()) => yes("`record -e cycles` works"),
        Err(ENOENT | Errno::EOPNOTSUPP) => no(
            "none here; `-e cycles` falls back to cpu-clock",
            ["in a VM, turn on the virtual PMU"],
        ),
        probe => perf(machine, probe, 2, ""),
    }
}

fn debug_files(machine: &Machine) -> Finding {
    if machine.has_libc_symbols {
        yes("the C library has full symbols")
    } else if machine.has_debuginfod {
        yes("downloaded from DEBUGINFOD_URLS when needed")
    } else {
        let remedy = if machine.has_apt {
            "sudo apt install libc6-dbg"
        } else {
            "set DEBUGINFOD_URLS to the distribution's server"
        };
        no("the C library has only its exported symbols", [remedy])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::host::kernel::Kernel;
    use crate::record::host::privileges::Privileges;
    use crate::record::host::tracefs::Unavailable;
    use crate::ui::report::Style;

    /// An unprivileged user on a fresh Debian installation.
    fn fresh_debian() -> Machine {
        Machine {
            release: "7.3.8+deb13-amd64".into(),
            is_root: false,
            has_apt: true,
            module: Err(ENOENT),
            is_module_installed: false,
            kernel: Kernel {
                is_supported_arch: true,
                supports_modules: true,
                modules_disabled: false,
                has_config: true,
                missing_option: None,
                install_commands: vec!["sudo apt install linux-headers-$(uname -r)".into()],
            },
            needs_signature: false,
            perf_own: Err(EACCES),
            perf_system: Err(EACCES),
            perf_kernel: Err(EACCES),
            cycles: Err(EACCES),
            privileges: Privileges {
                paranoid: Some(3),
                ..Privileges::default()
            },
            tracefs: Err(Unavailable::NotMounted),
            has_kallsyms: true,
            can_read_kallsyms: false,
            kptr_restrict: Some(1),
            is_locked_down: false,
            has_libc_symbols: false,
            has_debuginfod: false,
        }
    }

    #[test]
    fn all_failures_and_fixes_fit_one_screen() {
        let mut out = Vec::new();
        super::super::write(&fresh_debian(), Style::default(), &mut out).unwrap();
        let text = String::from_utf8(out).unwrap();
        assert!(
            text.lines().count() < 24 && text.lines().all(|line| line.len() <= 80),
            "{text}"
        );
        let remedies: Vec<_> = text
            .lines()
            .filter_map(|line| Some(line.split_once("fix: ")?.1))
            .collect();
        let expected = [
            "sudo apt install linux-headers-$(uname -r)",
            "make insert-module",
            "sudo sysctl kernel.perf_event_paranoid=2",
            "sudo sysctl kernel.perf_event_paranoid=0",
            "sudo sysctl kernel.perf_event_paranoid=1",
            "sudo sysctl kernel.kptr_restrict=0",
            "sudo sysctl kernel.perf_event_paranoid=2",
            "sudo mount -t tracefs none /sys/kernel/tracing",
            "sudo apt install libc6-dbg",
        ];
        assert_eq!(remedies, expected);
        assert!(text.contains("cannot work"), "{text}");
    }

    #[test]
    fn an_unsupported_kernel_gets_no_advice_to_load_the_module() {
        let changed = |change: fn(&mut Machine)| {
            let mut machine = fresh_debian();
            change(&mut machine);
            module(&machine)
        };
        for (finding, cause) in [
            (
                changed(|it| it.kernel.supports_modules = false),
                "cannot load modules",
            ),
            (
                changed(|it| it.kernel.missing_option = Some("Rust")),
                "without Rust",
            ),
            (
                changed(|it| it.release = "6.12.9-amd64".into()),
                "6.18 and later",
            ),
            (
                changed(|it| it.kernel.is_supported_arch = false),
                "arm64 only",
            ),
        ] {
            assert!(finding.state.contains(cause), "{}", finding.state);
            assert!(!finding.remedies.concat().contains("insert-module"));
        }
        let newer = changed(|it| it.release = "7.10.1".into());
        assert_eq!(newer.state, "not installed; this kernel supports it");
        let unknown = changed(|it| it.kernel.has_config = false);
        assert!(!unknown.state.contains("supports it"));
    }

    #[test]
    fn root_in_a_container_gets_the_real_cause() {
        for (errno, level, remedy) in [
            (EPERM, 2, "filter"),
            (EACCES, 2, "CAP_PERFMON"),
            (EACCES, 3, "CAP_SYS_ADMIN"),
        ] {
            let machine = Machine {
                is_root: true,
                perf_system: Err(errno),
                privileges: Privileges {
                    paranoid: Some(level),
                    is_root: true,
                    has_seccomp_filter: true,
                    ..Privileges::default()
                },
                ..fresh_debian()
            };
            let remedies = whole_system(&machine).remedies;
            assert!(remedies.concat().contains(remedy), "{remedies:?}");
        }
    }
}
