//! Tests `doctor` by applying each fix that it suggests.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::kernel::load_module;
use crate::support::{BINARY, Scratch, stdout, succeed, words};

/// Creates a world-writable directory with a copy of `sysprof-rs`.
fn public_scratch() -> Scratch {
    let scratch = Scratch::new();
    fs::set_permissions(scratch.path(""), fs::Permissions::from_mode(0o777)).unwrap();
    fs::copy(BINARY, scratch.path("sysprof-rs")).unwrap();
    scratch
}

fn unprivileged(scratch: &Scratch, arguments: &str) -> Command {
    let mut command = scratch.command("setpriv");
    command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
    command.arg("./sysprof-rs").args(words(arguments));
    command
}

fn unprivileged_doctor(scratch: &Scratch) -> String {
    String::from_utf8(unprivileged(scratch, "doctor").output().unwrap().stdout).unwrap()
}

/// Returns whether `doctor` reports `topic` as working, and the fixes that it suggests.
fn finding<'a>(text: &'a str, topic: &str) -> (bool, Vec<&'a str>) {
    let mut lines = text.lines().skip_while(|line| !line.starts_with(topic));
    let works = lines.next().unwrap()[topic.len()..]
        .trim_start()
        .starts_with("yes");
    (
        works,
        lines
            .map_while(|line| line.trim_start().strip_prefix("fix: "))
            .collect(),
    )
}

#[test]
fn root_has_the_module_perf_and_kernel_symbols() {
    load_module();
    let text = Scratch::new().run(&["doctor"]);
    for topic in ["module", "perf", "whole system", "kernel symbols"] {
        assert!(finding(&text, topic).0, "{text}");
    }
    let has_counters = ["cpu", "armv8_pmuv3"]
        .iter()
        .any(|unit| fs::exists(format!("/sys/bus/event_source/devices/{unit}")).unwrap());
    assert!(
        has_counters || !finding(&text, "hardware counters").0,
        "{text}"
    );
    assert!(text.ends_with("will use the module.\n"), "{text}");
}

#[test]
fn suggested_fixes_work_for_an_unprivileged_user() {
    load_module();
    let scratch = public_scratch();
    let set = |setting: &str| {
        let (name, value) = setting.split_once('=').unwrap();
        let path = format!("/proc/sys/{}", name.replace('.', "/"));
        let before = fs::read_to_string(&path).unwrap();
        fs::write(path, value).unwrap();
        format!("{name}={before}")
    };
    let mut outcomes = Vec::new();
    for topic in ["whole system", "kernel symbols"] {
        let before = [
            set("kernel.perf_event_paranoid=2"),
            set("kernel.kptr_restrict=1"),
        ];
        let text = unprivileged_doctor(&scratch);
        for remedy in finding(&text, topic).1 {
            set(remedy.strip_prefix("sudo sysctl ").unwrap());
        }
        outcomes.push((topic, text, unprivileged_doctor(&scratch)));
        before.iter().for_each(|setting| _ = set(setting));
    }
    for (topic, before, after) in outcomes {
        assert!(
            !finding(&before, topic).0 && finding(&after, topic).0,
            "{before}{after}"
        );
        assert!(
            before.contains("may not open its device") && before.ends_with("use perf.\n"),
            "{before}"
        );
    }

    succeed(scratch.command("rmmod").arg("sysprof_module"));
    assert_eq!(
        finding(&unprivileged_doctor(&scratch), "module").1,
        ["sudo modprobe sysprof-module"]
    );
}

#[test]
fn a_user_can_record_when_doctor_reports_perf_usable() {
    let scratch = public_scratch();
    assert_eq!(
        fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap(),
        "2\n"
    );
    assert!(unprivileged_doctor(&scratch).ends_with("will use perf.\n"));
    let busy = "i=0; while [ $i -lt 20000 ]; do i=$((i + 1)); done";
    succeed(unprivileged(&scratch, "record -o own -- sh -c").arg(busy));
    let stacks = stdout(&mut unprivileged(&scratch, "report own -f folded"));
    assert!(
        stacks.starts_with("sh;") && !stacks.contains("_[k]"),
        "{stacks}"
    );
}
