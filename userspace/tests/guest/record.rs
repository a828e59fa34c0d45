//! Tests of `record` that need the kernel module, system-wide access or changed sysctls.

use std::fs;
use std::os::unix::process::CommandExt;

use nix::sys::signal::Signal;
use regex_lite::Regex;

use crate::kernel::load_module;
use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::{Scratch, failure, stderr, succeed};

pub const BACKENDS: [&str; 2] = ["module", "perf"];

/// Overrides a `kernel.*` sysctl until dropped.
struct Sysctl(String, Vec<u8>);

impl Sysctl {
    fn new(name: &str, value: &str) -> Self {
        let path = format!("/proc/sys/kernel/{name}");
        let old = fs::read(&path).unwrap();
        fs::write(&path, value).unwrap();
        Self(path, old)
    }
}

impl Drop for Sysctl {
    fn drop(&mut self) {
        fs::write(&self.0, &self.1).unwrap();
    }
}

/// A kernel function of `mincore`. On arm64 it faults in a leaf that has no frame record, so the
/// kernel's unwinder skips that leaf's caller.
const IN_MINCORE: &str = if cfg!(target_arch = "aarch64") {
    "(sys_mincore|__arch_copy_to_user)"
} else {
    "sys_mincore"
};

#[test]
fn system_wide_kernel_frames_have_their_user_callers() {
    let scratch = Scratch::with_app("known_stacks");
    let entry = if cfg!(target_arch = "aarch64") {
        r"el0t_64_sync_\[k\];el0t_64_sync_handler_\[k\];el0_svc_\[k\]"
    } else {
        r"entry_SYSCALL_64\w*_\[k\];do_syscall_64_\[k\]"
    };
    let expected = |caller, inner| format!("^app;.*;main;{caller}mincore;{entry};.*{inner}.*");
    for backend in BACKENDS {
        succeed(&mut scratch.recorder(&["-b", backend, "-a", "./app", "kernel"]));
        let whole = expected("call_kernel;", "sys_mincore_");
        (scratch.stacks(&[])).assert_all_match(r"sys_mincore_\[k\]", &whole);
    }
    for (unwind, caller) in [("auto", "call_kernel;"), ("fp", "")] {
        let stacks = scratch.record(&["--unwind", unwind, "-a", "./app", "kernel"]);
        stacks.assert_fault_samples(&expected(caller, IN_MINCORE));
    }
}

#[test]
fn a_missing_module_is_loaded_and_each_error_suggests_a_fix() {
    let scratch = Scratch::with_app("known_stacks");
    load_module();
    scratch.shell("cp $(command -v sysprof-rs) tool; chmod 777 .");
    let as_nobody = |arguments: &[&str]| {
        let mut tool = scratch.command("./tool");
        failure(tool.uid(65534).arg("record").args(arguments))
    };
    assert!(
        as_nobody(&["-bmodule", "true"])
            .contains("no permission to open /dev/sysprof-trace: run as root")
    );
    assert!(as_nobody(&["-a"]).contains("kernel.perf_event_paranoid=0"));
    assert!(as_nobody(&["-p1"]).contains("no permission to profile pid 1"));
    assert!(as_nobody(&["-ecpu:k", "true"]).contains("kernel.perf_event_paranoid=1"));
    let mut waits = scratch.command("./tool");
    let summary = stderr(waits.uid(65534).args(["record", "-ewall", "sleep", "0.1"]));
    assert!(summary.contains("report -f waits"), "{summary}");
    scratch.shell("rmmod sysprof-module");
    assert!(as_nobody(&["-bmodule", "true"]).contains("the module is not loaded"));
    // Like the device of sysprof 1.x's module, /dev/null supports no ioctls.
    let line =
        "ln -s null /dev/sysprof-trace; ./tool record -bmodule true 2>&1 || rm /dev/sysprof-trace";
    assert!(scratch.shell(line).contains("ABI is too old"));
    assert!(
        scratch
            .shell("./tool record true 2>&1")
            .contains("with the module backend")
    );
}

#[test]
fn delivered_and_lost_add_up_to_what_the_module_produced() {
    let (scratch, app) = Scratch::spinning("known_stacks");
    let mut recorder =
        Running::start(&mut scratch.recorder(&["-q", "-F", "4000", "-p", &app.pid()]));
    wait_until(|| scratch.path(CAPTURE).exists());
    // The recorder has the device open on two descriptors (one uploads unwind tables), so count
    // only the first.
    let produced = || -> u64 {
        let line = format!(
            "cat /proc/{}/fdinfo/* 2>/dev/null | sed -n 's/^sysprof-produced://p' | head -1",
            recorder.pid()
        );
        scratch.shell(&line).trim().parse().unwrap()
    };
    recorder.suspend();
    let before = produced();
    wait_until(|| produced() > before + 600);
    app.suspend();
    wait_until(|| {
        fs::read_to_string(format!("/proc/{}/wchan", app.pid())).unwrap() == "do_signal_stop"
    });
    let produced = produced();
    recorder.signal(Signal::SIGINT);
    recorder.signal(Signal::SIGCONT);
    assert!(recorder.0.wait().unwrap().success());
    let report = scratch.json();
    let [samples, lost] = ["samples", "lost"].map(|key| report[key].as_u64().unwrap());
    assert!(lost > 0);
    assert_eq!(samples + lost, produced);
}

#[test]
fn a_cgroup_or_cpu_restricts_system_wide_recording() {
    let scratch = Scratch::with_app("known_stacks");
    scratch.install("known_stacks", "outsider");
    scratch.shell("mkdir tree; mount -t cgroup2 none tree; mkdir -p tree/group");
    // perf cgroup events work only after a controller has been enabled or moved.
    scratch.shell("mkdir v1; mount -t cgroup -o perf_event none v1; umount v1");
    let mut probe = scratch.recorder(&["-q", "-b", "perf", "--cgroup", "tree/group", "true"]);
    wait_until(|| probe.output().unwrap().status.success());
    let line = "taskset -c 1 ./outsider spin; echo $$ >tree/group/cgroup.procs; exec taskset -c 0 ./app spin";
    for backend in BACKENDS {
        for target in [["--cgroup", "tree/group"], ["-aC", "0"]] {
            let stacks = scratch.record(&["-b", backend, target[0], target[1], "sh", "-c", line]);
            stacks.assert_fault_samples("^app;_start;.*;main;spin;");
            stacks.assert_never("^outsider;");
        }
    }
    scratch.shell("rmdir tree/group; umount tree");
}

#[test]
fn an_exited_container_keeps_its_elf_and_jit_symbols() {
    let scratch = Scratch::with_app("lifetimes");
    let inside = "mount -t tmpfs none /tmp; cp app /tmp/app; /tmp/app jit";
    let stacks = scratch.record(&["unshare", "--mount", "--pid", "--fork", "sh", "-c", inside]);
    stacks.assert_fault_samples(
        r"^app;_start;.*;main;run_jit_code;JS:made:here a\.js:1 or outdated_\[j\];",
    );
}

#[test]
fn hidden_kernel_addresses_give_one_frame_and_a_hint() {
    let scratch = Scratch::with_app("known_stacks");
    let _hidden = Sysctl::new("kptr_restrict", "2");
    let stacks = scratch.record(&["./app", "kernel"]);
    stacks.assert_fault_samples(r";mincore;\[kernel\]_\[k\];");
    stacks.assert_never(r"_\[k\];.*_\[k\];");
    assert!(
        scratch
            .run(&["report", CAPTURE])
            .contains("lower kernel.kptr_restrict")
    );
}

#[test]
fn vmlinux_is_used_only_if_it_matches_the_recorded_kernel() {
    let scratch = Scratch::with_app("known_stacks");
    scratch.record(&["./app", "kernel"]);
    let _hidden = Sysctl::new("kptr_restrict", "2");
    let vmlinux = scratch.shell("printf /lib/modules/$(uname -r)/build/vmlinux");
    let report = |file: &str| scratch.run(&["report", CAPTURE, "-fflat", "--vmlinux", file]);
    let right = report(&vmlinux);
    assert!(
        Regex::new(IN_MINCORE).unwrap().is_match(&right) && !right.contains("is not used"),
        "{right}"
    );
    assert!(report("app").contains("app is not the kernel that ran, and is not used"));
}

#[test]
fn a_full_disk_ends_recording_with_a_complete_copy_and_a_readable_original() {
    let (scratch, app) = Scratch::spinning("known_stacks");
    scratch.shell("mkdir small; mount -t tmpfs -o size=8k none small");
    let message = scratch.fail(&["record", "-o", "small/capture", "-p", &app.pid()]);
    scratch.shell("cp small/capture .; umount small");
    assert!(message.contains("No space left"), "{message}");
    let rescued = succeed(&mut scratch.sysprof(&["report", "capture.1.sysprof"]));
    assert!(message.contains("capture.1.sysprof") && rescued.stderr.is_empty());
    scratch
        .stacks(&[])
        .assert_all_match(";spin;", ";main;spin;");
}

#[test]
fn compare_reports_both_backends() {
    let scratch = Scratch::with_app("known_stacks");
    // "shares" divides its work 6:3:1 among the functions `six`, `three` and `one`.
    let result = scratch.run_json(&["compare", "-r2", "-fjson", "./app", "shares"]);
    let backends = [0, 1].map(|index| &result["backends"][index]["backend"]);
    assert_eq!(backends, BACKENDS);
    let functions = result["functions"].as_array().unwrap();
    for name in ["six", "three", "one"] {
        let function = functions.iter().find(|it| it["name"] == name).unwrap();
        let percentages = function["self_percent"].as_array().unwrap();
        assert!(percentages.iter().all(|it| it.as_f64() > Some(0.0)));
        assert!(function["noise_points"].as_f64() > Some(0.0));
    }
}

#[test]
fn system_wide_top_ranks_a_spinning_function_first() {
    let (scratch, _app) = Scratch::spinning("known_stacks");
    for backend in BACKENDS {
        let options = ["-b", backend, "-F200", "-ecpu", "-etask-clock", "--user"];
        let first = &scratch.top_table(&options, "spin")[2];
        assert!(first[..2].iter().all(|it| it.ends_with('%')), "{first:?}");
        assert_eq!(first[3..], ["spin", "app"]);
    }
}
