//! Each sample gets the names that held at its own time.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use nix::sys::signal::Signal;

use crate::support::recording::{CAPTURE, Running, wait_until};
use crate::support::{Scratch, stdout};

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.install("lives", "app");
    scratch.install("shapes", "other");
    scratch
}

#[test]
fn a_forked_child_has_its_parents_name_and_code() {
    let stacks = scratch().record(&["--", "./app", "fork"]);
    stacks.assert_always(";before;", "^app;.*;main;before;");
    stacks.assert_always(";after;", "^app;.*;main;after;");
}

#[test]
fn after_exec_the_same_addresses_belong_to_the_new_program() {
    let scratch = scratch();
    let stacks = scratch.record(&["--", "setarch", "-R", "./app", "exec", "./other", "spin"]);
    stacks.assert_always(";before;", "^app;.*;main;before;");
    stacks.assert_always(";spin;", "^other;.*;main;spin;");
    stacks.assert_never("^app;.*;spin;|^other;.*;before;");
}

#[test]
fn processes_that_live_a_few_milliseconds_are_named() {
    let scratch = scratch();
    let count = |work: &str| (work.parse::<f64>().unwrap() * 200.0).round().to_string();
    let command =
        |work: &str| scratch.recorder(&["--", "./app", "brief", &count(work), "./other", "spin"]);
    let stacks = scratch.record_until(50, ";spin;", command);
    stacks.assert_always(";spin;", "^other;_start;.*;main;spin;");
    assert!(
        stacks.count(r"\[unknown\]|other\+0x") * 50 <= stacks.total(),
        "{stacks}"
    );
}

#[test]
fn libraries_that_take_turns_at_one_address_get_their_own_samples() {
    let scratch = scratch();
    scratch.install("plugin-first.so", "a.so");
    scratch.install("plugin-second.so", "b.so");
    let stacks = scratch.record(&["--", "./app", "plugins", "./a.so", "./b.so"]);
    stacks.assert_always(";in_first;", ";main;use;entry;in_first;");
    stacks.assert_always(";in_second;", ";main;use;entry;in_second;");
}

#[test]
fn a_stripped_function_does_not_take_its_neighbours_name() {
    let scratch = scratch();
    scratch.install("plugin-stripped.so", "a.so");
    let stacks = scratch.record(&["--", "./app", "plugins", "./a.so", "./a.so"]);
    stacks.assert_always(";entry;", r";use;entry;a\.so\+0x[0-9a-f]+00;");
    let report = scratch.run(&["report", CAPTURE]);
    assert!(
        report.contains("end in a.so, which is stripped: install"),
        "{report}"
    );
}

#[test]
fn a_thread_outlives_the_main_one() {
    let stacks = scratch().record(&["--", "./app", "orphan"]);
    stacks.assert_always(
        ";in_thread;",
        "^app;([^;]*clone[^;]*|thread_start);start_thread;in_thread;",
    );
}

#[test]
fn threads_that_exist_before_the_attach_are_all_seen_or_one_alone() {
    let scratch = scratch();
    let app = Running::ready(scratch.command("./app").args(["threads", "6"]));
    scratch
        .attach("-p", &app.pid(), 600)
        .assert_always(";forever;", "^app;.*;start_thread;forever;");
    let tasks = fs::read_dir(format!("/proc/{}/task", app.pid())).unwrap();
    let mut tids: Vec<_> = tasks
        .map(|task| task.unwrap().file_name().into_string().unwrap())
        .collect();
    tids.retain(|tid| *tid != app.pid());
    assert_eq!(tids.len(), 6);
    for tid in &tids {
        assert!(scratch.stacks(&["--thread", tid]).total() > 0);
    }
    let all = scratch.attach("-t", &tids[0], 10).total();
    assert_eq!(scratch.stacks(&["--thread", &tids[0]]).total(), all);
}

#[test]
fn an_odd_name_is_one_clean_frame_and_a_renamed_thread_stays_in_its_process() {
    let scratch = scratch();
    let stacks = scratch.record(&["--", "./app", "names"]);
    stacks.assert_always(";after;", r"^a:b\\x0a\\x1b\[m\) \\xc3;.*;main;after;");
    scratch
        .stacks(&["--thread", "helper"])
        .assert_always(";renamed;", "^app;.*;renamed;");
}

#[test]
fn an_odd_path_is_followed_as_a_command_and_as_a_running_process() {
    let (scratch, path) = (Scratch::new(), OsStr::from_bytes(b"./my \xff\n/a (copy)"));
    fs::create_dir(scratch.path(path).parent().unwrap()).unwrap();
    scratch.install("shapes", path);
    let command = |_: &str| {
        let mut command = scratch.recorder(&["--"]);
        command.arg(path).arg("spin");
        command
    };
    let expected = r"^a \(copy\);_start;.*;main;spin;";
    scratch
        .record_until(50, ";spin;", command)
        .assert_always(";spin;", expected);
    let app = Running::ready(scratch.command(path).arg("forever"));
    scratch
        .attach("-p", &app.pid(), 50)
        .assert_always(";spin;", expected);
}

#[test]
fn a_program_replaced_before_the_attach_keeps_the_names_of_the_one_that_runs() {
    let scratch = scratch();
    let app = Running::ready(scratch.command("./other").arg("forever"));
    fs::rename(scratch.path("app"), scratch.path("other")).unwrap();
    scratch
        .attach("-p", &app.pid(), 50)
        .assert_always(";spin;", "^other;_start;.*;main;spin;");
}

#[test]
fn a_program_deleted_while_it_is_recorded_keeps_its_names_for_good() {
    let scratch = scratch();
    let stacks = scratch.record(&["--", "sh", "-c", "cp other gone; ./gone spin; rm gone"]);
    stacks.assert_always(";spin;", "^gone;_start;.*;main;spin;");
}

#[test]
fn a_program_in_a_memfd_is_named() {
    let stacks = scratch().record(&["--", "./app", "memfd", "./other", "spin"]);
    stacks.assert_always(";spin;", ";_start;.*;main;spin;");
}

#[test]
fn generated_code_is_named_by_all_its_lines_in_a_map_written_at_exit() {
    let scratch = scratch();
    let stacks = scratch.record(&["--", "sh", "-c", "./app generate >>maps"]);
    for map in stdout(scratch.command("cat").arg("maps")).lines() {
        fs::remove_file(map).unwrap();
    }
    stacks.assert_always(
        r"_\[j\];",
        r"^app;_start;.*;main;generate;JS:made:here a\.js:1 or outdated_\[j\];",
    );
}

#[test]
fn a_reader_that_is_stopped_for_a_second_says_what_it_lost() {
    let scratch = scratch();
    let app = Running::ready(scratch.command("./other").arg("forever"));
    let mut reader = Running::start(&mut scratch.recorder(&["-q", "-F", "4000", "-p", &app.pid()]));
    wait_until(|| scratch.path(CAPTURE).exists());
    reader.signal(Signal::SIGSTOP);
    app.let_work(if crate::BACKEND == "perf" { 1.0 } else { 3.0 });
    reader.signal(Signal::SIGINT);
    reader.signal(Signal::SIGCONT);
    assert!(reader.0.wait().unwrap().success());
    let report = scratch.json();
    assert!(
        report["samples"].as_u64() > Some(0) && report["lost"].as_u64() > Some(0),
        "{report}"
    );
    let report = scratch.run(&["report", CAPTURE]);
    assert!(report.contains("to a full ring"), "{report}");
}
