//! Tests the system-wide agent: cgroups, its systemd unit's capabilities, and failures that a
//! long-running service must survive. Metric names call each interval's capture a "cut".

use std::fs;

use crate::kernel::load_module;
use crate::record::BACKENDS;
use crate::support::agent::AGENT_DIR;
use crate::support::recording::{Running, wait_until};
use crate::support::{BINARY, Scratch, words};

const UNIT: &str = include_str!("../../../packaging/sysprof-rs-agent.service");

#[test]
fn unit_capabilities_suffice_to_track_another_users_process_across_cgroups() {
    load_module();
    let scratch = Scratch::with_app("known_stacks");
    let id = "0123456789abcdef".repeat(4);
    let [unit, container] =
        ["web.service", &format!("docker-{id}.scope")].map(|it| format!("/sys/fs/cgroup/{it}"));
    scratch.shell(&format!("mkdir {unit} {container}; chmod 755 ."));
    let scratch = scratch.with_cleanup(&format!("rmdir {unit} {container}"));
    let line = format!("echo $$ >{unit}/cgroup.procs; exec setpriv --reuid 1 ./app forever");
    let app = Running::ready(&mut scratch.sh(&line));
    // From here on, the file is reachable only through the process's mapping.
    fs::remove_file(scratch.path("app")).unwrap();

    let lists = UNIT
        .lines()
        .filter_map(|it| it.strip_prefix("CapabilityBoundingSet="));
    let capabilities: String = lists
        .flat_map(str::split_whitespace)
        .map(|it| it.replace("CAP_", ",+"))
        .collect();
    let mut command = scratch.command("setpriv");
    command.args([
        "--nnp",
        &format!("--bounding-set=-all{}", capabilities.to_lowercase()),
        BINARY,
    ]);
    let options = "agent -q -b module -F50 --max-debug-info=1k --every 0.3";
    command.args(words(options));
    let mut agent = Running::start(command.args(["--dir", AGENT_DIR]));
    let wait_for = |filter: &[&str], pattern: &str| {
        wait_until(|| scratch.stacks(filter).count(pattern) > 0);
    };
    scratch.wait_for_captures(1);
    wait_for(&["--unit", "web"], ";spin;");
    scratch.shell(&format!("echo {} >{container}/cgroup.procs", app.pid()));
    wait_for(&["--container", &id[..12]], ";spin;");
    wait_for(&[], r"(syscall|el0_svc)\w*_\[k\]");
    agent.terminate();

    let in_unit = scratch.stacks(&["--unit", "web"]);
    let in_container = scratch.stacks(&["--container", &id[..12]]);
    for stacks in [&in_unit, &in_container] {
        stacks.assert_all_match(";spin;", "^app;_start;.*;main;spin;");
    }
    assert_eq!(
        in_unit.total() + in_container.total(),
        scratch.stacks(&["-p", &app.pid()]).total()
    );
    let groups = |key| scratch.groups(&[AGENT_DIR, "--by", key]);
    assert!(groups("unit").contains(&("web.service".into(), in_unit.total())));
    assert!(groups("container").contains(&(id, in_container.total())));
}

#[test]
fn a_full_disk_a_clock_step_and_cpu_hotplug_are_logged_and_survived() {
    const CPU: &str = "/sys/devices/system/cpu/cpu1/online";
    for backend in BACKENDS {
        let scratch = Scratch::with_app("known_stacks");
        scratch.shell(&format!(
            "mkdir {AGENT_DIR}; mount -t tmpfs -o size=4m none {AGENT_DIR}"
        ));
        let scratch = scratch.with_cleanup(&format!("umount {AGENT_DIR}; echo 1 >{CPU}"));
        let app = Running::ready(scratch.command("./app").arg("forever"));
        let mut agent = Running::start(&mut scratch.agent(&format!(
            "-b {backend} -F 50 --max-age 1h --max-debug-info 1k"
        )));
        scratch.wait_for_captures(1);
        let first = scratch.agent_captures().remove(0);
        let survives = |line: &str, logged: &str| {
            scratch.shell(line);
            wait_until(|| scratch.log().contains(logged));
        };
        survives(
            &format!("cat /dev/zero >{AGENT_DIR}/ballast || true"),
            "samples is lost",
        );
        assert!(scratch.log().contains("No space left"), "{}", scratch.log());
        fs::remove_file(scratch.path(AGENT_DIR).join("ballast")).unwrap();
        {
            let _restore_clock = Scratch::new().with_cleanup("date -s '-2 days' >/dev/null");
            survives("date -s '+2 days'", "The clock was stepped by +172");
            scratch.wait_for_captures(1);
        }
        survives(&format!("echo 0 >{CPU}"), "CPU 1 went offline");
        survives(&format!("echo 1 >{CPU}"), "CPU 1 came online");
        let since = scratch.shell(&format!(
            "taskset -pc 1 {} >/dev/null; date +@%s.%N",
            app.pid()
        ));
        app.wait_for_cpu_time(0.8);
        agent.terminate();

        assert!(first.exists() && scratch.metric("unwritten_cuts_total") > 0.0);
        assert_eq!(
            scratch.stacks(&[]).total() as f64,
            scratch.metric("samples_total")
        );
        let tomorrow = scratch.shell("date -d tomorrow +@%s");
        assert!(scratch.stacks(&["--since", tomorrow.trim()]).total() > 0);
        let last = scratch.stacks(&words(&format!("-C 1 -p app --since {since} --until now")));
        last.assert_all_match(";spin;", "^app;_start;.*;main;spin;");
    }
}
