//! Recording within a memory limit, across a cgroup's restart, and on idle CPUs.

use std::fs;

use nix::sys::signal::Signal;

use crate::record::{BACKENDS, shell};
use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::{BINARY, Scratch, succeed};

/// A scratch folder with `app`, and the cgroup `tree/group`, which has the memory controller.
struct Tree(Scratch);

impl Tree {
    fn new(program: &str) -> Self {
        let scratch = Scratch::new();
        scratch.install(program, "app");
        shell(
            &scratch,
            "mkdir tree; mount -t cgroup2 none tree; echo +memory >tree/cgroup.subtree_control
             mkdir tree/group",
        );
        Self(scratch)
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let line = "rmdir tree/group; umount tree";
        let _ = self.0.command("sh").args(["-c", line]).status();
    }
}

const ENTER: &str = "echo $$ >tree/group/cgroup.procs";

#[test]
fn the_rings_keep_within_the_recorders_memory_cgroup() {
    let Tree(scratch) = &Tree::new("shapes");
    // The limit is lifted before names are read, which takes more than this.
    let command = "cat /proc/$PPID/maps >maps; echo max >tree/group/memory.max";
    for backend in BACKENDS {
        shell(scratch, "echo 24M >tree/group/memory.max");
        let line = format!(r#"{ENTER}; exec "$0" record -C 0,1 -b {backend} sh -c "$1""#);
        succeed(scratch.command("sh").args(["-ec", &line, BINARY, command]));
        let maps = fs::read_to_string(scratch.path("maps")).unwrap();
        let is_ring = |line: &&str| line.contains("perf_event") || line.contains("sysprof-trace");
        let size = |line: &str| {
            let mut ends = line.split(['-', ' ']);
            let mut end = || u64::from_str_radix(ends.next().unwrap(), 16).unwrap();
            end().abs_diff(end())
        };
        let bytes: u64 = maps.lines().filter(is_ring).map(size).sum();
        assert!((1..8 << 20).contains(&bytes), "{backend}: {bytes}");
    }
}

#[test]
fn a_cgroup_that_is_made_again_is_followed() {
    let Tree(scratch) = &Tree::new("shapes");
    for backend in BACKENDS {
        let _ = fs::remove_file(scratch.path(CAPTURE));
        let arguments = ["-q", "-b", backend, "--cgroup", "tree/group"];
        let mut reader = Running::start(&mut scratch.recorder(&arguments));
        wait_until(|| scratch.path(CAPTURE).exists());
        shell(scratch, "rmdir tree/group; mkdir tree/group");
        let line = format!("{ENTER}; exec ./app forever");
        let app = Running::ready(scratch.command("sh").args(["-ec", &line]));
        app.let_work(2.0);
        reader.signal(Signal::SIGINT);
        assert!(reader.0.wait().unwrap().success());
        let stacks = scratch.stacks(&[]);
        stacks.assert_always(";spin;", "^app;_start;.*;main;spin;");
        assert!(scratch.notes().contains("made again"), "{backend}");
        assert!(scratch.json()["coverage"].as_f64() > Some(0.0), "{backend}");
    }
}

#[test]
fn softirqs_on_an_idle_cpu_are_shown_and_its_rest_is_not() {
    let scratch = Scratch::new();
    scratch.install("brief", "app");
    for backend in BACKENDS {
        let command = |_: &str| scratch.recorder(&["-b", backend, "-a", "./app", "deferred"]);
        let stacks = scratch.record_until(5, r"^swapper;.*;handle_softirqs_\[k\];", command);
        let work = r"^swapper;.*(softirq|sysvec|common_interrupt)";
        assert_eq!(
            stacks.count("^swapper;"),
            stacks.count(work),
            "{backend}:\n{stacks}"
        );
    }
}

#[test]
fn the_whole_system_has_a_coverage() {
    let scratch = Scratch::new();
    scratch.install("shapes", "app");
    for backend in BACKENDS {
        let arguments = ["-b", backend, "-F100", "-a", "./app", "spin"];
        succeed(scratch.recorder(&arguments).env("WORK", "2"));
        let report = scratch.json();
        assert!(report["coverage"].as_f64() > Some(0.3), "{report}");
    }
}

/// The allowance is shared by all of a user's processes, so this cannot run beside other tests.
#[test]
fn root_of_a_user_namespace_keeps_to_the_limit_on_locked_memory() {
    let scratch = Scratch::new();
    scratch.install("brief", "app");
    let line = format!(r#"ulimit -l 0; exec "$0" record -b perf -o {CAPTURE} ./app halves"#);
    scratch.record_until(20, ";_start;.*;main;steadily;", |_| {
        let mut command = scratch.command("unshare");
        command.args(["-Ur", "sh", "-c", &line, BINARY]);
        command
    });
}
